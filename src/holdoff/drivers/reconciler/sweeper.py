"""Stops the attempts that have no record. Their keys were deleted, or lost with a backup, while nobody watched."""

import asyncio
from collections.abc import Container

from holdoff import telemetry
from holdoff.core.state import StateError
from holdoff.drivers.reconciler.incarnations import Incarnations
from holdoff.drivers.reconciler.ports import KeyAttempts, only_our_own_cancels

_EVERY, _AFTER_AN_ERROR = 3600.0, 30.0


class Sweeper:
    """For one `Reconciler.run`."""

    def __init__(self, incarnations: Incarnations, poll: float) -> None:
        self._incarnations, self._poll = incarnations, poll
        self.found: list[KeyAttempts] = []
        self.has_swept = asyncio.Event()
        self._has_failed = False

    async def start(self) -> None:
        """List the attempts. Only a store that must not be used is an error."""
        try:
            await self._survey()
        except StateError:
            raise
        except Exception as error:
            self._note(error)

    async def run(self, given: Container[str], unfinished: Container[str]) -> None:
        """Sweep now and each hour. Keys that are `given` or `unfinished` are left to their own reconciles."""
        strays = [found for found in self.found if found.key not in given]
        while self._incarnations.can_sweep:
            while strays := [found for found in strays if not await self._is_cleared(found)]:
                await asyncio.sleep(self._poll)
            self.has_swept.set()
            self.found, wait, self._has_failed = [], _AFTER_AN_ERROR if self._has_failed else _EVERY, False
            await asyncio.sleep(wait)
            try:
                await self._survey()
            except Exception as error:
                self._note(error)
            strays = [found for found in self.found if found.key not in unfinished]
        self.has_swept.set()

    async def _survey(self) -> None:
        if self._incarnations.can_sweep:
            with only_our_own_cancels():
                self.found = await self._incarnations.survey()

    async def _is_cleared(self, found: KeyAttempts) -> bool:
        try:
            with only_our_own_cancels():
                return await self._incarnations.clear_away(found)
        except StateError:  # the record is damaged or the store replaced, so the attempt may be wanted
            return True
        except Exception as error:
            self._note(error)
            return True

    def _note(self, error: Exception) -> None:
        if not self._has_failed:
            telemetry.logger.warning("could not look for attempts that have no record: %s", error)
        self._has_failed = True
