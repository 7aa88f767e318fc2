"""A Flyte backend on loopback, built from the installed SDK's own IDL: gRPC for 2.0.0b30, Connect for later ones."""

import asyncio
import contextlib
import importlib.util
import os
import queue
import socket
import threading
import time
from collections import Counter, defaultdict
from concurrent.futures import ThreadPoolExecutor

os.environ["DO_NOT_TRACK"] = "1"  # the SDK reports crashes to its makers unless told not to

from flyte._internal.controllers import create_controller
from flyte._internal.controllers.remote._action import Action
from flyteidl2.common.identifier_pb2 import ActionIdentifier, RunIdentifier
from flyteidl2.task.task_definition_pb2 import TaskSpec
from flyteidl2.workflow import queue_service_pb2 as queue_pb
from flyteidl2.workflow import state_service_pb2 as state_pb

USES_CONNECT = importlib.util.find_spec("connectrpc") is not None
HANG = "HANG"  # as an answer: none comes
END = "END"  # of a watch, with no error
_PHASE = state_pb.ActionUpdate.DESCRIPTOR.fields_by_name["phase"].enum_type
_PHASES = {value.name.rpartition("PHASE_")[2]: value.number for value in _PHASE.values}


class Backend:
    """`answer(name, nth_call)` refuses an enqueue with "CODE" or "CODE: message", or accepts it with None.

    `execute(request)` is given each accepted action, and by default finishes it at once. `answer_abort(name, nth)`
    is as `answer`, and `answer_watch(nth)` refuses a watch in the same way.
    """

    def __init__(self):
        self.answer = lambda name, nth: None
        self.execute = lambda request: self.report(request.action_id)
        self.answer_abort, self.answer_watch = lambda name, nth: None, lambda nth: None
        self.calls = defaultdict(list)  # by action: when each enqueue came
        self.abort_calls, self.watch_calls = Counter(), 0
        self.landed, self.aborted = [], []
        self._updates, self._watchers, self._lock = [], [], threading.RLock()
        self._port_holder = _bind(0)  # keeps the port through a restart
        self.port = self._port_holder.getsockname()[1]

    def __enter__(self):
        self.start()
        return self

    def __exit__(self, *error):
        self.stop()
        self._port_holder.close()

    def start(self):
        self.stop = (_serve_connect if USES_CONNECT else _serve_grpc)(self)

    def report(self, action_id, phase="SUCCEEDED", output_uri="unused"):
        update = state_pb.ActionUpdate(action_id=action_id, phase=_PHASES[phase], output_uri=output_uri)
        with self._lock:
            self._updates.append(update)
            for send in self._watchers:
                send({"action_update": update})

    def enqueue(self, request):
        name = request.action_id.name
        with self._lock:
            self.calls[name].append(time.monotonic())
            if name in self.landed:
                return "ALREADY_EXISTS"
            if refusal := self.answer(name, len(self.calls[name])):
                return refusal
            self.landed.append(name)
        self.execute(request)
        return None

    def abort(self, request):
        name = request.action_id.name
        with self._lock:
            self.abort_calls[name] += 1
            if not (refusal := self.answer_abort(name, self.abort_calls[name])):
                self.aborted.append(name)
            return refusal

    def end_watches(self, how):
        """With a refusal, or with END for a clean end."""
        with self._lock:
            for send in self._watchers:
                send(how)

    @contextlib.contextmanager
    def watching(self, send):
        """`send` gets each message as a dict, and the watch's end as a string."""
        with self._lock:
            self.watch_calls += 1
            if refusal := self.answer_watch(self.watch_calls):
                send(refusal)
            for update in self._updates:
                send({"action_update": update})
            send({"control_message": state_pb.ControlMessage(sentinel=True)})
            self._watchers.append(send)
        try:
            yield
        finally:
            with self._lock:
                self._watchers.remove(send)

    def controller(self):
        return create_controller("remote", endpoint=f"127.0.0.1:{self.port}", insecure=True)


def action_id(name):
    return ActionIdentifier(name=name, run=RunIdentifier(org="o", project="p", domain="d", name="run"))


def action(name):
    return Action.from_task("a0", action_id(name), None, TaskSpec(), "unused", "unused")


def _bind(port):
    bound = socket.socket(proto=socket.IPPROTO_TCP)  # asyncio turns Nagle's delay off only if this is named
    bound.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEPORT, 1)
    bound.bind(("127.0.0.1", port))
    return bound


def _serve_grpc(backend):
    import grpc
    from flyteidl2.workflow import queue_service_pb2_grpc as queue_grpc
    from flyteidl2.workflow import state_service_pb2_grpc as state_grpc

    def refuse(refusal, context):
        if refusal == HANG:
            if context.add_callback((ended := threading.Event()).set):
                ended.wait()
        elif refusal and refusal != END:
            code, _, message = refusal.partition(": ")
            context.abort(grpc.StatusCode[code], message)

    class Services(queue_grpc.QueueServiceServicer, state_grpc.StateServiceServicer):
        def EnqueueAction(self, request, context):
            refuse(backend.enqueue(request), context)
            return queue_pb.EnqueueActionResponse()

        def AbortQueuedAction(self, request, context):
            refuse(backend.abort(request), context)
            return queue_pb.AbortQueuedActionResponse()

        def Watch(self, request, context):
            messages = queue.SimpleQueue()
            if context.add_callback(lambda: messages.put(END)):
                with backend.watching(messages.put):
                    while isinstance(message := messages.get(), dict):
                        yield state_pb.WatchResponse(**message)
                refuse(message, context)

    server = grpc.server(ThreadPoolExecutor(256))
    queue_grpc.add_QueueServiceServicer_to_server(Services(), server)
    state_grpc.add_StateServiceServicer_to_server(Services(), server)
    server.add_insecure_port(f"127.0.0.1:{backend.port}")
    server.start()
    return lambda: server.stop(None).wait()


def _serve_connect(backend):
    import uvicorn
    from connectrpc.code import Code
    from connectrpc.errors import ConnectError
    from flyteidl2.actions import actions_service_connect as actions
    from flyteidl2.actions import actions_service_pb2 as actions_pb
    from flyteidl2.workflow import queue_service_connect, state_service_connect

    async def refuse(refusal):
        if refusal == HANG:
            await asyncio.Event().wait()
        elif refusal and refusal != END:
            code, _, message = refusal.replace("CANCELLED", "CANCELED").partition(": ")
            raise ConnectError(Code[code], message)

    async def watch(response):
        messages, loop = asyncio.Queue(), asyncio.get_running_loop()
        with backend.watching(lambda message: loop.call_soon_threadsafe(messages.put_nowait, message)):
            while isinstance(message := await messages.get(), dict):
                yield response(**message)
        await refuse(message)

    class Services(queue_service_connect.QueueService, state_service_connect.StateService, actions.ActionsService):
        async def enqueue_action(self, request, context):
            await refuse(backend.enqueue(request))
            return queue_pb.EnqueueActionResponse()

        async def enqueue(self, request, context):
            await refuse(backend.enqueue(request.action))
            return actions_pb.EnqueueResponse()

        async def abort_queued_action(self, request, context):
            await refuse(backend.abort(request))
            return queue_pb.AbortQueuedActionResponse()

        async def abort(self, request, context):
            await refuse(backend.abort(request))
            return actions_pb.AbortResponse()

        def watch(self, request, context):
            return watch(state_pb.WatchResponse)

        def watch_for_updates(self, request, context):
            return watch(actions_pb.WatchForUpdatesResponse)

    apps = [
        queue_service_connect.QueueServiceASGIApplication(Services()),
        state_service_connect.StateServiceASGIApplication(Services()),
        actions.ActionsServiceASGIApplication(Services()),
    ]

    async def route(scope, receive, send):
        await next(app for app in apps if scope["path"].startswith(app.path))(scope, receive, send)

    class Server(uvicorn.Server):
        async def shutdown(self, sockets=None):
            """As a crash would: no request gets an answer."""
            for server in self.servers:
                server.close()
            for connection in list(self.server_state.connections):
                connection.transport.abort()
            await asyncio.sleep(0)

    server, listener = Server(uvicorn.Config(route, lifespan="off", log_level="critical")), _bind(backend.port)
    listener.listen(128)
    thread = threading.Thread(target=server.run, args=([listener],), daemon=True)
    thread.start()

    def stop():
        server.should_exit = True
        thread.join()

    return stop
