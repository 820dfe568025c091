"""Which targets are in a monitor's sample, and how much each counts for. Reports and `results` both go by this.

A target is in the sample when its hash is under its probability, and counts for 1 / that probability. The probability
is the rate of the range of spans that covers it, unless a rule or adaptive sampling has stored a higher one for it.
"""

import re
from collections.abc import Collection, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path

import msgspec
import pyarrow as pa

from spanjudge.durations import moment
from spanjudge.errors import UsageError
from spanjudge.storage import layout
from spanjudge.storage.annotations import Scope
from spanjudge.storage.sqlite import Database
from spanjudge.storage.views.results import is_named

# The view of one evaluator's stored probabilities, by the number of its folder and its coverage id.
RAISED_VIEW = re.compile(r"raised_(\d+)_([0-9a-f]{16})")


@dataclass(frozen=True)
class Window:
    """Spans that started in `[since_us, until_us)`. With neither, all spans, whatever their clocks say."""

    since_us: int | None = None
    until_us: int | None = None

    @classmethod
    def parse(cls, since: str | None, until: str | None) -> "Window":
        since_us, until_us = (None if text is None else int(moment(text).timestamp() * 1e6) for text in (since, until))
        if since_us is not None and until_us is not None and since_us >= until_us:
            raise UsageError(f"since ({since}) must be earlier than until ({until})")
        return cls(since_us, until_us)

    @property
    def sql(self) -> str:
        bounds = ((">=", self.since_us), ("<", self.until_us))
        tests = [f"start_ns {test} {min(at_us * 1_000, 2**63 - 1):d}" for test, at_us in bounds if at_us is not None]
        return " AND ".join(tests) or "true"

    def overlaps(self, first_ns: int, last_ns: int) -> bool:
        is_before = self.since_us is not None and last_ns < self.since_us * 1_000
        return not is_before and (self.until_us is None or first_ns < self.until_us * 1_000)


ALL_TIME = Window()


@dataclass(frozen=True)
class Covered:
    """Every matching target with a span in `low < seq <= high` and a hash under `rate` has been, or will be, judged."""

    low: int
    high: int
    rate: float
    live: bool  # live evaluators pass over imported spans
    window: Window = ALL_TIME


def rate_in_force(covered: Sequence[Covered], results: Collection[str] = ()) -> str:
    """SQL for a span's rate. Samples nest, so where ranges overlap the highest rate is the one in force.

    `results` are those that the monitor's filter reads. When one arrives, its trace arrives anew, however old it is.
    """
    # An edit may carry over any number of single spans, so each rate's are looked up in one list.
    singles: dict[float, list[int]] = {}
    for part in covered:
        if part.live and part.high == part.low + 1:
            singles.setdefault(part.rate, []).append(part.high)
    tests = [_search([part for part in covered if part.live and part.high > part.low + 1])]
    tests += [
        f"CASE WHEN seq IN (SELECT unnest('{seqs}'::BIGINT[])) THEN {rate:.17e} END" for rate, seqs in singles.items()
    ]
    live = f"greatest({', '.join(tests)})"
    backfills = (
        f"CASE WHEN seq <= {part.high} AND {part.window.sql} THEN {part.rate:.17e} END"
        for part in covered
        if not part.live
    )
    rates = [f"CASE WHEN NOT imported THEN {live} END", *backfills]
    if results:
        arrived = f"""SELECT trace_id AS of_trace, seq AS result_seq, {live} AS rate FROM result_arrivals
                      WHERE {is_named(results)} AND NOT imported"""
        rates.append(f"(SELECT max(rate) FROM ({arrived}) WHERE of_trace = trace_id AND result_seq > seq)")
    return f"greatest({', '.join(rates)})"


def _search(ordered: Sequence[Covered]) -> str:
    """A binary search, as a year of pacing leaves thousands of ranges."""
    if not ordered:
        return "NULL::DOUBLE"
    middle = len(ordered) // 2
    part, before, after = ordered[middle], _search(ordered[:middle]), _search(ordered[middle + 1 :])
    return f"CASE WHEN seq <= {part.low} THEN {before} WHEN seq <= {part.high} THEN {part.rate:.17e} ELSE {after} END"


def sample_hash(column: str) -> str:
    """SQL for an id's fixed place in [0, 1). A sample is the ids below its rate, so samples nest and reruns agree."""
    # md5_number_upper() gives the same 64 bits at five times the cost.
    return f"(((md5_number({column}) & {2**64 - 1}::UHUGEINT)::UBIGINT >> 11)::DOUBLE / {2**53})"


def per_target(scope: Scope, source: str, values: Mapping[str, str], *, matching: str, hashed: bool = False) -> str:
    """SQL with a row for each target: its ids, and the highest of each value and of `seq` (`target_seq`) in its spans.

    It `matches` if `matching` holds for one of its spans. Only then has it a `sample_hash`, which is costly,
    unless `source` is `hashed`, as a filter's `hashed_source` is.
    """
    values, place = {"matches": f"coalesce({matching}, false)", "target_seq": "seq", **values}, sample_hash("trace_id")
    if hashed:
        values, place = values | {"trace_hash": "trace_hash"}, "trace_hash"
    highest = ", ".join(f"max({sql}) AS {name}" for name, sql in values.items())
    none = "NULL::TEXT AS span_id, NULL::BIGINT AS position"
    if scope == "trace":
        rows = f"SELECT trace_id, {none}, NULL::TEXT AS session_id, {highest} FROM {source} GROUP BY trace_id"
    elif scope == "session":
        place = sample_hash("session_id")
        rows = f"""SELECT NULL::TEXT AS trace_id, {none}, its_session AS session_id, {highest} FROM {source}
                   JOIN (SELECT trace_id, session_id AS its_session FROM session_of_trace) USING (trace_id)
                   WHERE its_session IS NOT NULL GROUP BY its_session"""
    else:
        position = "unnest(range(json_array_length(documents)::BIGINT))" if scope == "document" else "NULL::BIGINT"
        own = ", ".join(f"{sql} AS {name}" for name, sql in values.items())
        rows = f"SELECT trace_id, span_id, {position} AS position, NULL::TEXT AS session_id, {own} FROM {source}"
    return f"SELECT *, CASE WHEN matches THEN {place} END AS sample_hash FROM ({rows})"


def target_column(scope: Scope) -> str:
    """Where a row of `per_target` has the key of its stored probability. A span's documents share one."""
    return f"{scope}_id" if scope in ("trace", "session") else "target_seq"


def with_raised(targets: str, scope: Scope, coverage_ids: Mapping[str, str], *, folder: int = 0) -> str:
    """The rows of `targets`, with each of these rate columns raised to the probability stored under its coverage id.

    Where no target had a chance, as during a pause, none is raised: alone, it would pass for a fair sample.
    """
    if not coverage_ids:
        return targets
    key = target_column(scope)
    rates = ", ".join(f"if({rate} > 0, greatest({rate}, raised_{rate}), {rate}) AS {rate}" for rate in coverage_ids)
    joins = " ".join(
        f"""LEFT JOIN (SELECT target::{"BIGINT" if key == "target_seq" else "TEXT"} AS {key},
                              probability AS raised_{rate} FROM raised_{folder}_{id}) USING ({key})"""
        for rate, id in coverage_ids.items()
    )
    return f"SELECT * REPLACE ({rates}) FROM ({targets}) {joins}"


def has_raised(scheduler: Database, coverage_id: str) -> bool:
    """A folder of format 1 that is only read has no such table."""
    sql = "SELECT 1 FROM probabilities WHERE lane = ? LIMIT 1"
    return scheduler.has_table("probabilities") and bool(scheduler.rows(sql, (coverage_id,)))


def read_raised(folder: Path, coverage_id: str, low: int, high: int) -> pa.Table:
    """The stored `probability` of each `target` that has spans between these values of `seq`."""
    last_seq = "last_seq" if low else "+last_seq"  # the plus keeps SQLite from reading every row through the index
    with closing(Database(folder / layout.SCHEDULER, "")) as scheduler:
        ((targets, probabilities),) = scheduler.rows(  # as two texts, which is several times quicker than rows
            f"""SELECT json_group_array(target), json_group_array(probability) FROM probabilities
                WHERE lane = ? AND first_seq <= ? AND {last_seq} >= ?""",
            (coverage_id, high, low),
        )
    columns = {"target": msgspec.json.decode(targets), "probability": msgspec.json.decode(probabilities)}
    return pa.table(columns | {"probability": pa.array(columns["probability"], pa.float64())})


def read_coverage(scheduler: Database, coverage_id: str) -> list[Covered]:
    rows = scheduler.rows(
        "SELECT DISTINCT low, high, rate, live, since_us, until_us FROM coverage WHERE lane = ? ORDER BY low",
        (coverage_id,),
    )
    return [Covered(low, high, rate, bool(live), Window(*window)) for low, high, rate, live, *window in rows]


def coverage_ids(scheduler: Database) -> list[str]:
    """Those that have a range. The one that sampled last is last."""
    return [id for (id,) in scheduler.rows("SELECT lane FROM coverage GROUP BY 1 ORDER BY max(high), max(rowid)")]


def weight(probability: str) -> str:
    """SQL for how many targets one stands for, given its chance of being sampled."""
    return f"1 / {probability}"
