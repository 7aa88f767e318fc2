"""An exception and its causes, as a chain of failures."""

import functools
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import attrs

from holdoff.core import codes, pattern
from holdoff.core.failure import Failure, FailureError, Origin, as_read, first_hint, origin_of, outline_of, with_origin
from holdoff.core.outcome import ATTRIBUTE, why
from holdoff.core.plan import Plan
from holdoff.core.policy import Policy, plan_of
from holdoff.marks import inner_give_up
from holdoff.readers import grpc, http, monarch, process

Reader = Callable[[Any], Failure | None]

# By the dotted name of a base class. A reader that returns None leaves the error a plain Python one.
_READERS: dict[str, Reader] = {
    "grpc.RpcError": grpc.read_rpc_error,
    "connectrpc.errors.ConnectError": grpc.read_connect_error,
    "httpx.HTTPStatusError": http.read_error_with_response,
    "requests.exceptions.HTTPError": http.read_error_with_response,
    "aiohttp.client_exceptions.ClientResponseError": http.read_response,
    "urllib.error.HTTPError": http.read_response,
    "monarch._rust_bindings.monarch_hyperactor.supervision.SupervisionError": monarch.read_supervision_error,
    "subprocess.CalledProcessError": process.read_called_process_error,
}


# For a reader: the status that alone decides an error's code, or None if the error may carry a hint.
_GLANCES: dict[Reader, Callable[[Any], Hashable]] = {
    grpc.read_rpc_error: grpc.status_unless_hinted,
    http.read_error_with_response: http.status_unless_hinted,
}
_MOST_OUTLINES = 1024


class _Reading(NamedTuple):
    predicates: object
    since: int
    asker: object


def read(error: BaseException | Failure) -> Failure:
    """What an exception says happened, with its causes: `grpc:`, `http:`, `exit:`, `signal:` or `python:`."""
    return read_for(error, None)


def read_for(error: BaseException | Failure, policy: Policy | None, since: int = 0, asker: object = None) -> Failure:
    """As `read`. The failure refers to the exception unless the policy is known to have no predicate that needs it.

    `since` and `asker` tell an inner policy's give-up from a stale one: see `inner_give_up`.
    """
    if not isinstance(error, BaseException):
        if not isinstance(error, Failure):
            raise TypeError(f"expected an exception or a Failure, not {type(error).__name__}")
        return error
    predicates = policy is None or plan_of(policy).matcher.predicates
    if not predicates and _is_alone(error) and _about(type(error))[2] is not read:  # type: ignore[arg-type]
        return _read_alone(error)
    return _read_chain(error, _Reading(predicates, since, asker), set())


def outline_for(error: BaseException, plan: Plan) -> Failure | None:
    """An `Outline` that the policy judges as it would the whole error, if there is one. It saves the reading."""
    outlines = plan.outlines
    key: Any = type(error)
    if not _is_alone(error):
        return None
    if (outline := outlines.get(key)) is not None:
        return outline
    if (reader := _about(key)[2]) is not None:
        if reader not in _GLANCES or (status := _GLANCES[reader](error)) is None:
            return None
        key = key, status
    if key not in outlines and len(outlines) < _MOST_OUTLINES:
        whole, matcher = _read_alone(error), plan.matcher
        outlines[key] = outline_of(whole, matcher.kind(whole), _read_alone) if matcher.decides_by_code(whole) else None
    return outlines.get(key)


def _is_alone(error: BaseException) -> bool:
    """Whether it is one link, which no policy has given up on. That is the usual case."""
    if error.__cause__ is not None or ATTRIBUTE in error.__dict__:
        return False
    args = error.args
    return (len(args) == 1 and type(args[0]) is str) or not _cause_of(error)


def _read_alone(error: BaseException) -> Failure:
    cls: type = type(error)
    code, origin, reader = _about(cls)
    found = reader and reader(error)
    return with_origin(found, origin, None) if found else as_read(code, _message(error), origin)


def _read_chain(error: BaseException, reading: _Reading, groups_above: set[int]) -> Failure:
    chain = [error]
    if cause := _cause_of(error):
        seen = {id(error), *groups_above}
        while cause and id(cause[0]) not in seen:
            seen.add(id(cause[0]))
            chain += cause
            cause = _cause_of(cause[0])
        chain.reverse()
    failure = None
    for link in chain:
        failure = _read_link(link, failure, reading, groups_above)
        if gave_up := inner_give_up(link, reading.since, reading.asker):
            failure = Failure(f"gave_up:{gave_up.policy}", f"by rule {gave_up.rule}", cause=failure)
    assert failure is not None
    return failure


def _cause_of(error: BaseException) -> tuple[BaseException, ...]:
    """Its cause, or none. A tuple, because an exception may be falsy."""
    cause = error.__cause__
    if cause is None:
        for argument in error.args:  # where requests keeps it
            if isinstance(argument, BaseException):
                return (argument,)
        return ()
    # A time-out is raised from the cancellation that enforced it, which explains nothing.
    return (cause,) if isinstance(cause, Exception) else ()


def _read_link(error: BaseException, cause: Failure | None, reading: _Reading, groups_above: set[int]) -> Failure:
    cls: type = type(error)
    code, origin, reader = _about(cls)
    if reading.predicates:
        origin = Origin(origin.classes, error=error)
    if reader is None:
        return as_read(code, _message(error), origin, cause)
    if isinstance(error, FailureError):
        given = error.failure
        # holdoff's own codes, and a failure that is about another class, are not matched by the carrier's class.
        keeps_origin = origin_of(given) or given.code in codes.OWN or given.code.startswith("python:")
        return with_origin(given, origin_of(given) if keeps_origin else origin, cause)
    if isinstance(error, BaseExceptionGroup):
        above = groups_above | {id(error)}
        return _group(code, origin, [_read_chain(leaf, reading, above) for leaf in _leaves(error)])
    return with_origin(reader(error) or as_read(code, _message(error)), origin, cause)


@functools.lru_cache(maxsize=1024)
def _about(cls: type) -> tuple[str, Origin, Reader | None]:
    """A class's code and bases, and its own reader if it needs one."""
    classes = pattern.class_names(cls)
    reader = next((_READERS[name] for name in classes if name in _READERS), None)
    if issubclass(cls, BaseExceptionGroup):  # a pattern for `Exception` is about the leaves, not the group
        classes = tuple(name for name in classes if name not in ("builtins.Exception", "builtins.BaseException"))
    if issubclass(cls, FailureError | BaseExceptionGroup):
        reader = read
    return f"python:{pattern.class_code(cls)}", Origin(classes), reader


def _message(error: BaseException) -> str:
    try:
        return str(error)
    except Exception:
        return ""


def _leaves(group: BaseExceptionGroup[BaseException]) -> list[BaseException]:
    leaves, unread = [], list(reversed(group.exceptions))
    while unread:
        error = unread.pop()
        if isinstance(error, BaseExceptionGroup) and why(error) is None:
            unread += reversed(error.exceptions)
        else:
            leaves.append(error)
    return leaves


def _group(code: str, origin: Origin, leaves: list[Failure]) -> Failure:
    hints = [first_hint(leaf) for leaf in leaves]
    return as_read(
        code,
        ", ".join(dict.fromkeys(leaf.code for leaf in leaves)),
        cause=leaves[0],
        retry_after=max((hint.retry_after for hint in hints if hint.retry_after is not None), default=None),
        no_retry=any(hint.no_retry for hint in hints),
        origin=attrs.evolve(origin, leaves=tuple(leaves)),
    )
