"""The pytest plugin, which pytest finds by itself once holdoff is installed."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

import pytest

if TYPE_CHECKING:
    from holdoff.testing import VirtualClock


@pytest.fixture
def holdoff_clock() -> Iterator["VirtualClock"]:
    """Makes every wait of holdoff instant, and records its length in `.waits`."""
    from holdoff.testing import VirtualClock

    with VirtualClock() as clock:
        yield clock
