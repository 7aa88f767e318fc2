"""Which pattern of a `Classify` decides a failure, and so what kind the failure is."""

from collections.abc import Iterator, Mapping

import attrs

from holdoff.core import codes, pattern
from holdoff.core.failure import Failure, origin_of
from holdoff.core.pattern import Fit, Pattern, Predicate, Specificity

SUCCESS = ("success", "success_on_retry")
ENDING = ("fatal", *SUCCESS)

_NEVER_RETRIED = frozenset(
    {
        "asyncio.exceptions.CancelledError",
        "concurrent.futures._base.CancelledError",
        "builtins.KeyboardInterrupt",
        "builtins.SystemExit",
        "builtins.GeneratorExit",
    }
)
# A mixed exception group takes the first of its kinds here, so that an excused failure cannot hide a real one.
_BLAME_ORDER = {"user": 1, "system": 2, "transient": 3, "throttled": 4, "preempted": 5}
_CACHE_SIZE = 1024


@attrs.frozen
class Match:
    """A failure's kind, and the pattern that gave it or else the reason."""

    kind: str
    pattern: Pattern | Predicate | None = None
    reason: str = ""
    is_fallback: bool = False  # no link matched, so `*` or the default decided


_UNNAMED = Match("fatal", reason="no pattern matches", is_fallback=True)
_OWN = Match("transient", reason="holdoff's own codes are transient unless a pattern names them")
INTERRUPT = Match("fatal", reason="cancellation and exits are never retried")


@attrs.frozen
class _Code:
    """All that follows from a link's code and classes, before its message is read."""

    namespace: str
    is_interrupt: bool
    with_text: tuple[tuple[str, Match], ...]  # best first
    without_text: Match | None


@attrs.frozen
class Matcher:
    """The parsed patterns of a `Classify`, each with its kind."""

    patterns: Mapping[Pattern, str] = attrs.field(hash=False)
    predicates: tuple[tuple[Predicate, str], ...]
    retried: frozenset[str]  # built-in and custom kinds, whether or not they have a pattern
    _codes: dict[tuple[str, tuple[str, ...]], _Code] = attrs.field(factory=dict, init=False, eq=False, repr=False)
    _kinds: dict[tuple[object, str], str] = attrs.field(factory=dict, init=False, eq=False, repr=False)

    def kind(self, failure: Failure) -> str:
        # Most failures are one link, whose class and code alone decide.
        key = origin_of(failure), failure.code
        if failure.cause is None and (kind := self._kinds.get(key)) is not None:
            return kind
        kind = self.match(failure)[0].kind
        if self.decides_by_code(failure):
            if len(self._kinds) >= _CACHE_SIZE:
                self._kinds.clear()
            self._kinds[key] = kind
        return kind

    def decides_by_code(self, failure: Failure) -> bool:
        """Whether every lone failure with this class and code gets the same kind, whatever its message."""
        origin = origin_of(failure)
        if failure.cause is not None or self.predicates or (origin and (origin.leaves or origin.error is not None)):
            return False
        key = failure.code, origin.classes if origin else ()
        code = self._codes.get(key) or self._learn(*key)
        stars = (each for each in self.patterns if each.namespace == "*")
        return not code.with_text and (code.without_text is not None or not any(star.text for star in stars))

    def match(self, failure: Failure, wrapped: bool = False) -> tuple[Match, Failure]:
        """The deciding match, and the link that it was made on."""
        by_class = None  # stands unless something deeper is fatal
        link: Failure | None = failure
        while link is not None:
            origin = origin_of(link)
            key = link.code, origin.classes if origin else ()
            code = self._codes.get(key) or self._learn(*key)
            if code.is_interrupt and link is failure:
                return INTERRUPT, link
            match = code.without_text
            if code.with_text or self.predicates:
                match = self._match_content(link, code) or match
            if origin and origin.leaves and not (match and match.kind == "fatal"):
                found = self._match_group(origin.leaves)
                return by_class if by_class and (found[0].kind != "fatal" or found[0].is_fallback) else found
            if match:
                if wrapped and match.kind in SUCCESS:
                    match = Match("fatal", match.pattern, "a success below the outermost link is fatal")
                if match.kind == "fatal":
                    return match, link
                by_class = by_class or (match, link)
                if link.cause is None or not (
                    isinstance(match.pattern, Pattern) and match.pattern.namespace == "python"
                ):
                    break
            if code.namespace in ("grpc", "http"):
                break  # a server's answer is the cause that matters
            wrapped = wrapped or code.namespace != "gave_up"
            link = link.cause
        return by_class or self._match_anything(failure, link)

    def _match_content(self, link: Failure, code: _Code) -> Match | None:
        error = origin.error if (origin := origin_of(link)) else link
        for predicate, kind in self.predicates if code.namespace != "gave_up" else ():
            try:
                if predicate(error):
                    return Match(kind, predicate)
            except AttributeError:
                continue  # it was written for another sort of error
        message = link.message.casefold()
        return next((match for text, match in code.with_text if text in message), None)

    def _match_group(self, leaves: tuple[Failure, ...]) -> tuple[Match, Failure]:
        found = [self.match(leaf, wrapped=True) for leaf in leaves]
        if ending := [pair for pair in found if pair[0].kind in ENDING]:
            match, leaf = max(ending, key=lambda pair: not pair[0].is_fallback)
            return attrs.evolve(match, kind="fatal", reason="a group is retried only if every leaf is"), leaf
        return min(found, key=lambda pair: (_BLAME_ORDER.get(pair[0].kind, 0), pair[0].kind))

    def _match_anything(self, failure: Failure, last: Failure | None) -> tuple[Match, Failure]:
        stars = [(star, kind) for star, kind in self.patterns.items() if star.namespace == "*"]
        for star, kind in sorted(stars, key=lambda pair: (-len(pair[0].text), pair[1] != "fatal", pair[1])):
            for link in failure.chain():
                if star.text.casefold() in link.message.casefold():
                    return Match(
                        "fatal" if kind in SUCCESS and link is not failure else kind, star, is_fallback=True
                    ), link
                if link is last:
                    break
        return _UNNAMED, failure

    def _learn(self, written: str, given_classes: tuple[str, ...]) -> _Code:
        canonical, classes = _resolve(written, given_classes)
        ranked = self._rank(canonical, classes)
        plain = next((Match(kind, found) for found, kind, _ in ranked if not found.text), None)
        code = _Code(
            canonical.partition(":")[0],
            is_interrupt=not _NEVER_RETRIED.isdisjoint(classes),
            with_text=tuple((found.text.casefold(), Match(kind, found)) for found, kind, _ in ranked if found.text),
            without_text=plain or (_OWN if canonical.lower() in codes.OWN else None),
        )
        if len(self._codes) >= _CACHE_SIZE:
            self._codes.clear()
        self._codes[written, given_classes] = code
        return code

    def _rank(self, code: str, classes: tuple[str, ...]) -> list[tuple[Pattern, str, Fit]]:
        """The patterns that fit a code, with their kinds, best first. The first whose text occurs wins."""
        namespace, _, name = code.partition(":")
        fitting = [
            (found, kind, fit) for found, kind in self.patterns.items() if (fit := found.fit(namespace, name, classes))
        ]
        return sorted(fitting, key=lambda row: (row[2], row[1] == "fatal", row[1]), reverse=True)

    def passed_over(self, match: Match, link: Failure) -> Iterator[tuple[Pattern, str, str]]:
        """For an answer of `match`: each other pattern that fits the link's code, its kind, and why it lost."""
        origin = origin_of(link)
        fits = {found: fit for found, _, fit in self._rank(*_resolve(link.code, origin.classes if origin else ()))}
        fits |= {star: Fit(len(star.text), star.specificity) for star in self.patterns if star.namespace == "*"}
        for found, kind in self.patterns.items():
            if found not in fits or found == match.pattern:
                continue
            if found.text.casefold() not in link.message.casefold():
                yield found, kind, f"the message does not contain {found.text!r}"
            elif isinstance(match.pattern, Pattern):
                yield found, kind, _why_outranked(fits[found], fits[match.pattern])
            else:
                yield found, kind, match.reason or "predicates are tried first"

    def reachable(self) -> frozenset[str]:
        """The retried kinds that a failure can be given."""
        return self.retried & {"transient", *self.patterns.values(), *(kind for _, kind in self.predicates)}


def names_interrupt(named: Pattern) -> bool:
    """Whether the pattern names a cancellation or an exit, which gets `INTERRUPT` whatever the table says."""
    return named.specificity is Specificity.CLASS and named.fit("python", "", tuple(_NEVER_RETRIED)) is not None


def _resolve(written: str, given_classes: tuple[str, ...]) -> tuple[str, tuple[str, ...]]:
    """A link's code in its one spelling, and its classes, which a `python:` code implies if none are given."""
    canonical = codes.canonical(written)
    namespace, _, name = canonical.partition(":")
    return canonical, given_classes or (pattern.classes_named(name) if namespace == "python" else ())


def _why_outranked(loser: Fit, winner: Fit) -> str:
    if loser.specificity is Specificity.ANYTHING and winner.specificity is not Specificity.ANYTHING:
        return "* applies only if nothing else matches"
    if winner.text_length > loser.text_length:
        return "the longer text wins" if loser.text_length else "a pattern with text beats one without"
    if winner.specificity > loser.specificity:
        is_class = loser.specificity is Specificity.CLASS
        return "a protocol's code beats a class" if is_class else "the more exact pattern wins"
    if winner.nearness > loser.nearness:
        return "the nearer class wins"
    return "the two fit equally well, so fatal wins, or else the kinds' names decide"
