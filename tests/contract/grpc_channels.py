"""The gRPC channels, against a server on loopback."""

import asyncio
import contextlib
import itertools

import grpc

from holdoff import why
from holdoff.adapters.grpc import retrying_channel
from tests.contract.differences import ERRORS
from tests.contract.drivers import Blocking, Driver
from tests.contract.service import FATAL, OK, status_of
from tests.servers.grpc_server import UNARY, GrpcServer

OPTIONS = [("grpc.enable_http_proxy", 0)]  # a proxy variable would lead away from loopback


class Grpc(Driver):
    """One server serves every case. A call names its case, so one that arrives late cannot disturb the next."""

    errors, group, remote = ERRORS["grpc"], UNARY, True
    threads = ("ThreadPoolExecutor", "channel_spin", "_poll_wrapper")  # the server's, and grpcio's
    target, services, numbers = None, {}, itertools.count()

    @staticmethod
    @contextlib.contextmanager
    def serving():
        def serve(context):
            service = Grpc.services.get(dict(context.invocation_metadata())["case"])
            if (answer := service.begin().result() if service else FATAL) != OK:
                context.abort(grpc.StatusCode[status_of(answer)], answer)

        options = [*OPTIONS, ("grpc.enable_retries", 0)]
        # Channels with the same options share a connection, so this one saves each case from making its own.
        with GrpcServer() as server, grpc.insecure_channel(server.target, options) as keeps_connection:
            server.answer([serve, OK.encode()])
            Grpc.target = server.target
            with contextlib.suppress(grpc.RpcError):
                keeps_connection.unary_unary(UNARY)(b"", metadata=[("case", "none")], wait_for_ready=True, timeout=30)
            yield

    def connect(self, stack, open_channel):
        case = str(next(self.numbers))
        self.services[case], self.metadata = self.service, [("case", case)]
        stack.callback(self.services.pop, case)
        self.channel = retrying_channel(self.policy, open_channel, self.target, options=OPTIONS, **self.hooks)
        self.stub = self.channel.unary_unary(UNARY, response_deserializer=bytes.decode)

    def is_cancel(self, error):
        return isinstance(error, grpc.RpcError) and error.code() is grpc.StatusCode.CANCELLED

    def name_of(self, error):
        return error.code().name


class GrpcAio(Grpc):
    name, can = "grpc_aio", Driver.can - {"stop"}

    async def open(self, stack):
        self.connect(stack, grpc.aio.insecure_channel)
        await stack.enter_async_context(self.channel)

    def call(self):
        self.rpc = self.stub(b"", metadata=self.metadata)
        return self.rpc

    def cancel(self, work):
        self.rpc.cancel()


class GrpcBlocking(Grpc, Blocking):
    """Cancels by closing the channel."""

    name, can = "grpc_blocking", Blocking.can - {"stop"} | {"cancel"}
    closed = False

    async def open(self, stack):
        self.connect(stack, grpc.insecure_channel)
        stack.enter_context(self.channel)

    def call(self):
        return self.stub(b"", metadata=self.metadata)

    def cancel(self, work):
        self.closed = True
        self.channel.close()

    def is_cancel(self, error):
        """The close may race with the start of the call, or with an attempt's own error."""
        if isinstance(error, ValueError):
            return "closed" in str(error)
        return super().is_cancel(error) or (self.closed and isinstance(error, grpc.RpcError) and not why(error))


class GrpcFuture(GrpcBlocking):
    name = "grpc_future"

    def start(self):
        def report(future):
            if future.cancelled():
                work.cancel()
            elif error := future.exception():
                work.set_exception(error)
            else:
                work.set_result(future.result())

        loop = asyncio.get_running_loop()
        work, self.future = loop.create_future(), self.stub.future(b"", metadata=self.metadata)
        self.future.add_done_callback(lambda future: loop.call_soon_threadsafe(report, future))
        return work

    def cancel(self, work):
        self.future.cancel()


GRPC = [GrpcBlocking, GrpcFuture, GrpcAio]
