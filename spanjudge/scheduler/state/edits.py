"""Brings the queues in line with the config: new evaluators, removed ones, and work queued before an edit.

A queue outlives edits, but coverage belongs to one filter and version. Jobs that an earlier one still counts as waiting
are parked under its `coverage_id`, and return to the queue if it is ever live again.
"""

import math
from collections.abc import Sequence

import msgspec

from spanjudge.scheduler.monitor_evaluator import Key, MonitorEvaluator, Unit
from spanjudge.scheduler.selection import spans_in
from spanjudge.scheduler.state.coverage import Coverage
from spanjudge.scheduler.state.queue import Job, Queue
from spanjudge.scheduler.state.values import StoredValue
from spanjudge.storage.folder import Folder
from spanjudge.storage.reader import Reader, Row
from spanjudge.storage.sampling import per_target, rate_in_force, target_column
from spanjudge.storage.sqlite import AMONG, Database, as_json
from spanjudge.storage.within import Among


class _Owner(msgspec.Struct, array_like=True):
    """The filter and version that a queue's jobs were made for."""

    coverage_id: str
    unit: Unit


def make_live(folder: Folder, database: Database, evaluators: Sequence[MonitorEvaluator]) -> None:
    """Make these the live evaluators. A new one starts with the next spans; a removed one loses its cursor."""
    owners, live = StoredValue(database, "queued_for", _Owner), {evaluator.queue_id for evaluator in evaluators}
    newest = folder.inbox.progress().last_seq
    reader = Reader(folder)  # one for all evaluators, since each reader learns the store's ids anew
    with database.transaction() as db:
        for queue_id, cursor in database.rows("SELECT queue, seq FROM cursors"):
            if queue_id not in live:
                db.execute("DELETE FROM cursors WHERE queue = ?", (queue_id,))
                if owner := owners.get(queue_id):
                    Coverage(database).drop(owner.coverage_id, after=cursor)
        for evaluator in evaluators:
            queue_id, owner = evaluator.queue_id, owners.get(evaluator.queue_id)
            if owner and owner.coverage_id != evaluator.coverage_id:
                _hand_over(reader, database, evaluator, owner)
                db.execute("UPDATE OR IGNORE jobs SET queue = ? WHERE queue = ?", (queue_id, evaluator.coverage_id))
                db.execute("DELETE FROM jobs WHERE queue = ?", (evaluator.coverage_id,))
            owners.set(_Owner(evaluator.coverage_id, evaluator.unit), queue_id)
            db.execute("INSERT OR IGNORE INTO cursors (queue, seq, began_seq) VALUES (?1, ?2, ?2)", (queue_id, newest))


def _hand_over(reader: Reader, database: Database, evaluator: MonitorEvaluator, old: _Owner) -> None:
    """Give the backlog to the edited evaluator, at the rates at which it was sampled, or its own if that is lower.

    The cursor goes back to where the backlog starts, so that the new filter applies to it. Queued targets that began
    before that are carried over one by one.
    """
    queue, coverage = Queue(database, evaluator), Coverage(database)
    parked = queue.keys()
    keeps_jobs = queue.cursor() is not None and old.unit == evaluator.unit
    if queue.cursor() is not None:
        start, sample = queue.backlog_start(), evaluator.spec.sample
        target = "span" if keeps_jobs and evaluator.spec.scope == "span" else old.unit
        rate = rate_in_force(coverage.live(old.coverage_id), evaluator.filter.results)
        earlier = _began_by(reader, start, old.unit, parked, target, rate)
        parked = [row["key"] for row in earlier]
        coverage.move(old.coverage_id, evaluator.coverage_id, after=start)
        coverage.lower(evaluator.coverage_id, after=start, rate=sample)
        if keeps_jobs:
            carried = (
                row
                for row in earlier
                if row["rate"] > min(row["later_rate"] or -math.inf, sample) and not _only_a_result_waits(queue, row)
            )
            coverage.add_spans(evaluator, ((row["seq"], row["rate"]) for row in carried))
        _park(database, evaluator, parked, old)
        queue.rewind(start)
        database.rows("UPDATE cursors SET began_seq = seq WHERE queue = ?", (evaluator.queue_id,))
    else:
        _park(database, evaluator, parked, old)
    if not keeps_jobs:
        database.rows("DELETE FROM jobs WHERE queue = ?", (evaluator.queue_id,))


def _only_a_result_waits(queue: Queue, target: Row) -> bool:
    """Its spans were dealt with, as were its peers'. Alone in the new sample, it would bring in only such results."""
    job = queue.job(target["key"])
    return job is not None and job.since_s > target["newest_s"]


def _began_by(reader: Reader, start: int, unit: Unit, keys: Sequence[Key], target: Unit, rate: str) -> list[Row]:
    """The targets in these units that were sampled by `start`, at the rates that the SQL `rate` gives.

    Each has its unit's `key`, the `seq` of a span and its `rate` up to there, and its `later_rate` if it went on.
    `newest_s` is when its unit's last span or log record arrived.
    """
    if not keys:
        return []
    values = {
        "earlier_seq": f"CASE WHEN seq <= {start:d} THEN seq END",
        "newest_s": "epoch(greatest(received_at, logged_at))",
        "rate": f"CASE WHEN seq <= {start:d} THEN {rate} END",
        "later_rate": f"CASE WHEN seq > {start:d} THEN {rate} END",
    }
    source = """span_rows LEFT JOIN (SELECT trace_id, span_id, max(received_at) AS logged_at FROM log_rows GROUP BY ALL)
                USING (trace_id, span_id)"""
    return reader.rows(
        f"""SELECT {target_column(unit)} AS key, earlier_seq AS seq, rate, later_rate,
                   max(newest_s) OVER (PARTITION BY {target_column(unit)}) AS newest_s
            FROM ({per_target(target, source, values, matching="false")}) QUALIFY rate > 0""",
        within={"spans": Among(spans_in(reader, unit, keys))},
    )


def _park(database: Database, evaluator: MonitorEvaluator, keys: Sequence[Key], owner: _Owner) -> None:
    columns = ", ".join(Job.__struct_fields__)
    database.rows(
        f"""REPLACE INTO jobs (queue, {columns}) SELECT ?, {columns} FROM jobs
            WHERE queue = ? AND key {AMONG}""",
        (owner.coverage_id, evaluator.queue_id, as_json(keys)),
    )
