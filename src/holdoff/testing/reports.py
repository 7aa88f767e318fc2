"""Listens to the `changes()` of a store or a launcher, for the conformance checks."""

import asyncio
import contextlib
import time
from collections.abc import Awaitable, Callable
from typing import Self

from holdoff.core import values
from holdoff.drivers.reconciler.ports import changes_of


def require(holds: object, promise: str, *got: object) -> None:
    if not holds:  # not `assert`, which -O removes
        raise AssertionError(f"broken promise: {promise}" + "".join(f"; got {values.shown(each)}" for each in got))


class Reports:
    """What a store or launcher has reported. If it has no `changes()`, `exist` is false and nothing listens."""

    def __init__(self, port: object, timeout: float) -> None:
        self._changes, self._timeout = changes_of(port), timeout
        self.exist = self._changes is not None
        self._heard: list[object] = []
        self._listening: asyncio.Task[None] | None = None

    async def __aenter__(self) -> Self:
        if self.exist:
            self._listening = asyncio.create_task(self._listen())
            try:
                await self._until(lambda: self._heard, "changes() yields None once it is listening")
                require(self._heard[0] is None, "the first thing that changes() yields is None", self._heard[0])
            except BaseException:
                await self.__aexit__()
                raise
            self.forget()
        return self

    async def __aexit__(self, *error: object) -> None:
        if self._listening is not None:
            self._listening.cancel()
            await asyncio.gather(self._listening, return_exceptions=True)

    def forget(self) -> None:
        self._heard.clear()

    async def expect(self, key: str, promise: str) -> None:
        """Wait for a report of the key. None counts too, since it stands for any key."""
        await self._until(lambda: key in self._heard or None in self._heard, promise)
        self.forget()

    async def settle(self, new_key: Callable[[], Awaitable[str]]) -> None:
        """Wait for a later change, so that no report of an earlier one is taken for the next."""
        await self.expect(await new_key(), "a new key is reported")

    async def _listen(self) -> None:
        assert self._changes is not None
        async with contextlib.aclosing(self._changes()) as changes:
            async for key in changes:
                require(key is None or isinstance(key, str), "changes() yields only keys and None", key)
                self._heard.append(key)
        require(False, "changes() goes on until it is closed")

    async def _until(self, holds: Callable[[], object], promise: str) -> None:
        assert self._listening is not None
        give_up_at = time.monotonic() + self._timeout  # real time: a virtual clock would outrun a server or a thread
        while not (holds() or self._listening.done()) and time.monotonic() < give_up_at:
            await asyncio.sleep(0.005)
        if self._listening.done():
            self._listening.result()
        require(holds(), f"{promise}, within {values.spell(self._timeout)}")
