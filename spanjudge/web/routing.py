"""What every route shares: bounded JSON bodies, turns at the store, and the server's workspace."""

import asyncio
from collections.abc import AsyncIterator, Callable, Coroutine, Sequence
from typing import Annotated, Any

import msgspec
from fastapi import Depends, HTTPException, Request, Response
from fastapi.dependencies.utils import get_flat_params
from fastapi.routing import APIRoute
from pydantic import BaseModel, ValidationError
from starlette.concurrency import run_in_threadpool

from spanjudge.errors import Conflict, NotFound, TooFewResults, UsageError, suggestion
from spanjudge.scheduler.backfill import AlreadyRunning
from spanjudge.server.backfills import TooManyBackfills
from spanjudge.web.workspace import FrontWorkspace
from spanjudge.yaml_files import explain

MAX_BODY_BYTES = 8 << 20
MAX_PROBLEMS_SHOWN = 5
QUERIES_AT_ONCE = 3
WAIT_FOR_TURN_S = 20

_STATUSES = (
    (NotFound, 404),
    (UsageError, 400),
    (AlreadyRunning, 409),
    (Conflict, 409),
    (TooFewResults, 422),
    (TooManyBackfills, 429),
)


class _BoundedRequest(Request):
    def __init__(self, request: Request, model: Any) -> None:
        super().__init__(request.scope, request.receive)
        self._model = model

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
        """FastAPI would validate on the loop, and checking a filter or a prompt takes too long for that."""
        return await run_in_threadpool(self._read, await self.body())

    def _read(self, body: bytes) -> Any:
        try:
            plain = msgspec.json.decode(body)  # strict, so that no NaN or half a character gets any further
            return self._model.model_validate(plain) if hasattr(self._model, "model_validate") else plain
        except ValidationError as invalid:
            raise HTTPException(422, worded(invalid.errors(), self._model)) from None
        except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
            raise HTTPException(400, f"the body is not valid JSON: {error}") from None


class Route(APIRoute):
    def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Response]]:
        handle = super().get_route_handler()
        model = self.body_field.field_info.annotation if self.body_field else None
        known = {parameter.alias for parameter in get_flat_params(self.dependant)}

        async def bounded(request: Request) -> Response:
            if request.method in ("GET", "DELETE") and request.url.path.startswith("/v1/"):
                for name in request.query_params.keys() - known:  # a misspelt filter would return everything
                    raise HTTPException(422, f"there is no parameter {name!r:.80}{suggestion(name, sorted(known))}")
            response = await handle(_BoundedRequest(request, model))
            if request.method != "GET":
                request.app.state.workspace.forget_totals()
            return response

        return bounded


class Json(Response):
    """Rows go out as they are, without a walk through them in Python."""

    media_type = "application/json"

    def render(self, content: Any) -> bytes:
        return msgspec.json.encode(content)


def status_of(error: Exception) -> int:
    """Any other error of ours means that the store is busy or that a query ran too long."""
    return next((status for kind, status in _STATUSES if isinstance(error, kind)), 503)


def worded(errors: Sequence[Any], model: type[BaseModel] | None = None) -> str:
    """Pydantic's errors as one line. Given the body's model, an unknown key gets the nearest known one."""
    if isinstance(errors[0].get("input"), bytes):
        return "send the body as JSON, with Content-Type: application/json"

    def problem(error: Any) -> str:
        if error["type"] == "string_type":  # a file's advice, to put it in quotes, speaks of YAML
            return "should be text"
        return explain(error, model or BaseModel)

    return "; ".join(
        f"{'.'.join(map(str, error['loc'])) or 'body':.200}: {problem(error)}" for error in errors[:MAX_PROBLEMS_SHOWN]
    )


async def _workspace(request: Request) -> FrontWorkspace:
    workspace: FrontWorkspace = request.app.state.workspace
    return workspace


async def _workspace_in_turn(request: Request) -> AsyncIterator[FrontWorkspace]:
    turns: asyncio.Semaphore = request.app.state.turns
    try:
        await asyncio.wait_for(turns.acquire(), WAIT_FOR_TURN_S)
    except TimeoutError:
        raise HTTPException(503, "the server is busy with other queries; try again", {"Retry-After": "5"}) from None
    try:
        yield request.app.state.workspace
    finally:
        turns.release()


Using = Annotated[FrontWorkspace, Depends(_workspace)]
# For routes that query the store. They are plain functions, so FastAPI runs them in threads, and few run at once.
Querying = Annotated[FrontWorkspace, Depends(_workspace_in_turn, scope="function")]
