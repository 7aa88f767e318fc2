"""The running event loop: asyncio's, or Trio's behind the same few methods. A program imports only the one it uses."""

import sys
from typing import Any


def running() -> tuple[Any, Any]:
    """The loop and its current task, or None for each. Either library can run inside the other, so the task tells."""
    asyncio = sys.modules.get("asyncio")
    loop = asyncio and asyncio._get_running_loop()
    task = asyncio.current_task(loop) if asyncio and loop else None
    if task is None and (task := _trio_task()) is not None:
        from holdoff.trio_loop import current_loop

        loop = current_loop()
    return loop, task


def current() -> Any:
    if (loop := running()[0]) is None:
        raise RuntimeError("no running event loop: holdoff waits on asyncio or Trio")
    return loop


def on_trio() -> bool:
    return "trio" in sys.modules and getattr(running()[0], "is_trio", False)


def library() -> Any:
    """The module `trio` or `asyncio`, for the names that they share."""
    return sys.modules["trio"] if on_trio() else sys.modules.get("asyncio") or __import__("asyncio")


def need_asyncio(user: str, instead: str) -> None:
    if on_trio():
        raise RuntimeError(f"{user} needs asyncio, but this is Trio; {instead}")


def _trio_task() -> object:
    try:
        return sys.modules["trio"].lowlevel.current_task() if "trio" in sys.modules else None
    except (AttributeError, RuntimeError):  # another thread is still importing it, or it is not running
        return None
