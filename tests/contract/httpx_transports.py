"""The httpx transports."""

import contextlib

import httpx

from holdoff.adapters.httpx import AsyncRetryTransport, RetryTransport
from tests.contract.differences import ERRORS
from tests.contract.drivers import Blocking, Driver


@contextlib.contextmanager
def as_read_error():
    try:
        yield
    except ConnectionError:
        raise httpx.ReadError("cut") from None


class Httpx(Driver):
    name, errors, group = "httpx_async", ERRORS["httpx"], "service.test"

    async def open(self, stack):
        transport = AsyncRetryTransport(self.policy, httpx.MockTransport(self._handle), **self.hooks)
        self.client = await stack.enter_async_context(httpx.AsyncClient(transport=transport))

    async def stop(self):
        await self.client.aclose()

    async def call(self):
        return (await self.client.get(f"http://{self.group}/")).text

    async def _handle(self, request):
        with as_read_error():
            return httpx.Response(200, text=await self.attempt())


class HttpxSync(Blocking):
    name, errors, group = "httpx_sync", Httpx.errors, Httpx.group

    async def open(self, stack):
        transport = RetryTransport(self.policy, httpx.MockTransport(self._handle), **self.hooks)
        self.client = stack.enter_context(httpx.Client(transport=transport))

    async def stop(self):
        self.client.close()

    def call(self):
        return self.client.get(f"http://{self.group}/").text

    def _handle(self, request):
        with as_read_error():
            return httpx.Response(200, text=self.attempt())


HTTPX = [HttpxSync, Httpx]
