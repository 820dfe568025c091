"""The front process: takes OTLP into the inbox, serves the UI and API, and keeps the other processes alive."""

import asyncio
import logging
import socket
from collections.abc import AsyncIterator, Callable
from contextlib import AbstractAsyncContextManager, AsyncExitStack, asynccontextmanager
from dataclasses import dataclass
from pathlib import Path

from filelock import Timeout
from starlette.types import ASGIApp

from spanjudge.collector.grpc_receiver import start_grpc
from spanjudge.collector.intake import Intake
from spanjudge.collector.limits import fixed_decoders
from spanjudge.errors import SpanjudgeError, UsageError
from spanjudge.scheduler.state import State
from spanjudge.server.backups import keep_backing_up
from spanjudge.server.health import Health
from spanjudge.server.http_server import FINISH_REQUESTS_S, serving_http
from spanjudge.server.monitoring import Monitoring
from spanjudge.server.reload import WATCH_EVERY_S, Reloader
from spanjudge.server.supervisor import Child
from spanjudge.server.tls import load_tls
from spanjudge.server.tokens import ADMIN_VARIABLE, Tokens, is_loopback
from spanjudge.store import Store

log = logging.getLogger(__name__)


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
class Front:
    """The parts of the front process that the HTTP application is built on."""

    store: Store
    state: State
    monitoring: Monitoring
    intake: Intake
    health: Health
    tokens: Tokens


Application = Callable[[Front], AbstractAsyncContextManager[ASGIApp]]


@dataclass(frozen=True)
class Running:
    front: Front
    http: Address  # as bound, so with the real port where 0 was asked for
    grpc: Address
    tls: bool

    @property
    def url(self) -> str:
        return f"{'https' if self.tls else 'http'}://{self.http}"


@asynccontextmanager
async def serving(
    application: Application, data: Path, config_path: Path | None, *, http: Address, grpc: Address
) -> AsyncIterator[Running]:
    """Serve for as long as the block runs. Then stop in order: receivers, evaluation, and last the writer."""
    store = Store(data)
    store.folder.require_writable()
    state = State(store.folder)
    reloader = Reloader(config_path)
    monitoring = Monitoring(store.folder, reloader.read())
    spec = monitoring.config.server
    tokens = _tokens(monitoring, http, grpc)
    fixed_decoders()  # a bad value would stop the writer, but not the receivers
    tls = load_tls(spec.tls, monitoring.config.base_dir) if spec.tls else None
    async with AsyncExitStack() as stack:
        try:
            stack.enter_context(store.folder.lock("server").acquire(timeout=1))
        except Timeout:
            raise SpanjudgeError(f"another server is running on {store.folder.path}") from None
        listener = stack.enter_context(_listen(http))
        monitoring.keep_policy(monitoring.config)  # before there is a writer to apply a stale one
        writer = Child("writer", store.folder.path)
        stack.push_async_callback(writer.stop)
        monitoring.start()
        stack.push_async_callback(monitoring.stop)
        health = Health(store.folder, writer, monitoring)
        backups = keep_backing_up(store.folder.path, lambda: monitoring.config.backup)
        for watch in (reloader.watch(monitoring), health.watch(), backups, _watch_server_section(monitoring)):
            stack.callback(asyncio.create_task(watch).cancel)

        intake = Intake(store.folder.inbox, max_request_bytes=spec.max_request_mib << 20)
        stack.push_async_callback(intake.close)
        grpc_server, grpc_port = await start_grpc(
            intake, str(grpc), rights=tokens.header_rights if tokens else None, credentials=tls.grpc if tls else None
        )
        stack.push_async_callback(grpc_server.stop, FINISH_REQUESTS_S)
        front = Front(store, state, monitoring, intake, health, tokens)
        app = await stack.enter_async_context(application(front))
        await stack.enter_async_context(serving_http(app, listener, tls.http if tls else None))
        http_port = listener.getsockname()[1]
        yield Running(front, Address(http.host, http_port), Address(grpc.host, grpc_port), tls is not None)


def _tokens(monitoring: Monitoring, *addresses: Address) -> Tokens:
    tokens = Tokens(monitoring.config.server.tokens)
    for address in addresses:
        if not tokens and not is_loopback(address.host):
            raise UsageError(
                f"other machines could reach {address}, so it needs a token: set {ADMIN_VARIABLE} to a long random "
                "text, such as what `openssl rand -hex 32` prints, or listen on 127.0.0.1"
            )
    return tokens


async def _watch_server_section(monitoring: Monitoring) -> None:
    started = seen = monitoring.config.server
    while True:
        await asyncio.sleep(WATCH_EVERY_S)
        if monitoring.config.server not in (started, seen):
            log.warning("the config's `server:` section has changed, which takes effect only after a restart")
        seen = monitoring.config.server


def _listen(address: Address) -> socket.socket:
    family = socket.AF_INET6 if ":" in address.host else socket.AF_INET
    try:
        return socket.create_server((address.host, address.port), family=family, backlog=2_048)
    except OSError as error:
        raise SpanjudgeError(f"cannot listen on {address}: {error.strerror}; choose another with --http") from None
