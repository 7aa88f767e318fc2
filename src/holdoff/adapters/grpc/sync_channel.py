"""A sync channel, and its stub methods."""

import functools
import threading
import weakref
from typing import Any, Self

import attrs
import grpc

from holdoff import clock
from holdoff.adapters.grpc.channel import Method, PolicyFor, Wrapper
from holdoff.adapters.grpc.rpc import Rpc
from holdoff.adapters.grpc.sync_calls import Call, StreamCall
from holdoff.adapters.grpc.sync_worker import LocalError, StreamWorker, Worker
from holdoff.core.decision import Decision
from holdoff.drivers.arguments import refuse_awaitable
from holdoff.drivers.run import Hook, Options

_CLOSED_DETAILS = "Channel closed!"  # grpcio's own words
_ARGUMENTS = ("timeout", "metadata", "credentials", "wait_for_ready", "compression")


class _Method(Method["Channel"]):
    def _rpc(self, request: Any, args: Any, kwargs: Any, stop: threading.Event, streams: bool = False) -> Rpc | None:
        """None if the call is left to grpcio: it has no policy, or grpcio is about to refuse it."""
        channel = self._channel
        arguments = dict(zip(_ARGUMENTS, args, strict=False), **kwargs)
        source = channel._policy_for(self._method)
        if source is None or channel._closed.is_set() or len(arguments) < len(args) + len(kwargs):
            return None
        hooks = attrs.evolve(channel._hooks, on_retry=functools.partial(_wait, stop, channel._hooks.on_retry))
        return Rpc(source, hooks, self._method, request, arguments, streams)

    def _start(self, worker: Worker) -> None:
        with self._channel._lock:
            self._channel._workers.add(worker)
        if self._channel._closed.is_set():
            worker.stop(_CLOSED_DETAILS)
        worker.start()


class _UnaryUnary(_Method, grpc.UnaryUnaryMultiCallable):  # type: ignore[type-arg]
    def __call__(self, request: Any, *args: Any, **kwargs: Any) -> Any:
        return self.with_call(request, *args, **kwargs)[0]

    def with_call(self, request: Any, *args: Any, **kwargs: Any) -> Any:
        closed = self._channel._closed
        if (rpc := self._rpc(request, args, kwargs, closed)) is None:
            return self._inner.with_call(request, *args, **kwargs)
        call = None
        try:
            while rpc.run.begin():
                if closed.is_set():
                    raise LocalError(grpc.StatusCode.CANCELLED, _CLOSED_DETAILS)
                try:
                    response, call = rpc.send(self._inner.with_call)
                except Exception as error:
                    if closed.is_set():
                        raise
                    call = error  # grpcio's errors are calls too
                    rpc.raised(error)
                else:
                    rpc.run.returned(response)
            return rpc.result(LocalError), call
        finally:
            del call  # an error's traceback holds this frame
            rpc.close()

    def future(self, request: Any, *args: Any, **kwargs: Any) -> Any:
        if (rpc := self._rpc(request, args, kwargs, stop := threading.Event())) is None:
            return self._inner.future(request, *args, **kwargs)
        self._start(worker := Worker(rpc, self._inner.future, stop))
        return Call(worker)


class _UnaryStream(_Method, grpc.UnaryStreamMultiCallable):  # type: ignore[type-arg]
    def __call__(self, request: Any, *args: Any, **kwargs: Any) -> Any:
        if (rpc := self._rpc(request, args, kwargs, stop := threading.Event(), streams=True)) is None:
            return self._inner(request, *args, **kwargs)
        self._start(worker := StreamWorker(rpc, self._inner, stop))
        return StreamCall(worker)


class Channel(Wrapper, grpc.Channel):
    _unary_unary, _unary_stream = _UnaryUnary, _UnaryStream

    def __init__(self, channel: grpc.Channel, policy_for: PolicyFor, hooks: Options) -> None:
        super().__init__(channel, policy_for, hooks)
        self._closed = threading.Event()
        self._lock = threading.Lock()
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


def _wait(stop: threading.Event, on_retry: Hook | None, error: Any, decision: Decision) -> None:
    """The time of a run's hook is part of its wait. So this hook does the waiting, in a way that can be cut short."""
    now, delay = clock.current.now, decision.delay or 0.0
    began = now()
    if on_retry:
        refuse_awaitable(on_retry(error, decision))
    clock.current.note_wait(delay)
    clock.current.wait(stop, max(0.0, delay - (now() - began)))
    if stop.is_set():
        raise LocalError(grpc.StatusCode.CANCELLED, _CLOSED_DETAILS)
