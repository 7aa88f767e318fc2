"""httpx transports, sync and async, that retry a request when the policy says so and it is safe to send again."""

import contextlib
from collections.abc import AsyncIterator, Iterable, Iterator
from typing import Any, Self

from holdoff import extras, marks
from holdoff.core import values
from holdoff.core.failure import Failure, FailureError
from holdoff.core.policy import Policy, PolicySource, plan_of
from holdoff.drivers.arguments import refuse_async_limiter, source_of
from holdoff.drivers.calls.functions import call, call_async
from holdoff.drivers.calls.run import Hook, Options, Run
from holdoff.drivers.raising import raise_as_it_was
from holdoff.engine.timeouts import AttemptTimeout, next_timeout
from holdoff.readers.http import read_response

with extras.required("httpx"):
    import httpx

__all__ = ["AsyncRetryTransport", "RetryTransport"]

_IDEMPOTENT = ("GET", "HEAD", "OPTIONS", "TRACE", "PUT", "DELETE", "QUERY")
_NOTHING_SENT = (httpx.ConnectError, httpx.ConnectTimeout, httpx.PoolTimeout)
_PHASES = {
    "connect": httpx.ConnectTimeout,
    "read": httpx.ReadTimeout,
    "write": httpx.WriteTimeout,
    "pool": httpx.PoolTimeout,
}
_READ_AHEAD_BYTES = 65_536

_Sent = tuple[httpx.Response | Exception, int]  # what the short cut's attempt gave, and `marks.latest` before it


class _Retrying:
    """What the two transports share."""

    def __init__(
        self, policy: PolicySource, also_methods: str | Iterable[str], on_retry: Hook | None, on_give_up: Hook | None
    ) -> None:
        self._source, self._options = source_of(policy), Options(on_retry, on_give_up, _unchanged, _read)
        self._bare: Policy | None = None  # the policy, once it is known to need nothing for a first attempt
        also = map(values.named("also_methods", values.name), values.listed(also_methods))
        self._methods = {*_IDEMPOTENT, *(method.upper() for method in also)}

    def _run(self, request: httpx.Request) -> Run:
        host = request.url.netloc.decode()  # the rest of a URL may hold a secret
        run = Run(self._source, self._options, f"{request.method} {host}", host)
        run.veto = lambda last: self._veto(request, last)
        return run

    def _may_start_bare(self, policy: Policy) -> bool:
        """Whether to take the short cut, on which a run is made only once the first attempt has failed."""
        if policy.gates or policy.attempt_timeout or policy.progress_timeout or plan_of(policy).has_deadline:
            return False
        self._bare = policy
        return True

    def _veto(self, request: httpx.Request, last: Any) -> str | None:
        if isinstance(last.__cause__ if isinstance(last, AttemptTimeout) else last, _NOTHING_SENT):
            return None
        by_default = request.method in self._methods or "Idempotency-Key" in request.headers
        if not request.extensions.get("idempotent", by_default):
            return "not_idempotent"
        return None if _can_be_read_again(request.stream) else "body_consumed"


class RetryTransport(_Retrying, httpx.BaseTransport):
    """Retries the requests of an `httpx.Client`, through `transport` or else a default `httpx.HTTPTransport`.

    A request that may have reached the server is sent again only if it is idempotent: by its method, by
    `also_methods`, by an `Idempotency-Key` header, or by `extensions={"idempotent": True}`. On giving up, the
    caller gets the last response or error. The hooks are those of `holdoff.retry`.
    """

    def __init__(
        self,
        policy: PolicySource,
        transport: httpx.BaseTransport | None = None,
        *,
        also_methods: str | Iterable[str] = (),
        on_retry: Hook | None = None,
        on_give_up: Hook | None = None,
    ) -> None:
        super().__init__(policy, also_methods, on_retry, on_give_up)
        refuse_async_limiter(policy.current)
        if not isinstance(transport, httpx.BaseTransport | None):
            raise TypeError(f"{type(transport).__name__} is not a sync transport, such as httpx.HTTPTransport")
        self._transport = transport or httpx.HTTPTransport()

    def handle_request(self, request: httpx.Request) -> httpx.Response:
        sent: list[_Sent] = []
        if (policy := self._source.current) is self._bare or self._may_start_bare(policy):
            last_mark = marks.latest
            try:
                response = self._transport.handle_request(request)
                if response.status_code < 400:
                    response.request = request
                    return response
                sent.append((response, last_mark))
            except Exception as error:
                sent.append((error, last_mark))
        return self._retry(request, sent)

    def _retry(self, request: httpx.Request, sent: list[_Sent]) -> httpx.Response:
        run = self._run(request)
        with contextlib.ExitStack() as discard, _as_httpx_errors(run, request):

            def attempt() -> httpx.Response:
                discard.close()
                with _naming(request), _time_limit(run, request):
                    response = _outcome_of(sent, run) if sent else self._transport.handle_request(request)
                    discard.callback(response.close)
                    response.request = request
                    if response.status_code >= 400 and not response.is_closed:
                        response.stream = body = _ErrorBody(response.stream)
                        body.read_ahead()
                return response

            response: httpx.Response = call(run, attempt, ((), {}))
            discard.pop_all()
            return response

    def close(self) -> None:
        self._transport.close()

    def __enter__(self) -> Self:
        self._transport.__enter__()
        return self

    def __exit__(self, *error: Any) -> None:
        self._transport.__exit__(*error)


class AsyncRetryTransport(_Retrying, httpx.AsyncBaseTransport):
    """`RetryTransport` for an `httpx.AsyncClient`, on asyncio."""

    def __init__(
        self,
        policy: PolicySource,
        transport: httpx.AsyncBaseTransport | None = None,
        *,
        also_methods: str | Iterable[str] = (),
        on_retry: Hook | None = None,
        on_give_up: Hook | None = None,
    ) -> None:
        super().__init__(policy, also_methods, on_retry, on_give_up)
        if not isinstance(transport, httpx.AsyncBaseTransport | None):
            raise TypeError(f"{type(transport).__name__} is not an async transport, such as httpx.AsyncHTTPTransport")
        self._transport = transport or httpx.AsyncHTTPTransport()

    async def handle_async_request(self, request: httpx.Request) -> httpx.Response:
        sent: list[_Sent] = []
        if (policy := self._source.current) is self._bare or self._may_start_bare(policy):
            last_mark = marks.latest
            try:
                response = await self._transport.handle_async_request(request)
                if response.status_code < 400:
                    response.request = request
                    return response
                sent.append((response, last_mark))
            except Exception as error:
                sent.append((error, last_mark))
        return await self._retry(request, sent)

    async def _retry(self, request: httpx.Request, sent: list[_Sent]) -> httpx.Response:
        run = self._run(request)
        async with contextlib.AsyncExitStack() as discard:

            async def attempt() -> httpx.Response:
                await discard.aclose()
                with _naming(request), _time_limit(run, request):
                    response = _outcome_of(sent, run) if sent else await self._transport.handle_async_request(request)
                    discard.push_async_callback(response.aclose)
                    response.request = request
                    if response.status_code >= 400 and not response.is_closed:
                        response.stream = body = _ErrorBody(response.stream)
                        await body.read_ahead_async()
                return response

            with _as_httpx_errors(run, request):
                response: httpx.Response = await call_async(run, attempt, ((), {}))
            discard.pop_all()
            return response

    async def aclose(self) -> None:
        await self._transport.aclose()

    async def __aenter__(self) -> Self:
        await self._transport.__aenter__()
        return self

    async def __aexit__(self, *error: Any) -> None:
        await self._transport.__aexit__(*error)


class _ErrorBody(httpx.SyncByteStream, httpx.AsyncByteStream):
    """The body of an error response, read ahead and still whole for a caller who ends up with it.

    That lets patterns see its text, and frees its connection during the wait. A longer body keeps its connection
    until the next attempt.
    """

    def __init__(self, stream: Any) -> None:
        self.start = bytearray()
        self._stream = stream  # None once it is closed
        self._rest: Any = None
        self._error: httpx.TransportError | None = None  # the status counts, even if the body is then cut

    def read_ahead(self) -> None:
        chunks = iter(self._stream)
        try:
            for chunk in chunks:
                if self._is_enough(chunk, chunks):
                    return
        except httpx.TransportError as error:
            self._error = error
        self.close()

    async def read_ahead_async(self) -> None:
        chunks = aiter(self._stream)
        try:
            async for chunk in chunks:
                if self._is_enough(chunk, chunks):
                    return
        except httpx.TransportError as error:
            self._error = error
        await self.aclose()

    def _is_enough(self, chunk: bytes, rest: object) -> bool:
        self.start += chunk
        self._rest = rest if len(self.start) > _READ_AHEAD_BYTES else None
        return self._rest is not None

    def __iter__(self) -> Iterator[bytes]:
        yield bytes(self.start)
        if self._error is not None:
            raise self._error
        yield from self._rest or ()

    async def __aiter__(self) -> AsyncIterator[bytes]:
        yield bytes(self.start)
        if self._error is not None:
            raise self._error
        if self._rest is not None:
            async for chunk in self._rest:
                yield chunk

    def close(self) -> None:
        stream, self._stream = self._stream, None
        if stream is not None:
            stream.close()

    async def aclose(self) -> None:
        stream, self._stream = self._stream, None
        if stream is not None:
            await stream.aclose()


def _outcome_of(sent: list[_Sent], run: Run) -> httpx.Response:
    """Hand the short cut's attempt to a run, as its first."""
    last, run.last_mark = sent.pop()
    if isinstance(last, Exception):
        raise_as_it_was(last)
    return last


def _read(response: httpx.Response) -> Failure | None:
    if isinstance(response.stream, _ErrorBody):
        with contextlib.suppress(httpx.DecodingError):  # a copy undoes any compression, and leaves the body unread
            content, headers, extensions = bytes(response.stream.start), response.headers, response.extensions
            response = httpx.Response(response.status_code, headers=headers, content=content, extensions=extensions)
    return read_response(response)


def _unchanged(last: Any) -> Any:
    """A failure classed `success` only ends the retries: a transport has nothing else to give."""
    if isinstance(last, Exception):
        raise last
    return last


def _can_be_read_again(body: Any) -> bool:
    if hasattr(body, "boundary"):  # multipart, whose files httpx rewinds if it can
        files = [field.file for field in body.fields if hasattr(field, "file")]
        return all(isinstance(file, bytes | str) or (hasattr(file, "seekable") and file.seekable()) for file in files)
    return isinstance(body, httpx.ByteStream)


@contextlib.contextmanager
def _naming(request: httpx.Request) -> Iterator[None]:
    """The client sets `.request` only once the transport has returned, which is too late for the hooks."""
    try:
        yield
    except httpx.RequestError as error:
        error.request = request
        raise


@contextlib.contextmanager
def _time_limit(run: Run, request: httpx.Request) -> Iterator[None]:
    """Cap each of httpx's time-outs at the attempt's. The caller's own apply again to the body that it reads."""
    if (timeout := run.timeout) is None:
        yield
        return
    limit = min(max(timeout, 0.001), 1e9)  # a socket takes neither 0 nor a huge number
    own = request.extensions.get("timeout", {})
    capped = [phase for phase in _PHASES if own.get(phase) is None or limit < own[phase]]
    request.extensions["timeout"] = own | dict.fromkeys(capped, limit)
    try:
        yield
    except tuple(_PHASES[phase] for phase in capped) as error:
        if timeout != run.policy.attempt_timeout:
            raise
        raise next_timeout(run.policy, progressed=True).error() from error
    finally:
        request.extensions["timeout"] = own


@contextlib.contextmanager
def _as_httpx_errors(run: Run, request: httpx.Request) -> Iterator[None]:
    """Turn holdoff's own failures into the errors that an httpx caller catches."""
    try:
        yield
    except FailureError as own:
        is_late = own.failure.code.startswith("timeout:")
        if run.decision is None or (run.number and not is_late):  # or else a gate refused it
            raise
        kind: type[httpx.TransportError] = httpx.TimeoutException if is_late else httpx.ConnectError
        if isinstance(own.__cause__, httpx.TimeoutException):
            kind = type(own.__cause__)
        error = kind(str(own.failure), request=request)
        marks.mark(error, run.policy.name, run.decision)
        raise error from own.__cause__
