"""What the core offers but cannot do, having no reader and no clock. `holdoff/__init__.py` fills it in."""

from collections.abc import Callable
from typing import Any

decide: Callable[..., Any]
