"""Runs uvicorn as one task among others on the server's loop."""

import asyncio
import socket
import ssl
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager
from functools import partial
from typing import Any, cast

import uvicorn
from starlette.types import ASGIApp
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

FINISH_REQUESTS_S = 2
MAX_HEADER_BYTES = 1 << 20
HEADER_TIMEOUT_S = 30


class _Uvicorn(uvicorn.Server):
    @contextmanager
    def capture_signals(self) -> Iterator[None]:
        """Signals are for whoever runs the whole server."""
        yield


class _Protocol(HttpToolsProtocol):
    """uvicorn takes headers of any size and waits for them for ever, and that is before anyone has shown a token."""

    _header_bytes = 0
    _deadline: asyncio.TimerHandle

    def __init__(self, *, header_timeout_s: float, **options: Any) -> None:
        super().__init__(**options)
        self._header_timeout_s = header_timeout_s

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._await_headers()

    def connection_lost(self, exc: Exception | None) -> None:
        self._deadline.cancel()
        super().connection_lost(exc)

    def data_received(self, data: bytes) -> None:
        if self._deadline.cancelled() and self.cycle is not None and self.cycle.response_complete:
            self._await_headers()
        self._header_bytes += len(data)
        super().data_received(data)
        if self._header_bytes > MAX_HEADER_BYTES and not self.transport.is_closing():
            self.send_400_response(f"The headers are larger than {MAX_HEADER_BYTES >> 20} MiB.")

    def _await_headers(self) -> None:
        self._deadline = self.loop.call_later(self._header_timeout_s, self.transport.close)

    def on_headers_complete(self) -> None:
        self._deadline.cancel()
        super().on_headers_complete()

    def on_body(self, body: bytes) -> None:
        self._header_bytes = 0
        super().on_body(body)

    def on_message_complete(self) -> None:
        self._header_bytes = 0
        super().on_message_complete()


@asynccontextmanager
async def serving_http(
    app: ASGIApp, listener: socket.socket, tls: ssl.SSLContext | None, header_timeout_s: float = HEADER_TIMEOUT_S
) -> AsyncIterator[None]:
    config = uvicorn.Config(
        app,
        interface="asgi3",
        http=cast(type[asyncio.Protocol], partial(_Protocol, header_timeout_s=header_timeout_s)),
        lifespan="off",
        ws="none",
        log_level="error",
        access_log=False,
        server_header=False,
        proxy_headers=False,
        ssl_context_factory=(lambda *_: tls) if tls else None,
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
