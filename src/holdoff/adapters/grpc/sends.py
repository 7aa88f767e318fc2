"""The sends of a hedged attempt, as sync and aio make and judge them. Nothing here waits."""

import time
from collections.abc import Callable
from typing import Any

from holdoff import marks
from holdoff.adapters.grpc.rpc import ALREADY_PASSED, PREVIOUS_ATTEMPTS, Rpc
from holdoff.core.failure import Failure
from holdoff.readers.exceptions import read_for


class Sends:
    def __init__(self, rpc: Rpc, invoke: Callable[..., Any]) -> None:
        self._rpc, self._invoke = rpc, invoke
        self._first: tuple[Any, dict[str, Any]] | None = None  # its request and arguments
        self._began = time.monotonic()

    def send(self, number: int) -> Any:
        """Make the first send, or a copy of it with the same request and deadline."""
        if self._first is None:
            return self._rpc.send(self._note)
        request, arguments = self._first
        if (timeout := arguments["timeout"]) is not None:
            timeout = max(0.0, timeout - (time.monotonic() - self._began)) or ALREADY_PASSED
        metadata = [pair for pair in arguments["metadata"] or () if pair[0] != PREVIOUS_ATTEMPTS]
        metadata.append((PREVIOUS_ATTEMPTS, str(self._rpc.run.number - 1 + number)))
        return self._invoke(request, **arguments | {"timeout": timeout, "metadata": tuple(metadata)})

    def failure_of(self, error: BaseException | None) -> Failure | None:
        run = self._rpc.run
        return (
            read_for(self._rpc.explained(error), run.policy, marks.since(run.last_mark))
            if isinstance(error, Exception)
            else None
        )

    def _note(self, request: Any, **arguments: Any) -> Any:
        self._first, self._began = (request, arguments), time.monotonic()
        return self._invoke(request, **arguments)
