"""The contenders. Each makes one process's client: `await client(server)` is a call, with its retries."""

import asyncio
import functools
import itertools
import types

import botocore.exceptions
import botocore.hooks
import botocore.model
import httpx
import stamina
import tenacity
from botocore.retries import standard

import holdoff
from holdoff.adapters.httpx import AsyncRetryTransport

_OK = httpx.Response(200)
_serials = itertools.count()


def own_function():
    """A function that shares no code or name with another, so that it has the budget of a process of its own."""

    async def send(server):
        return await server()

    name = f"send_{next(_serials)}"
    return types.FunctionType(send.__code__.replace(co_name=name, co_qualname=name), globals())


def short_form(**settings):
    return holdoff.retry(on=httpx.HTTPError, **settings)(own_function())


def http_policy(*, retries=None, backoff=None, **settings):
    """The shipped policy, loaded afresh, with settings as the short form takes them."""
    if retries is not None:
        settings |= {"total": retries, "backoff": {"initial": backoff}}
    return holdoff.load({"policy": {"mine": {"extends": "http", **settings}}}, env={}).policy("mine")


def under_http(**settings):
    return holdoff.retry(http_policy(**settings))(own_function())


def through_transport(**settings):
    """Each server is a host of its own."""
    hosts, servers = {}, {}

    async def answer(request):
        await servers[request.url.host]()
        return httpx.Response(200)

    transport = AsyncRetryTransport(http_policy(**settings), httpx.MockTransport(answer))

    async def call(server):
        host = hosts.setdefault(server, f"host-{next(_serials)}.test")
        servers[host] = server
        await transport.handle_async_request(httpx.Request("GET", f"http://{host}/"))

    return call


def with_tenacity():
    """Its own default is to retry for ever with no wait, so this is five attempts with jitter."""
    return tenacity.retry(
        retry=tenacity.retry_if_exception_type(httpx.HTTPError),
        stop=tenacity.stop_after_attempt(5),
        wait=tenacity.wait_random_exponential(),
        reraise=True,
    )(own_function())


def with_stamina():
    return stamina.retry(on=httpx.HTTPError)(own_function())


def with_botocore():
    """Its standard mode's handler and quota decide. Its loop blocks, so this one emits the same two events."""
    events = botocore.hooks.HierarchicalEmitter()
    service = types.SimpleNamespace(service_id=botocore.model.ServiceId("service"))
    standard.register_retry_handler(
        types.SimpleNamespace(meta=types.SimpleNamespace(events=events, service_model=service))
    )
    operation = types.SimpleNamespace(
        name="Get", error_shapes=[], service_model=types.SimpleNamespace(service_name="service")
    )

    async def call(server):
        context, attempts = {}, 0
        while True:
            attempts += 1
            try:
                value = await server()
            except httpx.HTTPError as error:
                refused = isinstance(error, httpx.HTTPStatusError)
                _, wait = events.emit_until_response(
                    "needs-retry.service.Get",
                    response=(error.response, {}) if refused else None,
                    caught_exception=None if refused else botocore.exceptions.ReadTimeoutError(endpoint_url=""),
                    attempts=attempts,
                    operation=operation,
                    request_dict={"context": context},
                )
                if wait is None:
                    raise
            else:
                events.emit("after-call.service.Get", context=context, http_response=_OK)
                return value
            await asyncio.sleep(wait)

    return call


DEFAULTS = {"on=": short_form, "http": under_http, "transport": through_transport}
PLAIN = {f"{name} plain": functools.partial(make, budget=False) for name, make in DEFAULTS.items()}
PEERS = {"no retries": own_function, "tenacity": with_tenacity, "stamina": with_stamina, "botocore": with_botocore}
CONTENDERS = DEFAULTS | PLAIN | PEERS
