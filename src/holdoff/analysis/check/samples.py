"""A concrete failure for each pattern and kind, confirmed by the real classifier."""

import itertools
from collections.abc import Iterable, Iterator

from holdoff.core import codes
from holdoff.core.classify import Classify, matcher_of
from holdoff.core.failure import Failure, Origin, as_read
from holdoff.core.matcher import Matcher
from holdoff.core.pattern import Pattern, Specificity

_STATUSES = [str(status) for status in (*range(500, 600), *range(400, 500), *range(100, 400), *range(600, 1000))]
_CLOSED_NAMES = {
    "grpc": ("UNAVAILABLE", *reversed(codes.GRPC)),
    "http": _STATUSES,
    "signal": ("KILL", *codes.SIGNALS, *map(str, range(len(codes.SIGNALS) + 1, 65))),
    "timeout": ("attempt", "progress"),
    "stream": ("ended",),
}


def by_kind(classify: Classify) -> dict[str, Failure]:
    """A failure of each kind that can occur. `fatal` always can."""
    matching = filter(None, (for_pattern(classify, pattern) for pattern in matcher_of(classify).patterns))
    unnamed = map(Failure, [*sorted(codes.OWN, reverse=True), "python:KeyboardInterrupt"])
    samples: dict[str, Failure] = {}
    for failure in itertools.chain(matching, unnamed):
        samples.setdefault(classify.kind(failure), failure)
    return samples


def for_pattern(classify: Classify, pattern: Pattern) -> Failure | None:
    """A failure that this pattern decides, or None if other patterns take all that it fits."""
    return next(decided_by(matcher_of(classify), pattern), None)


def decided_by(matcher: Matcher, pattern: Pattern) -> Iterator[Failure]:
    """Failures that this pattern decides: one for each code, where its namespace has few enough."""
    # Make up one more name than there are patterns, so that at least one is named by no pattern.
    spare = range(1, len(matcher.patterns) + 2)
    return (found for found in _fitting(pattern, spare) if matcher.match(found)[0].pattern == pattern)


def _fitting(pattern: Pattern, spare: range) -> Iterator[Failure]:
    # The message is the pattern's text and no more, which leaves the least for rivals to match.
    if pattern.namespace == "*":
        yield from (Failure(f"other{number}:error", pattern.text) for number in spare)
        return
    origin = Origin((pattern.exact_class,)) if pattern.exact_class else None
    for name in _names(pattern, spare):
        failure = as_read(f"{pattern.namespace}:{name}", pattern.text, origin)
        yield failure
        if pattern.namespace == "python":  # an exit or a cancellation matches only as a cause
            yield Failure("other:error", cause=failure)


def _names(pattern: Pattern, spare: range) -> Iterable[str]:
    namespace, name = pattern.namespace, pattern.name
    if pattern.specificity is Specificity.STATUS_CLASS and namespace == "sqlstate":
        return (f"{name[:2]}{number:03}" for number in spare)
    if pattern.specificity is Specificity.STATUS_CLASS:
        return [status for status in _STATUSES if status[0] == name[0]]
    if pattern.specificity is Specificity.CLASS:
        package, dot, bare = name.rpartition(".")
        return name, f"{package}{dot}other.{bare}"
    if pattern.specificity is Specificity.CODE:
        return [name]
    if namespace == "exit":
        return map(str, spare)
    if namespace in _CLOSED_NAMES:
        return _CLOSED_NAMES[namespace]
    others = (f"Other{number}" for number in spare)
    if namespace == "network":
        return itertools.chain(codes.NETWORK, others)
    return itertools.chain(others, ["BaseException"]) if namespace == "python" else others
