"""One entry of a `classify` table, and how closely it fits one link of a failure."""

import builtins
import enum
import inspect
import re
from collections.abc import Callable
from typing import Any, NamedTuple

import attrs

from holdoff.core import codes, values

Predicate = Callable[[Any], object]
PatternLike = str | type[BaseException] | enum.Enum | Predicate

# Names that the standard library has made aliases, so that no class bears them.
_ALIASES = {
    "asyncio.timeouterror": "builtins.TimeoutError",
    "concurrent.futures.timeouterror": "builtins.TimeoutError",
    "socket.timeout": "builtins.TimeoutError",
    "socket.error": "builtins.OSError",
    "ioerror": "builtins.OSError",
}
_CATCH_ALLS = ("*", "baseexception", "exception", "oserror")
# Many services give these codes. A class is one client's own name for its error, so it says more.
_GENERAL = ("grpc", "http", "network")


class Specificity(enum.IntEnum):
    """How narrowly a pattern picks its codes. The higher wins."""

    ANYTHING = 0  # *
    ANY_CLASS = 1  # python:*
    CLASS = 2  # python:OSError
    NAMESPACE = 3  # http:*
    STATUS_CLASS = 4  # http:5xx, sqlstate:08xxx
    CODE = 5  # http:503


class Precedence(enum.IntEnum):
    """What a pattern names, where a link has a service's code or a class beside its status. The higher wins."""

    REST = 0
    OWN_CLASS = 1
    OWN_CODE = 2


class Names(NamedTuple):
    """All that a pattern can name of one link."""

    code: str
    classes: tuple[str, ...] = ()
    service: str = ""  # the name of the `service:` code under it
    is_also_plain: bool = False  # a reader gave it the code, and it is matched as a plain Python error too


class Fit(NamedTuple):
    """How closely a pattern fits a link. The first field that differs decides, and the higher wins."""

    precedence: Precedence
    text_length: int
    specificity: Specificity
    nearness: tuple[int, ...] = ()  # of a class: the nearer base, then one given as a class, then the longer name


@attrs.frozen
class Pattern:
    """`namespace:name ~ text`. The pattern `*` has the namespace `*`. Letter case never matters."""

    namespace: str
    name: str = attrs.field(eq=values.fold)
    text: str = attrs.field(default="", eq=str.casefold)
    # A class given in Python is that class alone, not every class that has its name.
    exact_class: str = ""

    def __str__(self) -> str:
        code = "*" if self.namespace == "*" else f"{self.namespace}:{self.name}"
        return f"{code} ~ {self.text}" if self.text else code

    @property
    def specificity(self) -> Specificity:
        if self.namespace == "*":
            return Specificity.ANYTHING
        if self.namespace == "python":
            return Specificity.ANY_CLASS if self.name == "*" else Specificity.CLASS
        if self.name == "*":
            return Specificity.NAMESPACE
        is_class = values.fold(self.name) == _status_class(self.namespace, self.name)
        return Specificity.STATUS_CLASS if is_class else Specificity.CODE

    @property
    def is_catch_all(self) -> bool:
        """Whether it names Python errors so broadly that any code says more."""
        return self.namespace == "python" and self.name.lower().removeprefix("builtins.") in _CATCH_ALLS

    def fit(self, link: Names) -> Fit | None:
        """How closely it fits a link, or None. Whether the text occurs is not checked."""
        if self.specificity is Specificity.CLASS:
            return self._fit_class(link)
        namespace, _, name = link.code.partition(":")
        if link.service and self.namespace == "service":
            namespace, name = "service", link.service
        elif link.is_also_plain and self.namespace == "python":
            namespace = "python"
        covering = ("*", values.fold(name), _status_class(namespace, name))
        if self.namespace != namespace or values.fold(self.name) not in covering:
            return None
        is_own = (link.service or link.is_also_plain) and namespace not in _GENERAL and self.name != "*"
        return Fit(Precedence.OWN_CODE if is_own else Precedence.REST, len(self.text), self.specificity)

    def _fit_class(self, link: Names) -> Fit | None:
        precedence = Precedence.OWN_CLASS if link.is_also_plain and not self.is_catch_all else Precedence.REST
        for distance, dotted in enumerate(link.classes):
            if self.names_class(dotted):
                nearness = -distance, bool(self.exact_class), len(self.name)
                return Fit(precedence, len(self.text), self.specificity, nearness)
        return None

    def names_class(self, dotted: str) -> bool:
        if self.exact_class:
            return dotted == self.exact_class
        package, _, bare = self.name.lower().rpartition(".")
        module, _, class_name = dotted.lower().rpartition(".")
        # People know `requests.exceptions.Timeout` as `requests.Timeout`, and `_queue.Empty` as `queue.Empty`.
        return bare == class_name and (not package or f"{module.lstrip('_')}.".startswith(f"{package.lstrip('_')}."))


def _status_class(namespace: str, name: str) -> str | None:
    """The name that covers this one and its like: `5xx` for `503`."""
    if namespace == "sqlstate":
        return f"{name[:2].lower()}xxx"
    return f"{name[:1]}xx" if namespace == "http" else None


def parse(given: PatternLike) -> Pattern | Predicate:
    """Turn text, an exception class or a status enum into a `Pattern`. A predicate stays as it is."""
    if isinstance(given, Pattern):
        return given
    if isinstance(given, enum.Enum):
        namespace = {"HTTPStatus": "http", "codes": "http", "Signals": "signal"}.get(type(given).__name__, "grpc")
        return Pattern(*codes.parse(f"{namespace}:{given.value if namespace == 'http' else given.name}"))
    if isinstance(given, type):
        if not issubclass(given, BaseException):
            raise ValueError(f"{given.__name__} is not an exception class")
        return Pattern("python", class_code(given), exact_class=class_names(given)[0])
    if isinstance(given, str):
        return _parse_text(given)
    if inspect.iscoroutinefunction(given):
        raise ValueError("a predicate cannot be async; use a plain function")
    if callable(given):
        return given
    hint = f"; did you mean 'http:{given}'?" if given in range(100, 600) else ""
    raise ValueError(f"{values.shown(given)} is not a pattern like 'UNAVAILABLE' or 'http:5xx'{hint}")


def _parse_text(given: str) -> Pattern:
    code, tilde, text = (part.strip() for part in given.partition("~"))
    if tilde and not text:
        raise ValueError(f"{values.shown(given)} has no text after '~'")
    if code == "*":
        return Pattern("*", "*", text)
    namespace, name = codes.parse(code)
    codes.refuse_misspelt(namespace, name)
    if "," in name:
        raise ValueError(f"{values.shown(given)} is several patterns; write them as a list")
    if name != "*" and ("*" in name or (namespace == "python" and not re.fullmatch(r"\w+(\.\w+)*", name))):
        raise ValueError(f"{values.shown(given)} can never match; write a whole name, or '{namespace}:*'")
    if namespace == "python":
        name = _ALIASES.get(name.lower(), name)
    return Pattern(namespace, name, text)


def class_code(cls: type) -> str:
    """The name that a class has in a `python:` code."""
    return cls.__name__ if cls.__module__ == "builtins" else f"{cls.__module__}.{cls.__name__}"


def class_names(cls: type) -> tuple[str, ...]:
    """The dotted names of a class and its bases, nearest first."""
    return tuple(f"{base.__module__}.{base.__qualname__}" for base in cls.__mro__[:-1])


def classes_named(name: str) -> tuple[str, ...]:
    """The classes of a `python:` failure that came as text. Only a built-in's bases can be known."""
    for cls in vars(builtins).values():
        if isinstance(cls, type) and issubclass(cls, BaseException) and cls.__name__.lower() == name.lower():
            return class_names(cls)
    return name, "builtins.Exception", "builtins.BaseException"
