import asyncio
import importlib

import pytest

from holdoff.adapters.httpx import AsyncRetryTransport, RetryTransport
from tests.adapters.httpx.clients import assert_none_in_use, inner_settings


@pytest.fixture(params=["httpx", "httpx2"])
def httpx(request):
    return importlib.import_module(request.param)


@pytest.fixture(params=["sync", "async"])
def style(request):
    return request.param


@pytest.fixture
def send(httpx, style, web):
    """Makes one request. `settings` are the retrying transport's, and `proxy` is for the one that sends."""

    def send(policy, method="GET", url=web.url, settings=None, proxy=None, **request):
        async def send_async():
            inner = httpx.AsyncHTTPTransport(proxy=proxy, **inner_settings(httpx))
            async with httpx.AsyncClient(transport=AsyncRetryTransport(policy, inner, **settings or {})) as client:
                try:
                    return await client.request(method, url, **{"timeout": 30} | request)
                finally:
                    assert_none_in_use(inner)

        if style == "async":
            return asyncio.run(send_async())
        inner = httpx.HTTPTransport(proxy=proxy, **inner_settings(httpx))
        with httpx.Client(transport=RetryTransport(policy, inner, **settings or {})) as client:
            try:
                return client.request(method, url, **{"timeout": 30} | request)
            finally:
                assert_none_in_use(inner)

    return send
