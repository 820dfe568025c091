"""Monitors, their reports and their backfills."""

from dataclasses import dataclass
from typing import Annotated

from fastapi import APIRouter, HTTPException, Query, Response
from pydantic import BaseModel, ConfigDict, Field

from spanjudge.alerts.states import AlertStatus, alert_states
from spanjudge.analysis.ledger import Ledger, ledger
from spanjudge.analysis.reports import ReportRow, report
from spanjudge.errors import NotFound, UsageError
from spanjudge.scheduler.saved import SavedMonitor
from spanjudge.scheduler.selection import Window
from spanjudge.scheduler.spec import Rate
from spanjudge.storage.annotations import Scope
from spanjudge.web.listing import Rows
from spanjudge.web.routing import Json, Querying, Route, Using
from spanjudge.web.services import Services
from spanjudge.workspace.backfills import BackfillRequest, BackfillRun

CANCEL_WAIT_S = 10

router = APIRouter(route_class=Route, tags=["Monitors"])


@dataclass(frozen=True)
class Monitor:
    """`saved` is set for one that was made in the UI or through the API. The config file's cannot be changed here."""

    name: str
    scope: Scope
    where: str | None
    sample: float
    evaluators: list[str]
    live: bool
    paused: bool
    saved: dict[str, object] | None


class Monitors(BaseModel):
    data: list[Monitor]


class Lines(BaseModel):
    data: list[ReportRow]


class Backfills(BaseModel):
    data: list[BackfillRun]


class Period(BaseModel):
    where: str | None = Field(default=None, description="Narrows the monitor's filter.", examples=["kind = 'LLM'"])
    since: str | None = Field(default=None, description="An age, or an ISO date or time.", examples=["7d"])
    until: str | None = None

    @property
    def window(self) -> Window:
        return Window.parse(self.since or None, self.until or None)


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
def list_monitors(services: Using) -> Json:
    return Json({"data": [describe(services, name) for name in services.monitoring.monitors]})


@router.post("/monitors", response_model=SavedMonitor, status_code=201)
async def create_monitor(services: Using, monitor: SavedMonitor) -> SavedMonitor:
    """Save an evaluator on the server, with the monitor of the same name that runs it."""
    if monitor.name in services.monitoring.monitors:
        raise HTTPException(409, f"there is a monitor named {monitor.name!r} already; choose another name")
    await services.monitoring.save(monitor.name, monitor)
    return monitor


@router.get("/monitors/{name}", response_model=Monitor)
def get_monitor(services: Using, name: str) -> Json:
    return Json(describe(services, name))


@router.put("/monitors/{name}", response_model=SavedMonitor)
async def replace_monitor(services: Using, name: str, monitor: SavedMonitor) -> SavedMonitor:
    """Replace a saved monitor. A changed evaluator is a new version, and the old one's results stay."""
    _require_saved(services, name)
    if monitor.name != name:
        raise UsageError("a monitor cannot be renamed, as its results go by its name; make another")
    await services.monitoring.save(name, monitor)
    return monitor


@router.delete("/monitors/{name}", status_code=204, response_class=Response)
async def delete_monitor(services: Using, name: str) -> None:
    """Remove a saved monitor, and cancel its backfill. Its results stay."""
    _require_saved(services, name)
    await services.monitoring.save(name, None)


@router.post("/monitors/{name}/pause", response_model=Monitor)
def pause(services: Using, name: str) -> Json:
    """Spans that arrive while it is paused count as not sampled. A backfill can take them in."""
    services.state.paused.set(True, services.evaluators_of(name)[0].monitor)
    return Json(describe(services, name))


@router.post("/monitors/{name}/resume", response_model=Monitor)
def resume(services: Using, name: str) -> Json:
    services.state.paused.set(None, services.evaluators_of(name)[0].monitor)
    return Json(describe(services, name))


@router.get("/monitors/{name}/ledger", response_model=Ledger)
def get_ledger(services: Querying, name: str) -> Json:
    """seen = filtered_out + not_sampled + waiting + scored + skipped + failed, with spend and the last error."""
    return Json(ledger_of(services, name))


@router.get("/monitors/{name}/report", response_model=Lines)
def get_report(services: Querying, name: str, wanted: Annotated[Report, Query()]) -> Json:
    """Means and label shares with 95% intervals, and agreement with people."""
    return Json({"data": report_of(services, name, wanted)})


@router.get("/alerts", response_model=Rows)
def list_alerts(services: Using) -> Json:
    """Each alert of the config, once for each evaluator that it watches."""
    return Json({"data": alerts_of(services, *services.monitoring.monitors)})


@router.get("/backfills", response_model=Backfills)
def list_backfills(services: Using) -> Json:
    """Those that this server has run since it started, newest first."""
    return Json({"data": services.monitoring.backfills.runs()})


@router.post("/backfills", response_model=BackfillRun, status_code=202)
def start_backfill(services: Using, wanted: NewBackfill) -> Json:
    """Run a monitor on stored spans. What has a result is not evaluated again, so the same request resumes."""
    evaluators = [
        evaluator.narrowed(wanted.where and wanted.where.strip())
        for evaluator in services.evaluators_of(wanted.monitor)
    ]
    order = BackfillRequest(evaluators, wanted.window, wanted.sample, wanted.max_usd)
    return Json(services.monitoring.backfills.start(order, wanted.where), 202)


@router.get("/backfills/{id}", response_model=BackfillRun)
def get_backfill(services: Using, id: str) -> Json:
    return Json(find_backfill(services, id))


@router.post("/backfills/{id}/cancel", response_model=BackfillRun)
def cancel_backfill(services: Using, id: str) -> Json:
    """It starts no further call, and keeps those under way. While they last, it is `cancelled` and still running."""
    run = find_backfill(services, id)
    services.monitoring.backfills.cancel([run], wait_s=CANCEL_WAIT_S)
    return Json(run)


def describe(services: Services, name: str) -> Monitor:
    spec, saved = services.evaluators_of(name)[0].spec, services.monitoring.config.saved.get(name)
    live, paused = name in services.monitoring.live, bool(services.state.paused.get(name))
    return Monitor(
        name, spec.scope, spec.where, spec.sample, spec.evaluators, live, paused, saved.model_dump() if saved else None
    )


def alerts_of(services: Services, *monitors: str) -> list[AlertStatus]:
    evaluators = [evaluator for name in monitors for evaluator in services.evaluators_of(name)]
    return alert_states(services.state, services.monitoring.config.alerts, evaluators)


def ledger_of(services: Services, name: str) -> Ledger:
    evaluators = services.evaluators_of(name)
    return services.recent.get(("ledger", name), lambda: ledger(services.reader, services.state, evaluators))


def report_of(services: Services, name: str, wanted: Report) -> list[ReportRow]:
    evaluators, window = services.evaluators_of(name), wanted.window
    return services.recent.get(
        ("report", name, repr(wanted)),
        lambda: report(
            services.reader,
            services.state,
            evaluators,
            by=[*filter(None, wanted.by)],
            window=window,
            where=wanted.where,
        ),
    )


def current_line(services: Services, monitor: str, evaluator: str, wanted: Report) -> ReportRow:
    for line in report_of(services, monitor, wanted):
        if line.current and line.name == evaluator:
            return line
    raise NotFound(f"the monitor has no evaluator {evaluator!r:.80}")


def find_backfill(services: Services, id: str) -> BackfillRun:
    if run := next((run for run in services.monitoring.backfills.runs() if run.id == id), None):
        return run
    raise NotFound("this server has run no such backfill since it started; any results of it are stored")


def _require_saved(services: Services, name: str) -> None:
    config = services.monitoring.config
    if name not in config.saved and name not in config.unusable:
        services.evaluators_of(name)
        raise HTTPException(409, f"the monitor {name!r} is in the config file; change it there")
