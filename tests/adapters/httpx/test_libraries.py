"""The same two classes serve httpx and httpx2."""

import copy
import inspect
import pickle

import httpx as first
import httpx2 as second
import pytest
from opentelemetry.instrumentation import httpx as instrumentation
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

from holdoff.adapters.httpx import AsyncRetryTransport, RetryTransport
from tests.adapters.httpx.clients import web_policy
from tests.isolation import run_python
from tests.servers.http_server import lose_reply

ALONE = """
import sys
{prepare}
import holdoff
from holdoff.adapters.httpx import RetryTransport
import {name} as library

policy = holdoff.Policy(holdoff.Classify(transient="http:503"), holdoff.TotalLimit(1))
with library.Client(transport=RetryTransport(policy)) as client:
    assert client.get("{url}").status_code == 200
assert {{sys.modules.get("httpx"), sys.modules.get("httpx2")}} - {{None}} == {{library}}
"""


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "prepare"),
    [
        ("httpx", ""),
        ("httpx2", ""),
        ("httpx2", "sys.modules['httpx'] = None"),
        ("httpx", "import httpx2; httpx2.alias_httpx()"),
    ],
    ids=["httpx", "httpx2", "httpx is not installed", "httpx2 as httpx"],
)
def test_only_the_library_in_use_is_imported(web, name, prepare):
    web.answer(503, 200)
    run_python(ALONE.format(name=name, prepare=prepare, url=web.url))
    assert len(web.requests) == 2


def test_a_transport_is_one_of_the_librarys_even_as_a_subclass_or_a_copy(httpx):
    class Own(RetryTransport): ...

    transport = RetryTransport(web_policy(), httpx.MockTransport(print))
    for each in transport, Own(web_policy(), transport), copy.copy(transport), pickle.loads(pickle.dumps(transport)):
        assert isinstance(each, httpx.BaseTransport)
        assert isinstance(each, RetryTransport)
    assert isinstance(AsyncRetryTransport(web_policy()), httpx.AsyncBaseTransport)
    assert list(inspect.signature(RetryTransport).parameters)[:2] == ["policy", "transport"]


def test_one_transport_with_no_sender_serves_clients_of_both(web, clock):
    transport = RetryTransport(web_policy())
    for library in first, second:
        web.answer(503, 200)
        with library.Client(transport=transport) as client:
            assert type(client.get(web.url).raise_for_status()) is library.Response


def test_a_sender_of_the_other_library_is_refused_by_name(web):
    client = second.Client(transport=RetryTransport(web_policy(), first.HTTPTransport(verify=False)))
    with pytest.raises(TypeError, match=r"such as httpx2\.HTTPTransport"):
        client.get(web.url)


@pytest.mark.parametrize("settings", [{}, {"auth": ("me", "word")}], ids=["bare", "signed"])
def test_opentelemetrys_instrumentation_sees_each_attempt(httpx, send, web, clock, settings):
    provider, spans = TracerProvider(), InMemorySpanExporter()
    provider.add_span_processor(SimpleSpanProcessor(spans))
    instrumentor = getattr(instrumentation, f"{httpx.__name__.upper()}ClientInstrumentor")()
    instrumentor.instrument(tracer_provider=provider)
    web.answer(503, lose_reply, 200)
    try:
        assert send(web_policy(), settings=settings).text == "body"
    finally:
        instrumentor.uninstrument()
    parents = [[parent.split("-")[2] for parent in seen.headers.get_all("traceparent")] for seen in web.requests]
    assert parents == [[f"{span.context.span_id:016x}"] for span in spans.get_finished_spans()]
    assert len(parents) == 3
