"""Errors of SDKs, which carry an HTTP answer and often the service's own code."""

import json
import re
from collections.abc import Mapping
from typing import Any

import attrs

from holdoff.core import network, pattern
from holdoff.core.failure import MAX_CAUSES, Failure, Origin, as_read
from holdoff.readers.grpc import read_rpc_error
from holdoff.readers.http import answer, message_of
from holdoff.readers.plain import cause_of, code_of, first_of, service_code, text_of


def read_google_error(error: Any) -> Failure | None:
    if (over_grpc := read_rpc_error(error.response)) is not None:
        return attrs.evolve(over_grpc, cause=service_code(_google_reason(error)))
    if not isinstance(error.code, int) or error.code < 400:
        return None
    failure = answer(error.code, str(error.message), getattr(error.response, "headers", None), _google_reason(error))
    if failure.retry_after is None:
        for detail in error.details:  # a RetryInfo, as JSON
            if isinstance(detail, dict) and re.fullmatch(r"[0-9]{1,12}(\.[0-9]+)?s", str(detail.get("retryDelay"))):
                return attrs.evolve(failure, retry_after=float(detail["retryDelay"][:-1]))
    return failure


def _google_reason(error: Any) -> object:
    """The service's own code: from an ErrorInfo, or else from the list that older APIs such as Storage give."""
    listed = (each.get("reason") for each in error.errors if isinstance(each, dict))
    return getattr(error, "reason", None) or next(listed, None)


def read_kubernetes_error(error: Any) -> Failure | None:
    if not isinstance(error.status, int) or error.status < 400:
        return read_hidden_fault(error, error.__context__)  # a fault of TLS has the status 0
    said = _status_object(error.body)
    failure = answer(
        error.status, message_of(error, said.get("message") or error.body), error.headers, said.get("reason")
    )
    wait = details.get("retryAfterSeconds") if isinstance(details := said.get("details"), dict) else None
    if failure.retry_after is None and type(wait) is int and 0 < wait < 2**31:
        return attrs.evolve(failure, retry_after=wait)
    return failure


def _status_object(body: Any) -> dict[str, Any]:
    """The `Status` object in a body. Empty if the answer came from a proxy, or from a watch."""
    try:
        said = json.loads(body)
    except (TypeError, ValueError, RecursionError):
        return {}
    return said if isinstance(said, dict) else {}


def read_llm_error(error: Any) -> Failure | None:
    """For the openai and anthropic clients."""
    # OpenAI's `code` is finer than its `type`, but some servers that speak its protocol put the status there.
    code = getattr(error, "code", None)
    name = code if service_code(code) else getattr(error, "type", None)
    response: Any = getattr(error, "response", None)
    status = first_of(response, "status_code")
    if isinstance(status, int) and status >= 400:
        return answer(status, message_of(response, error.message), response.headers, name)
    return service_code(name, str(error.message))  # an error event, in a stream that began with a 200


def read_carried_response(error: BaseException) -> Failure | None:
    """For a client that has no reader: a 4xx or 5xx status, with headers. A `status` alone could mean many things."""
    try:
        for response in (first_of(error, "response", "resp"), error):
            status, headers = first_of(response, "status_code", "status"), _headers_of(response)
            if isinstance(status, int) and 400 <= status < 600 and headers is not None:
                return answer(status, text_of(error) if response is error else message_of(response), headers)
    except Exception:
        pass  # a guess about a stranger's object, so there is nothing to report
    return None


def _headers_of(response: Any) -> Any:
    headers = response if isinstance(response, Mapping) and not hasattr(response, "headers") else None  # httplib2
    headers = getattr(response, "headers", headers)
    return headers if hasattr(headers, "items") else None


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
