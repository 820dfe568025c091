"""What every route shares: bounded JSON bodies, turns at the store, and the server's services."""

import asyncio
from collections.abc import AsyncIterator, Callable, Coroutine
from typing import Annotated, Any

import msgspec
from fastapi import Depends, HTTPException, Request, Response
from fastapi.routing import APIRoute
from starlette.concurrency import run_in_threadpool

from spanjudge.web.services import Services

MAX_BODY_BYTES = 8 << 20
QUERIES_AT_ONCE = 3
WAIT_FOR_TURN_S = 20


class _BoundedRequest(Request):
    async def body(self) -> bytes:
        if not hasattr(self, "_body"):
            received = bytearray()
            async for chunk in self.stream():
                received += chunk
                if len(received) > MAX_BODY_BYTES:
                    raise HTTPException(413, f"a request's body may have at most {MAX_BODY_BYTES >> 20} MiB")
            self._body = bytes(received)
        return self._body

    async def json(self) -> Any:
        """Strict JSON, so that no NaN or half a character gets any further."""
        try:
            return await run_in_threadpool(msgspec.json.decode, await self.body())
        except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
            raise HTTPException(400, f"the body is not valid JSON: {error}") from None


class Route(APIRoute):
    def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Response]]:
        handle = super().get_route_handler()

        async def bounded(request: Request) -> Response:
            response = await handle(_BoundedRequest(request.scope, request.receive))
            if request.method != "GET":
                request.app.state.services.recent.forget()
            return response

        return bounded


class Json(Response):
    """Rows go out as they are, without a walk through them in Python."""

    media_type = "application/json"

    def render(self, content: Any) -> bytes:
        return msgspec.json.encode(content)


async def _services(request: Request) -> Services:
    services: Services = request.app.state.services
    return services


async def _services_in_turn(request: Request) -> AsyncIterator[Services]:
    turns: asyncio.Semaphore = request.app.state.turns
    try:
        await asyncio.wait_for(turns.acquire(), WAIT_FOR_TURN_S)
    except TimeoutError:
        raise HTTPException(503, "the server is busy with other queries; try again", {"Retry-After": "5"}) from None
    try:
        yield request.app.state.services
    finally:
        turns.release()


Using = Annotated[Services, Depends(_services)]
# For routes that query the store. They are plain functions, so FastAPI runs them in threads, and few run at once.
Querying = Annotated[Services, Depends(_services_in_turn, scope="function")]
