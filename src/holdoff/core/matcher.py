"""Which pattern of a `Classify` decides a failure, and so what kind the failure is.

1. On one link, the pattern with the best `Fit` wins.
2. Along the chain, the first link that matches decides. A match by class yields to a deeper fatal one.
3. If that gave only a catch-all, or nothing, the chain's fault of the network decides. A fatal one counts as deeper.
4. Otherwise `*` decides, or the failure is fatal.
"""

import itertools
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import attrs

from holdoff.core import codes, network, pattern
from holdoff.core.failure import Failure, origin_of
from holdoff.core.pattern import Fit, Names, Pattern, Precedence, Predicate, Specificity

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

    @property
    def is_by_class(self) -> bool:
        return isinstance(self.pattern, Pattern) and self.pattern.namespace == "python"


_UNNAMED = Match("fatal", reason="no pattern matches", is_fallback=True)
_OWN = Match("transient", reason="holdoff's own codes are transient unless a pattern names them")
INTERRUPT = Match("fatal", reason="cancellation and exits are never retried")


class _Code(NamedTuple):
    """All that follows from a link's code and classes, before its message is read."""

    namespace: str
    is_interrupt: bool
    is_last: bool  # it is a server's answer, so the causes under it are not matched
    with_text: tuple[tuple[Pattern, Match], ...]  # best first
    without_text: Match | None


@attrs.frozen
class Matcher:
    """The parsed patterns of a `Classify`, each with its kind."""

    patterns: Mapping[Pattern, str] = attrs.field(hash=False)
    predicates: tuple[tuple[Predicate, str], ...]
    retried: frozenset[str]  # built-in and custom kinds, whether or not they have a pattern
    _codes: dict[Names, _Code] = attrs.field(factory=dict, init=False, eq=False, repr=False)
    _kinds: dict[tuple[object, str], str] = attrs.field(factory=dict, init=False, eq=False, repr=False)
    _sees_network: bool = attrs.field(init=False, eq=False, repr=False)

    @_sees_network.default
    def _names_network_or_proxy(self) -> bool:
        return any(each.namespace in ("network", "http") for each in self.patterns)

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
        if failure.cause is not None or self.predicates or (origin and not origin.is_shared):
            return False
        if self._sees_network and network.reads_message(failure):
            return False
        code = self._code(failure)
        stars = (each for each in self.patterns if each.namespace == "*")
        return not code.with_text and (code.without_text is not None or not any(star.text for star in stars))

    def match(self, failure: Failure, wrapped: bool = False) -> tuple[Match, Failure]:
        """The deciding match, and the link that it was made on."""
        found = self._match_chain(failure, wrapped)
        match, link = found
        is_open = match.is_by_class or match.is_fallback
        if not (is_open and self._sees_network and (fault := network.fault_in(failure))):
            return found
        code = self._code(fault.failure)
        by_fault = _with_text_in(fault.failure, code) or code.without_text
        if by_fault is None or by_fault.kind in SUCCESS:
            return found
        is_vague = match.is_fallback or (isinstance(match.pattern, Pattern) and match.pattern.is_catch_all)
        is_deeper_fatal = by_fault.kind == "fatal" != match.kind and link is not fault.told_by
        return (by_fault, fault.failure) if is_vague or is_deeper_fatal else found

    def _match_chain(self, failure: Failure, wrapped: bool) -> tuple[Match, Failure]:
        by_class = None  # stands unless something deeper is fatal
        link: Failure | None = failure
        while link is not None:
            origin = origin_of(link)
            code = self._code(link)
            if code.is_interrupt and link is failure:
                return INTERRUPT, link
            match = code.without_text
            if code.with_text or self.predicates:
                match = self._match_predicates(link, code) or _with_text_in(link, code) or match
            if origin and origin.leaves and not (match and match.kind == "fatal"):
                found = self._match_group(origin.leaves)
                return by_class if by_class and (found[0].kind != "fatal" or found[0].is_fallback) else found
            if match and not (link.code in codes.NARROWED and self._yields_to_cause(match, link)):
                if wrapped and match.kind in SUCCESS:
                    match = Match("fatal", match.pattern, "a success below the outermost link is fatal")
                if match.kind == "fatal":
                    return match, link
                by_class = by_class or (match, link)
                if not match.is_by_class:
                    break
            if code.is_last:
                break
            wrapped = wrapped or code.namespace != "gave_up"
            link = (_service_under(link) or link).cause
        return by_class or self._match_anything(failure, link)

    def _yields_to_cause(self, match: Match, link: Failure) -> bool:
        """Whether only `pod:*` matches a narrowed code, while the broader one under it is named."""
        if link.cause is None or not (isinstance(match.pattern, Pattern) and str(match.pattern) == "pod:*"):
            return False
        code = self._code(link.cause)
        named = _with_text_in(link.cause, code) or code.without_text
        return named is not None and isinstance(named.pattern, Pattern) and named.pattern.name != "*"

    def _match_predicates(self, link: Failure, code: _Code) -> Match | None:
        error = origin.error if (origin := origin_of(link)) else link
        for predicate, kind in self.predicates if code.namespace != "gave_up" else ():
            try:
                if predicate(error):
                    return Match(kind, predicate)
            except AttributeError:
                continue  # it was written for another sort of error
        return None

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
                if star.text.casefold() in _text_for(star, link):
                    return Match(
                        "fatal" if kind in SUCCESS and link is not failure else kind, star, is_fallback=True
                    ), link
                if link is last:
                    break
        return _UNNAMED, failure

    def _code(self, link: Failure) -> _Code:
        written = _names_of(link)
        return self._codes.get(written) or self._learn(written)

    def _learn(self, written: Names) -> _Code:
        names = _resolve(written)
        namespace = names.code.partition(":")[0]
        ranked = [(found, Match(kind, found)) for found, kind, _ in self._rank(names)]
        with_text = list(itertools.takewhile(lambda row: row[0].text, ranked))
        plain = ranked[len(with_text)][1] if len(with_text) < len(ranked) else None
        code = _Code(
            namespace,
            is_interrupt=not _NEVER_RETRIED.isdisjoint(names.classes),
            is_last=namespace in ("grpc", "http") and not names.is_also_plain,
            with_text=tuple(with_text),
            without_text=plain or (_OWN if names.code.lower() in codes.OWN else None),
        )
        if len(self._codes) >= _CACHE_SIZE:
            self._codes.clear()
        self._codes[written] = code
        return code

    def _rank(self, link: Names) -> list[tuple[Pattern, str, Fit]]:
        """The patterns that fit a link, with their kinds, best first. The first whose text occurs wins."""
        fitting = [(found, kind, fit) for found, kind in self.patterns.items() if (fit := found.fit(link))]
        return sorted(fitting, key=lambda row: (row[2], row[1] == "fatal", row[1]), reverse=True)

    def passed_over(self, match: Match, link: Failure) -> Iterator[tuple[Pattern, str, str]]:
        """For an answer of `match`: each other pattern that fits the link's code, its kind, and why it lost."""
        fits = {found: fit for found, _, fit in self._rank(_resolve(_names_of(link)))}
        stars = (each for each in self.patterns if each.namespace == "*")
        fits |= {star: Fit(Precedence.REST, len(star.text), star.specificity) for star in stars}
        for found, kind in self.patterns.items():
            if found not in fits or found == match.pattern:
                continue
            if found.text.casefold() not in _text_for(found, link):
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
    return named.specificity is Specificity.CLASS and any(map(named.names_class, _NEVER_RETRIED))


def _service_under(link: Failure) -> Failure | None:
    """The service's own code for a status. The two are matched as one link."""
    cause = link.cause
    is_pair = cause is not None and cause.code.startswith("service:") and link.code.startswith(("grpc:", "http:"))
    return cause if is_pair else None


def _names_of(link: Failure) -> Names:
    origin, service = origin_of(link), _service_under(link)
    name = service.code.removeprefix("service:") if service else ""
    return Names(link.code, origin.classes, name, origin.text is not None) if origin else Names(link.code, (), name)


def _resolve(written: Names) -> Names:
    """With the code in its one spelling, and with the classes that a `python:` code implies if none are given."""
    canonical = codes.canonical(written.code)
    namespace, _, name = canonical.partition(":")
    classes = written.classes or (pattern.classes_named(name) if namespace == "python" else ())
    return written._replace(code=canonical, classes=classes)


def _with_text_in(link: Failure, code: _Code) -> Match | None:
    return next((match for found, match in code.with_text if found.text.casefold() in _text_for(found, link)), None)


def _text_for(found: Pattern, link: Failure) -> str:
    """Where a pattern's text is looked for: a class goes with the exception's own text, and a code with its message."""
    origin = origin_of(link)
    if origin is None or origin.text is None or found.namespace not in ("python", "*"):
        return link.message.casefold()
    return (origin.text if found.namespace == "python" else f"{origin.text}\n{link.message}").casefold()


def _why_outranked(loser: Fit, winner: Fit) -> str:
    if loser.specificity is Specificity.ANYTHING and winner.specificity is not Specificity.ANYTHING:
        return "* applies only if nothing else matches"
    if winner.precedence > loser.precedence:
        return "a service's own code comes first" if winner.precedence is Precedence.OWN_CODE else "the class wins"
    if winner.text_length > loser.text_length:
        return "the longer text wins" if loser.text_length else "a pattern with text beats one without"
    if winner.specificity > loser.specificity:
        is_class = loser.specificity is Specificity.CLASS
        return "a protocol's code beats a class" if is_class else "the more exact pattern wins"
    if winner.nearness > loser.nearness:
        return "the nearer class wins"
    return "the two fit equally well, so fatal wins, or else the kinds' names decide"
