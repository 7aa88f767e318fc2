"""What a policy calls a failure. Readers state facts; only this table judges them."""

from collections.abc import Iterable, Mapping

import attrs

from holdoff.core import codes, pattern, values
from holdoff.core.failure import Failure
from holdoff.core.pattern import Pattern, PatternLike, Predicate

Patterns = PatternLike | Iterable[PatternLike]

SUCCESS = ("success", "success_on_retry")
ENDING = ("fatal", *SUCCESS)
RETRIED = ("transient", "throttled", "system", "preempted", "user")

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
_INTERRUPT = Match("fatal", reason="cancellation and exits are never retried")


@attrs.frozen
class _Code:
    """All that follows from a link's code and classes, before its message is read."""

    namespace: str
    is_interrupt: bool
    with_text: tuple[tuple[str, Match], ...]  # best first
    without_text: Match | None


@attrs.frozen(init=False)
class Classify:
    """Sorts failures into kinds. What no pattern names is `fatal`.

    A pattern is text (`UNAVAILABLE`, `http:5xx`, `INTERNAL ~ already exists`), an exception class, a status
    enum, or a predicate, which is given the exception. `custom` maps kinds of your own to their patterns.
    """

    _patterns: Mapping[Pattern, str] = attrs.field(hash=False)
    _predicates: tuple[tuple[Predicate, str], ...]
    _retried: frozenset[str]  # built-in and custom, whether or not they have a pattern
    _codes: dict[tuple[str, tuple[str, ...]], _Code] = attrs.field(factory=dict, eq=False, repr=False)

    def __init__(
        self,
        *,
        success: Patterns = (),
        success_on_retry: Patterns = (),
        fatal: Patterns = (),
        transient: Patterns = (),
        throttled: Patterns = (),
        system: Patterns = (),
        preempted: Patterns = (),
        user: Patterns = (),
        custom: Mapping[str, Patterns] | None = None,
    ) -> None:
        given = (fatal, success, success_on_retry, transient, throttled, system, preempted, user)
        table = dict(zip(ENDING + RETRIED, given, strict=True))
        for kind, patterns in (custom or {}).items():
            kind = values.fold(values.named("custom", values.name)(kind))
            if kind in table:
                raise values.SettingError("custom", f"there is already a kind called {kind!r}")
            table[kind] = patterns
        kind_of: dict[Pattern, str] = {}
        predicates = []
        for kind, patterns in table.items():
            for parsed in map(values.named(kind, pattern.parse), values.listed(patterns)):
                if not isinstance(parsed, Pattern):
                    predicates.append((parsed, kind))
                elif kind_of.setdefault(parsed, kind) != kind:
                    raise values.SettingError(kind, f"'{parsed}' is also listed under {kind_of[parsed]}")
        self.__attrs_init__(kind_of, tuple(predicates), frozenset(table).difference(ENDING))

    def kind(self, failure: Failure) -> str:
        """The kind that this table gives a failure."""
        origin = failure._origin
        # Most failures are one link whose code alone decides.
        if failure.cause is None and not self._predicates and not (origin and origin.leaves):
            code = self._codes.get((failure.code, origin.classes if origin else ()))
            if code is not None and code.without_text is not None and not (code.with_text or code.is_interrupt):
                return code.without_text.kind
        return self._match(failure)[0].kind

    def _match(self, failure: Failure, wrapped: bool = False) -> tuple[Match, Failure]:
        """The deciding match, and the link that it was made on."""
        by_class = None  # stands unless something deeper is fatal
        link: Failure | None = failure
        while link is not None:
            origin = link._origin
            key = link.code, origin.classes if origin else ()
            code = self._codes.get(key) or self._learn(*key)
            if code.is_interrupt and link is failure:
                return _INTERRUPT, link
            match = code.without_text
            if code.with_text or self._predicates:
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
        error = link._origin.error if link._origin else link
        for predicate, kind in self._predicates if code.namespace != "gave_up" else ():
            try:
                if predicate(error):
                    return Match(kind, predicate)
            except AttributeError:
                continue  # it was written for another sort of error
        message = link.message.casefold()
        return next((match for text, match in code.with_text if text in message), None)

    def _match_group(self, leaves: tuple[Failure, ...]) -> tuple[Match, Failure]:
        found = [self._match(leaf, wrapped=True) for leaf in leaves]
        if ending := [pair for pair in found if pair[0].kind in ENDING]:
            match, leaf = max(ending, key=lambda pair: not pair[0].is_fallback)
            return attrs.evolve(match, kind="fatal", reason="a group is retried only if every leaf is"), leaf
        return min(found, key=lambda pair: (_BLAME_ORDER.get(pair[0].kind, 0), pair[0].kind))

    def _match_anything(self, failure: Failure, last: Failure | None) -> tuple[Match, Failure]:
        stars = [(star, kind) for star, kind in self._patterns.items() if star.namespace == "*"]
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
        canonical = codes.canonical(written)
        namespace, _, name = canonical.partition(":")
        classes = given_classes or (pattern.classes_named(name) if namespace == "python" else ())
        fitting = [
            (fit, kind == "fatal", kind, candidate)
            for candidate, kind in self._patterns.items()
            if (fit := candidate.fit(namespace, name, classes))
        ]
        fitting.sort(key=lambda row: row[:3], reverse=True)
        plain = next((Match(kind, found) for *_, kind, found in fitting if not found.text), None)
        code = _Code(
            namespace,
            is_interrupt=not _NEVER_RETRIED.isdisjoint(classes),
            with_text=tuple((found.text.casefold(), Match(kind, found)) for *_, kind, found in fitting if found.text),
            without_text=plain or (_OWN if canonical.lower() in codes.OWN else None),
        )
        if len(self._codes) >= _CACHE_SIZE:
            self._codes.clear()
        self._codes[written, given_classes] = code
        return code

    def _reachable(self) -> frozenset[str]:
        """The retried kinds that a failure can be given."""
        return self._retried & {"transient", *self._patterns.values(), *(kind for _, kind in self._predicates)}
