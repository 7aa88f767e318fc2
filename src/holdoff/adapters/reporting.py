"""The `changes()` of a store whose driver blocks: a thread finds the changes, and an event loop yields them."""

import asyncio
import threading
from collections.abc import AsyncGenerator, Callable

__all__: list[str] = []

Report = Callable[[str | Exception | None], None]  # an error ends the feed


async def from_thread(follow: Callable[[Report, threading.Event], None]) -> AsyncGenerator[str | None, None]:
    """Yield what `follow(report, closed)` reports, and raise what it raises. `closed` is set when nobody reads on."""
    loop, closed, woken = asyncio.get_running_loop(), threading.Event(), asyncio.Event()
    unread: dict[str | Exception | None, None] = {}  # each key once, so a slow reader costs bounded memory
    lock = threading.Lock()

    def report(item: str | Exception | None) -> None:
        with lock:
            is_first, unread[item] = not unread, None
        try:
            if is_first:
                loop.call_soon_threadsafe(woken.set)
        except RuntimeError:  # the loop has closed
            closed.set()

    def work() -> None:
        try:
            follow(report, closed)
        except Exception as error:
            report(error)

    try:
        threading.Thread(target=work, name="holdoff-changes", daemon=True).start()
        while True:
            await woken.wait()
            woken.clear()
            with lock:
                batch = list(unread)
                unread.clear()
            for item in batch:
                if isinstance(item, Exception):
                    raise item
                yield item
    finally:
        closed.set()
