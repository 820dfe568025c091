"""OTLP over gRPC. Requests stay bytes, as that is how the inbox keeps them."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable, Collection
from contextlib import asynccontextmanager
from functools import partial
from typing import Any, NoReturn, TypeAlias

import grpc

from spanjudge.collector import replies
from spanjudge.collector.intake import Intake
from spanjudge.collector.limits import BadRequest
from spanjudge.collector.otlp.messages import Message, Signal
from spanjudge.collector.server_spec import Right
from spanjudge.errors import SpanjudgeError, StorageUnavailable

Rights = Callable[[str, str], Awaitable[Collection[Right]]]  # of an `authorization` header, from that sender
Context: TypeAlias = "grpc.aio.ServicerContext[bytes, bytes]"

SERVICES: dict[Signal | None, str] = {
    "spans": "opentelemetry.proto.collector.trace.v1.TraceService",
    "logs": "opentelemetry.proto.collector.logs.v1.LogsService",
    None: "opentelemetry.proto.collector.metrics.v1.MetricsService",  # dropped, as over HTTP
}
READS_AT_ONCE = 8
SLOW_AFTER_S = 0.5
SLOW_READS_AT_ONCE = 24

_CODES = {code.value[0]: code for code in grpc.StatusCode}


async def start_grpc(
    intake: Intake,
    address: str,
    *,
    rights: Rights | None = None,
    credentials: grpc.ServerCredentials | None = None,
) -> tuple[grpc.aio.Server, int]:
    """Serve traces and logs on HOST:PORT. Returns the server and its port. With no `rights`, anyone may send."""
    server = grpc.aio.server(
        options=[
            ("grpc.max_receive_message_length", intake.max_request_bytes),
            ("grpc.so_reuseport", 0),  # or a second server would share the port, and the spans, without a word
            ("grpc.http2.bdp_probe", 0),  # or it widens the windows, and buffers calls that wait their turn
        ]
    )
    receiver = _Receiver(intake, rights)
    for signal, service in SERVICES.items():
        # The same on the wire as a unary method, but the message is not read until the handler asks for it.
        export: Any = grpc.stream_unary_rpc_method_handler(partial(receiver.export, signal))
        server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler(service, {"Export": export})])
    try:
        port = server.add_secure_port(address, credentials) if credentials else server.add_insecure_port(address)
    except RuntimeError as error:
        raise SpanjudgeError(
            f"cannot listen for gRPC on {address}: the port is in use, or the address is not this machine's"
        ) from error
    await server.start()
    return server, port


class _Receiver:
    def __init__(self, intake: Intake, rights: Rights | None) -> None:
        self._intake = intake
        self._rights = rights
        self._reads = _Reads()

    async def export(self, signal: Signal | None, _requests: object, context: Context) -> bytes:
        if self._rights:
            tokens = (str(value) for key, value in context.invocation_metadata() or () if key == "authorization")
            if not (rights := await self._rights(next(tokens, ""), context.peer())):
                await context.abort(grpc.StatusCode.UNAUTHENTICATED, "send a valid token: `authorization: Bearer ...`")
            if "ingest" not in rights:
                await context.abort(grpc.StatusCode.PERMISSION_DENIED, "this needs the ingest token")
        try:
            return await self._take(signal, context)
        except (BadRequest, StorageUnavailable) as error:
            status = replies.failure(error)
        # Outside `except`: gRPC keeps what `abort` raises, which would keep the error, its frames and so the body.
        return await _refuse(context, status)

    async def _take(self, signal: Signal | None, context: Context) -> bytes:
        with self._intake.request() as hold:
            body = await self._read(context)
            hold(len(body))
            if signal is None:
                return b""
            return bytes(replies.success(await self._intake.submit(body, signal, "protobuf")).SerializeToString())

    async def _read(self, context: Context) -> bytes:
        try:
            async with asyncio.timeout(self._intake.upload_timeout_s) as deadline, self._reads.turn(deadline):
                body = await context.read()
        except TimeoutError:
            raise StorageUnavailable("the request did not arrive in time; try again") from None
        if not isinstance(body, bytes):
            raise BadRequest(f"the call held no request, or one of more than {self._intake.max_request_bytes:,} bytes")
        return body


class _Reads:
    """A message's size is known only once it has been read, so only the number of reads can bound their memory.

    A slow read gives up its turn and goes on beside the others. When too many are slow, the oldest is cut off.
    """

    def __init__(self) -> None:
        self._turns = asyncio.Semaphore(READS_AT_ONCE)
        self._slow: list[asyncio.Timeout] = []

    @asynccontextmanager
    async def turn(self, deadline: asyncio.Timeout) -> AsyncIterator[None]:
        await self._turns.acquire()
        has_turn = True

        def stand_aside() -> None:
            nonlocal has_turn
            has_turn = False
            self._turns.release()
            self._slow.append(deadline)
            if len(self._slow) > SLOW_READS_AT_ONCE and not (oldest := self._slow.pop(0)).expired():
                oldest.reschedule(0)

        timer = asyncio.get_running_loop().call_later(SLOW_AFTER_S, stand_aside)
        try:
            yield
        finally:
            timer.cancel()
            if has_turn:
                self._turns.release()
            elif deadline in self._slow:
                self._slow.remove(deadline)


async def _refuse(context: Context, status: Message) -> NoReturn:
    trailers = [("grpc-status-details-bin", status.SerializeToString())]
    if status.details:  # the only place where the Python SDK looks for the hint
        trailers.append(("google.rpc.retryinfo-bin", replies.RETRY_INFO.SerializeToString()))
    await context.abort(_CODES[status.code], status.message, tuple(trailers))
