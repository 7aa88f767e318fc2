"""Long output, in constant memory."""

from collections.abc import Sequence

from holdoff.core.masking import printable

_BATCH = 1000


class Lines:
    """Prints lines in batches, since a terminal or an unbuffered pipe would cost a system call for each."""

    def __init__(self) -> None:
        self._held: list[str] = []

    def add(self, line: str) -> None:
        self._held.append(line)
        if len(self._held) >= _BATCH:
            self.flush()

    def flush(self) -> None:
        held, self._held = self._held, []
        if held:
            print("\n".join(held))


class Table:
    """Prints rows in batches, of which the first sets the columns' widths. A table with no rows prints nothing."""

    def __init__(self, *heading: str) -> None:
        self._heading, self._form = heading, ""
        self._held: list[Sequence[str]] = []

    def add(self, *cells: str) -> None:
        self._held.append(cells if "".join(cells).isprintable() else list(map(printable, cells)))
        if len(self._held) >= _BATCH:
            self.flush()

    def flush(self) -> None:
        rows, self._held = self._held, []
        if rows and not self._form:
            rows.insert(0, self._heading)
            widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
            self._form = "  ".join([*(f"{{:<{width}}}" for width in widths[:-1]), "{}"])
        if rows:
            print("\n".join(self._form.format(*cells).rstrip(" ") for cells in rows))
