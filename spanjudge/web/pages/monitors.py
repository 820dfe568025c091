"""Monitors with their ledgers, and backfills."""

from fastapi import APIRouter
from fastapi.responses import HTMLResponse

from spanjudge.scheduler.saved import as_yaml
from spanjudge.storage.browse.annotations import versions
from spanjudge.storage.filters import quoted
from spanjudge.web.api.monitors import Report, alerts_of, describe, find_backfill, ledger_of, report_of
from spanjudge.web.pages.rendering import render, url
from spanjudge.web.routing import Querying, Route, Using

router = APIRouter(route_class=Route)


@router.get("/monitors")
def monitors(services: Using) -> HTMLResponse:
    monitoring = services.monitoring
    return render(
        "monitors.html",
        monitors=[describe(services, name) for name in monitoring.monitors],
        unusable=monitoring.config.unusable,
        config_error=services.state.config_error.get(),
        alerts=alerts_of(services, *monitoring.monitors),
        backfills=monitoring.backfills.runs(),
    )


@router.get("/monitors/{name}")
def monitor(services: Using, name: str) -> HTMLResponse:
    evaluators = services.evaluators_of(name)
    return render(
        "monitor.html",
        monitor=describe(services, name),
        yaml=as_yaml(name, evaluators[0].spec, {evaluator.name: evaluator.definition.spec for evaluator in evaluators}),
        alerts=alerts_of(services, name),
        backfills=[run for run in services.monitoring.backfills.runs() if run.monitor == name],
    )


@router.get("/parts/ledger")
def ledger(services: Querying, monitor: str, brief: bool = False) -> HTMLResponse:
    return render("parts/ledger.html", ledger=ledger_of(services, monitor), brief=brief)


@router.get("/parts/versions")
def version_history(services: Querying, monitor: str) -> HTMLResponse:
    names = [evaluator.name for evaluator in services.evaluators_of(monitor)]
    stored = {(row["name"], row["version"]): row for row in versions(services.reader, names)}
    return render("parts/versions.html", lines=report_of(services, monitor, Report()), stored=stored)


@router.get("/backfills/{id}")
def backfill(services: Using, id: str) -> HTMLResponse:
    run = find_backfill(services, id)
    evaluators = services.monitoring.monitors.get(run.monitor)
    table = "spans" if evaluators and evaluators[0].spec.scope in ("span", "document") else "traces"
    judged = f"annotations[{quoted(run.evaluators[0].name)}].status IS NOT NULL"
    return render("backfill.html", run=run, results=url(table, q=run.where or judged))
