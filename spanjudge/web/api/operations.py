"""A route for each of the workspace's operations, made from its signature. `Store(url)` and `--url` call these."""

import asyncio
import inspect
from collections.abc import AsyncGenerator, Callable, Coroutine
from contextlib import aclosing
from functools import partial
from typing import Any

from fastapi import APIRouter, Request, Response
from fastapi.responses import JSONResponse
from fastapi.routing import APIRoute
from starlette.concurrency import run_in_threadpool
from starlette.requests import ClientDisconnect
from starlette.types import Receive, Scope, Send

from spanjudge.errors import SpanjudgeError
from spanjudge.server.worker import answer
from spanjudge.web.routing import status_of
from spanjudge.web.workspace import FrontWorkspace
from spanjudge.workspace import protocol
from spanjudge.workspace.operations import Operation, all_operations

REMEMBERED_CALLS, REMEMBERED_FOR_S = 256, 600
STALLED_CLIENT_S = 60

OPERATIONS = {f"{protocol.PREFIX}/{each.name}": each for each in all_operations()}


def operation_routes(workspace: FrontWorkspace) -> APIRouter:
    changes = _Changes(workspace)

    class OperationRoute(APIRoute):
        def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Response]]:
            """FastAPI only describes these routes. Their bodies are parsed where they are run."""
            return handle

    async def handle(request: Request) -> Response:
        operation = OPERATIONS[request.scope["path"]]
        try:
            body = await request.body()
        except ClientDisconnect:
            return Response(status_code=400)
        if operation.right == "read":
            chunks = _chunks(workspace, operation, body)
        else:
            chunks = changes.once(operation, body, request.headers.get(protocol.KEY_HEADER))
        return _Relay(chunks, media_type=protocol.ARROW if operation.streams else "application/json")

    router = APIRouter(route_class=OperationRoute, tags=["Workspace"])
    for path, operation in OPERATIONS.items():

        def described(body: Any) -> None: ...

        described.__annotations__ = {"body": operation.request}
        router.add_api_route(
            path,
            described,
            methods=["POST"],
            name=operation.name.replace("/", "_"),
            description=f"{inspect.getdoc(operation.method) or ''}\n\nIt needs the {operation.right} right.".strip(),
            response_model=None if operation.streams else operation.reply,
            response_class=_Arrow if operation.streams else JSONResponse,
        )
    return router


class _Arrow(Response):
    media_type = protocol.ARROW


async def _chunks(workspace: FrontWorkspace, operation: Operation, body: bytes) -> AsyncGenerator[bytes, None]:
    job = partial(answer, operation.name, body)
    if operation.in_front:
        yield await run_in_threadpool(b"".join, job(workspace))
        return
    async with aclosing(workspace.workers.stream(operation.service, job, time_limit=operation.time_limit)) as chunks:
        async for chunk in chunks:
            yield chunk


class _Changes:
    """A call that changes something runs to its end though its client is gone. Sent again, it gets that one answer."""

    def __init__(self, workspace: FrontWorkspace) -> None:
        self._workspace = workspace
        self._calls: dict[tuple[str, object], asyncio.Task[bytes]] = {}

    async def once(self, operation: Operation, body: bytes, key: str | None) -> AsyncGenerator[bytes, None]:
        if (id := (operation.name, key or object())) not in self._calls:
            self._calls[id] = asyncio.create_task(self._run(operation, body))
            self._calls[id].add_done_callback(partial(self._ended, id))
        yield await asyncio.shield(self._calls[id])

    async def _run(self, operation: Operation, body: bytes) -> bytes:
        try:
            return b"".join([chunk async for chunk in _chunks(self._workspace, operation, body)])
        finally:
            self._workspace.forget_totals()

    def _ended(self, id: tuple[str, object], call: "asyncio.Task[bytes]") -> None:
        if call.cancelled() or call.exception() or not isinstance(id[1], str):
            self._calls.pop(id, None)
        else:
            call.get_loop().call_later(REMEMBERED_FOR_S, self._calls.pop, id, None)
        for old in [id for id, each in self._calls.items() if each.done()][:-REMEMBERED_CALLS]:
            del self._calls[old]


class _Relay(Response):
    """Sends chunks as they come. An error before the first is an HTTP error, and a later one ends the body."""

    def __init__(self, chunks: AsyncGenerator[bytes, None], media_type: str) -> None:
        super().__init__(media_type=media_type)
        self._chunks = chunks

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        relaying, gone = asyncio.ensure_future(self._relay(send)), asyncio.ensure_future(receive())
        try:
            await asyncio.wait([relaying, gone], return_when=asyncio.FIRST_COMPLETED)
        finally:
            relaying.cancel()
            gone.cancel()
        if relaying.done() and not isinstance(relaying.exception(), TimeoutError):
            relaying.result()

    async def _relay(self, send: Send) -> None:
        async def start(status: int, media_type: str | None) -> None:
            headers = [(b"content-type", str(media_type).encode())]
            await send({"type": "http.response.start", "status": status, "headers": headers})

        has_begun, last = False, b""
        try:
            async with aclosing(self._chunks):
                async for chunk in self._chunks:
                    if not has_begun:
                        await start(200, self.media_type)
                    has_begun = True
                    async with asyncio.timeout(STALLED_CLIENT_S):
                        await send({"type": "http.response.body", "body": chunk, "more_body": True})
        except SpanjudgeError as error:
            if not has_begun:
                await start(status_of(error), "application/json")
            last = protocol.problem(error)
        await send({"type": "http.response.body", "body": last})
