"""One evaluator's cursor over the stored rows, and its jobs: the units that it has yet to evaluate."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Literal, get_args

import msgspec

from spanjudge.scheduler.monitor_evaluator import Key, MonitorEvaluator
from spanjudge.scheduler.selection import Arrival
from spanjudge.scheduler.state.coverage import Coverage
from spanjudge.scheduler.state.probabilities import Probabilities
from spanjudge.storage.sampling import Covered
from spanjudge.storage.sqlite import AMONG, Database, as_json

MAX_DUE_JOBS = 100_000  # beyond this the cursor stops, and further work waits as stored spans
RETRY_AFTER_S = (5, 15, 45, 120, 300, 900, 3_600, 4 * 3_600)

# What a job last had to wait for. The first three are for the unit to be complete, and so are no lag.
Reason = Literal["quiet", "root", "logs", "retry", "held"]
SAMPLED: tuple[Reason, ...] = ("retry", "held")  # only a unit that is in the sample waits for these


class Job(msgspec.Struct, gc=False):
    key: Key
    status: Literal["queued", "running"]
    reason: Reason
    due_s: float  # when it may next be taken
    queued_s: float  # when it first fell due; no retry or hold moves this
    attempts: int  # that failed
    last_seq: int  # of the newest row that touched the unit; a job that a newer row has renewed is not settled
    last_s: float  # when that row arrived
    since_s: float  # when the oldest row that is not yet judged arrived; `max_wait` counts from here

    def put_off(self, reason: Reason, until_s: float) -> None:
        self.status, self.reason, self.due_s = "queued", reason, until_s
        if reason not in SAMPLED:
            self.queued_s = until_s


@dataclass(frozen=True)
class Shed:
    """A backlog that the budget could not pay for was thinned."""

    at_s: float
    backlog: int  # jobs, before
    rate: float  # the sample rate that its spans have now


_COLUMNS = ", ".join(Job.__struct_fields__)


class Queue:
    def __init__(self, database: Database, evaluator: MonitorEvaluator) -> None:
        self._database, self._evaluator, self._id = database, evaluator, evaluator.queue_id
        self._coverage = Coverage(database)

    def cursor(self) -> int | None:
        """Every row up to this `seq` has been looked at. None if the evaluator is not live."""
        rows = self._database.rows("SELECT seq FROM cursors WHERE queue = ?", (self._id,))
        return int(rows[0][0]) if rows else None

    def began_seq(self) -> int:
        """Its filter and version have seen every row after this `seq`. An edit moves it, and a restart does not."""
        rows = self._database.rows("SELECT began_seq FROM cursors WHERE queue = ?", (self._id,))
        return int(rows[0][0]) if rows else 0

    def plan(self, through: int, rate: float) -> None:
        """Fix the sample rate of the new rows up to this `seq`. It holds however much later the cursor gets there."""
        with self._database.transaction():
            low = max(self.cursor() or 0, self._coverage.end(self._evaluator))
            if low < through:
                self._coverage.add(self._evaluator, Covered(low, through, rate, live=True))

    def advance(self, through: int, arrivals: Iterable[Arrival], now_s: float) -> None:
        """Queue or renew the arrivals' jobs and move the cursor, all or nothing."""
        quiet_s, max_wait_s = self._evaluator.spec.quiet_s, self._evaluator.spec.max_wait_s
        since_s = "iif(status = 'running', excluded.last_s, since_s)"
        first_due_s = f"?3 + {min(quiet_s, max_wait_s)}"
        due_s = f"min(excluded.last_s + {quiet_s}, {since_s} + {max_wait_s})"
        with self._database.transaction() as db:
            db.executemany(
                f"""INSERT INTO jobs (queue, {_COLUMNS})
                    VALUES ('{self._id}', ?1, 'queued', 'quiet', {first_due_s}, {first_due_s}, 0, ?2, ?3, ?3)
                    ON CONFLICT DO UPDATE SET status = 'queued', reason = 'quiet', due_s = {due_s},
                        queued_s = iif(queued_s < due_s, min(queued_s, {due_s}), {due_s}),
                        attempts = 0, last_seq = ?2, last_s = ?3, since_s = {since_s}""",
                ((key, seq, min(at_s, now_s)) for key, seq, at_s in arrivals),
            )
            db.execute("UPDATE cursors SET seq = ? WHERE queue = ?", (through, self._id))

    def add_missing(self, keys: Iterable[Key], now_s: float) -> None:
        """Queue those of these sampled units that have no job. They are quiet, and so due at once."""
        with self._database.transaction() as db:
            db.executemany(
                f"""INSERT OR IGNORE INTO jobs (queue, {_COLUMNS})
                    SELECT queue, ?2, 'queued', 'held', ?3, ?3, 0, seq, ?4, ?4 FROM cursors WHERE queue = ?1""",
                ((self._id, key, now_s, now_s - self._evaluator.spec.quiet_s) for key in keys),
            )

    def take(self, *, due_by_s: float, most: int) -> list[Job]:
        """Mark the first jobs that are due as running, and give them in order of arrival."""
        rows = self._database.rows(
            f"""UPDATE jobs SET status = 'running' WHERE queue = ?1 AND key IN (
                    SELECT key FROM jobs WHERE queue = ?1 AND status = 'queued' AND due_s <= ?2
                    ORDER BY due_s, last_seq LIMIT ?3)
                RETURNING {_COLUMNS}""",
            (self._id, due_by_s, most),
        )
        return sorted((Job(*row) for row in rows), key=lambda job: job.last_seq)

    def release(self) -> None:
        """Put back the jobs that were taken and never settled."""
        self._database.rows("UPDATE jobs SET status = 'queued' WHERE queue = ? AND status = 'running'", (self._id,))

    def settle(self, jobs: Sequence[Job], *, scored_s: float | None) -> None:
        """Store the taken jobs that were put off, and delete the others. `scored_s` is now, if any got a score."""
        done = [(job.key, job.last_seq) for job in jobs if job.status == "running"]
        own = f"queue = '{self._id}' AND key = ?"
        with self._database.transaction() as db:
            if db.executemany(f"DELETE FROM jobs WHERE {own} AND last_seq = ?", done).rowcount < len(done):
                # Renewed meanwhile, so what had waited is done and only the new rows wait.
                db.executemany(f"UPDATE jobs SET queued_s = due_s WHERE {own} AND last_seq <> ?", done)
            db.executemany(
                f"""UPDATE jobs SET status = 'queued', reason = ?, due_s = ?, queued_s = ?, attempts = ?, since_s = ?
                    WHERE {own} AND last_seq = ?""",
                (
                    (job.reason, job.due_s, job.queued_s, job.attempts, job.since_s, job.key, job.last_seq)
                    for job in jobs
                    if job.status == "queued"
                ),
            )
            if scored_s is not None:
                db.execute("UPDATE cursors SET scored_s = ? WHERE queue = ?", (scored_s, self._id))

    def pull_forward(self, now_s: float) -> None:
        """Let no job wait longer from now than its reason allows, as it would after the clock was set back."""
        spec = self._evaluator.spec
        latest_s = f"""?2 + CASE reason WHEN 'quiet' THEN {spec.quiet_s} WHEN 'root' THEN {spec.max_wait_s}
                            WHEN 'retry' THEN json_extract(?3, printf('$[%d]', attempts - 1)) ELSE 0 END"""
        with self._database.transaction() as db:
            db.execute(
                f"""UPDATE jobs SET due_s = min(due_s, {latest_s}), queued_s = min(queued_s, {latest_s}),
                                    last_s = min(last_s, ?2), since_s = min(since_s, ?2)
                    WHERE queue = ?1 AND (due_s > {latest_s} OR max(last_s, since_s) > ?2)""",
                (self._id, now_s, as_json(RETRY_AFTER_S)),
            )
            db.execute("UPDATE cursors SET scored_s = min(scored_s, ?) WHERE queue = ?", (now_s, self._id))

    def backlog_start(self) -> int:
        """The `seq` before the oldest job that waits its turn, or the cursor if there is none.

        Jobs that wait for a root or a retry are passed over, as nearly all that came after them is done.
        """
        ((seq,),) = self._database.rows(
            """SELECT max(began_seq, min(seq, coalesce(
                   (SELECT min(last_seq) - 1 FROM jobs WHERE queue = ?1 AND reason <> 'root' AND NOT attempts), seq)))
               FROM cursors WHERE queue = ?1""",
            (self._id,),
        )
        return int(seq)

    def rewind(self, seq: int) -> None:
        """Move the cursor back. The jobs of later rows go, and are queued anew at the rate that is then planned."""
        self._database.rows("DELETE FROM jobs WHERE queue = ? AND last_seq > ?", (self._id, seq))
        self._database.rows("UPDATE cursors SET seq = ? WHERE queue = ?", (seq, self._id))

    def thin(self, share: float) -> float:
        """Lower the backlog's sample rate to this share of its highest, and return that rate. No job may be running.

        What is left is a fair sample like any other, and counts for as much more as was taken out.
        """
        with self._database.transaction():
            start = self.backlog_start()
            rates = [part.rate for part in self._coverage.live(self._evaluator.coverage_id) if part.high > start]
            rate = max(rates, default=0) * share
            self._coverage.lower(self._evaluator.coverage_id, after=start, rate=rate)
            Probabilities(self._database).drop(self._evaluator, after=start)
            self.rewind(start)
        return rate

    def next_due_s(self) -> float:
        sql = "SELECT min(due_s) FROM jobs WHERE queue = ? AND status = 'queued'"
        ((due_s,),) = self._database.rows(sql, (self._id,))
        return math.inf if due_s is None else float(due_s)

    def is_full(self, now_s: float) -> bool:
        sql = "SELECT 1 FROM jobs WHERE queue = ? AND status = 'queued' AND due_s <= ? LIMIT 1 OFFSET ?"
        return bool(self._database.rows(sql, (self._id, now_s, MAX_DUE_JOBS - 1)))

    def size(self, reasons: Sequence[Reason] = get_args(Reason)) -> int:
        sql = f"SELECT count(*) FROM jobs WHERE queue = ? AND reason {AMONG}"
        return int(self._database.rows(sql, (self._id, as_json(reasons)))[0][0])

    def keys(self) -> list[Key]:
        return [key for (key,) in self._database.rows("SELECT key FROM jobs WHERE queue = ?", (self._id,))]

    def waiting_since_s(self) -> float:
        """When the job that has waited longest first fell due. It may be in the future, and is infinity if none waits.

        A job that backs off while others get scores has a fault of its own, and counts only from its next try.
        """
        ((since_s,),) = self._database.rows(
            """SELECT min(iif(reason = 'held' OR queued_s > scored_s, queued_s, due_s))
               FROM cursors JOIN jobs USING (queue) WHERE queue = ?""",
            (self._id,),
        )
        return math.inf if since_s is None else float(since_s)

    def job(self, key: Key) -> Job | None:
        rows = self._database.rows(f"SELECT {_COLUMNS} FROM jobs WHERE queue = ? AND key = ?", (self._id, key))
        return Job(*rows[0]) if rows else None
