"""One call as its caller sees it, over all of its attempts. Sync and aio share this; nothing here waits."""

import contextlib
import copy
import time
from collections.abc import Callable
from typing import Any

import attrs
import grpc

from holdoff import clock
from holdoff.core import outcome
from holdoff.core.failure import FailureError
from holdoff.core.policy import PolicySource
from holdoff.drivers.run import Options, Run
from holdoff.drivers.watchdog import AttemptTimeout, timed_out

MakeError = Callable[[grpc.StatusCode, str], Exception]

CANCELLED_DETAILS = "Locally cancelled by application!"  # grpcio's own words
# A stream that fails at once reports empty headers just before its status. So empty ones are believed only when
# no status has followed for this long.
EMPTY_HEADERS_SECONDS = 0.25

_PREVIOUS_ATTEMPTS = "grpc-previous-rpc-attempts"
_LONGEST_TIMEOUT = 1e9  # gRPC's clock overflows, and then fails the call at once
_ALREADY_PASSED = -1.0  # gRPC rounds 0 up, and sends the request
_OWN_STATUS = {"breaker": grpc.StatusCode.UNAVAILABLE, "timeout": grpc.StatusCode.DEADLINE_EXCEEDED}


class Rpc:
    """`arguments` are those of the stub method. Its `timeout` is for all attempts together."""

    committed = False  # the caller has seen some of an attempt's answer, so no other may follow

    def __init__(
        self, source: PolicySource, hooks: Options, method: str, request: Any, arguments: dict[str, Any], streams: bool
    ) -> None:
        options = attrs.evolve(hooks, veto=lambda _: "committed" if self.committed else None, subject=method)
        timeout = arguments.pop("timeout", None)
        self.run = Run(source, options, method, within=timeout)
        self._deadline: float | None = None if timeout is None else clock.current.now() + timeout
        self._request, self._arguments, self._streams = request, arguments, streams
        self._metadata = tuple(arguments.pop("metadata", None) or ())
        self._expiry: tuple[str, float] | None = None  # the policy's time-out, if that is this attempt's deadline
        self._sent_at = 0.0

    def keep_request(self) -> None:
        """For a call that returns before it ends, whose caller may go on to change the request."""
        with contextlib.suppress(TypeError, copy.Error):
            self._request = copy.deepcopy(self._request)

    def time_remaining(self) -> float | None:
        return None if self._deadline is None else max(0.0, self._deadline - clock.current.now())

    def send(self, invoke: Callable[..., Any]) -> Any:
        """Start the attempt that the run has begun. gRPC enforces its time-out, so the server knows of it too."""
        run, metadata = self.run, self._metadata
        timeout, patience = run.timeout, None if self._streams else run.policy.progress_timeout
        self._expiry = ("attempt", timeout) if timeout and timeout == run.policy.attempt_timeout else None
        if patience and (timeout is None or patience < timeout):
            timeout, self._expiry = patience, ("progress", patience)
        if run.number > 1:
            metadata += ((_PREVIOUS_ATTEMPTS, str(run.number - 1)),)
        self._sent_at = time.monotonic()
        if timeout is not None:
            timeout = min(timeout, _LONGEST_TIMEOUT) or _ALREADY_PASSED
        return invoke(self._request, timeout=timeout, metadata=metadata or None, **self._arguments)

    def raised(self, error: Exception) -> None:
        if self._expiry and status_of(error) is grpc.StatusCode.DEADLINE_EXCEEDED:
            what, limit = self._expiry
            if time.monotonic() - self._sent_at > 0.9 * limit:  # any sooner, and it is the server's own answer
                cause, error = error, AttemptTimeout(timed_out(what, limit))
                error.__cause__ = cause
        self.run.raised(error)

    def stalled(self) -> Exception:
        """The error of a stream that gave no message within `progress_timeout`."""
        return AttemptTimeout(timed_out("progress", self.run.policy.progress_timeout))

    def result(self, make_error: MakeError) -> Any:
        """As `Run.result`, except that holdoff's own failures become the `RpcError` that callers catch."""
        try:
            return self.run.result()
        except FailureError as own:
            if (status := _OWN_STATUS.get(own.failure.code.partition(":")[0])) is None:
                raise
            error = own.__cause__ if isinstance(own.__cause__, grpc.RpcError) else make_error(status, str(own.failure))
        outcome.mark(error, self.run.policy.name, self.run.state.decision)
        raise error

    def close(self) -> None:
        self._request = None
        self.run.close()


def status_of(error: BaseException | None) -> grpc.StatusCode | None:
    code = getattr(error, "code", None) if isinstance(error, grpc.RpcError) else None
    return code() if code else None
