"""The error of a client that has no reader, if it plainly carries an HTTP response."""

from collections.abc import Mapping
from typing import Any

from holdoff.core.failure import Failure
from holdoff.readers.http import answer, message_of
from holdoff.readers.plain import first_of, text_of


def read_carried_response(error: BaseException) -> Failure | None:
    """`http:STATUS` if the error carries a 4xx or 5xx status and headers. A `status` alone could mean many things."""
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
