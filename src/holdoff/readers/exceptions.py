"""An exception and its causes, as a chain of failures."""

from collections.abc import Callable
from typing import NamedTuple

import attrs

from holdoff.core import codes
from holdoff.core.failure import Failure, FailureError, Origin, as_read, first_hint, origin_of, with_origin
from holdoff.core.outcome import ATTRIBUTE, GiveUp, own_give_up
from holdoff.core.policy import Policy, plan_of
from holdoff.readers.built_in import CARRIERS
from holdoff.readers.plain import cause_of, deepest_first, text_of
from holdoff.readers.registry import LAST_RESORT, ErrorClass, about

Inner = Callable[[BaseException], GiveUp | None]


class _Reading(NamedTuple):
    """The arguments of one `read_for`, which every link of the chain needs."""

    predicates: object  # if true, each failure keeps its exception for them
    inner: Inner


_ALONE = _Reading(predicates=False, inner=own_give_up)


def read(error: BaseException | Failure) -> Failure:
    """What an exception says happened, with its causes: the code that its reader gives it, or else `python:`."""
    return read_for(error, None)


def read_for(error: BaseException | Failure, policy: Policy | None, inner: Inner = own_give_up) -> Failure:
    """As `read`. The failure refers to the exception unless the policy is known to have no predicate that needs it.

    `inner` gives an error's give-up if that counts as an inner policy's, which adds a `gave_up:` link.
    """
    if not isinstance(error, BaseException):
        if not isinstance(error, Failure):
            raise TypeError(f"expected an exception or a Failure, not {type(error).__name__}")
        return error
    predicates = policy is None or plan_of(policy).matcher.predicates
    if not predicates and _is_alone(error) and not isinstance(error, BaseExceptionGroup):
        return _read_alone(error)
    return _read_chain(error, _Reading(predicates, inner), set())


def _is_alone(error: BaseException) -> bool:
    """Whether it is one link, which no policy has given up on. That is the usual case."""
    if error.__cause__ is not None or ATTRIBUTE in error.__dict__:
        return False
    args = error.args
    return (len(args) == 1 and type(args[0]) is str) or not cause_of(error)


def _read_alone(error: BaseException) -> Failure:
    return _read_link(error, None, _ALONE, None)


def _read_chain(error: BaseException, reading: _Reading, groups_above: set[int]) -> Failure:
    failure = None
    for link in deepest_first(error, groups_above):
        failure = _read_link(link, failure, reading, groups_above)
        if gave_up := reading.inner(link):
            failure = Failure(f"gave_up:{gave_up.policy}", f"by rule {gave_up.rule}", cause=failure)
    assert failure is not None
    return failure


def _read_link(error: BaseException, cause: Failure | None, reading: _Reading, above: set[int] | None) -> Failure:
    known = about(type(error))  # type: ignore[arg-type]
    origin = Origin(known.origin.classes, error=error) if reading.predicates else known.origin
    if known.needs_reading or (error.__dict__ and not CARRIERS.isdisjoint(error.__dict__)):
        if isinstance(error, FailureError):
            return _given(error.failure, origin, cause)
        if isinstance(error, BaseExceptionGroup):
            above = {*(above or ()), id(error)}
            return _group(known.code, origin, [_read_chain(leaf, reading, above) for leaf in _leaves(error)])
        if (found := _ask_readers(error, known)) is not None:
            if known.is_answer:
                return with_origin(found, origin, cause)
            return with_origin(_ending_in(found, cause), attrs.evolve(origin, text=text_of(error)), None)
    return as_read(known.code, text_of(error), origin, cause)


def _ask_readers(error: BaseException, known: ErrorClass) -> Failure | None:
    for entry in known.entries:
        if (found := entry.read(error)) is not None:
            return found
    return None if known.is_answer else LAST_RESORT.read(error)


def _given(failure: Failure, origin: Origin, cause: Failure | None) -> Failure:
    # holdoff's own codes, and a failure that is about another class, are not matched by the carrier's class.
    keeps_origin = origin_of(failure) or failure.code in codes.OWN or failure.code.startswith("python:")
    return with_origin(failure, origin_of(failure) if keeps_origin else origin, cause)


def _ending_in(failure: Failure, cause: Failure | None) -> Failure:
    """With the exception's own cause after those that its reader gave."""
    if cause is None:
        return failure
    for link in reversed(list(failure.chain())):
        cause = attrs.evolve(link, cause=cause)
    return cause


def _leaves(group: BaseExceptionGroup[BaseException]) -> list[BaseException]:
    leaves, unread = [], list(reversed(group.exceptions))
    while unread:
        error = unread.pop()
        if isinstance(error, BaseExceptionGroup) and own_give_up(error) is None:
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
