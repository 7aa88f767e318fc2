"""Values as a reader would write them."""

import textwrap
from collections.abc import Iterable

from holdoff.core import values
from holdoff.core.masking import printable

WIDTH = 100


def number(value: float) -> str:
    return f"{value:.12g}"


def duration(seconds: float) -> str:
    """Seconds as text, exactly, where `values.spell` would round."""
    spelt = values.spell(seconds)
    return spelt if values.duration(spelt) == seconds else f"{number(seconds)}s"


def rate(per_second: float) -> str:
    for unit, seconds in (("s", 1), ("min", 60), ("h", 3600), ("d", 86400)):
        if (amount := number(per_second * seconds)).isdigit():
            return f"{amount}/{unit}"
    return f"{number(per_second)}/s"


def percent(share: float) -> str:
    return f"{number(share * 100)}%"


def counted(amount: float, one: str, many: str = "") -> str:
    figure = f"{amount:,}" if isinstance(amount, int) else f"{amount:,.12g}"
    return f"{figure} {one if amount == 1 else many or one + 's'}"


def listing(items: Iterable[str]) -> str:
    *first, last = items
    return f"{', '.join(first)} and {last}" if first else last


def wrap(text: str) -> list[str]:
    """The text as the lines of an indented paragraph."""
    return textwrap.TextWrapper(WIDTH, "  ", "    ", break_long_words=False, break_on_hyphens=False).wrap(
        printable(text)
    )
