"""The front process: takes OTLP into the inbox, serves the UI and API, and keeps the other processes alive."""

import asyncio
import socket
from collections.abc import AsyncIterator, Iterator
from contextlib import AsyncExitStack, asynccontextmanager, contextmanager
from dataclasses import dataclass
from pathlib import Path

import uvicorn
from filelock import Timeout
from starlette.types import ASGIApp

from spanjudge.collector.grpc_receiver import start_grpc
from spanjudge.collector.intake import Intake
from spanjudge.errors import SpanjudgeError, UsageError
from spanjudge.scheduler.state import State
from spanjudge.store import Store
from spanjudge.web import children
from spanjudge.web.app import make_app
from spanjudge.web.monitoring import Monitoring
from spanjudge.web.services import Services

FINISH_REQUESTS_S = 2


@dataclass(frozen=True)
class Address:
    host: str
    port: int

    @classmethod
    def parse(cls, text: str) -> "Address":
        host, _, port = text.rpartition(":")
        if not port.isdecimal() or int(port) > 65_535:
            raise UsageError(f"{text!r} is not an address: write HOST:PORT, such as 127.0.0.1:4318")
        return cls(host.strip("[]") or "127.0.0.1", int(port))

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"


@dataclass(frozen=True)
class Running:
    services: Services
    http: Address  # as bound, so with the real port where 0 was asked for
    grpc: Address


@asynccontextmanager
async def serving(data: Path, config_path: Path | None, *, http: Address, grpc: Address) -> AsyncIterator[Running]:
    """Serve for as long as the block runs. Then stop in order: receivers, evaluation, and last the writer."""
    store = Store(data)
    state = State(store.folder)
    monitoring = Monitoring(state, config_path)
    async with AsyncExitStack() as stack:
        try:
            stack.enter_context(store.folder.lock("server").acquire(timeout=1))
        except Timeout:
            raise SpanjudgeError(f"another server is running on {store.folder.path}") from None
        listener = stack.enter_context(_listen(http))
        writer = children.Child("writer", children.write, store.folder.path)
        stack.push_async_callback(writer.stop)
        monitoring.start()
        stack.push_async_callback(monitoring.stop)
        stack.callback(asyncio.create_task(monitoring.watch()).cancel)

        intake = Intake(store.folder.inbox)
        stack.push_async_callback(intake.close)
        grpc_server, grpc_port = await start_grpc(intake, str(grpc))
        stack.push_async_callback(grpc_server.stop, FINISH_REQUESTS_S)
        services = Services(store, state, monitoring, writer)
        await stack.enter_async_context(_http_server(make_app(services, intake), listener))
        yield Running(services, Address(http.host, listener.getsockname()[1]), Address(grpc.host, grpc_port))


def _listen(address: Address) -> socket.socket:
    family = socket.AF_INET6 if ":" in address.host else socket.AF_INET
    try:
        return socket.create_server((address.host, address.port), family=family, backlog=2_048)
    except OSError as error:
        raise SpanjudgeError(f"cannot listen on {address}: {error.strerror}; choose another with --http") from None


class _Uvicorn(uvicorn.Server):
    @contextmanager
    def capture_signals(self) -> Iterator[None]:
        """Signals are for whoever runs the whole server."""
        yield


@asynccontextmanager
async def _http_server(app: ASGIApp, listener: socket.socket) -> AsyncIterator[None]:
    config = uvicorn.Config(
        app,
        interface="asgi3",
        lifespan="off",
        ws="none",
        log_level="error",
        access_log=False,
        server_header=False,
        proxy_headers=False,
        timeout_keep_alive=120,  # longer than exporters keep an idle connection, so that they are the ones to close it
        timeout_graceful_shutdown=FINISH_REQUESTS_S,
    )
    server = _Uvicorn(config)
    running = asyncio.create_task(server.serve([listener]))
    try:
        yield
    finally:
        server.should_exit = True
        await running
