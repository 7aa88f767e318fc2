"""Rule and gate types from other packages, found by their entry points."""

from collections.abc import Iterable
from typing import TYPE_CHECKING, Generic, TypeVar

import attrs

from holdoff.config.entries import ConfigEntry
from holdoff.core import values
from holdoff.core.masking import described
from holdoff.core.rule import Rule
from holdoff.gates.protocol import Gate

if TYPE_CHECKING:
    from importlib.metadata import EntryPoint

T = TypeVar("T")


@attrs.frozen
class Group(Generic[T]):
    """One group of entry points. A package is imported only when one of its types is named."""

    what: str
    base: type[T]

    def installed(self) -> "dict[str, EntryPoint]":
        """The entry points, by folded name."""
        from importlib.metadata import entry_points  # slow to import, and most files name no plug-in

        return {values.fold(point.name): point for point in entry_points(group=f"holdoff.{self.what}s")}

    def load(self, written: str, entry: ConfigEntry, built_in: Iterable[str] = (), advice: str = "") -> type[T]:
        """The class of a type that `entry` names. The error for an unknown one offers `built_in`, and adds `advice`."""
        name, installed = values.fold(written), self.installed()
        if (point := installed.get(name)) is None:
            entry.refuse(values.unknown(f"{self.what} type", written, {*built_in, *installed}) + advice)
        try:
            cls = point.load()
        except Exception as error:
            entry.refuse(f"the {self.what} type {name!r} failed to load from {point.value}: {described(error)}")
        if not (isinstance(cls, type) and issubclass(cls, self.base)):
            base = f"holdoff.{self.base.__name__}"
            entry.refuse(f"the {self.what} type {name!r} is {point.value}, which is not a subclass of {base}")
        return cls


RULES, GATES = Group("rule", Rule), Group("gate", Gate)
