"""A monitor's means and label shares with 95% intervals. Versions are never averaged together."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from spanjudge.analysis.agreement import Agreement, agreement_of
from spanjudge.analysis.grouping import NAMES, Grouping, by_name, by_width
from spanjudge.analysis.statistics import Estimate, weighted_mean
from spanjudge.analysis.tallies import Tally, tallies
from spanjudge.errors import UsageError, nearest
from spanjudge.scheduler.monitor_evaluator import MonitorEvaluator
from spanjudge.scheduler.selection import LOOK_BACK_SEQ, Window
from spanjudge.scheduler.state import State
from spanjudge.storage.filters import parse_filter
from spanjudge.storage.reader import Between, Reader, Within

CLOCK_SKEW_S = 3_600  # a window with no end stops this long after now
TRACE_MARGIN_NS = 86_400 * 10**9  # how far outside a window to look for the rest of a trace
ALL_TIME = Window()


@dataclass(frozen=True)
class ReportRow:
    """One version of one evaluator, in one group. `mean` is None where there is no score."""

    name: str
    version: str
    group: Any
    n: int
    mean: float | None
    low: float | None
    high: float | None
    failed: int
    skipped: int
    waiting: int
    labels: dict[str, Estimate]  # shares
    direction: str
    current: bool  # whether this is the version in the config
    agreement: Agreement | None


def report(
    reader: Reader,
    state: State,
    evaluators: Sequence[MonitorEvaluator],
    *,
    by: str | None = None,
    window: Window = ALL_TIME,
    where: str | None = None,
) -> list[ReportRow]:
    """A line for each evaluator, version and group: the current version first, then older ones, newest first.

    Without `by`, every current version has a line, even with no results. `where` narrows it to matching targets.
    """
    lines = _lines(reader, state, evaluators, by_name(by, evaluators[0].spec.scope), window, where)
    if by is None:
        empty = [
            evaluator
            for evaluator in evaluators
            if not any(line.current and line.name == evaluator.name for line in lines)
        ]
        lines += [_line(evaluator, None, Tally(), current=True) for evaluator in empty]
        names = [evaluator.name for evaluator in evaluators]
        lines.sort(key=lambda line: (names.index(line.name), not line.current))
    elif by.lower() not in NAMES and lines and all(line.group is None for line in lines):
        meant = nearest(by, NAMES)
        hint = f"did you mean {meant}?" if meant else "give hour, day, week, release, a column or an attribute"
        raise UsageError(f"no target has a column or attribute {by!r}; {hint}")
    return lines


def series(
    reader: Reader,
    state: State,
    evaluators: Sequence[MonitorEvaluator],
    *,
    width_s: int,
    window: Window = ALL_TIME,
    where: str | None = None,
) -> list[ReportRow]:
    """Like `report`, in buckets of start time. `group` is a bucket's first second since 1970; empty ones are absent."""
    return [
        line for line in _lines(reader, state, evaluators, by_width(width_s), window, where) if line.group is not None
    ]


def stored_versions(reader: Reader, evaluator: MonitorEvaluator) -> list[MonitorEvaluator]:
    """The evaluator as it was for each version that has stored results, newest first. These sample nothing new."""
    found = reader.rows(
        """SELECT version, annotator FROM annotation_rows WHERE name = ? AND scope = ? AND version IS NOT NULL
           AND annotator <> 'human' GROUP BY ALL ORDER BY max(seq) DESC""",
        [evaluator.name, evaluator.spec.scope],
    )
    spec = evaluator.spec.model_copy(update={"sample": 0})
    return [
        replace(evaluator, spec=spec, info=replace(evaluator.info, version=row["version"], kind=row["annotator"]))
        for row in found
    ]


def _lines(
    reader: Reader,
    state: State,
    evaluators: Sequence[MonitorEvaluator],
    grouping: Grouping,
    window: Window,
    where: str | None,
) -> list[ReportRow]:
    narrowing = parse_filter(where)
    if narrowing.results:
        raise UsageError("a report cannot filter on annotations: picking targets by their results skews the estimate")
    if window.since_us is not None and window.until_us is None:
        window = replace(window, until_us=int((state.folder.inbox.clock() + CLOCK_SKEW_S) * 1e6))
    versions = []
    for evaluator in evaluators:
        older = (
            old
            for old in stored_versions(reader, evaluator)
            if old.version != evaluator.version and state.coverage.of(old)
        )
        versions += [(evaluator, True), *((old, False) for old in older)]
    found = tallies(
        reader,
        state,
        [evaluator for evaluator, _ in versions],
        replace(grouping, values={**grouping.values, "wanted": narrowing.sql}),
        condition=f"wanted AND {window.sql}",
        within=_around(reader, evaluators[0], window),
        with_people=bool(reader.rows("SELECT 1 FROM annotation_rows WHERE annotator = 'human' LIMIT 1")),
    )
    return [
        _line(evaluator, group, groups[group], current=current)
        for (evaluator, current), groups in zip(versions, found, strict=True)
        for group in sorted(groups, key=lambda group: (group is None, group))
        if current or groups[group].scored + groups[group].failed + groups[group].skipped
    ]


def _around(reader: Reader, evaluator: MonitorEvaluator, window: Window) -> Within | None:
    """Pass over what arrived before any span of the window. A session may have begun at any time."""
    if window.since_us is None or evaluator.spec.scope == "session":
        return None
    since_ns = window.since_us * 1_000 - (TRACE_MARGIN_NS if evaluator.spec.scope == "trace" else 0)
    files = reader.folder.tables["spans"].files()
    first = next((file for file in files if file.bounds["start_ns"][1] >= since_ns), None)
    if first is None or first is files[0]:
        return None
    rows = Between(first.bounds["seq"][0] - LOOK_BACK_SEQ)
    return {"spans": rows, "logs": rows, "annotations": rows}


def _line(evaluator: MonitorEvaluator, group: Any, tally: Tally, *, current: bool) -> ReportRow:
    estimate = weighted_mean(tally.scores)
    return ReportRow(
        name=evaluator.name,
        version=evaluator.version,
        group=group,
        n=estimate.n if estimate else tally.scored,
        mean=estimate.mean if estimate else None,
        low=estimate.low if estimate else None,
        high=estimate.high if estimate else None,
        failed=tally.failed,
        skipped=tally.skipped,
        waiting=tally.waiting if current else 0,  # what an old version left undone went to its successor
        labels={label: share for label, sums in tally.labels.items() if (share := weighted_mean(sums))},
        direction=evaluator.info.direction,
        current=current,
        agreement=agreement_of(tally),
    )
