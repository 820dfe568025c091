"""The scored targets that are to be explained: the same fair sample, with the same weights, as a report's."""

from dataclasses import dataclass
from typing import Self

import pyarrow as pa
import pyarrow.compute as pc

from spanjudge.analysis.catching_up import with_rules_caught_up
from spanjudge.analysis.grouping import START_NS, START_VALUES, Grouping, by_name, in_full
from spanjudge.analysis.outside import BAD_LABELS
from spanjudge.analysis.reports import rows_around
from spanjudge.analysis.target_status import cascades_before, target_status
from spanjudge.errors import TooFewResults, UsageError, suggestion
from spanjudge.scheduler.monitor_evaluator import MonitorEvaluator
from spanjudge.scheduler.state import State
from spanjudge.storage.cascades import having_results
from spanjudge.storage.filters import parse_filter
from spanjudge.storage.reader import Reader
from spanjudge.storage.sampling import Window, target_column, weight
from spanjudge.storage.schema import with_column
from spanjudge.storage.within import Within

MIN_RESULTS = 30
HOUR_NS = 3_600 * 10**9


@dataclass(frozen=True)
class Sides:
    """Two values of a column or an attribute, to compare in place of two periods."""

    column: str
    first: str
    second: str

    @classmethod
    def parse(cls, text: str) -> Self:
        column, _, values = text.partition("=")
        pair = [value.strip() for value in values.split(",")]
        if not column.strip() or len(pair) != 2 or pair[0] == pair[1]:
            raise UsageError(f"between takes a column and two of its values, as in release=1.0,2.0, not {text!r:.80}")
        return cls(column.strip(), *pair)

    @property
    def words(self) -> tuple[str, str]:
        return f"with {self.column} {self.first}", f"with {self.column} {self.second}"


@dataclass(frozen=True)
class Targets:
    rows: pa.Table  # `unit` (the sampled trace or session), `cluster`, `time`, `score` and `weight`
    of_sessions: bool
    higher_is_better: bool
    label: str | None  # if the score stands for having it
    within: Within | None  # the stored rows that may concern them
    bounds: list[str]  # filters that all their traces meet
    built_in: str | None  # that scored them


def scored_targets(
    reader: Reader,
    state: State,
    evaluator: MonitorEvaluator,
    *,
    window: Window,
    where: str | None,
    between: Sides | None,
    label: str | None,
) -> Targets:
    scope, narrowing = evaluator.spec.scope, parse_filter(where)
    if evaluator.name in narrowing.results:
        raise UsageError(f"picking targets by {evaluator.name} itself leaves nothing to explain")
    sides = by_name(in_full(reader, [between.column])[0], scope) if between else Grouping()
    cascades = cascades_before(state, [evaluator], narrowing, *having_results(sides.filter))
    narrowing = narrowing.beside(sides.filter)
    values = {**START_VALUES, **sides.values, "wanted": narrowing.sql, "in_session": "session_id"}
    # A finding may be about any span of a trace, as if the filter read the whole trace.
    within = rows_around(reader, evaluator, window, beside=narrowing, whole_traces=True)
    statuses = target_status(state, [evaluator], values, beside=narrowing, cascades=cascades)
    rows = reader.table(
        f"""SELECT coalesce(trace_id, session_id) AS unit, coalesce(in_session, unit) AS cluster, start_ns AS time,
                   ({sides.sql})::TEXT AS side, score0 AS score, label0 AS label, rate0, stage0,
                   {target_column(scope)} AS target, target_seq, sample_hash, start_ns // {HOUR_NS} AS "group"
            FROM (SELECT *, {START_NS} AS start_ns FROM ({statuses}))
            {sides.join} WHERE stage0 NOT IN ('not_sampled', 'filtered_out') AND wanted AND start_ns IS NOT NULL
            AND {window.sql}""",
        within=within,
    )
    rows = reader.table(
        f"""SELECT unit, cluster, time, side, score, label, {weight("rate0")} AS weight FROM sampled
            WHERE stage0 = 'scored' ORDER BY time, unit""",
        given={"sampled": with_rules_caught_up(reader, state, evaluator, rows)[0]},
    )
    if rows.num_rows and (label is not None or rows["score"].null_count == rows.num_rows):
        label = _failing_label(evaluator.name, pc.unique(rows["label"]).drop_null().to_pylist(), label)
        rows = with_column(rows, "score", pc.equal(rows["label"], label).cast(pa.float64()))
    rows = rows.filter(pc.is_valid(rows["score"]))
    _require_enough(rows.num_rows, evaluator.name)
    if between:
        rows = _on_either_side(rows, between, evaluator.name)
    higher_is_better = label is None and evaluator.info.direction != "minimize"
    bounds = [_on_any_span(each) for each in (evaluator.spec.where, where) if each and each.strip()]
    return Targets(rows, scope == "session", higher_is_better, label, within, bounds, evaluator.definition.spec.use)


def _on_any_span(where: str) -> str:
    end_of_comment = "\n" if "--" in where else ""
    return f"any_span({where.strip()}{end_of_comment})"


def _failing_label(name: str, labels: list[str], wanted: str | None) -> str:
    spelt = {label.casefold(): label for label in labels}
    for candidate in BAD_LABELS if wanted is None else [wanted.casefold()]:
        if candidate in spelt:
            return spelt[candidate]
    if wanted is not None:
        raise UsageError(f"no result of {name} has the label {wanted!r:.80}{suggestion(wanted, labels[:20])}")
    raise UsageError(f"{name} has labels and no scores, so name the label to explain: {', '.join(sorted(labels)[:20])}")


def _on_either_side(rows: pa.Table, between: Sides, name: str) -> pa.Table:
    seen = pc.unique(rows["side"]).drop_null().to_pylist()
    if not seen:
        raise UsageError(f"no scored target has a column or attribute {between.column!r:.80}")
    for value in (between.first, between.second):
        if value not in seen:
            raise UsageError(f"no scored target has {between.column} {value!r:.80}{suggestion(value, seen[:20])}")
        _require_enough(pc.sum(pc.equal(rows["side"], value)).as_py(), f"{name} with {between.column} {value}")
    rows = with_column(rows, "time", pc.index_in(rows["side"], pa.array([between.first, between.second])))
    return rows.filter(pc.is_valid(rows["time"]))


def _require_enough(count: int, what: str) -> None:
    if count < MIN_RESULTS:
        raise TooFewResults(
            f"explain needs at least {MIN_RESULTS} results, and {what} has {count}; "
            "widen the period, or score more with `spanjudge backfill`"
        )
