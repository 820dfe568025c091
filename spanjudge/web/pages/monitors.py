"""Monitors with their ledgers, and backfills."""

from fastapi import APIRouter
from fastapi.responses import HTMLResponse

from spanjudge.scheduler.saved import as_yaml
from spanjudge.storage.browse.annotations import versions
from spanjudge.storage.filters import quoted
from spanjudge.web.pages.rendering import render, url
from spanjudge.web.routing import Querying, Route, Using

router = APIRouter(route_class=Route)


@router.get("/monitors")
def monitors(workspace: Using) -> HTMLResponse:
    monitoring = workspace.monitoring
    return render(
        "monitors.html",
        monitors=[workspace.monitors.describe(name) for name in monitoring.monitors],
        unusable=monitoring.config.unusable,
        config_error=workspace.state.config_error.get(),
        alerts=workspace.monitors.alerts([*monitoring.monitors]),
        backfills=monitoring.backfills.runs(),
    )


@router.get("/monitors/{name}")
def monitor(workspace: Using, name: str) -> HTMLResponse:
    evaluators = workspace.as_run(name)
    return render(
        "monitor.html",
        monitor=workspace.monitors.describe(name),
        yaml=as_yaml(name, evaluators[0].spec, {evaluator.name: evaluator.definition.spec for evaluator in evaluators}),
        alerts=workspace.monitors.alerts([name]),
        backfills=[run for run in workspace.backfills.recent() if run.monitor == name],
    )


@router.get("/parts/ledger")
def ledger(workspace: Querying, monitor: str, brief: bool = False) -> HTMLResponse:
    return render("parts/ledger.html", ledger=workspace.monitors.ledger(monitor), brief=brief)


@router.get("/parts/versions")
def version_history(workspace: Querying, monitor: str) -> HTMLResponse:
    names = [evaluator.name for evaluator in workspace.as_run(monitor)]
    stored = {(row["name"], row["version"]): row for row in versions(workspace.reader, names)}
    return render("parts/versions.html", lines=workspace.monitors.report(monitor).rows, stored=stored)


@router.get("/backfills/{id}")
def backfill(workspace: Using, id: str) -> HTMLResponse:
    run = workspace.backfills.get(id)
    evaluators = workspace.all_as_run().get(run.monitor)
    table = "spans" if evaluators and evaluators[0].spec.scope in ("span", "document") else "traces"
    judged = f"annotations[{quoted(run.evaluators[0].name)}].status IS NOT NULL"
    return render("backfill.html", run=run, results=url(table, q=run.where or judged))
