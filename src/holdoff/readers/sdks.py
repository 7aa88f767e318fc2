"""Errors of SDKs, which carry an HTTP answer and often the service's own code."""

from collections.abc import Mapping
from typing import Any

import attrs

from holdoff.core import network, pattern
from holdoff.core.failure import MAX_CAUSES, Failure, Origin, as_read
from holdoff.readers.error_json import code_in, error_in
from holdoff.readers.grpc import read_rpc_error
from holdoff.readers.http import answer, body_of, message_of
from holdoff.readers.plain import cause_of, code_of, first_of, service_code, text_of


def read_carried_response(error: BaseException) -> Failure | None:
    """For a client that has no reader: a 4xx or 5xx status, with headers. A `status` alone could mean many things."""
    try:
        for response in (first_of(error, "response", "resp", "meta"), error):
            status, headers = first_of(response, "status_code", "status", "http_status"), _headers_of(response)
            if isinstance(status, int) and 400 <= status < 600 and headers is not None:
                body = body_of(response) or first_of(error, "body", "http_body", "content")
                message = text_of(error) if response is error else message_of(response, body)
                return answer(status, message, headers, body=body)
    except Exception:
        pass  # a guess about a stranger's object, so there is nothing to report
    return None


def _headers_of(response: Any) -> Any:
    headers = response if isinstance(response, Mapping) and not hasattr(response, "headers") else None  # httplib2
    headers = getattr(response, "headers", headers)
    return headers if hasattr(headers, "items") else None


def read_google_error(error: Any) -> Failure | None:
    if (over_grpc := read_rpc_error(error.response)) is not None:
        return attrs.evolve(over_grpc, cause=service_code(error.reason))
    if not isinstance(error.code, int) or error.code < 400:
        return None
    body = {"error": {"details": error.details, "errors": error.errors}}  # the response may not have kept it
    return answer(error.code, str(error.message), getattr(error.response, "headers", None), error.reason, body)


def read_kubernetes_error(error: Any) -> Failure | None:
    if not isinstance(error.status, int) or error.status < 400:
        return read_hidden_fault(error, error.__context__)  # a fault of TLS has the status 0
    message = message_of(error, error_in(error.body).get("message") or error.body)
    return answer(error.status, message, error.headers, body=error.body)


def read_llm_error(error: Any) -> Failure | None:
    """For openai and anthropic, and for litellm, which raises openai's classes with a response that it has made up."""
    response: Any = getattr(error, "response", None)
    if getattr(error, "litellm_response_headers", None) and (real := first_of(_handled(error), "response")) is not None:
        response = real
    status, headers = first_of(response, "status_code"), first_of(response, "headers")
    said = error_in(body_of(response)) or error_in(error.body) or error_in({"error": error.body})  # openai unwraps it
    is_unanswered = status in (None, 500) and not (said or headers)
    if is_unanswered and (fault := read_hidden_fault(error, _handled(error))):
        return fault
    if isinstance(status, int) and status >= 400:
        return answer(status, message_of(response, error.message), headers, body={"error": said})
    # An error in a stream has no status, so its type stands behind a finer code that a policy may not know.
    code, sort, message = code_in(said), said.get("type"), str(error.message)
    return service_code(code, message, None if sort == code else service_code(sort, message))


def _handled(error: BaseException) -> BaseException | None:
    """The error of another package that a client was handling when it raised this one with no cause."""
    package, link = type(error).__module__.partition(".")[0], error
    for _ in range(MAX_CAUSES):
        if cause_of(link) is not None or link.__context__ is None:
            return None
        link = link.__context__
        if type(link).__module__.partition(".")[0] != package:
            return link
    return None


def read_hidden_fault(error: BaseException, hidden: object) -> Failure | None:
    """The network's fault, for a client that raises an error of its own and does not name `hidden` as the cause."""
    links: list[BaseException] = []
    while isinstance(hidden, BaseException) and hidden is not error and len(links) < MAX_CAUSES:
        links.append(hidden)
        hidden = cause_of(hidden)
    chain = None
    for link in reversed(links):
        chain = as_read(code_of(type(link)), text_of(link), Origin(pattern.class_names(type(link))), chain)
    fault = chain and network.fault_in(chain)
    return as_read(fault.failure.code, text_of(error)) if fault else None
