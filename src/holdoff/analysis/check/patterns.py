"""Warnings about patterns: those that cannot match, that look mistyped, or that a replaced list has lost."""

import builtins
import functools
from collections import defaultdict
from collections.abc import Iterator

import attrs

from holdoff.analysis.check.adversary import Adversary
from holdoff.analysis.check.report import Note
from holdoff.analysis.check.samples import Sampler
from holdoff.analysis.unread import why_unread
from holdoff.config.catalog import Catalog
from holdoff.config.characters import odd_character
from holdoff.config.definition import Definition
from holdoff.config.sources import shipped_names
from holdoff.core import values
from holdoff.core.classify import CLEAN_EXIT, ENDING, matcher_of
from holdoff.core.failure import Failure
from holdoff.core.matcher import INTERRUPT, names_interrupt
from holdoff.core.pattern import Pattern
from holdoff.core.policy import Policy

# Their names are words. In the others, a name one character from another is as likely to be meant.
_WORDY = ("python", "service", "pod", "actor", "launch")


def find_warnings(policy: Policy, adversary: Adversary) -> Iterator[Note]:
    yield from _dead_patterns(policy, adversary)
    yield from _mistyped_patterns(policy)


def _dead_patterns(policy: Policy, adversary: Adversary) -> Iterator[Note]:
    for pattern, kind in matcher_of(policy.classify).patterns.items():
        if names_interrupt(pattern) and kind not in ENDING:
            reason = INTERRUPT.reason
        elif pattern.text and attrs.evolve(pattern, text="") == CLEAN_EXIT:
            reason = "a clean exit has no message"
        elif adversary.sampler.for_pattern(pattern) is None:
            reason = "more specific patterns take every failure that it fits"
        else:
            continue
        yield Note("dead_pattern", str(pattern), f"The pattern '{pattern}' of kind {kind} can never match: {reason}.")


def _mistyped_patterns(policy: Policy) -> Iterator[Note]:
    """They load, since a class or a service's code may have any name."""
    for pattern in matcher_of(policy.classify).patterns:
        written = str(pattern)
        if reason := why_unread(pattern.namespace, pattern.name):
            text = f"The pattern '{written}' matches only a Failure that your own code makes: {reason}."
            yield Note("unread_code", written, text)
        if meant := _nearly(pattern):
            text = f"The pattern '{written}' is one letter from '{pattern.namespace}:{meant}', and does not match that."
            yield Note("misspelt", written, text)
        hidden = (at for at, each in enumerate(written) if not each.isascii() and not each.isprintable())
        if (at := next(hidden, None)) is not None:
            text = f"The pattern {written!r} needs a character that few errors have: {odd_character(written, at)}."
            yield Note("odd_character", written, text)


def _nearly(pattern: Pattern) -> str | None:
    """The known name that this pattern's is one slip from, unless it is known itself."""
    if pattern.namespace not in _WORDY or pattern.exact_class:
        return None
    known, name = _known_names()[pattern.namespace], values.fold(pattern.name).removeprefix("builtins.")
    return None if name in known else next((known[each] for each in known if _is_one_slip(name, each)), None)


@functools.cache
def _known_names() -> dict[str, dict[str, str]]:
    """Python's own exceptions and all that the shipped policies name, by namespace and folded name."""
    known = defaultdict[str, dict[str, str]](dict)
    for name, value in vars(builtins).items():
        if isinstance(value, type) and issubclass(value, BaseException):
            known["python"][values.fold(name)] = value.__name__
    shipped = Catalog(None, {})
    for policy, _ in map(shipped.build, shipped_names()):
        for pattern in matcher_of(policy.classify).patterns:
            if pattern.name != "*":
                known[pattern.namespace][values.fold(pattern.name)] = pattern.name
    return known


def _is_one_slip(one: str, other: str) -> bool:
    """Whether two different names differ by a letter that is left out, added, changed, or swapped with the next."""
    at = next((at for at, (a, b) in enumerate(zip(one, other, strict=False)) if a != b), min(len(one), len(other)))
    one, other = one[at:], other[at:]
    is_swap = one[:2] == other[1::-1] and one[2:] == other[2:]
    return is_swap or one[1:] in (other, other[1:]) or one == other[1:]


def newly_retried(policy: Policy, defined: Definition) -> Iterator[Note]:
    """One warning for each dropped pattern that would have stopped a failure which the policy retries."""
    matcher = matcher_of(policy.classify)
    lost = {pattern: kind for pattern, (kind, _) in defined.dropped.items() if kind in ENDING}
    lost.pop(CLEAN_EXIT, None)  # no other pattern retries it
    present, restored = Sampler(matcher), Sampler(attrs.evolve(matcher, patterns={**matcher.patterns, **lost}))
    classes = [pattern for pattern in matcher.patterns if pattern.namespace == "python"]
    wrappers = list(filter(None, map(present.for_pattern, classes)))
    for pattern, was in lost.items():
        for failure in _cases(pattern, list(restored.decided_by(pattern)), wrappers):
            if restored.match(failure).kind in ENDING and (kind := present.match(failure).kind) not in ENDING:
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
