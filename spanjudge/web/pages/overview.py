"""The list of projects, and a project's overview."""

from collections import Counter, defaultdict
from datetime import UTC, datetime
from typing import Annotated

from fastapi import APIRouter, Depends, Query, Request
from fastapi.responses import HTMLResponse

from spanjudge.analysis.reports import ReportRow, series
from spanjudge.storage.browse import totals as browse_totals
from spanjudge.storage.filters import quoted
from spanjudge.text import plural
from spanjudge.web.listing import Selection
from spanjudge.web.pages import formats
from spanjudge.web.pages.charts import Chart, Periods
from spanjudge.web.pages.rendering import render, url
from spanjudge.web.routing import Querying, Route
from spanjudge.web.workspace import FrontWorkspace

SPARK_BARS = 32
MODELS_SHOWN = 6

router = APIRouter(route_class=Route)


async def _view(project: str | None = None, since: str | None = None, until: str | None = None) -> Selection:
    return Selection(project=project, since=since, until=until)


View = Annotated[Selection, Depends(_view)]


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
    periods, monitors = _periods(workspace, view), list(workspace.all_as_run())
    return render("overview.html", view=view, periods=periods, monitors=monitors)


@router.get("/parts/traffic")
def traffic(workspace: Querying, view: View) -> HTMLResponse:
    if (periods := _periods(workspace, view)) is None:
        return HTMLResponse("")
    found = workspace.total(
        ("traffic", repr(view), periods),
        lambda: browse_totals.traffic(workspace.reader, view.project or None, view.window.sql, periods.width_s),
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
        traces.link(at_s, _traces(view, periods, at_s), plural(row["traces"], "trace"), errors)
        latency.link(at_s, _traces(view, periods, at_s, sort="duration"), f"median {median}", f"p95 {p95}")
    return render("parts/traffic.html", total=found[None], traces=traces, latency=latency, view=view)


@router.get("/parts/usage")
def usage(workspace: Querying, view: View) -> HTMLResponse:
    if (periods := _periods(workspace, view)) is None:
        return HTMLResponse("")
    rows = workspace.total(
        ("usage", repr(view), periods), lambda: browse_totals.usage(workspace.reader, view.filter, periods.width_s)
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
        address = _traces(view, periods, at_s, sort="cost" if priced else "tokens")
        chart.link(at_s, address, *cost, plural(by_period[at_s]["tokens"], "token"))
    models = sorted(by_model.items(), key=lambda item: (item[1]["cost_usd"], item[1]["tokens"]), reverse=True)
    return render("parts/usage.html", total=total, priced=priced, chart=chart, models=models[:MODELS_SHOWN])


@router.get("/parts/scores")
def scores(workspace: Querying, view: View, monitor: Annotated[str, Query()]) -> HTMLResponse:
    """A chart for each of the monitor's evaluators that has scored something in the view."""
    evaluators, where = workspace.as_run(monitor), _of_project(view)
    if (periods := _periods(workspace, view)) is None:
        return HTMLResponse("")
    lines = workspace.total(
        ("scores", monitor, repr(view), periods),
        lambda: series(
            workspace.reader, workspace.state, evaluators, width_s=periods.width_s, window=view.window, where=where
        ),
    )
    charts = [
        (evaluator, _score_chart(view, periods, own))
        for evaluator in evaluators
        if (own := [line for line in lines if line.name == evaluator.name and line.mean is not None])
    ]
    return render("parts/scores.html", charts=charts, view=view)


@router.get("/parts/mean")
def mean(workspace: Querying, view: View, monitor: Annotated[str, Query()], evaluator: str) -> HTMLResponse:
    """The figure above a chart. It takes a pass of its own, which the chart does not wait for."""
    report = workspace.monitors.report(monitor, where=_of_project(view), since=view.since, until=view.until)
    return render("parts/mean.html", line=report.current(evaluator))


def _score_chart(view: Selection, periods: Periods, lines: list[ReportRow]) -> Chart:
    """The current version in colour, and each older one as a grey line of its own."""
    means = [line.mean for line in lines if line.mean is not None]
    chart = Chart(periods, 0, 1, formats.compact)
    if not 0 <= min(means) <= max(means) <= 1:
        chart = Chart.fitting(periods, means, formats.compact)
    for run in reversed(dict.fromkeys((line.version, line.scope, line.where) for line in lines)):
        own = [line for line in lines if (line.version, line.scope, line.where) == run]
        style = "first" if own[0].current else "old"
        chart.add_band(
            style,
            {line.group: line.low for line in own if line.low is not None},
            {line.group: line.high for line in own if line.high is not None},
        )
        chart.add_line(style, {line.group: line.mean for line in own if line.mean is not None})
    for at_s, line in sorted({line.group: line for line in reversed(lines)}.items()):
        mean, low, high = map(formats.score, (line.mean, line.low, line.high))
        address = _traces(view, periods, at_s, q=f"annotations[{quoted(line.name)}].status = 'ok'")
        chart.link(at_s, address, f"mean {mean} ({low} to {high})", f"{line.n:,} scored by version {line.version}")
    return chart


def _of_project(view: Selection) -> str | None:
    return f"project = {quoted(view.project)}" if view.project else None


def _periods(workspace: FrontWorkspace, view: Selection) -> Periods | None:
    extent = browse_totals.extent_s(workspace.reader, view.filter)
    return extent and Periods.covering(*extent)


def _traces(view: Selection, periods: Periods, at_s: int, **query: str) -> str:
    """The first and the last period may reach past the view, and then count only their part of it."""
    bounds, window = periods.bounds(at_s), view.window
    for name, at_us in (("since", window.since_us), ("until", window.until_us)):
        if at_us is not None and at_s < at_us / 1e6 < at_s + periods.width_s:
            bounds[name] = f"{datetime.fromtimestamp(at_us / 1e6, UTC):%Y-%m-%dT%H:%M:%S.%f}".removesuffix(".000000")
    return url("traces", project=view.project, **bounds, **query)
