"""Monitors with their ledgers and histories, and backfills."""

from typing import Annotated

from fastapi import APIRouter, Query
from fastapi.responses import HTMLResponse
from pydantic import ValidationError

from spanjudge.errors import NotFound
from spanjudge.evaluators.judge.client import Judge
from spanjudge.scheduler.saved import SavedMonitor, as_yaml
from spanjudge.storage.browse.annotations import versions
from spanjudge.storage.filters import quoted
from spanjudge.storage.history import Adoption
from spanjudge.web.pages.changes import changes, differing, settings_of
from spanjudge.web.pages.rendering import render, url
from spanjudge.web.routing import Querying, Route, Using
from spanjudge.web.workspace import FrontWorkspace
from spanjudge.workspace.backfills import BackfillRun
from spanjudge.workspace.monitors import Step

STEPS_SHOWN = 20
FLIPS_SHOWN = 25

router = APIRouter(route_class=Route)


@router.get("/monitors")
def monitors(workspace: Using) -> HTMLResponse:
    monitoring = workspace.monitoring
    return render(
        "monitors.html",
        monitors=[workspace.monitors.describe(name) for name in monitoring.monitors],
        unusable=monitoring.config.unusable,
        saved=monitoring.config.all_saved,
        config_error=workspace.state.config_error.get(),
        alerts=workspace.monitors.alerts(),
        backfills=monitoring.backfills.runs(),
    )


@router.get("/monitors/{name}")
def monitor(workspace: Using, name: str, whole_history: bool = False) -> HTMLResponse:
    evaluators, saved = workspace.as_run(name), workspace.config.saved.get(name)
    specs = {evaluator.name: evaluator.definition.spec for evaluator in evaluators}
    steps = workspace.monitors.history(name)[::-1]
    return render(
        "monitor.html",
        monitor=workspace.monitors.describe(name),
        yaml=as_yaml(name, evaluators[0].spec, specs, workspace.config.alerts_of(saved) if saved else {}),
        alerts=workspace.monitors.alerts([name]),
        backfills=_runs(workspace, name),
        history=[
            (step, step.before and differing(settings_of(step.before), settings_of(step.now)))
            for step in (steps if whole_history else steps[:STEPS_SHOWN])
        ],
        steps=len(steps),
    )


@router.get("/monitors/{name}/history/{number}")
def history_step(workspace: Using, name: str, number: int) -> HTMLResponse:
    step = _step(workspace, name, number)
    now = settings_of(step.now)
    return render(
        "version.html",
        step=step,
        settings=now,
        reverted=_reverted(workspace.config.all_saved.get(name), step.now),
        changes=changes(settings_of(step.before), now) if step.before else [],
        siblings=[each for each in workspace.monitors.history(name) if each.now.name == step.now.name],
    )


@router.get("/parts/flips")
def flips(
    workspace: Querying, monitor: str, number: int, offset: Annotated[int, Query(ge=0, lt=2**31)] = 0
) -> HTMLResponse:
    step = _step(workspace, monitor, number)
    if step.version_before is None:
        raise NotFound("there is no earlier version")
    found = workspace.monitors.flips(step.version_before, step.now, offset=offset, limit=FLIPS_SHOWN)
    runs = [(each.name, each.spec.scope) for each in workspace.all_as_run().get(monitor, [])]
    is_readable = (step.now.name, step.now.scope) in runs
    return render("parts/flips.html", step=step, flips=found, offset=offset, is_readable=is_readable)


@router.get("/parts/ledger")
def ledger(workspace: Querying, monitor: str, brief: bool = False) -> HTMLResponse:
    judges = [each.definition.judge for each in workspace.as_run(monitor) if each.definition.judge]
    return render(
        "parts/ledger.html",
        ledger=workspace.monitors.ledger(monitor),
        brief=brief,
        live=workspace.monitors.describe(monitor).live,
        run=next(iter(_runs(workspace, monitor)), None),
        priced=all(Judge(judge).priced for judge in judges),
    )


@router.get("/parts/versions")
def version_history(workspace: Querying, monitor: str) -> HTMLResponse:
    names = [evaluator.name for evaluator in workspace.as_run(monitor)]
    report = workspace.monitors.report(monitor)
    return render(
        "parts/versions.html",
        monitor=monitor,
        lines=report.rows,
        warnings=report.warnings,
        stored={(row["name"], row["version"]): row for row in versions(workspace.reader, names)},
        numbers={
            (step.now.name, step.now.version): step.number
            for step in workspace.monitors.history(monitor)
            if step.before is None or step.before.version != step.now.version
        },
    )


@router.get("/backfills/{id}")
def backfill(workspace: Using, id: str) -> HTMLResponse:
    run = workspace.backfills.get(id)
    evaluators = workspace.all_as_run().get(run.monitor)
    table = "spans" if evaluators and evaluators[0].spec.scope in ("span", "document") else "traces"
    judged = f"annotations[{quoted(run.evaluators[0].name)}].status IS NOT NULL"
    return render(
        "backfill.html", run=run, can_resume=evaluators is not None, results=url(table, q=run.where or judged)
    )


def _reverted(saved: SavedMonitor | None, to: Adoption) -> SavedMonitor | None:
    """The monitor with those settings, if they differ and it can take them. Its alerts stay, and whether it is live."""
    if saved is None or to.evaluator_spec is None:
        return None
    kept = saved.model_dump(include={"name", "live", "alerts", "revision"})
    settings = {key: value for key, value in to.monitor_spec.items() if key != "evaluators"}
    try:
        then = SavedMonitor.model_validate(kept | settings | {"evaluator": to.evaluator_spec})
    except ValidationError:  # it was the config file's then, with what only that can hold
        return None
    return None if (then.evaluator_spec, then.monitor_spec) == (saved.evaluator_spec, saved.monitor_spec) else then


def _runs(workspace: FrontWorkspace, monitor: str) -> list[BackfillRun]:
    return [run for run in workspace.backfills.recent() if run.monitor == monitor]


def _step(workspace: FrontWorkspace, monitor: str, number: int) -> Step:
    if step := next((step for step in workspace.monitors.history(monitor) if step.number == number), None):
        return step
    raise NotFound(f"the history of {monitor!r:.80} has no entry {number}")
