"""A sync channel, and its stub methods."""

import functools
import threading
import weakref
from typing import Any, Self

import grpc

from holdoff.adapters.grpc.channel import Method, Retries, Wrapper
from holdoff.adapters.grpc.intercepted import open_stream, tap
from holdoff.adapters.grpc.rpc import Rpc
from holdoff.adapters.grpc.sync_calls import LocalError, StreamWorker, SyncCall, SyncStreamCall, Worker
from holdoff.adapters.grpc.sync_race import race
from holdoff.gates.stop import Stop

_CLOSED_DETAILS = "Channel closed!"  # grpcio's own words
_ARGUMENTS = ("timeout", "metadata", "credentials", "wait_for_ready", "compression")


class _Method(Method["Channel"]):
    def _rpc(self, request: Any, args: Any, kwargs: Any, streams: bool = False) -> Rpc | None:
        """None if the call is left to grpcio: it has no policy, or grpcio is about to refuse it."""
        arguments = dict(zip(_ARGUMENTS, args, strict=False), **kwargs) if args else {**kwargs}
        source = self._retries.policy_for(self._method)
        if source is None or self._channel._closed.is_set or len(arguments) < len(args) + len(kwargs):
            return None
        return Rpc(source, self._retries.options, self._method, request, arguments, streams)

    def _start(self, worker: Worker) -> None:
        with self._channel._lock:
            self._channel._workers.add(worker)
        if self._channel._closed.is_set:
            worker.stop(_CLOSED_DETAILS)
        worker.start()


class _UnaryUnary(_Method, grpc.UnaryUnaryMultiCallable):  # type: ignore[type-arg]
    def __call__(self, request: Any, *args: Any, **kwargs: Any) -> Any:
        if (rpc := self._rpc(request, args, kwargs)) is None:
            return self._inner(request, *args, **kwargs)
        return self._block(rpc, with_call=False)[0]

    def with_call(self, request: Any, *args: Any, **kwargs: Any) -> Any:
        if (rpc := self._rpc(request, args, kwargs)) is None:
            return self._inner.with_call(request, *args, **kwargs)
        return self._block(rpc, with_call=True)

    def future(self, request: Any, *args: Any, **kwargs: Any) -> Any:
        if (rpc := self._rpc(request, args, kwargs)) is None:
            return self._inner.future(request, *args, **kwargs)
        self._start(worker := Worker(rpc, self._inner.future))
        return SyncCall(worker)

    def _block(self, rpc: Rpc, with_call: bool) -> tuple[Any, Any]:
        rpc.end_with(closed := self._channel._closed)
        call = None
        try:
            while rpc.run.begin():
                closed.check()
                try:
                    if rpc.hedges and rpc.starts_race():
                        response = (call := race(rpc, self._inner.future)).result()
                    else:
                        response, call = rpc.send(self._inner.with_call) if with_call else (rpc.send(self._inner), None)
                except Exception as error:
                    if closed.is_set:
                        raise
                    call = error  # grpcio's errors are calls too
                    rpc.raised(error)
                else:
                    rpc.run.returned(response)
            return rpc.result(LocalError), call
        finally:
            del call  # an error's traceback holds this frame
            rpc.close()


class _UnaryStream(_Method, grpc.UnaryStreamMultiCallable):  # type: ignore[type-arg]
    def __call__(self, request: Any, *args: Any, **kwargs: Any) -> Any:
        if (rpc := self._rpc(request, args, kwargs, streams=True)) is None:
            return self._inner(request, *args, **kwargs)
        self._start(worker := StreamWorker(rpc, functools.partial(open_stream, self._inner)))
        return SyncStreamCall(worker)


class Channel(Wrapper, grpc.Channel):
    _unary_unary, _unary_stream = _UnaryUnary, _UnaryStream

    def __init__(self, channel: grpc.Channel, retries: Retries) -> None:
        tap(channel)
        super().__init__(channel, retries)
        self._closed = Stop(lambda: LocalError(grpc.StatusCode.CANCELLED, _CLOSED_DETAILS))
        self._lock = threading.RLock()  # a signal handler may close the channel
        self._workers: weakref.WeakSet[Worker] = weakref.WeakSet()

    def subscribe(self, *args: Any, **kwargs: Any) -> None:
        self._inner.subscribe(*args, **kwargs)

    def unsubscribe(self, *args: Any, **kwargs: Any) -> None:
        self._inner.unsubscribe(*args, **kwargs)

    def close(self) -> None:
        with self._lock:
            self._closed.set()
            workers = list(self._workers)
        for worker in workers:
            worker.stop(_CLOSED_DETAILS)
        self._inner.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()
