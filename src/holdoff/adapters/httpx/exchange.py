"""One request over all of its attempts. The sync and async transports share this; nothing here waits."""

import contextlib
import copy
import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from holdoff.adapters.httpx import bodies, signing
from holdoff.adapters.httpx.libraries import library_of
from holdoff.core.failure import Failure, FailureError
from holdoff.core.network import was_never_sent
from holdoff.core.policy import PolicySource
from holdoff.drivers import scope
from holdoff.drivers.arguments import hedges_here
from holdoff.drivers.calls.work import Bare
from holdoff.drivers.raising import raise_as_it_was
from holdoff.drivers.run import Hook, Options, Run
from holdoff.engine.race import is_hedged
from holdoff.engine.timeouts import next_timeout
from holdoff.gates.stop import Stop
from holdoff.readers.http import read_response
from holdoff.safety.resending import HttpRequest, Resending

ReadResult = Callable[[Any], Failure | bool | None]

_PHASES = {"connect": "ConnectTimeout", "read": "ReadTimeout", "write": "WriteTimeout", "pool": "PoolTimeout"}
_ERROR_BODY_BYTES = 65_536


class Settings(NamedTuple):
    """What a transport's user gave it."""

    source: PolicySource
    resending: Resending
    auth: Any
    read_result: ReadResult | None
    on_retry: Hook | None
    on_give_up: Hook | None


class Exchange:
    def __init__(self, settings: Settings, request: Any, first: Bare | None, closed: Stop) -> None:
        self.library, self.request, self.first = library_of(request), request, first
        self.auth = settings.auth and signing.auth_for(self.library, settings.auth, request)
        self._settings = settings
        self._verdict: Failure | bool | None = None  # of the user's `read_result`, on this attempt's response
        self._was_answered = False  # in this attempt, which may go on to another request
        host = request.url.netloc.decode()  # the rest of a URL may hold a secret
        options = Options(settings.on_retry, settings.on_give_up, _unchanged, self._read, stop=closed)
        self.run = Run(settings.source, options, f"{request.method} {host}", host)
        self.run.veto, self.run.checks_requests = self._veto, False
        if first is None:
            self.run.send_nothing_late(scope.outer())
        else:
            self.run.go_on_from(first.scope)
            self.run.is_resuming = True  # its response has yet to be read

    @contextlib.contextmanager
    def attempt(self) -> Iterator[None]:
        self._verdict, self._was_answered = None, False
        with self._time_limit():
            try:
                yield
            except self.library.RequestError as error:
                error.request = self.request  # the client sets it too late for the hooks
                raise

    def is_hedged(self) -> bool:
        """Whether the attempt that has just begun is a race."""
        if self.first or not (is_hedged(self.run) and hedges_here(self._settings.source)):
            return False
        is_idempotent = self._settings.resending.is_idempotent(self._described())
        return is_idempotent and bodies.can_be_sent_twice_at_once(self.library, self.request.stream)

    def for_one_send(self) -> "Exchange":
        """A twin for one send of a race, with its own verdict, and its own request to change."""
        twin = copy.copy(self)
        twin.request = signing.copy_of(self.library, self.request)
        twin.request.extensions = dict(self.request.extensions)
        return twin

    def failure_of(self, response: Any, error: BaseException | None) -> Failure | None:
        if error is not None:
            return self.run.read_error(error)
        return self.run.failure_for(self._read(response), response)

    def adopt(self, twin: "Exchange", response: Any) -> Any:
        """Take the response of the send that decided."""
        self._verdict, response.request = twin._verdict, self.request
        return response

    def outcome_of(self, first: Bare) -> Any:
        """Return or raise what the bare attempt did."""
        self.first = None
        return raise_as_it_was(first.take()) if first.raised else first.take()

    def timed(self, outgoing: Any) -> Any:
        """Give the attempt's time-outs to a request that `auth` has made for itself, which could otherwise hang."""
        outgoing.extensions.setdefault("timeout", self.request.extensions.get("timeout", {}))
        return outgoing

    def answered(self, outgoing: Any, response: Any) -> Any:
        response.request = outgoing
        self._was_answered |= (outgoing.method, outgoing.url.path) == (self.request.method, self.request.url.path)
        return response

    def bytes_wanted(self, response: Any) -> float:
        """How much of the body to read ahead, before `judge`. A stream is not held up for a reader that ignores it."""
        response.request = self.request
        if self.run.limit and not response.is_closed:
            response.stream = bodies.as_stream(self.library, bodies.TimedBody)(self.library, response.stream)
        read_result = self._settings.read_result
        is_unread_error = response.status_code >= 400 and not response.is_closed
        if read_result is None:
            return _ERROR_BODY_BYTES if is_unread_error else 0
        if not is_unread_error:
            with contextlib.suppress(self.library.ResponseNotRead):
                self._verdict = read_result(bodies.copy_to_read(self.library, response))
                return 0
        return math.inf

    def judge(self, response: Any, body: bodies.KeptBody) -> None:
        """Ask `read_result`, now that the body is there. An error's status counts even if its body is unreadable."""
        if (read_result := self._settings.read_result) is None:
            return
        if body.error is None:
            with contextlib.suppress(self.library.ResponseNotRead):  # it cannot be uncompressed, as the caller will see
                self._verdict = read_result(bodies.copy_to_read(self.library, response))
        elif response.status_code < 400:
            raise body.error

    @contextlib.contextmanager
    def with_httpx_errors(self) -> Iterator[None]:
        """Turn holdoff's own failures into the errors that an httpx caller catches."""
        run, library = self.run, self.library
        try:
            yield
        except FailureError as own:
            is_late = own.failure.code.startswith("timeout:")
            if run.decision is None or (run.number and not is_late):  # or else a gate refused it
                raise
            kind = library.TimeoutException if is_late else library.ConnectError
            if isinstance(own.__cause__, library.TimeoutException):
                kind = type(own.__cause__)
            error = kind(str(own.failure), request=self.request)
            scope.gave_up_raising(error, run.policy.name, run.decision)
            raise error from own.__cause__
        finally:
            del self.run  # it refers to this, and the cycle would keep the response until the collector ran

    def _read(self, response: Any) -> Failure | bool | None:
        if self._verdict or response.status_code < 400:
            return self._verdict
        return read_response(bodies.copy_to_read(self.library, response))

    def _veto(self, last: Any) -> str | None:
        state, status = self.run.state, last.status_code if isinstance(last, self.library.Response) else None
        assert state.whole_failure is not None
        if status is None and not self._was_answered and was_never_sent(state.whole_failure):
            return None
        if rule := self._settings.resending.refusal(self._described(), state.kind, self.run.policy.resend, status):
            return rule
        return None if bodies.can_be_sent_again(self.library, self.request.stream) else "body_consumed"

    def _described(self) -> HttpRequest:
        request = self.request
        return HttpRequest(request.method, request.headers, request.extensions.get("idempotent"))

    @contextlib.contextmanager
    def _time_limit(self) -> Iterator[None]:
        """Cap each of httpx's time-outs at the attempt's. The caller's own apply again to the body that it reads."""
        run, request = self.run, self.request
        if (timeout := run.timeout) is None:
            yield
            return
        limit = bodies.for_a_socket(timeout)
        own = dict(request.extensions.get("timeout", {}))
        capped = [phase for phase in _PHASES if own.get(phase) is None or limit < own[phase]]
        request.extensions["timeout"] = own | dict.fromkeys(capped, limit)
        try:
            yield
        except tuple(getattr(self.library, _PHASES[phase]) for phase in capped) as error:
            if timeout != run.policy.attempt_timeout:
                raise
            raise next_timeout(run.policy, progressed=True).error() from error
        finally:
            request.extensions["timeout"] = own if run.limit is None else bodies.BodyTimeouts(own)


def _unchanged(last: Any) -> Any:
    """Give the caller the response or error as it is. In a transport, the kind `success` only ends the retries."""
    if isinstance(last, Exception):
        raise last
    return last
