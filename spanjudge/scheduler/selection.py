"""Which units an evaluator should look at: those that new rows touch, or those in the stored history."""

import math
from collections.abc import Sequence

import pyarrow as pa

from spanjudge.scheduler.monitor_evaluator import Key, MonitorEvaluator, Unit
from spanjudge.storage.lookup import members
from spanjudge.storage.reader import Among, Between, Reader
from spanjudge.storage.sampling import Covered as Covered
from spanjudge.storage.sampling import Window as Window
from spanjudge.storage.sampling import per_target, rate_in_force, sample_hash

# How far before a window's spans a report or an alert looks for their log records: an hour, as `seq` follows the clock
# in microseconds.
LOOK_BACK_SEQ = 3_600 * 10**6

Arrival = tuple[Key, int, float]  # a unit, and the `seq` and the arrival time of its newest row

_NEWEST = "max(seq) AS last_seq, max(epoch(received_at)) AS last_s"


def history(
    reader: Reader, evaluator: MonitorEvaluator, *, through: int, window: Window, rate: float, by_hash: bool
) -> pa.Table:
    """The `key` and `sample_hash` of every stored unit that matches and is sampled, in order of hash or of arrival."""
    units = per_target(
        evaluator.unit, evaluator.filter.source, {"in_window": window.sql}, matching=_has_targets(evaluator)
    )
    return reader.table(
        f"""SELECT {evaluator.key_column} AS key, sample_hash FROM ({units})
            WHERE matches AND in_window AND sample_hash < $rate
            ORDER BY {"sample_hash," if by_hash else ""} target_seq""",
        {"rate": rate},
        within={"spans": Between(0, through)},
    )


def arrivals(reader: Reader, evaluator: MonitorEvaluator, rows: Between, rate: float) -> list[Arrival]:
    """The sampled units that these rows touch."""
    if evaluator.unit != "span":
        return _touched(reader, evaluator, rows, 0, rate)
    sampled = f"NOT imported AND {sample_hash('trace_id')} < $rate"
    sql = f"""SELECT seq, seq, epoch(received_at) FROM {evaluator.filter.source}
              WHERE {sampled} AND {_has_targets(evaluator)}"""
    found = _tuples(reader.table(sql, {"rate": rate}, within={"spans": rows}))
    return found + _logged(reader, rows, 0, rate)


def continued(
    reader: Reader, evaluator: MonitorEvaluator, rows: Between, rate: float, covered: Sequence[Covered]
) -> list[Arrival]:
    """The units that these rows touch, which `rate` leaves out and a higher one took in before.

    They count at that higher rate, so they are followed to their end.
    """
    higher = [part for part in covered if part.rate > rate]
    if not higher:
        return []
    draws = (rate, max(part.rate for part in higher))
    touched = _logged(reader, rows, *draws) if evaluator.unit == "span" else _touched(reader, evaluator, rows, *draws)
    seqs = spans_in(reader, evaluator.unit, [key for key, _, _ in touched])
    oldest = min(seqs, default=math.inf)
    if not (higher := [part for part in higher if part.high >= oldest]):
        return []
    units = per_target(evaluator.unit, "span_rows", {"rate": rate_in_force(higher)}, matching="true")
    found = reader.table(
        f"SELECT {evaluator.key_column} FROM ({units}) WHERE sample_hash < rate", within={"spans": Among(seqs)}
    )
    sampled = set(found[0].to_pylist())
    return [arrival for arrival in touched if arrival[0] in sampled]


def spans_in(reader: Reader, unit: Unit, keys: Sequence[Key]) -> list[int]:
    """The `seq` of every span of these units."""
    return members(reader, unit, keys) if keys and unit != "span" else [int(key) for key in keys]


def _logged(reader: Reader, rows: Between, low: float, high: float) -> list[Arrival]:
    """The spans that have log records among these rows, and whose hashes are in `[low, high)`."""
    if not has_logs(reader, rows):
        return []
    drawn = f"NOT imported AND {_drawn('trace_id', low, high)}"
    traces = reader.table(f"SELECT DISTINCT trace_id FROM log_rows WHERE {drawn}", within={"logs": rows})
    sql = f"""SELECT s.span_seq, {_NEWEST} FROM log_rows
              JOIN (SELECT trace_id, span_id, seq AS span_seq FROM span_rows WHERE NOT imported) s
              USING (trace_id, span_id) WHERE {drawn} GROUP BY s.span_seq"""
    return _tuples(reader.table(sql, within={"spans": _spans_of(reader, traces, rows.high), "logs": rows}))


def _touched(reader: Reader, evaluator: MonitorEvaluator, rows: Between, low: float, high: float) -> list[Arrival]:
    """The traces or sessions that these rows touch, and whose hashes are in `[low, high)`."""
    drawn = _drawn(evaluator.key_column, low, high)
    tables = ("span_rows", "log_rows") if has_logs(reader, rows) else ("span_rows",)
    both = " UNION ALL ".join(f"SELECT trace_id, seq, received_at FROM {table} WHERE NOT imported" for table in tables)
    sql = f"SELECT trace_id, {_NEWEST} FROM ({both}) GROUP BY 1 HAVING {drawn if evaluator.unit == 'trace' else 'true'}"
    traces = reader.table(sql, within={"spans": rows, "logs": rows})
    if evaluator.unit == "trace" or not traces.num_rows:
        return _tuples(traces)
    sql = f"""SELECT session_id, max(last_seq), max(last_s) FROM touched JOIN span_rows USING (trace_id)
              GROUP BY 1 HAVING {drawn}"""
    return _tuples(reader.table(sql, within={"spans": _spans_of(reader, traces, rows.high)}, given={"touched": traces}))


def _drawn(column: str, low: float, high: float) -> str:
    return f"{sample_hash(column)} >= {low:.17e} AND {sample_hash(column)} < {high:.17e}"


def has_logs(reader: Reader, rows: Between) -> bool:
    return any(map(rows.touches, reader.folder.tables["logs"].files()))


def _spans_of(reader: Reader, traces: pa.Table, through: int) -> Among:
    """However long ago they came: a late row may belong to a span or a session of any age."""
    return Among([seq for seq in members(reader, "trace", traces["trace_id"].to_pylist()) if seq <= through])


def _has_targets(evaluator: MonitorEvaluator) -> str:
    return evaluator.filter.sql + (" AND documents IS NOT NULL" if evaluator.spec.scope == "document" else "")


def _tuples(table: pa.Table) -> list[Arrival]:
    return list(zip(*(column.to_pylist() for column in table.columns), strict=True))
