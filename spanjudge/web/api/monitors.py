"""Monitors, their reports and their backfills."""

from typing import Annotated

from fastapi import APIRouter, Query, Response
from pydantic import BaseModel, ConfigDict, Field

from spanjudge.alerts.states import AlertStatus
from spanjudge.analysis.ledger import Ledger
from spanjudge.analysis.reports import ReportRow
from spanjudge.errors import UsageError
from spanjudge.scheduler.saved import SavedMonitor
from spanjudge.scheduler.spec import Rate
from spanjudge.web.routing import Json, Querying, Route, Using
from spanjudge.workspace.backfills import BackfillRun
from spanjudge.workspace.monitors import Monitor

router = APIRouter(route_class=Route, tags=["Monitors"])


class Monitors(BaseModel):
    data: list[Monitor]


class Alerts(BaseModel):
    data: list[AlertStatus]


class Lines(BaseModel):
    data: list[ReportRow]


class Backfills(BaseModel):
    data: list[BackfillRun]


class Period(BaseModel):
    where: str | None = Field(default=None, description="Narrows the monitor's filter.", examples=["kind = 'LLM'"])
    since: str | None = Field(default=None, description="An age, or an ISO date or time.", examples=["7d"])
    until: str | None = None


class Report(Period):
    by: list[Annotated[str, Field(max_length=256)]] = Field(
        default=[], max_length=8, description="hour, day, week, release, a column or an attribute. Repeatable."
    )


class NewBackfill(Period):
    model_config = ConfigDict(extra="forbid", strict=True)

    monitor: str
    sample: Rate | None = Field(default=None, description="In place of the monitor's.")
    max_usd: float | None = Field(default=None, ge=0, description="Its own allowance, in place of the daily budget.")


@router.get("/monitors", response_model=Monitors)
def list_monitors(workspace: Using) -> Json:
    return Json({"data": [workspace.monitors.describe(name) for name in workspace.all_as_run()]})


@router.post("/monitors", response_model=SavedMonitor, status_code=201)
async def create_monitor(workspace: Using, monitor: SavedMonitor) -> SavedMonitor:
    """Save an evaluator on the server, with the monitor of the same name that runs it."""
    return await workspace.monitoring.create(monitor)


@router.get("/monitors/{name}", response_model=Monitor)
def get_monitor(workspace: Using, name: str) -> Json:
    return Json(workspace.monitors.describe(name))


@router.put("/monitors/{name}", response_model=SavedMonitor)
async def replace_monitor(workspace: Using, name: str, monitor: SavedMonitor) -> SavedMonitor:
    """Replace a saved monitor. A changed evaluator is a new version, and the old one's results stay.

    It is refused with 409 if the monitor has been edited since the `revision` that the body has.
    """
    if monitor.name != name:
        raise UsageError("a monitor cannot be renamed, as its results go by its name; make another")
    return await workspace.monitoring.replace(monitor)


@router.delete("/monitors/{name}", status_code=204, response_class=Response)
async def delete_monitor(workspace: Using, name: str, revision: str | None = None) -> None:
    """Remove a saved monitor, and cancel its backfill. Its results stay. With `revision`, only if it has that."""
    await workspace.monitoring.delete(name, revision)


@router.post("/monitors/{name}/pause", response_model=Monitor)
def pause(workspace: Using, name: str) -> Json:
    """Spans that arrive while it is paused count as not sampled. A backfill can take them in."""
    return Json(workspace.monitors.set_paused(name, True))


@router.post("/monitors/{name}/resume", response_model=Monitor)
def resume(workspace: Using, name: str) -> Json:
    return Json(workspace.monitors.set_paused(name, False))


@router.get("/monitors/{name}/ledger", response_model=Ledger)
def get_ledger(workspace: Querying, name: str) -> Json:
    """seen = filtered_out + not_sampled + waiting + scored + skipped + failed, with spend and the last error."""
    return Json(workspace.monitors.ledger(name))


@router.get("/monitors/{name}/report", response_model=Lines)
def get_report(workspace: Querying, name: str, wanted: Annotated[Report, Query()]) -> Json:
    """Means and label shares with 95% intervals, and agreement with people."""
    by, since, until = [*filter(None, wanted.by)], wanted.since, wanted.until
    return Json({"data": workspace.monitors.report(name, by=by, since=since, until=until, where=wanted.where).rows})


@router.get("/alerts", response_model=Alerts)
def list_alerts(workspace: Using) -> Json:
    """Each alert, once for each evaluator that it watches."""
    return Json({"data": workspace.monitors.alerts()})


@router.get("/backfills", response_model=Backfills)
def list_backfills(workspace: Using) -> Json:
    """Those that this server has run since it started, newest first."""
    return Json({"data": workspace.backfills.recent()})


@router.post("/backfills", response_model=BackfillRun, status_code=202)
def start_backfill(workspace: Using, wanted: NewBackfill) -> Json:
    """Run a monitor on stored spans. What has a result is not evaluated again, so the same request resumes."""
    return Json(
        workspace.backfills.start(**{key: value for key, value in wanted if value != "" or key == "monitor"}), 202
    )


@router.get("/backfills/{id}", response_model=BackfillRun)
def get_backfill(workspace: Using, id: str) -> Json:
    return Json(workspace.backfills.get(id))


@router.post("/backfills/{id}/cancel", response_model=BackfillRun)
def cancel_backfill(workspace: Using, id: str) -> Json:
    """It starts no further call, and keeps those under way. While they last, it is `cancelled` and still running."""
    return Json(workspace.backfills.cancel(id))
