"""The failures that a workload produces: given by the user, or chosen to suit each policy."""

from collections.abc import Iterator, Sequence

import attrs

from holdoff.core import pattern, values
from holdoff.core.classify import Classify, matcher_of
from holdoff.core.failure import Failure, Origin, as_read
from holdoff.core.pattern import Pattern, Specificity
from holdoff.readers.exceptions import read


@attrs.frozen
class Category:
    """One category of failure: the codes that usually report it, and the kinds that policies give it. Best first."""

    codes: Sequence[str]
    kinds: Sequence[str]

    def choose(self, classify: Classify) -> Failure:
        """A failure of this category that the policy retries, if there is one."""
        usual = [Failure(code) for code in self.codes]
        candidates = [*usual, *_named_by(classify)]
        fitting = [failure for kind in self.kinds for failure in candidates if classify.kind(failure) == kind]
        retried = [failure for failure in usual if classify.kind(failure) in matcher_of(classify).retried]
        return (fitting or retried or usual)[0]


UNAVAILABLE = Category(("grpc:UNAVAILABLE", "http:503", "python:ConnectionError"), ("transient", "throttled"))
THROTTLE = Category(("grpc:RESOURCE_EXHAUSTED", "http:429"), ("throttled", "transient"))
# With no kinds, since no other failure that a policy retries can stand for a time-out.
TIME_OUT = Category(("network:timeout", "grpc:DEADLINE_EXCEEDED", "python:TimeoutError"), ())
CRASH = Category(("exit:1", "signal:KILL"), ("user", "system"))
PREEMPTION = Category(("pod:PreemptionByScheduler", "signal:TERM"), ("preempted", "system"))


def optional_failure(value: str | Failure | Exception | None) -> Failure | None:
    """Parse a setting's failure: a code, with `~ message` if it has one, or an exception."""
    if value is None or isinstance(value, Failure):
        return value
    if isinstance(value, Exception):
        return read(value)
    parsed = pattern.parse(value) if isinstance(value, str) else None
    if not (isinstance(parsed, Pattern) and _is_one_code(parsed)):
        raise ValueError(f"{values.shown(value)} is not one failure; give a code like UNAVAILABLE or http:503")
    return _failure_matching(parsed)


def _named_by(classify: Classify) -> Iterator[Failure]:
    return (_failure_matching(named) for named in matcher_of(classify).patterns if _is_one_code(named))


def _is_one_code(named: Pattern) -> bool:
    return named.specificity in (Specificity.CODE, Specificity.CLASS)


def _failure_matching(named: Pattern) -> Failure:
    origin = Origin((named.exact_class,)) if named.exact_class else None
    return as_read(f"{named.namespace}:{named.name}", named.text, origin)
