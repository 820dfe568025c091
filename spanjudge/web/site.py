"""The UI and the API as one application, and how an error becomes a page or a JSON reply."""

import asyncio
from importlib.metadata import version
from typing import Any

from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.staticfiles import StaticFiles
from pydantic import BaseModel
from starlette.exceptions import HTTPException
from starlette.routing import Match

from spanjudge.errors import SpanjudgeError
from spanjudge.web.api import annotations, datasets, evaluators, langfuse, monitors, phoenix, traces
from spanjudge.web.api.operations import operation_routes
from spanjudge.web.pages import add_evaluator, causes, experiments, lists, overview, review, session, trace, trends
from spanjudge.web.pages import datasets as dataset_pages
from spanjudge.web.pages import monitors as monitor_pages
from spanjudge.web.pages.rendering import STATIC, STATIC_URL, render
from spanjudge.web.routing import QUERIES_AT_ONCE, Json, status_of, worded
from spanjudge.web.workspace import FrontWorkspace

_METHODS = ("GET", "HEAD", "POST", "PUT", "DELETE")


class Problem(BaseModel):
    detail: str


def make_site(workspace: FrontWorkspace) -> FastAPI:
    site = FastAPI(
        title="spanjudge",
        version=version("spanjudge"),
        openapi_url="/v1/openapi.json",
        docs_url=None,
        redoc_url=None,
        redirect_slashes=False,
        generate_unique_id_function=lambda route: route.name,
        exception_handlers=dict.fromkeys((SpanjudgeError, HTTPException, RequestValidationError), _explain),
    )
    site.state.workspace, site.state.turns = workspace, asyncio.Semaphore(QUERIES_AT_ONCE)
    problems: dict[int | str, dict[str, Any]] = {
        "4XX": {"model": Problem, "description": "What is wrong with the request."},
        503: {"model": Problem, "description": "The store is busy, or the query ran too long."},
    }
    for api in (traces, annotations, evaluators, monitors, datasets):
        site.include_router(api.router, prefix="/v1", responses=problems)
    for router in (phoenix.router, langfuse.router, operation_routes(workspace)):
        site.include_router(router, responses=problems)
    for pages in (
        overview,
        trends,
        causes,
        lists,
        trace,
        session,
        add_evaluator,
        monitor_pages,
        review,
        dataset_pages,
        experiments,
    ):
        site.include_router(pages.router, include_in_schema=False)
    site.mount(STATIC_URL, StaticFiles(directory=STATIC))
    return site


async def _explain(request: Request, error: Exception) -> Response:
    headers = None
    if isinstance(error, HTTPException):
        status, detail, headers = error.status_code, error.detail, error.headers
        if status == 405:
            headers = {"Allow": ", ".join(method for method in _METHODS if _is_routed(request, method))}
    elif isinstance(error, RequestValidationError):
        status, detail = 422, worded(error.errors())
    else:
        status, detail = status_of(error), str(error)
    if request.url.path.startswith("/v1/") or "text/html" not in request.headers.get("accept", ""):
        return Json({"detail": detail}, status, headers)
    return render("error.html", status_code=status, status=status, detail=detail)


def _is_routed(request: Request, method: str) -> bool:
    """Starlette's own `Allow` names only the first route of a path."""
    scope = {**request.scope, "method": method}
    return any(route.matches(scope)[0] is Match.FULL for route in request.app.routes)
