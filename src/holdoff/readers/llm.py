"""Errors of the openai and anthropic clients."""

from typing import Any

from holdoff.core.failure import Failure
from holdoff.readers.http import answer, message_of
from holdoff.readers.plain import first_of, service_code


def read_api_error(error: Any) -> Failure | None:
    # OpenAI's `code` is finer than its `type`, but some servers that speak its protocol put the status there.
    code = getattr(error, "code", None)
    name = code if service_code(code) else getattr(error, "type", None)
    response: Any = getattr(error, "response", None)
    status = first_of(response, "status_code")
    if isinstance(status, int) and status >= 400:
        return answer(status, message_of(response, error.message), response.headers, name)
    return service_code(name, str(error.message))  # an error event, in a stream that began with a 200
