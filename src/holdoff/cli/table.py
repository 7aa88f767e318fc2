"""Columns on a terminal."""

from collections.abc import Sequence

from holdoff.core.masking import printable

_MEASURED = 1000  # rows, which set the widths. The rest are printed as they come, so memory stays constant.


class Table:
    def __init__(self, *heading: str) -> None:
        self._held: list[Sequence[str]] = [heading]
        self._form = ""

    def add(self, *cells: str) -> None:
        if self._form:
            self._print(cells)
            return
        self._held.append(list(map(printable, cells)))
        if len(self._held) > _MEASURED:
            self.flush()

    def flush(self) -> None:
        """A table with no rows prints nothing."""
        if len(self._held) > 1:
            widths = [max(map(len, column)) for column in zip(*self._held, strict=True)]
            self._form = "  ".join([*(f"{{:<{width}}}" for width in widths[:-1]), "{}"])
            for cells in self._held:
                self._print(cells)
            self._held = []

    def _print(self, cells: Sequence[str]) -> None:
        print(printable(self._form.format(*cells).rstrip(" ")))
