"""One table of replies, played at a client with its own retries, and at that client under the shipped policy.

Whatever the client retries, holdoff retries at least as often, and each wait is at least as long, given the same random
draws. `ON_PURPOSE` has the exceptions. botocore's cases come from its own data, so they follow its releases.
"""

import contextlib
import email.utils
import functools
import gzip
import itertools
import json
import random
import time
import zlib
from pathlib import Path
from unittest import mock

import anthropic
import boto3
import botocore
import google.api_core.exceptions
import google.api_core.retry
import httpx2
import openai
import pytest
from botocore import xform_name
from botocore.awsrequest import AWSConnection
from botocore.model import ServiceModel
from botocore.retries import standard
from botocore.utils import INVALID_CREDENTIAL_ERROR_CODES

import holdoff
import holdoff.adapters.botocore
import holdoff.adapters.httpx
from holdoff import Failure
from tests.servers.aws import KEYS, aws_error, new_client, session
from tests.servers.http_server import lose_reply, reply
from tests.support import policy
from tests.systems.clients.faults import FAULTS, JSON, Target
from tests.systems.clients.http_clients import CHAT

ON_PURPOSE = {
    "bad certificate": "it stays bad",
    "no TLS at the port": "the address is wrong",
    "proxy says 407": "the proxy's password is wrong",
    "a wait of an hour": "the caller is told at once, where a client waits that long or comes back far too soon",
    "a spent account": "no wait mends it",
    "larger than the quota": "no wait mends it",
}
STATUSES = [400, 401, 403, 404, 408, 409, 413, 429, *range(500, 506), 509, 520, 525, 529, 599]


@pytest.fixture
def waits_of(clock, monkeypatch):
    """Makes a call that fails, and gives the waits between its requests. The call is given a function to note each."""
    monkeypatch.setattr(time, "sleep", clock.advance)

    def waits_of(call, seed):
        sent = []
        random.seed(seed)
        try:
            call(lambda *_, **__: sent.append(clock.now()))
        except Exception:
            if not sent:
                raise
        return [later - earlier for earlier, later in itertools.pairwise(sent)]

    state = random.getstate()
    yield waits_of
    random.setstate(state)


def assert_no_worse(name, own, ours):
    if name in ON_PURPOSE:
        assert not ours, f"holdoff retries {name} after all"
    else:
        assert len(ours) >= len(own)
        assert all(mine >= theirs - 1e-6 for mine, theirs in zip(ours, own, strict=False)), (ours, own)


@contextlib.contextmanager
def meeting(fault):
    with FAULTS[fault][0]() as target:
        yield target._replace(timeout=0.03) if fault == "time-out" else target


def shipped(name):
    return holdoff.load(env={}).policy(name)


# botocore


@functools.cache
def modelled():
    """For each error that a model marks as retryable: a service and an operation, by code, status and throttling."""
    found = {}
    for folder in sorted(filter(Path.is_dir, (Path(botocore.__file__).parent / "data").iterdir())):
        path = max(folder.glob("*/service-2.json*"))
        text = gzip.decompress(path.read_bytes()) if path.suffix == ".gz" else path.read_bytes()
        if b'"retryable"' not in text:
            continue
        model = json.loads(text)
        for operation, about in model["operations"].items():
            for name in (error["shape"] for error in about.get("errors", ())):
                if "retryable" in (shape := model["shapes"][name]) and not is_event_stream(model, operation):
                    error = shape.get("error", {})
                    status = error.get("httpStatusCode", 500 if shape.get("fault") else 400)
                    key = error.get("code", name), status, shape["retryable"].get("throttling", False)
                    found.setdefault(key, (folder.name, operation))
    return found


def is_event_stream(model, operation):
    """botocore cannot make a call whose input is one."""
    return ServiceModel(model).operation_model(operation).has_event_stream_input


def listed():
    """The codes and statuses in the standard mode's lists, and in the legacy mode's table."""
    codes = {*standard.TransientRetryableChecker._TRANSIENT_ERROR_CODES, *INVALID_CREDENTIAL_ERROR_CODES}
    for code in sorted({*codes, *standard.ThrottledRetryableChecker._THROTTLED_ERROR_CODES}):
        yield "standard", "kinesis", None, 400, code
    yield "standard", "sts", "GetCallerIdentity", 400, "IDPCommunicationError"
    table = session().get_data("_retry")
    for service, section in table["retry"].items():
        for rule in section.get("__default__", section)["policies"].values():
            when = table["definitions"].get(rule.get("$ref"), rule)["applies_when"].get("response", {})
            if "http_status_code" in when or "service_error_code" in when:
                status, code = when.get("http_status_code", 400), when.get("service_error_code", "Unheard")
                yield "legacy", service.replace("__default__", "kinesis"), None, status, code


def calling(service, operation, target, policy=None, **config):
    """A call with made-up arguments, of the operation or else of the service's first that reads something."""
    proxies = {"https": target.proxy} if target.proxy else {}
    config |= {"parameter_validation": False, "proxies": proxies, "read_timeout": target.timeout}

    def call(note):
        client = new_client(service, target.url, signature_version="v4" if service != "s3" else "s3v4", **config)
        client.meta.events.register("before-send", note)
        model = client.meta.service_model
        name = operation or next(each for each in model.operation_names if each.startswith(("List", "Get")))
        shape = model.operation_model(name).input_shape
        with contextlib.closing(holdoff.adapters.botocore.install(client, policy) if policy else client):
            getattr(client, xform_name(name))(**made_up(shape) if shape else {})

    return call


def made_up(shape):
    if shape.type_name == "structure":
        return {name: made_up(shape.members[name]) for name in shape.required_members}
    return {"string": "made-up", "blob": b"made-up", "list": [], "map": {}}.get(shape.type_name, 1)


def protocol_of(service):
    return "s3" if service == "s3" else session().get_service_model(service).resolved_protocol


@pytest.fixture
def compare_botocore(waits_of):
    def compare(name, service, operation, target, seed=0):
        own = waits_of(calling(service, operation, target), seed)
        ours = waits_of(calling(service, operation, target, shipped("aws")), seed)
        if service == "dynamodb" and len(own) == 3:
            # The standard mode gives DynamoDB a fourth attempt, all within 0.2 s. The policy's three take longer.
            assert sum(ours) > sum(own)
            own.pop()
        assert_no_worse(name, own, ours)
        return own

    return compare


def test_every_error_that_a_model_marks_as_retryable(web, compare_botocore):
    assert len(modelled()) > 40
    for seed, ((code, status, _), (service, operation)) in enumerate(modelled().items()):
        print(service, operation, status, code)
        web.answer(aws_error(protocol_of(service), status, code))
        assert compare_botocore(code, service, operation, Target(web.url), seed)


def test_with_no_model_to_ask_only_codes_that_last_in_other_services_are_fatal():
    kind = shipped("aws").classify.kind
    failures = [Failure(f"http:{status}", cause=Failure(f"service:{code}")) for code, status, _ in modelled()]
    fatal = {each.cause.code.removesuffix("Exception") for each in failures if kind(each) == "fatal"}
    lasting = """AccessDenied ConcurrentModification Conflict ConstraintViolation InvalidToken RangeNotSatisfiable
        ServiceQuotaExceeded UnprocessableEntity Validation"""
    assert fatal == {f"service:{name}" for name in lasting.split()}


def test_a_code_that_one_model_marks_is_not_retried_for_another_service(web, waits_of):
    assert ("ValidationException", 400, False) in modelled()
    web.answer(aws_error("json", 400, "ValidationException"))
    assert not waits_of(calling("dynamodb", None, Target(web.url), shipped("aws")), 0)


@pytest.mark.parametrize(("mode", "service", "operation", "status", "code"), list(listed()))
def test_every_error_that_botocore_lists(web, compare_botocore, waits_of, mode, service, operation, status, code):
    web.answer(aws_error(protocol_of(service), status, code))
    target = Target(web.url)
    own = compare_botocore(code, service, operation, target, seed=len(code))
    if mode == "standard":
        assert own
    else:  # no longer the default, so only what it retries is compared, and not how often
        assert waits_of(calling(service, operation, target, retries={"mode": mode}), 0)
        assert waits_of(calling(service, operation, target, shipped("aws")), 0)


DAMAGED = reply(200, b'{"TableNames": ["b"]}', {"x-amz-crc32": zlib.crc32(b'{"TableNames": ["a"]}')})
AWS_REPLIES = {
    **{f"a bare {status}": ("kinesis", "ListStreams", reply(status, b"")) for status in STATUSES},
    "a hint": ("kinesis", "ListStreams", aws_error("json", 500, "InternalFailure", {"x-amz-retry-after": 4000})),
    "a wait of an hour": ("kinesis", "ListStreams", aws_error("json", 429, "Busy", {"x-amz-retry-after": 3_600_000})),
    "a wrong checksum": ("dynamodb", "ListTables", DAMAGED),
    "an error in a 200": ("s3", "CompleteMultipartUpload", aws_error("s3", 200, "InternalError")),
    "throttling in a 200": ("s3", "CompleteMultipartUpload", aws_error("s3", 200, "SlowDown")),
}


@pytest.mark.parametrize("name", AWS_REPLIES)
def test_botocores_other_replies(web, compare_botocore, name):
    service, operation, answer = AWS_REPLIES[name]
    web.answer(answer)
    assert compare_botocore(name, service, operation, Target(web.url)) or name.startswith("a bare")


@pytest.mark.parametrize("fault", FAULTS)
def test_botocores_faults_of_the_network(compare_botocore, fault):
    with meeting(fault) as target:
        assert compare_botocore(fault, "kinesis", "ListStreams", target)


def test_any_other_error_of_botocores_http_client(web, compare_botocore, monkeypatch):
    monkeypatch.setattr(AWSConnection, "request", mock.Mock(side_effect=ValueError("unheard of")))
    assert compare_botocore("unheard of", "kinesis", "ListStreams", Target(web.url))


# openai and anthropic


def llm_error(status, code=None, message="no", **headers):
    error = {"type": code or "some_error", "code": code, "message": message}
    return reply(status, json.dumps({"type": "error", "error": error}).encode(), JSON | headers)


def retry_at_a_date(handler):
    now = int(time.time())
    date, later = (email.utils.formatdate(moment, usegmt=True) for moment in (now, now + 30))
    llm_error(503, **{"Date": date, "Retry-After": later})(handler)


LLM_REPLIES = {
    **{f"a {status}": llm_error(status) for status in STATUSES},
    "a proxy's page": reply(502, b"<html>Bad Gateway</html>"),
    "overload": llm_error(529, "overloaded_error"),
    "a rate limit": llm_error(429, "rate_limit_exceeded"),
    "a spent account": llm_error(429, "insufficient_quota"),
    "larger than the quota": llm_error(429, "rate_limit_exceeded", "Request too large for made-up"),
    "seconds": llm_error(429, **{"Retry-After": "50"}),
    "a fraction of seconds": llm_error(500, **{"Retry-After": "7.5"}),
    "two minutes": llm_error(429, **{"Retry-After": "120"}),
    "milliseconds": llm_error(429, **{"retry-after-ms": "20500", "Retry-After": "20"}),
    "a date": retry_at_a_date,
    "a garbled hint": llm_error(429, **{"Retry-After": "soon"}),
    "a wait of an hour": llm_error(429, **{"Retry-After": "3600"}),
    "asked to retry": llm_error(400, **{"x-should-retry": "true"}),
    "asked to retry later": llm_error(403, **{"x-should-retry": "true", "Retry-After": "9"}),
    "asked not to retry": llm_error(500, **{"x-should-retry": "false"}),
}
LLMS = {
    "openai": (openai.OpenAI, lambda client: client.chat.completions.create(**CHAT)),
    "anthropic": (anthropic.Anthropic, lambda client: client.messages.create(**CHAT, max_tokens=1)),
}


@functools.cache
def certificates():
    return httpx2.create_ssl_context()  # loading them takes longer than the rest of a test


def asking(llm, target, *, installed=False, wrapped=False, **settings):
    make, ask = LLMS[llm]

    def call(note):
        class Noting(httpx2.HTTPTransport):
            def handle_request(self, request):
                note()
                return super().handle_request(request)

        http = httpx2.Client(transport=Noting(certificates(), proxy=target.proxy))
        if installed:
            holdoff.adapters.httpx.install(http, shipped("llm"))
        with make(
            base_url=target.url, timeout=target.timeout, http_client=http, **{"api_key": "made-up"} | settings
        ) as client:
            return (holdoff.retry(shipped("llm"))(ask) if wrapped else ask)(client)

    return call


@pytest.fixture(params=LLMS)
def compare_llm(request, waits_of):
    def compare(name, target):
        own = waits_of(asking(request.param, target), 0)
        assert_no_worse(name, own, waits_of(asking(request.param, target, wrapped=True, max_retries=0), 0))
        # The client reads a success's body above the transport, so only its own retries can mend a cut one. Elsewhere
        # they are off, so that they cannot make up for any that the policy lacks.
        settings = {} if name in ("cut body", "cut chunks") else {"max_retries": 0}
        assert_no_worse(name, own, waits_of(asking(request.param, target, installed=True, **settings), 0))
        return own

    return compare


@pytest.mark.parametrize("name", LLM_REPLIES)
def test_a_models_replies(web, compare_llm, name):
    web.answer(LLM_REPLIES[name])
    own = compare_llm(name, Target(web.url))
    assert own or name.startswith("a 4") or name in ("asked not to retry", "a wait of an hour")


@pytest.mark.parametrize("fault", FAULTS)
def test_a_models_faults_of_the_network(compare_llm, fault):
    with meeting(fault) as target:
        assert compare_llm(fault, target)


# A client's own retries, left on


@pytest.mark.parametrize("llm", LLMS)
@pytest.mark.parametrize("trouble", ["a 500", "a 429", "hang-up"])
def test_a_models_own_retries_are_not_multiplied(web, waits_of, llm, trouble):
    web.answer(LLM_REPLIES.get(trouble, lose_reply))
    target = Target(web.url)
    assert len(waits_of(asking(llm, target, wrapped=True), 0)) == 2
    alone = len(waits_of(asking(llm, target, installed=True, max_retries=0), 0))
    assert len(waits_of(asking(llm, target, installed=True), 0)) == alone + 2
    with pytest.raises((openai.APIError, anthropic.APIError)) as raised:
        asking(llm, target, wrapped=True)(lambda: None)
    assert holdoff.why(raised.value).rule == "client_retries"


@pytest.mark.parametrize("llm", LLMS)
def test_an_error_that_a_model_would_not_retry_is_no_give_up(web, waits_of, llm):
    web.answer(llm_error(500), llm_error(400))
    eager = policy(holdoff.Classify(transient="http:400", fatal="gave_up:*"), retries=1)
    waits_of(holdoff.retry(eager)(asking(llm, Target(web.url))), 0)
    assert len(web.requests) == 3


@pytest.mark.parametrize(("settings", "sent"), [({}, ["Bearer 0", "Bearer 1"]), ({"max_retries": 0}, ["Bearer 0"])])
def test_anthropic_needs_a_retry_of_its_own_to_renew_a_token(web, waits_of, settings, sent):
    tokens = (anthropic.AccessToken(token=str(number), expires_at=None) for number in itertools.count())
    settings = {"api_key": None, "credentials": lambda **_: next(tokens), **settings}
    web.answer(llm_error(401), reply(200, b"{}", JSON))
    waits_of(asking("anthropic", Target(web.url), installed=True, **settings), 0)
    assert [request.headers["Authorization"] for request in web.requests] == sent


@pytest.mark.parametrize("is_installed", [False, True])
def test_boto3s_upload_is_not_multiplied(web, waits_of, tmp_path, is_installed):
    web.answer(aws_error("s3", 500, "InternalError"))
    (path := tmp_path / "file").write_text("whole")
    client = boto3.client("s3", "us-east-1", endpoint_url=web.url, **KEYS)
    if is_installed:
        holdoff.adapters.botocore.install(client, shipped("aws"))
    with pytest.raises(boto3.exceptions.S3UploadFailedError) as raised:
        holdoff.call(shipped("aws"), client.upload_file, str(path), "bucket", "key")
    assert [request.body for request in web.requests] == [b"whole"] * 3
    assert holdoff.why(raised.value).rule == "client_retries"


def test_googles_own_retries_are_not_multiplied(waits_of):
    sent = []

    @google.api_core.retry.Retry(timeout=0)
    def get():
        sent.append(1)
        raise google.api_core.exceptions.ServiceUnavailable("no")

    with pytest.raises(google.api_core.exceptions.RetryError) as raised:
        holdoff.call(shipped("http"), get)
    assert (len(sent), holdoff.why(raised.value).rule) == (1, "client_retries")
