"""The HTTP port, behind its guard: OTLP goes straight to its receiver, and the rest to FastAPI."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress

from fastapi.responses import PlainTextResponse
from starlette.middleware.body_limit import RequestBodyLimitMiddleware
from starlette.routing import Match
from starlette.types import ASGIApp, Receive, Scope, Send

from spanjudge.collector.http_receiver import PATHS, HttpReceiver
from spanjudge.collector.intake import Intake
from spanjudge.errors import SpanjudgeError
from spanjudge.server.front import Front
from spanjudge.server.health import Health
from spanjudge.storage import lookup
from spanjudge.web.access.guard import guarded
from spanjudge.web.access.logins import LOGINS_FILE, Logins
from spanjudge.web.api.rows import describe_rows
from spanjudge.web.prometheus import metrics_routes
from spanjudge.web.site import make_site
from spanjudge.web.workspace import FrontWorkspace
from spanjudge.workspace import protocol

LEARN_EVERY_S = 5


@asynccontextmanager
async def application(front: Front) -> AsyncIterator[ASGIApp]:
    workspace = FrontWorkspace(front)
    app = _dispatcher(workspace, front.intake, front.health)
    logins = Logins(front.store.folder.path / LOGINS_FILE, front.tokens)
    learning = asyncio.create_task(_learn_ids(workspace))
    try:
        yield guarded(app, front.monitoring.config.server, front.tokens, logins)
    finally:
        learning.cancel()
        await workspace.workers.close()


async def _learn_ids(workspace: FrontWorkspace) -> None:
    """So that the first trace opened in a large store comes as quickly as the next."""
    while True:
        with suppress(SpanjudgeError):  # a search will meet the same fault, and show it
            await asyncio.to_thread(lookup.prepare, workspace.reader)
        await asyncio.sleep(LEARN_EVERY_S)


def _dispatcher(workspace: FrontWorkspace, intake: Intake, health: Health) -> ASGIApp:
    receiver = HttpReceiver(intake)
    site = make_site(workspace)
    site.include_router(metrics_routes(workspace))
    describe_rows(site, workspace.reader)
    limited_site = RequestBodyLimitMiddleware(site, intake.max_request_bytes)

    def site_takes(scope: Scope) -> bool:
        """The API lists traces at the path to which OTLP posts them."""
        return scope["method"] != "POST" and any(route.matches(scope)[0] is Match.FULL for route in site.routes)

    async def dispatch(scope: Scope, receive: Receive, send: Send) -> None:
        app: ASGIApp = limited_site
        if scope["path"] in PATHS and not site_takes(scope):
            app = receiver
        elif scope["path"] == "/healthz":
            problem = health.problem()
            app = PlainTextResponse(
                f"{problem or 'ok'}\n", 503 if problem else 200, {protocol.VERSION_HEADER: protocol.VERSION}
            )
        await app(scope, receive, send)

    return dispatch
