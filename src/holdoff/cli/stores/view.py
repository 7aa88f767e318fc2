"""A store as a person sees it: every key, and keys by the names that people type."""

from collections.abc import AsyncIterator
from typing import Any

from holdoff.core import values
from holdoff.core.state import State, StateError
from holdoff.drivers.reconciler.ports import Store, Stored

Record = State | StateError
Listed = tuple[str, Record, str | None]  # a key, its record, and why its controller says that it is stuck


class NoSuchKey(LookupError):
    def __init__(self, typed: str, store: str) -> None:
        super().__init__(f"there is no key {values.shown(typed)} in {store}")


class View:
    """The view of a store that has `records()`, and whose keys people type exactly as they are stored."""

    def __init__(self, store: Any) -> None:
        self.store: Store = store
        self._records = getattr(store, "records", None)

    async def records(self) -> AsyncIterator[Listed]:
        assert self._records is not None
        async for key, stored in self._records():
            yield key, read(stored), None

    async def find(self, typed: str) -> Listed:
        if (stored := await self.store.load(typed)) is None:
            raise NoSuchKey(typed, "the store")
        return typed, read(stored), None

    def short(self, key: str) -> str:
        """The key as a person would type it."""
        return key


def read(stored: Stored) -> Record:
    try:
        return stored.state
    except StateError as error:
        return error
