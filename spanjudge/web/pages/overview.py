"""The list of projects, and a project's overview."""

from collections import Counter, defaultdict

from fastapi import APIRouter, Request
from fastapi.responses import HTMLResponse

from spanjudge.storage.browse import totals as browse_totals
from spanjudge.text import plural
from spanjudge.web.pages import formats
from spanjudge.web.pages.charts import Chart
from spanjudge.web.pages.rendering import render
from spanjudge.web.pages.view import View
from spanjudge.web.routing import Querying, Route

SPARK_BARS = 32
MODELS_SHOWN = 6
SPLITS = ("release", "model", "name", "status", "user_id", "project")

router = APIRouter(route_class=Route)


@router.get("/")
def projects(workspace: Querying, request: Request) -> HTMLResponse:
    found, activity = workspace.total(
        "projects",
        lambda: (browse_totals.projects(workspace.reader), browse_totals.activity(workspace.reader, SPARK_BARS)),
    )
    if not found:
        workspace.forget_totals()
    return render("projects.html", projects=found, activity=activity, address=str(request.base_url).rstrip("/"))


@router.get("/overview")
def overview(workspace: Querying, view: View) -> HTMLResponse:
    periods, monitors = view.periods(workspace), list(workspace.all_as_run())
    splits = dict.fromkeys(["", *SPLITS, *workspace.topics.names(), view.by or ""])
    return render("overview.html", view=view, periods=periods, monitors=monitors, splits=splits)


@router.get("/parts/traffic")
def traffic(workspace: Querying, view: View) -> HTMLResponse:
    if (periods := view.periods(workspace)) is None:
        return HTMLResponse("")
    found = workspace.total(
        ("traffic", view, periods),
        lambda: browse_totals.traffic(workspace.reader, view.project, view.window.sql, periods.width_s),
    )
    rows = {at_s: found[at_s] for at_s in periods.starts if at_s in found}
    traces = Chart.fitting(periods, [2, *(row["traces"] for row in rows.values())], formats.compact)
    traces.add_bars("first", {at_s: row["traces"] for at_s, row in rows.items()})
    traces.add_bars("failed", {at_s: row["errors"] for at_s, row in rows.items()})
    latency = Chart.fitting(periods, (row["latency_ms"][1] for row in rows.values()), formats.duration)
    latency.add_line("second", {at_s: row["latency_ms"][1] for at_s, row in rows.items()})
    latency.add_line("first", {at_s: row["latency_ms"][0] for at_s, row in rows.items()})
    for at_s, row in rows.items():
        median, p95 = map(formats.duration, row["latency_ms"])
        errors = f"{row['errors']:,} with an error"
        traces.link(at_s, view.traces(periods, at_s), plural(row["traces"], "trace"), errors)
        latency.link(at_s, view.traces(periods, at_s, sort="duration"), f"median {median}", f"p95 {p95}")
    return render("parts/traffic.html", total=found[None], traces=traces, latency=latency, view=view)


@router.get("/parts/usage")
def usage(workspace: Querying, view: View) -> HTMLResponse:
    if (periods := view.periods(workspace)) is None:
        return HTMLResponse("")
    rows = workspace.total(
        ("usage", view, periods), lambda: browse_totals.usage(workspace.reader, view.filter, periods.width_s)
    )
    by_period: dict[int, Counter[str]] = defaultdict(Counter)
    by_model: dict[str | None, Counter[str]] = defaultdict(Counter)
    total: Counter[str] = Counter()
    for row in rows:
        for sums in (by_period[row["at_s"]], by_model[row["model"]], total):
            sums.update({key: row[key] or 0 for key in ("calls", "tokens", "cost_usd", "unpriced")})
    priced = total["calls"] > total["unpriced"]
    values = {at_s: sums["cost_usd" if priced else "tokens"] for at_s, sums in sorted(by_period.items())}
    chart = Chart.fitting(periods, values.values(), formats.usd if priced else formats.compact)
    chart.add_bars("third", values)
    for at_s in values:
        cost = [formats.usd(by_period[at_s]["cost_usd"])] if priced else []
        address = view.traces(periods, at_s, sort="cost" if priced else "tokens")
        chart.link(at_s, address, *cost, plural(by_period[at_s]["tokens"], "token"))
    models = sorted(by_model.items(), key=lambda item: (item[1]["cost_usd"], item[1]["tokens"]), reverse=True)
    return render("parts/usage.html", total=total, priced=priced, chart=chart, models=models[:MODELS_SHOWN])
