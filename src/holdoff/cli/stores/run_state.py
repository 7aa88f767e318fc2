"""The `--state` file of `holdoff run`, as a store of one key that can only be read."""

from collections.abc import AsyncIterator
from typing import NoReturn

from holdoff.cli.state_file import KEY, read_state
from holdoff.drivers.reconciler.ports import Stored


class RunState:
    def __init__(self, path: str) -> None:
        self._path = path

    async def records(self) -> AsyncIterator[tuple[str, Stored | None]]:
        yield KEY, await self.load(KEY)

    async def load(self, key: str) -> Stored | None:
        return Stored(read_state(self._path).to_json(), "") if key == KEY else None

    async def paused_until(self) -> None:
        return None

    async def _refuse(self, *arguments: object, **options: object) -> NoReturn:
        raise ValueError(f"{self._path} is the state of a `holdoff run`, and only that changes it; see its --revive")

    save = pause = resume = delete_unchanged = _refuse
