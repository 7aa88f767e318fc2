"""A concrete failure for each pattern and kind, confirmed by the real classifier."""

import itertools
from collections import defaultdict
from collections.abc import Iterable, Iterator

import attrs

from holdoff.core import codes, values
from holdoff.core.failure import Failure, Origin, as_read, origin_of
from holdoff.core.matcher import Match, Matcher
from holdoff.core.pattern import Pattern, Specificity, classes_named

MAX_RIVALS = 1000  # patterns that could fit one code: each is tried on the sample of each other

_STATUSES = [str(status) for status in (*range(500, 600), *range(400, 500), *range(100, 400), *range(600, 1000))]
_CLOSED_NAMES = {
    "grpc": ("UNAVAILABLE", *reversed(codes.GRPC)),
    "http": _STATUSES,
    "signal": ("KILL", *codes.SIGNALS, *map(str, range(len(codes.SIGNALS) + 1, 65))),
    "timeout": ("attempt", "progress"),
    "stream": ("ended",),
}


class Sampler:
    """Classifies each failure by only the patterns that could fit it, so that many patterns are not slow."""

    def __init__(self, matcher: Matcher) -> None:
        self._whole = matcher
        self._by_word = defaultdict[str, list[tuple[int, Pattern, str]]](list)
        for place, (pattern, kind) in enumerate(matcher.patterns.items()):
            self._by_word[_word_of(pattern)].append((place, pattern, kind))
        self._narrowed: dict[frozenset[str], Matcher] = {}
        # Make up one more name than the patterns can have taken.
        self._spare = range(1, 2 + sum(map(_looks_made_up, matcher.patterns)))

    def by_kind(self) -> dict[str, Failure]:
        """A failure of each kind that can occur. `fatal` always can."""
        matching = filter(None, map(self.for_pattern, self._whole.patterns))
        unnamed = map(Failure, [*sorted(codes.OWN, reverse=True), "python:KeyboardInterrupt"])
        samples: dict[str, Failure] = {}
        for failure in itertools.chain(matching, unnamed):
            samples.setdefault(self.match(failure).kind, failure)
        return samples

    def for_pattern(self, pattern: Pattern) -> Failure | None:
        """A failure that this pattern decides, or None if other patterns take all that it fits."""
        return next(self.decided_by(pattern), None)

    def decided_by(self, pattern: Pattern) -> Iterator[Failure]:
        """Failures that this pattern decides: one for each code, where its namespace has few enough."""
        return (found for found in _fitting(pattern, self._spare) if self.match(found).pattern == pattern)

    def match(self, failure: Failure) -> Match:
        words = frozenset(filter(self._by_word.__contains__, _words_in(failure)))
        if words not in self._narrowed:
            rivals = sorted(row for word in words for row in self._by_word[word])
            if len(rivals) > MAX_RIVALS:
                problem = f"{len(rivals):,} patterns compete for {failure.code}"
                raise ValueError(f"{problem}, and at most {MAX_RIVALS:,} can be checked; use fewer texts after '~'")
            self._narrowed[words] = attrs.evolve(self._whole, patterns={pattern: kind for _, pattern, kind in rivals})
        return self._narrowed[words].match(failure)[0]


def _word_of(pattern: Pattern) -> str:
    """A word that is among the `_words_in` every failure which the pattern fits."""
    if pattern.namespace in ("*", "http", "network", "python") and pattern.specificity is not Specificity.CLASS:
        return "*"  # a fault of the network, or a proxy's status, can be read from any failure
    is_wild = pattern.specificity in (Specificity.NAMESPACE, Specificity.STATUS_CLASS)
    return pattern.namespace if is_wild else _last_word(pattern.exact_class or pattern.name)


def _words_in(failure: Failure) -> Iterator[str]:
    yield "*"
    for link in failure.chain():
        namespace, _, name = codes.canonical(link.code).partition(":")
        classes = (*getattr(origin_of(link), "classes", ()), *(classes_named(name) if namespace == "python" else ()))
        yield from (namespace, *map(_last_word, (name, *classes)))


def _last_word(name: str) -> str:
    return values.fold(name.rpartition(".")[2])


def _looks_made_up(pattern: Pattern) -> bool:
    return pattern.namespace in ("exit", "sqlstate") or "other" in f"{pattern.namespace}:{pattern.name}".lower()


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
