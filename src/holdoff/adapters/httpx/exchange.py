"""The attempts of one httpx request: signed, read ahead, and in the async transport hedged."""

import contextlib
import copy
import functools
import math
from collections.abc import Iterator
from typing import Any

from holdoff.adapters.http.bodies import ERROR_BODY_BYTES, KeptBody, read_with
from holdoff.adapters.http.exchange import Exchange
from holdoff.adapters.httpx import bodies, signing
from holdoff.adapters.httpx.libraries import library_of
from holdoff.core.failure import Failure
from holdoff.drivers.arguments import await_if_needed, hedges_here
from holdoff.drivers.run import Function
from holdoff.engine.race import Send, is_hedged
from holdoff.safety.resending import HttpRequest

_PHASES = {"connect": "ConnectTimeout", "read": "ReadTimeout", "write": "WriteTimeout", "pool": "PoolTimeout"}


class HttpxExchange(Exchange):
    def __init__(self, *parts: Any) -> None:
        super().__init__(*parts)
        self.library = library_of(self.request)
        self._auth = self.settings.auth and signing.auth_for(self.library, self.settings.auth, self.request)
        self._verdict: Failure | bool | None = None  # of the user's `read_result`, on this attempt's response

    def error(self, message: str, is_late: bool, cause: BaseException | None) -> Any:
        kind = self.library.TimeoutException if is_late else self.library.ConnectError
        if isinstance(cause, self.library.TimeoutException):
            kind = type(cause)
        return kind(message, request=self.request)

    @staticmethod
    def host_of(request: Any) -> str:
        return str(request.url.netloc.decode())

    @staticmethod
    def body_of(request: Any) -> Any:
        return getattr(request.stream, "_stream", request.stream)  # httpx's own streams keep `content=` there

    def described(self) -> HttpRequest:
        request = self.request
        return HttpRequest(request.method, request.headers, request.extensions.get("idempotent"))

    def read(self, response: Any) -> Failure | bool | None:
        if self._verdict or response.status_code < 400:
            return self._verdict
        return read_with(
            bodies.start_of(self.library, response), response.status_code, response.reason_phrase, response.headers
        )

    def rewind(self) -> bool:
        return bodies.rewinds_itself(self.request.stream) or super().rewind()

    def drive(self, handle: Function) -> Any:
        return self.repeat(functools.partial(self._attempt, handle))

    async def drive_async(self, handle: Function) -> Any:
        async def attempt() -> Any:
            if not self._is_hedged():
                return await self._attempt_async(handle)
            response = await self._race(handle)
            self.close_response = response.aclose
            return response

        return await self.repeat_async(attempt)

    def _attempt(self, handle: Function) -> Any:
        def send(outgoing: Any) -> Any:
            return self._answered(outgoing, handle(self._timed(outgoing)))

        with self._attempting():
            if self.first:
                response = self.outcome_of(self.first)
            elif self._auth:
                response = signing.send_signed(self.library, self._auth, self.request, send)
            else:
                response = handle(self.request)
            self.close_response = response.close
            if most := self._bytes_wanted(response):
                (body := bodies.keep_body(self.library, response)).read_ahead(most)
                self._judge(response, body)
        return response

    async def _attempt_async(self, handle: Function) -> Any:
        async def send(outgoing: Any) -> Any:
            return self._answered(outgoing, await handle(self._timed(outgoing)))

        with self._attempting():
            if self.first:
                response = self.outcome_of(self.first)
            elif self._auth:
                response = await signing.send_signed_async(self.library, self._auth, self.request, send)
            else:
                response = await handle(self.request)
            self.close_response = response.aclose
            if most := self._bytes_wanted(response):
                await (body := bodies.keep_body(self.library, response)).read_ahead_async(most)
                self._judge(response, body)
        return response

    @contextlib.contextmanager
    def _attempting(self) -> Iterator[None]:
        """Cap each of httpx's time-outs at the attempt's. The caller's own apply again to the body that it reads."""
        self._verdict, self.was_answered = None, False
        extensions = self.request.extensions
        own = dict(extensions.get("timeout", {}))
        try:
            with self.time_limit(
                {getattr(self.library, kind): own.get(phase) for phase, kind in _PHASES.items()}
            ) as capped:
                extensions["timeout"] = own | dict(zip(_PHASES, capped, strict=True))
                try:
                    yield
                except self.library.RequestError as error:
                    error.request = self.request  # the client sets it too late for the hooks
                    raise
        finally:
            extensions["timeout"] = own if self.run.limit is None else bodies.BodyTimeouts(own)

    def _timed(self, outgoing: Any) -> Any:
        """Give the attempt's time-outs to a request that `auth` has made for itself, which could otherwise hang."""
        outgoing.extensions.setdefault("timeout", self.request.extensions.get("timeout", {}))
        return outgoing

    def _answered(self, outgoing: Any, response: Any) -> Any:
        response.request = outgoing
        self.was_answered |= (outgoing.method, outgoing.url.path) == (self.request.method, self.request.url.path)
        return response

    def _bytes_wanted(self, response: Any) -> float:
        """How much of the body to read ahead, before `_judge`. A stream is not held up for a reader that ignores it."""
        response.request = self.request
        if self.run.limit and not response.is_closed:
            response.stream = bodies.as_stream(self.library, bodies.TimedBody)(self.library, response.stream)
        is_unread_error = response.status_code >= 400 and not response.is_closed
        if self.settings.read_result is None:
            return ERROR_BODY_BYTES if is_unread_error else 0
        if not is_unread_error:
            with contextlib.suppress(self.library.ResponseNotRead):
                self._verdict = self.settings.read_result(bodies.copy_to_read(self.library, response))
                return 0
        return math.inf

    def _judge(self, response: Any, body: KeptBody) -> None:
        """Ask `read_result`, now that the body is there. An error's status counts even if its body is unreadable."""
        if self.settings.read_result is None:
            return
        if body.error is None:
            with contextlib.suppress(self.library.ResponseNotRead):  # it cannot be uncompressed, as the caller will see
                self._verdict = self.settings.read_result(bodies.copy_to_read(self.library, response))
        elif response.status_code < 400:
            raise body.error

    def _is_hedged(self) -> bool:
        """Whether the attempt that has just begun is a race."""
        if self.first or not (is_hedged(self.run) and hedges_here(self.settings.source)):
            return False
        is_idempotent = self.settings.resending.is_idempotent(self.described())
        return is_idempotent and bodies.can_be_sent_twice_at_once(self.library, self.request.stream)

    async def _race(self, handle: Function) -> Any:
        """A hedged attempt. Every response but the one that it returns is closed."""
        from holdoff.drivers.racing import TaskRace  # it imports asyncio

        twins: dict[int, HttpxExchange] = {}  # by the id of a response

        async def start(number: int) -> Any:
            twin = copy.copy(self)  # with its own verdict, and its own request to change
            twin.request = signing.copy_of(self.library, self.request)
            twin.request.extensions = dict(self.request.extensions)
            try:
                response = await twin._attempt_async(handle)
            except BaseException:
                await await_if_needed(twin.discard())
                raise
            twins[id(response)] = twin
            return response

        def judge(send: Send) -> Failure | None:
            if send.error is not None:
                return self.run.read_error(send.error)
            return self.run.failure_for(twins[id(send.value)].read(send.value), send.value)

        response = await TaskRace(self.run, start, judge, lambda response: response.aclose()).decide()
        self._verdict, response.request = twins[id(response)]._verdict, self.request
        return response
