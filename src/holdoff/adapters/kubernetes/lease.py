"""Lets one replica work at a time, so that they do not race each other's creates. No count depends on it.

kubernetes_asyncio's own election is not used: it ends on a network error, never gives a lease up, and leaves its
work running when it is cancelled.
"""

import asyncio
import contextlib
import math
import os
import secrets
import socket
from collections.abc import Callable, Coroutine
from datetime import UTC, datetime
from typing import Any

from holdoff import telemetry
from holdoff.adapters.kubernetes.api import Api, ApiError, Json, collection
from holdoff.core.masking import described

_RELEASE_SECONDS = 2
_LONGEST_PERIOD = 2  # seconds between tries, so that a lease that is given up is soon taken


class Lease:
    def __init__(self, api: Api, namespace: str, name: str, duration: float) -> None:
        self._api, self._path, self._name = api, collection("coordination.k8s.io/v1", "leases", namespace), name
        self._duration, self._period = duration, min(duration / 7, _LONGEST_PERIOD)
        self._identity = f"{socket.gethostname()}_{os.getpid()}_{secrets.token_hex(4)}"
        self._seen: tuple[Json, float] = {}, 0.0  # by this replica's clock, since two clocks may disagree

    async def lead(self, work: Callable[[], Coroutine[Any, Any, None]]) -> None:
        """Run `work` whenever this replica holds the lease, until cancelled."""
        try:
            while True:
                while not await self._try_to_hold():
                    await asyncio.sleep(self._period)
                telemetry.logger.info("%s leads, with the lease %s", self._identity, self._name)
                await self._while_held(work)
                telemetry.logger.warning("%s has lost the lease %s, and stands by", self._identity, self._name)
        finally:
            with contextlib.suppress(Exception):  # it then runs out by itself
                async with asyncio.timeout(_RELEASE_SECONDS):
                    await self._give_up()

    async def _while_held(self, work: Callable[[], Coroutine[Any, Any, None]]) -> None:
        tasks = asyncio.create_task(work()), asyncio.create_task(self._keep_renewing())
        try:
            done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        finally:
            for task in tasks:
                task.cancel()
            await asyncio.wait(tasks)
        for task in done:
            task.result()

    async def _keep_renewing(self) -> None:
        """Returns once another replica holds the lease, or soon may."""
        loop, margin = asyncio.get_running_loop(), self._duration * 2 / 3
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(margin) as limit:
                while self._seen[0].get("holderIdentity") in (self._identity, None):
                    await asyncio.sleep(self._period)
                    began = loop.time()
                    if await self._try_to_hold():
                        limit.reschedule(began + margin)

    async def _try_to_hold(self) -> bool:
        try:
            async with asyncio.timeout(self._duration):
                return await self._hold()
        except Exception as error:
            if not (isinstance(error, ApiError) and error.failure.code == "http:409"):  # another was quicker
                telemetry.logger.warning("could not take or renew the lease %s: %s", self._name, described(error))
            return False

    async def _hold(self) -> bool:
        lease = await self._api.get(self._path, self._name)
        spec, now = (lease or {}).get("spec", {}), asyncio.get_running_loop().time()
        if spec != self._seen[0]:
            self._seen = spec, now
        holder = spec.get("holderIdentity")
        if holder and holder != self._identity and now < self._seen[1] + spec.get("leaseDurationSeconds", 0):
            return False
        at = datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%S.%fZ")
        spec = spec | {"holderIdentity": self._identity, "leaseDurationSeconds": math.ceil(self._duration)}
        spec |= {"renewTime": at} if holder == self._identity else {"renewTime": at, "acquireTime": at}
        if lease is None:
            await self._api.request("POST", self._path, {"metadata": {"name": self._name}, "spec": spec})
        else:
            await self._api.request("PUT", f"{self._path}/{self._name}", lease | {"spec": spec})
        self._seen = spec, now
        return True

    async def _give_up(self) -> None:
        lease = await self._api.get(self._path, self._name)
        if lease and lease["spec"].pop("holderIdentity", None) == self._identity:
            await self._api.request("PUT", f"{self._path}/{self._name}", lease)
