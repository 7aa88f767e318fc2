"""The optional `changes()` of a store or a launcher, kept going for as long as a `run` lasts."""

import asyncio
import contextlib
import inspect
from collections.abc import AsyncGenerator, Awaitable, Callable

from holdoff import telemetry
from holdoff.drivers.reconciler.ports import key_text, only_our_own_cancels

_FIRST_WAIT, _LONGEST_WAIT = 0.1, 30.0


def changes_of(port: object) -> Callable[[], AsyncGenerator[str | None, None]] | None:
    changes = getattr(port, "changes", None)
    return changes if inspect.isasyncgenfunction(changes) else None


class Feed:
    """`is_live` while every change is sure to be reported."""

    def __init__(self, role: str, port: object) -> None:
        self._role, self._changes, self.is_live = role, changes_of(port), False

    async def follow(self, on_key: Callable[[str], None], on_any: Callable[[], Awaitable[None]]) -> None:
        """For ever. `on_any` is called when a change may have been missed: as the feed starts, and as it breaks."""
        wait = _FIRST_WAIT
        while self._changes is not None:
            try:
                with only_our_own_cancels():
                    async with contextlib.aclosing(self._changes()) as changes:
                        async for key in changes:
                            if key is None:
                                self.is_live = True
                                await on_any()
                            else:
                                wait = _FIRST_WAIT
                                on_key(key_text(key))
            except Exception as error:
                telemetry.logger.warning("the %s's changes broke off, so keys are polled: %s", self._role, error)
            if self.is_live:
                self.is_live = False
                with contextlib.suppress(Exception):  # the next start calls it again
                    await on_any()
            await asyncio.sleep(wait)
            wait = min(2 * wait, _LONGEST_WAIT)
