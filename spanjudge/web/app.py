"""The HTTP port: OTLP goes straight to its receiver, and the rest to FastAPI."""

from fastapi.responses import PlainTextResponse
from starlette.types import ASGIApp, Receive, Scope, Send

from spanjudge.collector.http_receiver import PATHS, HttpReceiver
from spanjudge.collector.intake import Intake
from spanjudge.web.metrics import metrics_routes
from spanjudge.web.services import Services
from spanjudge.web.site import make_site


def make_app(services: Services, intake: Intake) -> ASGIApp:
    receiver = HttpReceiver(intake)
    site = make_site(services)
    site.include_router(metrics_routes(services))

    @site.get("/healthz", response_class=PlainTextResponse)
    def health() -> PlainTextResponse:
        problem = services.problem()
        return PlainTextResponse(f"{problem or 'ok'}\n", 503 if problem else 200)

    async def dispatch(scope: Scope, receive: Receive, send: Send) -> None:
        await (receiver if scope["path"] in PATHS else site)(scope, receive, send)

    return dispatch
