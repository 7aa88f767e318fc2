"""One call as its caller sees it, over all of its attempts. Sync and aio share this; nothing here waits."""

import copy
import math
import time
from collections.abc import Callable
from typing import Any

import grpc

from holdoff import clock
from holdoff.core.failure import Failure, FailureError
from holdoff.core.policy import PolicySource
from holdoff.drivers import scope
from holdoff.drivers.run import Options, Run
from holdoff.engine.race import is_hedged
from holdoff.engine.timeouts import Limit, Timeout, next_timeout
from holdoff.gates.stop import Stop

MakeError = Callable[[grpc.StatusCode, str], Exception]

CANCELLED_DETAILS = "Locally cancelled by application!"  # grpcio's own words
# A stream that fails at once reports empty headers just before its status. So empty ones are believed only when
# no status has followed for this long.
EMPTY_HEADERS_SECONDS = 0.25

_PREVIOUS_ATTEMPTS = "grpc-previous-rpc-attempts"
_LONGEST_TIMEOUT = 1e9  # gRPC's clock overflows, and then fails the call at once
_ALREADY_PASSED = -1.0  # gRPC rounds 0 up, and sends the request


class Rpc:
    """One call, and its `Run`. `arguments` are those of the stub method. Its `timeout` is for all attempts together."""

    headers: Any = None  # of a stream, once the server has sent them
    has_message = False  # of a stream
    _expiry: Timeout | None = None  # holdoff's own time-out, if that is this attempt's deadline
    _sent_at = 0.0
    _raced_since: float | None = None  # when the attempt began, if it is hedged

    def __init__(
        self, source: PolicySource, hooks: Options, method: str, request: Any, arguments: dict[str, Any], streams: bool
    ) -> None:
        self.run = run = Run(source, hooks, method, method)
        self._request, self._arguments, self.streams = request, arguments, streams
        self._metadata = tuple(arguments.pop("metadata", None) or ())
        self.hedges = "hedge" in run.policy.gates
        run.send_nothing_late(scope.outer())
        if (timeout := arguments.pop("timeout", None)) is not None:
            run.limit_to(Limit(clock.current.now() + timeout, float(timeout), "deadline"))

    def end_with(self, stop: Stop) -> None:
        """Raise the stop's error, and make no retry, once it is set."""
        run = self.run
        run.options, run.stop = run.options._replace(stop=stop), stop.or_else(run.stop)

    def starts_race(self) -> bool:
        """Whether the attempt that has just begun is hedged."""
        self._raced_since = time.monotonic() if is_hedged(self.run) else None
        return self._raced_since is not None

    def keep_request(self) -> None:
        """Copy the request, for a call that returns before it ends, whose caller may go on to change it."""
        try:
            self._request = self._request if type(self._request) is bytes else copy.deepcopy(self._request)
        except (TypeError, copy.Error):
            return

    def time_remaining(self) -> float | None:
        return self.run.limit and self.run.limit.left(clock.current.now())

    def send(self, invoke: Callable[..., Any]) -> Any:
        """Start the attempt that the run has begun. gRPC enforces its time-out, so the server knows of it too."""
        run, metadata = self.run, self._metadata
        timeout, self._expiry = run.timeout, None
        if timeout and run.limit and run.limit.rule == scope.WITHIN and run.latest_start == run.limit.end:
            self._expiry, self._sent_at = Timeout(timeout, "attempt"), time.monotonic()
        if run.policy.attempt_timeout or run.policy.progress_timeout:
            own = next_timeout(run.policy, progressed=self.streams)  # a stream's reader watches for its progress
            if own.seconds <= (own.seconds if timeout is None else timeout) < math.inf:
                timeout, self._expiry, self._sent_at = own.seconds, own, time.monotonic()
        if run.number > 1:
            metadata += ((_PREVIOUS_ATTEMPTS, str(run.number - 1)),)
        if timeout is not None:
            timeout = min(timeout, _LONGEST_TIMEOUT) or _ALREADY_PASSED
        run.scope.enter()  # for the retries that an interceptor makes
        try:
            return invoke(self._request, timeout=timeout, metadata=metadata or None, **self._arguments)
        finally:
            run.scope.leave()

    def raised(self, error: Exception) -> None:
        if self.is_committed(error):
            self.run.veto = lambda _: "committed"
        self.run.raised(self.explained(error))

    def is_committed(self, error: Exception) -> bool:
        """Whether the server had taken up the send that failed, so that no other may follow, as in gRFC A6."""
        if self.has_message or self.run.policy.resend == "any":
            return self.has_message
        # grpcio reports empty headers if none came, so an error's prove something only if they hold metadata.
        return self.headers is not None or bool(_ask(error, "initial_metadata"))

    def explained(self, error: Exception) -> Exception:
        """The error, or the policy's time-out if that is its cause."""
        expiry, took = self._expiry, time.monotonic() - self._sent_at
        # Any sooner, and it is the server's own answer.
        if expiry and took > 0.9 * expiry.seconds and status_of(error) is grpc.StatusCode.DEADLINE_EXCEEDED:
            return expiry.error(error)
        return error

    def patience(self) -> float | None:
        """What is left of `progress_timeout` for a stream's first message."""
        if (seconds := self.run.policy.progress_timeout) is None or self._raced_since is None:
            return seconds
        return max(0.0, seconds - (time.monotonic() - self._raced_since))

    def stalled(self) -> Exception:
        """The error of a stream that gave no message within `progress_timeout`."""
        return Timeout(self.run.policy.progress_timeout or 0.0, "progress").error()

    def result(self, make_error: MakeError) -> Any:
        """As `Run.result`, except that holdoff's own failures become the `RpcError` that callers catch."""
        try:
            return self.run.result()
        except FailureError as own:
            is_late = own.failure.code.startswith("timeout:")
            if self.run.number and not is_late:
                raise
            status = grpc.StatusCode.DEADLINE_EXCEEDED if is_late else grpc.StatusCode.UNAVAILABLE  # a gate refused it
            error = own.__cause__ if isinstance(own.__cause__, grpc.RpcError) else make_error(status, str(own.failure))
        assert self.run.decision is not None
        scope.gave_up_raising(error, self.run.policy.name, self.run.decision)
        raise error

    def close(self) -> None:
        self._request = None
        self.run.close()


class Sends:
    """Makes and judges the sends of a hedged attempt."""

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
            timeout = max(0.0, timeout - (time.monotonic() - self._began)) or _ALREADY_PASSED
        metadata = [pair for pair in arguments["metadata"] or () if pair[0] != _PREVIOUS_ATTEMPTS]
        metadata.append((_PREVIOUS_ATTEMPTS, str(self._rpc.run.number - 1 + number)))
        return self._invoke(request, **arguments | {"timeout": timeout, "metadata": tuple(metadata)})

    def failure_of(self, error: BaseException | None) -> Failure | None:
        """None if the send decides the race: it has an answer, or the server had taken it up before it failed."""
        rpc = self._rpc
        if not isinstance(error, Exception) or rpc.is_committed(error):
            return None
        return rpc.run.read_error(rpc.explained(error))

    def _note(self, request: Any, **arguments: Any) -> Any:
        self._first, self._began = (request, arguments), time.monotonic()
        return self._invoke(request, **arguments)


def status_of(error: BaseException | None) -> grpc.StatusCode | None:
    code: grpc.StatusCode | None = _ask(error, "code")
    return code


def _ask(error: BaseException | None, part: str) -> Any:
    """A part of the call that an error stands for. One that an interceptor raised may have none."""
    method = getattr(error, part, None) if isinstance(error, grpc.RpcError) else None
    return method() if method else None
