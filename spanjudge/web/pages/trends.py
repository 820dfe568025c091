"""The overview's charts of scores and feedback, and its charts when they are split."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping

from fastapi import APIRouter
from fastapi.responses import HTMLResponse

from spanjudge.analysis.grouping import OTHERS
from spanjudge.analysis.reports import ReportRow
from spanjudge.scheduler.monitor_evaluator import MonitorEvaluator
from spanjudge.storage.filters import quoted
from spanjudge.web.pages import formats
from spanjudge.web.pages.charts import Chart, Periods
from spanjudge.web.pages.rendering import render
from spanjudge.web.pages.view import ProjectView, View
from spanjudge.web.routing import Querying, Route

FEEDBACK_SHOWN = 12

router = APIRouter(route_class=Route)

Figures = Mapping[tuple[int, str | None], float]  # by period and value


@router.get("/parts/scores")
def scores(workspace: Querying, view: View, monitor: str, only: str = "") -> HTMLResponse:
    """A chart for each of the monitor's evaluators that has scored something in the view, or for some feedback."""
    named = (each for each in reversed(workspace.results_of(monitor)) if only in ("", each.name))
    evaluators = {each.name: each for each in named}  # of each name, the first
    if (periods := view.periods(workspace)) is None:
        return HTMLResponse("")
    lines = workspace.trends.scores(
        monitor, width_s=periods.width_s, by=view.by, since=view.since, until=view.until, where=view.where
    )
    charts = []
    for evaluator in reversed(evaluators.values()):
        own = [line for line in lines if line.name == evaluator.name and line.mean is not None]
        if view.by and (current := [line for line in own if _is_current(line, evaluator)]):
            charts.append((evaluator, _split_score_chart(view, periods, current)))
        elif own and not view.by:
            charts.append((evaluator, _score_chart(view, periods, own, evaluator)))
    return render("parts/scores.html", charts=charts, view=view)


@router.get("/parts/feedback")
def feedback(workspace: Querying, view: View) -> HTMLResponse:
    return render("parts/feedback.html", names=workspace.trends.feedback()[:FEEDBACK_SHOWN], view=view)


@router.get("/parts/mean")
def mean(workspace: Querying, view: View, monitor: str, evaluator: str) -> HTMLResponse:
    """The figure above a chart. It takes a pass of its own, which the chart does not wait for."""
    report = workspace.monitors.report(monitor, where=view.where, since=view.since, until=view.until)
    return render("parts/mean.html", line=report.current(evaluator), warnings=report.warnings)


@router.get("/parts/split")
def split(workspace: Querying, view: View) -> HTMLResponse:
    """Traffic, latency and cost, with a line for each value."""
    if not view.by or (periods := view.periods(workspace)) is None:
        return HTMLResponse("")
    points = workspace.trends.traffic(view.by, width_s=periods.width_s, **view.query)
    priced = any(point.cost_usd is not None for point in points)
    styles = _styles(point.value for point in points)

    def chart(field: str, show: Callable[[float], str], **query: str) -> Chart:
        figures = {(p.at_s, p.value): figure for p in points if (figure := getattr(p, field)) is not None}
        drawn = Chart.fitting(periods, figures.values(), show)
        words = {key: show(figure) for key, figure in figures.items()}
        _add_lines(drawn, figures, words, styles, lambda at_s: view.traces(periods, at_s, **query))
        return drawn

    charts = {"Traces": chart("traces", formats.compact)}
    charts["Median latency"] = chart("median_ms", formats.duration, sort="duration")
    if priced:
        charts["Cost"] = chart("cost_usd", formats.usd, sort="cost")
    else:
        charts["Tokens"] = chart("tokens", formats.compact, sort="tokens")
    unpriced = sum(point.unpriced for point in points) if priced else 0
    return render("parts/split.html", charts=charts, view=view, unpriced=unpriced, unknown=[*styles] == [None])


def _is_current(line: ReportRow, evaluator: MonitorEvaluator) -> bool:
    """Feedback may be stored with several scopes and versions, of which the evaluator stands for one."""
    return line.current and (line.version, line.scope) == (evaluator.version, evaluator.spec.scope)


def _score_chart(view: ProjectView, periods: Periods, lines: list[ReportRow], evaluator: MonitorEvaluator) -> Chart:
    """The current version in colour, and each older one as a grey line of its own."""
    chart = _score_axes(periods, lines)
    for run in reversed(dict.fromkeys((line.version, line.scope, line.where) for line in lines)):
        own = [line for line in lines if (line.version, line.scope, line.where) == run]
        style = "first" if _is_current(own[0], evaluator) else "old"
        chart.add_band(
            style,
            {line.group: line.low for line in own if line.low is not None},
            {line.group: line.high for line in own if line.high is not None},
        )
        chart.add_line(style, {line.group: line.mean for line in own if line.mean is not None})
    for at_s, line in sorted({line.group: line for line in reversed(lines)}.items()):
        scored = f"{line.n:,} scored" + (f" by version {line.version}" if line.version else "")
        chart.link(at_s, view.traces(periods, at_s, q=_scored(line)), f"mean {_estimate(line)}", scored)
    return chart


def _split_score_chart(view: ProjectView, periods: Periods, lines: list[ReportRow]) -> Chart:
    chart, by_key = _score_axes(periods, lines), {(line.group[0], line.group[1]): line for line in lines}
    means = {key: line.mean for key, line in by_key.items() if line.mean is not None}
    words = {key: f"{_estimate(line)}, {line.n:,} scored" for key, line in by_key.items()}
    styles = _styles(value for _, value in by_key)
    _add_lines(chart, means, words, styles, lambda at_s: view.traces(periods, at_s, q=_scored(lines[0])))
    return chart


def _score_axes(periods: Periods, lines: list[ReportRow]) -> Chart:
    means = [line.mean for line in lines if line.mean is not None]
    if 0 <= min(means) <= max(means) <= 1:
        return Chart(periods, 0, 1, formats.compact)
    return Chart.fitting(periods, means, formats.compact)


def _styles(values: Iterable[str | None]) -> dict[str | None, str]:
    """In the order of their names, so that a value has one colour in charts that have the same values."""
    present = set(values)
    named = sorted(value for value in present if value is not None and value != OTHERS)
    styles: dict[str | None, str] = {value: f"value-{n}" for n, value in enumerate(named)}
    return styles | {value: style for value, style in ((OTHERS, "old"), (None, "not_sampled")) if value in present}


def _add_lines(
    chart: Chart,
    figures: Figures,
    words: Mapping[tuple[int, str | None], str],
    styles: Mapping[str | None, str],
    address: Callable[[int], str],
) -> None:
    tips: dict[int, list[str]] = defaultdict(list)
    for value, style in styles.items():
        if own := {at_s: figure for (at_s, each), figure in figures.items() if each == value}:
            name = "(not set)" if value is None else value[:60] or "(empty)"
            chart.add_line(style, own)
            chart.legend.append((style, name))
            for at_s in own:
                tips[at_s].append(f"{name}: {words[at_s, value]}")
    for at_s, lines in sorted(tips.items()):
        chart.link(at_s, address(at_s), *lines)


def _estimate(line: ReportRow) -> str:
    return "{} ({} to {})".format(*map(formats.score, (line.mean, line.low, line.high)))


def _scored(line: ReportRow) -> str:
    return f"annotations[{quoted(line.name)}].status = 'ok'"
