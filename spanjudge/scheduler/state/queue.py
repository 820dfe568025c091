"""One evaluator's cursor over the stored rows, and its jobs: the units that it has yet to evaluate."""

import math
from collections.abc import Iterable

import msgspec

from spanjudge.scheduler.monitor_evaluator import Key, MonitorEvaluator
from spanjudge.scheduler.selection import Arrival, Covered
from spanjudge.scheduler.state.coverage import Coverage
from spanjudge.storage.sqlite import Database

_TAKEN = math.inf  # the due time of a job that is being worked on


class Job(msgspec.Struct, gc=False):
    key: Key
    last_seq: int  # of the newest row that touched the unit; a job that a newer row has renewed is not settled
    last_s: float  # when that row arrived
    since_s: float  # when the oldest row that is not yet judged arrived
    attempts: int


class Queue:
    def __init__(self, database: Database, evaluator: MonitorEvaluator) -> None:
        self._database, self._evaluator = database, evaluator

    def cursor(self) -> int | None:
        rows = self._database.rows("SELECT seq FROM cursors WHERE queue = ?", (self._evaluator.queue_id,))
        return int(rows[0][0]) if rows else None

    def advance(self, covered: Covered, arrivals: Iterable[Arrival]) -> None:
        """Queue the arrivals, record the range's rate and move the cursor, all or nothing."""
        quiet_s, max_wait_s = self._evaluator.spec.quiet_s, self._evaluator.spec.max_wait_s
        since_s = "iif(due_s = 9e999, excluded.since_s, since_s)"
        with self._database.transaction() as db:
            db.executemany(
                f"""INSERT INTO jobs
                    VALUES ('{self._evaluator.queue_id}', ?1, ?2, ?3, ?3, 0, ?3 + {min(quiet_s, max_wait_s)})
                    ON CONFLICT DO UPDATE SET last_seq = ?2, last_s = ?3, since_s = {since_s}, attempts = 0,
                                              due_s = min(?3 + {quiet_s}, {since_s} + {max_wait_s})""",
                arrivals,
            )
            Coverage(self._database).add(self._evaluator, covered)
            db.execute("UPDATE cursors SET seq = ? WHERE queue = ?", (covered.high, self._evaluator.queue_id))

    def take(self, *, due_by_s: float, most: int) -> list[Job]:
        rows = self._database.rows(
            """UPDATE jobs SET due_s = ?2 WHERE queue = ?1
               AND key IN (SELECT key FROM jobs WHERE queue = ?1 AND due_s <= ?3 ORDER BY due_s LIMIT ?4)
               RETURNING key, last_seq, last_s, since_s, attempts""",
            (self._evaluator.queue_id, _TAKEN, due_by_s, most),
        )
        return [Job(*row) for row in rows]

    def release(self) -> None:
        """Put back the jobs that were taken and never settled."""
        self._database.rows(
            "UPDATE jobs SET due_s = last_s WHERE queue = ? AND due_s = ?", (self._evaluator.queue_id, _TAKEN)
        )

    def settle(self, done: Iterable[Job], postponed: Iterable[tuple[Job, float]]) -> None:
        same_job = f"queue = '{self._evaluator.queue_id}' AND key = ? AND last_seq = ?"
        with self._database.transaction() as db:
            db.executemany(f"DELETE FROM jobs WHERE {same_job}", ((job.key, job.last_seq) for job in done))
            db.executemany(
                f"UPDATE jobs SET due_s = ?, since_s = ?, attempts = ? WHERE {same_job}",
                ((due_s, job.since_s, job.attempts, job.key, job.last_seq) for job, due_s in postponed),
            )

    def next_due_s(self) -> float:
        ((due_s,),) = self._database.rows("SELECT min(due_s) FROM jobs WHERE queue = ?", (self._evaluator.queue_id,))
        return math.inf if due_s is None else float(due_s)

    def queued(self) -> tuple[int, float | None]:
        """How many units have a job, and the earliest time at which one was or will be due."""
        sql = "SELECT count(*), min(iif(due_s = ?, last_s + ?, due_s)) FROM jobs WHERE queue = ?"
        ((count, due_s),) = self._database.rows(sql, (_TAKEN, self._evaluator.spec.quiet_s, self._evaluator.queue_id))
        return count, due_s

    def job(self, key: Key) -> tuple[Job, float] | None:
        """A unit's job and when it is due, which is infinity while it is being worked on."""
        sql = "SELECT key, last_seq, last_s, since_s, attempts, due_s FROM jobs WHERE queue = ? AND key = ?"
        return next(
            ((Job(*row[:-1]), row[-1]) for row in self._database.rows(sql, (self._evaluator.queue_id, key))), None
        )
