"""Warnings for a list of patterns that replaces an inherited one, so that what ended the work is now retried."""

from collections.abc import Iterator

import attrs

from holdoff.analysis.check import samples
from holdoff.analysis.check.report import Note
from holdoff.config.definition import Definition
from holdoff.core.classify import CLEAN_EXIT, ENDING, matcher_of
from holdoff.core.failure import Failure
from holdoff.core.pattern import Pattern
from holdoff.core.policy import Policy


def newly_retried(policy: Policy, defined: Definition) -> Iterator[Note]:
    """One warning for each dropped pattern that would have stopped a failure which the policy retries."""
    matcher = matcher_of(policy.classify)
    lost = {pattern: kind for pattern, (kind, _) in defined.dropped.items() if kind in ENDING}
    lost.pop(CLEAN_EXIT, None)  # no other pattern retries it
    restored = attrs.evolve(matcher, patterns={**matcher.patterns, **lost})
    classes = [pattern for pattern in matcher.patterns if pattern.namespace == "python"]
    wrappers = list(filter(None, (samples.for_pattern(policy.classify, pattern) for pattern in classes)))
    for pattern, was in lost.items():
        for failure in _cases(pattern, list(samples.decided_by(restored, pattern)), wrappers):
            if restored.kind(failure) in ENDING and (kind := matcher.kind(failure)) not in ENDING:
                where = f" when it causes {failure.code}" if failure.cause else ""
                text = (
                    f"{defined.dropped[pattern][1].place} replaces the inherited list, so '{pattern}' is no longer"
                    f' {was}, and is retried as {kind}{where}. Add "..." to the list to keep the inherited patterns,'
                    f" or list this one under {kind}."
                )
                yield Note("dropped_pattern", str(pattern), text)
                break


def _cases(pattern: Pattern, failures: list[Failure], wrappers: list[Failure]) -> Iterator[Failure]:
    yield from failures
    # A fatal cause overrules a retried class, as a bad certificate does a client's connection error.
    if pattern.namespace not in ("grpc", "http"):
        yield from (attrs.evolve(wrapper, cause=failure) for wrapper in wrappers for failure in failures[:1])
