"""Optional dependencies."""

import contextlib
from collections.abc import Iterator


@contextlib.contextmanager
def required(extra: str) -> Iterator[None]:
    """Around the imports of an extra, so that its absence gives the command that installs it."""
    try:
        yield
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(
            f"this part of holdoff needs the module {error.name!r}, from the extra holdoff[{extra}]."
            f' In a clone of holdoff, run: pip install ".[{extra}]"',
            name=error.name,
        ) from error
