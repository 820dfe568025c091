"""Which units an evaluator should look at: those that new rows touch, or those in the stored history."""

import math
from collections.abc import Sequence
from functools import cached_property

import pyarrow as pa

from spanjudge.scheduler.annotated import around_results
from spanjudge.scheduler.monitor_evaluator import Key, MonitorEvaluator, Unit
from spanjudge.storage.browse.annotations import concerning
from spanjudge.storage.lookup import members
from spanjudge.storage.reader import Reader
from spanjudge.storage.sampling import Covered, Window, per_target, rate_in_force, sample_hash
from spanjudge.storage.views.results import is_named
from spanjudge.storage.within import Among, Between, Within

Arrival = tuple[Key, int, float]  # a unit, and the `seq` and the arrival time of its newest row

_NEWEST = "max(seq) AS last_seq, max(epoch(received_at)) AS last_s"


def sampled_units(
    reader: Reader, evaluator: MonitorEvaluator, *, through: int, window: Window, rate: float, by_hash: bool
) -> pa.Table:
    """The `key` and `sample_hash` of every stored unit that matches and is sampled, in order of hash or of arrival."""
    units = per_target(
        evaluator.unit, evaluator.filter.source, {"in_window": window.sql}, matching=has_targets(evaluator)
    )
    return reader.table(
        f"""SELECT {evaluator.key_column} AS key, sample_hash FROM ({units})
            WHERE matches AND in_window AND sample_hash < $rate
            ORDER BY {"sample_hash," if by_hash else ""} target_seq""",
        {"rate": rate},
        within={"spans": Between(0, through)},
    )


class NewRows:
    """The units that a range of stored rows touches. Each thing is read once, for all of these evaluators."""

    def __init__(self, reader: Reader, rows: Between, evaluators: Sequence[MonitorEvaluator]) -> None:
        self._reader, self._rows, self._evaluators = reader, rows, evaluators
        self._has_spans = reader.may_have("spans", rows)
        self._has_logs = reader.may_have("logs", rows)
        self._spans_by_source: dict[str, tuple[pa.Table, list[str]]] = {}
        self._annotated: dict[tuple[frozenset[str], bool], Within | None] = {}

    def arrivals(self, evaluator: MonitorEvaluator, rate: float) -> list[Arrival]:
        """The units that are sampled at this rate."""
        if not rate:
            return []
        matching = self._matching_spans(evaluator) if evaluator.unit == "span" else None
        return _with_hash_between(matching, 0, rate) + _with_hash_between(self._touched(evaluator.unit), 0, rate)

    def continued(self, evaluator: MonitorEvaluator, rate: float, covered: Sequence[Covered]) -> list[Arrival]:
        """The units that `rate` leaves out and a higher one took in before.

        They count at that higher rate, so they are followed to their end.
        """
        higher = [part for part in covered if part.rate > rate]
        if not higher:
            return []
        touched = _with_hash_between(self._touched(evaluator.unit), rate, max(part.rate for part in higher))
        seqs = spans_in(self._reader, evaluator.unit, [key for key, _, _ in touched])
        oldest = min(seqs, default=math.inf)
        if not (higher := [part for part in higher if part.high >= oldest]):
            return []
        results = evaluator.filter.results
        units = per_target(evaluator.unit, "span_rows", {"rate": rate_in_force(higher, results)}, matching="true")
        found = self._reader.table(
            f"SELECT {evaluator.key_column} FROM ({units}) WHERE sample_hash < rate",
            within=concerning(self._reader, seqs) if results else {"spans": Among(seqs)},
        )
        sampled = set(found[0].to_pylist())
        return [arrival for arrival in touched if arrival[0] in sampled]

    def has_triggers(self, evaluator: MonitorEvaluator) -> bool:
        return self._around_triggers(evaluator) is not None

    def triggered(self, evaluator: MonitorEvaluator, covered: Sequence[Covered]) -> list[Arrival]:
        """The sampled units that have a new result of one of the evaluator's triggers.

        One that is quiet already is due at once, so its time is set back by as long as it would have to wait.
        """
        if (within := self._around_triggers(evaluator)) is None:
            return []
        source = f"""span_rows LEFT JOIN (
            SELECT trace_id, max(seq) AS result_seq, max(epoch(received_at)) AS result_s FROM result_arrivals
            WHERE {is_named(evaluator.triggers)} AND seq BETWEEN {self._rows.low:d} AND {self._rows.high:d}
            GROUP BY trace_id) USING (trace_id)"""
        values = {
            "rate": rate_in_force(covered, evaluator.filter.results),
            "last_seq": "result_seq",
            "last_s": f"greatest(epoch(received_at), result_s - {evaluator.spec.quiet_s})",
        }
        units = per_target(evaluator.unit, source, values, matching="result_seq IS NOT NULL")
        sql = f"SELECT {evaluator.key_column}, last_seq, last_s FROM ({units}) WHERE sample_hash < rate"
        return _tuples(self._reader.table(sql, within=within))

    def _around_triggers(self, evaluator: MonitorEvaluator) -> Within | None:
        key = names, sessions = evaluator.triggers, evaluator.unit == "session"
        if key not in self._annotated:
            self._annotated[key] = around_results(self._reader, self._rows, names, sessions=sessions)
        return self._annotated[key]

    def may_continue(self, evaluator: MonitorEvaluator) -> bool:
        """Whether these rows can belong to a unit that began before them."""
        return self._has_logs or (self._has_spans and evaluator.unit != "span")

    def _touched(self, unit: Unit) -> pa.Table | None:
        """The units that may have begun earlier. Like each table here, it has an `Arrival` and a `hash` for each."""
        if unit == "span":
            return self._logged_spans if self._has_logs else None
        if not (self._has_spans or self._has_logs):
            return None
        return self._traces if unit == "trace" else self._sessions

    def _matching_spans(self, evaluator: MonitorEvaluator) -> pa.Table | None:
        if not self._has_spans:
            return None
        if (source := evaluator.filter.source) not in self._spans_by_source:
            alike = (each for each in self._evaluators if each.unit == "span" and each.filter.source == source)
            tests = list(set(map(has_targets, alike)))
            sql = f"""SELECT seq AS key, seq AS last_seq, epoch(received_at) AS last_s,
                             {sample_hash("trace_id")} AS hash,
                             {", ".join(f"{test} AS matches{n}" for n, test in enumerate(tests))}
                      FROM {source} WHERE NOT imported AND ({" OR ".join(tests)})"""
            self._spans_by_source[source] = self._reader.table(sql, within={"spans": self._rows}), tests
        spans, tests = self._spans_by_source[source]
        return spans.filter(spans[f"matches{tests.index(has_targets(evaluator))}"])

    @cached_property
    def _logged_spans(self) -> pa.Table:
        """The spans that have log records among these rows."""
        logs: Within = {"logs": self._rows}
        traces = self._reader.table("SELECT DISTINCT trace_id FROM log_rows WHERE NOT imported", within=logs)
        sql = f"""SELECT s.span_seq AS key, {_NEWEST}, {sample_hash("trace_id")} AS hash FROM log_rows
                  JOIN (SELECT trace_id, span_id, seq AS span_seq FROM span_rows WHERE NOT imported) s
                  USING (trace_id, span_id) WHERE NOT imported GROUP BY s.span_seq, trace_id"""
        return self._reader.table(sql, within={"spans": self._spans_of(traces["trace_id"]), **logs})

    @cached_property
    def _traces(self) -> pa.Table:
        tables = ("span_rows", "log_rows") if self._has_logs else ("span_rows",)
        both = " UNION ALL ".join(
            f"SELECT trace_id, seq, received_at FROM {name} WHERE NOT imported" for name in tables
        )
        sql = f"SELECT trace_id AS key, {_NEWEST}, {sample_hash('trace_id')} AS hash FROM ({both}) GROUP BY trace_id"
        return self._reader.table(sql, within={"spans": self._rows, "logs": self._rows})

    @cached_property
    def _sessions(self) -> pa.Table:
        if not self._traces.num_rows:
            return self._traces
        sql = f"""SELECT session_id AS key, max(last_seq) AS last_seq, max(last_s) AS last_s,
                         {sample_hash("session_id")} AS hash
                  FROM touched JOIN span_rows ON touched.key = trace_id WHERE session_id IS NOT NULL
                  GROUP BY session_id"""
        within: Within = {"spans": self._spans_of(self._traces["key"])}
        return self._reader.table(sql, within=within, given={"touched": self._traces})

    def _spans_of(self, trace_ids: pa.ChunkedArray) -> Among:
        """However long ago they came: a late row may belong to a span or a session of any age."""
        return Among([seq for seq in members(self._reader, "trace", trace_ids.to_pylist()) if seq <= self._rows.high])


def spans_in(reader: Reader, unit: Unit, keys: Sequence[Key]) -> list[int]:
    """The `seq` of every span of these units."""
    return members(reader, unit, keys) if keys and unit != "span" else [int(key) for key in keys]


def _with_hash_between(units: pa.Table | None, low: float, high: float) -> list[Arrival]:
    """Those whose hashes are in `[low, high)`."""
    if units is None:
        return []
    hashes = units["hash"].to_numpy()
    return _tuples(units.select(["key", "last_seq", "last_s"]).filter((low <= hashes) & (hashes < high)))


def _tuples(table: pa.Table) -> list[Arrival]:
    return list(zip(*(column.to_pylist() for column in table.columns), strict=True))


def has_targets(evaluator: MonitorEvaluator) -> str:
    return evaluator.filter.sql + (" AND documents IS NOT NULL" if evaluator.spec.scope == "document" else "")
