"""A monitor's means and label shares with 95% intervals. Versions are never averaged together."""

import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from spanjudge.analysis.agreement import Agreement, agreement_of
from spanjudge.analysis.grouping import NAMES, Grouping, by_category, by_names, by_width, combined, commonest, in_full
from spanjudge.analysis.shards import require_one_view
from spanjudge.analysis.statistics import Estimate, weighted_mean
from spanjudge.analysis.tallies import Tally, tallies
from spanjudge.analysis.votes import has_peoples_labels
from spanjudge.errors import UsageError, nearest
from spanjudge.scheduler.adoption import earlier_versions
from spanjudge.scheduler.monitor_evaluator import MonitorEvaluator
from spanjudge.scheduler.state import State
from spanjudge.storage.annotations import Scope
from spanjudge.storage.arrival import LOOK_BACK_SEQ
from spanjudge.storage.cascades import having_results
from spanjudge.storage.filters import Filter, parse_filter
from spanjudge.storage.reader import Reader
from spanjudge.storage.sampling import ALL_TIME, Window
from spanjudge.storage.within import Between, Within

CLOCK_SKEW_S = 3_600  # a window with no end stops this long after now
TRACE_MARGIN_NS = 86_400 * 10**9  # how far outside a window to look for the rest of a trace


@dataclass(frozen=True)
class ReportRow:
    """One version of one evaluator, in one group. `mean` is None where there is no score."""

    name: str
    version: str
    group: Any  # a list, if the report is split by several things
    n: int
    mean: float | None
    low: float | None
    high: float | None
    failed: int
    skipped: int
    waiting: int
    labels: dict[str, Estimate]  # shares
    direction: str
    current: bool  # whether this is the version and the filter that the monitor last ran
    agreement: Agreement | None
    scope: Scope  # these two: the monitor's, when it ran this version
    where: str | None


def report(
    reader: Reader,
    state: State,
    evaluators: Sequence[MonitorEvaluator],
    *,
    by: str | Sequence[str] | None = None,
    window: Window = ALL_TIME,
    where: str | None = None,
) -> list[ReportRow]:
    """A row for each evaluator, version and group: the current version first, then older ones, newest first.

    Without `by`, every current version has a row, even with no results. `where` narrows it to matching targets.
    """
    by = [by] if isinstance(by, str) else list(by or ())
    full = in_full(reader, by)
    require_one_view(reader, evaluators, by)
    rows = _rows(reader, state, evaluators, lambda scope: by_names(full, scope), window, where, several=len(by) > 1)
    if not by:
        empty = [
            evaluator for evaluator in evaluators if not any(row.current and row.name == evaluator.name for row in rows)
        ]
        rows += [_row(evaluator, None, Tally(), current=True) for evaluator in empty]
        names = [evaluator.name for evaluator in evaluators]
        rows.sort(key=lambda row: (names.index(row.name), not row.current))
    for n, name in enumerate(by if rows else ()):
        is_known = name.lower() in NAMES or full[n] != name
        if not is_known and all((row.group[n] if len(by) > 1 else row.group) is None for row in rows):
            meant = nearest(name, NAMES)
            hint = (
                f"did you mean {meant}?"
                if meant
                else "give hour, day, week, release, a column, an attribute or an annotation"
            )
            raise UsageError(f"no target has a column or attribute {name!r}; {hint}")
    return rows


def series(
    reader: Reader,
    state: State,
    evaluators: Sequence[MonitorEvaluator],
    *,
    width_s: int,
    by: str | None = None,
    window: Window = ALL_TIME,
    where: str | None = None,
) -> list[ReportRow]:
    """Like `report`, in buckets of start time. `group` is a bucket's first second since 1970; empty ones are absent.

    With `by`, it is a list of that second and one of the commonest values.
    """
    names = in_full(reader, [by] if by else [])

    def grouping(scope: Scope) -> Grouping:
        splits = [by_category(name, scope) for name in names]
        return combined([by_width(width_s), *(replace(each, sql=commonest(each.sql)) for each in splits)])

    rows = _rows(reader, state, evaluators, grouping, window, where, several=bool(by))
    return [row for row in rows if (row.group[0] if by else row.group) is not None]


def _rows(
    reader: Reader,
    state: State,
    evaluators: Sequence[MonitorEvaluator],
    grouping: Callable[[Scope], Grouping],
    window: Window,
    where: str | None,
    *,
    several: bool = False,
) -> list[ReportRow]:
    narrowing = parse_filter(where)
    for name in {evaluator.name for evaluator in evaluators}.intersection(narrowing.results):
        raise UsageError(f"a report cannot filter on its own annotations: picking targets by {name} itself skews it")
    if window.since_us is not None and window.until_us is None:
        window = replace(window, until_us=int((state.folder.inbox.clock() + CLOCK_SKEW_S) * 1e6))
    versions = [each for now in evaluators for each in (now, *earlier_versions(state.folder, now, *reader.folders[1:]))]
    populations: dict[tuple[Scope, str], list[MonitorEvaluator]] = {}  # each takes a pass over the spans
    for each in versions:
        populations.setdefault((each.spec.scope, each.filter.meaning), []).append(each)
    found: dict[str, dict[Any, Tally]] = {}
    for (scope, _), sharing in populations.items():
        counted = _tallies(reader, state, sharing, grouping(scope), window, narrowing)
        found |= {each.coverage_id: groups for each, groups in zip(sharing, counted, strict=True)}
    rows = []
    for each in versions:
        current = any(each is now for now in evaluators)
        own = (
            _row(each, json.loads(group) if several else group, tally, current=current)
            for group, tally in found[each.coverage_id].items()
            if current or tally.scored + tally.failed + tally.skipped
        )
        rows += sorted(own, key=lambda row: [(v is None, v) for v in (row.group if several else [row.group])])
    return rows


def _tallies(
    reader: Reader,
    state: State,
    evaluators: Sequence[MonitorEvaluator],
    grouping: Grouping,
    window: Window,
    narrowing: Filter,
) -> list[dict[Any, Tally]]:
    selections, narrowing = [narrowing, *having_results(grouping.filter)], narrowing.beside(grouping.filter)
    return tallies(
        reader,
        state,
        evaluators,
        replace(grouping, values={**grouping.values, "wanted": narrowing.sql}, filter=narrowing),
        condition=f"wanted AND {window.sql}",
        within=rows_around(reader, evaluators[0], window, beside=narrowing),
        with_people=not evaluators[0].is_outside and has_peoples_labels(reader),
        selections=selections,
    )


def rows_around(
    reader: Reader, evaluator: MonitorEvaluator, window: Window, *, beside: Filter, whole_traces: bool = False
) -> Within | None:
    """Pass over what arrived before any span of the window. A session may have begun at any time."""
    if window.since_us is None or evaluator.spec.scope == "session":
        return None
    reads = evaluator.filter.beside(beside)
    whole_traces |= evaluator.spec.scope == "trace" or reads.reads_trace or bool(reads.results)
    since_ns = window.since_us * 1_000 - (TRACE_MARGIN_NS if whole_traces else 0)
    files = [file for folder in reader.folders for file in folder.tables["spans"].files()]
    files.sort(key=lambda file: file.bounds["seq"])
    first = next((file for file in files if file.bounds["start_ns"][1] >= since_ns), None)
    if first is None or first is files[0]:
        return None
    rows = Between(first.bounds["seq"][0] - LOOK_BACK_SEQ)
    if reads.results or evaluator.is_outside:  # those may have come before their spans
        return {"spans": rows, "logs": rows}
    return {"spans": rows, "logs": rows, "annotations": rows}


def _row(evaluator: MonitorEvaluator, group: Any, tally: Tally, *, current: bool) -> ReportRow:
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
        agreement=agreement_of(tally, evaluator.info),
        scope=evaluator.spec.scope,
        where=evaluator.spec.where,
    )
