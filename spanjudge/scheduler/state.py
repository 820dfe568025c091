"""What the scheduler remembers: cursors, queued work, what was sampled at which rate, spend and notes."""

import math
from collections.abc import Iterable, Sequence
from typing import Any

import msgspec

from spanjudge.scheduler.monitor_evaluator import Key, MonitorEvaluator, Unit
from spanjudge.scheduler.selection import Arrival, Covered, Window, standing_for
from spanjudge.storage import layout
from spanjudge.storage.folder import Folder
from spanjudge.storage.reader import Reader
from spanjudge.storage.sqlite import Database

_SCHEMA = """
    CREATE TABLE IF NOT EXISTS cursors (queue TEXT PRIMARY KEY, seq INTEGER);
    CREATE TABLE IF NOT EXISTS jobs (
        queue TEXT, key, last_seq INTEGER, last_s REAL, since_s REAL, attempts INTEGER, due_s REAL,
        PRIMARY KEY (queue, key)) WITHOUT ROWID;
    CREATE INDEX IF NOT EXISTS jobs_by_due ON jobs (queue, due_s);
    CREATE TABLE IF NOT EXISTS coverage (
        lane TEXT, low INTEGER, high INTEGER, rate REAL, live INTEGER, since_us INTEGER, until_us INTEGER);
    CREATE INDEX IF NOT EXISTS coverage_by_end ON coverage (lane, high);
    CREATE TABLE IF NOT EXISTS spend (
        day TEXT, monitor TEXT, judge TEXT, budgeted INTEGER, usd REAL, calls INTEGER,
        PRIMARY KEY (day, monitor, judge, budgeted));
    CREATE TABLE IF NOT EXISTS notes (topic TEXT, subject TEXT, value TEXT, PRIMARY KEY (topic, subject));
"""

MAX_CARRIED = 200  # put-off jobs that an edit takes over one by one; each is a term in every ledger's query
MAX_CARRIED_TARGETS = 2_000  # likewise; any more are still judged, and count once a backfill has covered them

_TAKEN = math.inf  # the due time of a job that is being worked on


class Job(msgspec.Struct, gc=False):
    key: Key
    last_seq: int  # of the newest row that touched the unit; a job that a newer row has renewed is not settled
    last_s: float  # when that row arrived
    since_s: float  # when the oldest row that is not yet judged arrived
    attempts: int


class State:
    def __init__(self, folder: Folder) -> None:
        self.folder = folder
        self.database = Database(folder.path / layout.SCHEDULER, _SCHEMA)

    def start(self, evaluators: Sequence[MonitorEvaluator]) -> None:
        """Make these the live evaluators. A new one starts with the next spans; a removed one loses its cursor."""
        queues = {evaluator.queue_id for evaluator in evaluators}
        newest = self.folder.inbox.progress().last_seq
        reader = Reader(self.folder)  # one for all evaluators, since each reader learns the store's ids anew
        with self.database.transaction() as db:
            gone = {queue for (queue,) in db.execute("SELECT queue FROM cursors")} - queues
            db.executemany("DELETE FROM cursors WHERE queue = ?", [(queue,) for queue in gone])
            for evaluator in evaluators:
                if (before := self.note("queued_for", evaluator.queue_id)) and before[0] != evaluator.coverage_id:
                    self._hand_over(reader, evaluator, *before)
                now = (evaluator.coverage_id, evaluator.unit, evaluator.spec.quiet_s, evaluator.spec.max_wait_s)
                self.set_note("queued_for", evaluator.queue_id, now)
            db.executemany("INSERT OR IGNORE INTO cursors VALUES (?, ?)", [(queue, newest) for queue in queues])

    def _hand_over(
        self,
        reader: Reader,
        evaluator: MonitorEvaluator,
        old_coverage_id: str,
        unit: Unit,
        quiet_s: float,
        max_wait_s: float,
    ) -> None:
        """After an edit, go back to where the queue begins, so that the new filter and version cover that work.

        Jobs that are put off, for a root or a retry, do not count: all since them would be paid for again. Their
        targets get ranges of their own, unless there are too many. So do other queued targets whose spans came
        earlier, as when a job's last row is a log record. The other arguments describe the one that queued the jobs.
        """
        run, queue, cursor = self.database.rows, evaluator.queue_id, self.cursor(evaluator)
        ((start,),) = run(
            """SELECT min(last_seq) - 1 FROM jobs
               WHERE queue = ?1 AND (NOT attempts AND (due_s <= last_s + ?2 OR due_s <> since_s + ?3)
                   OR last_seq = (SELECT last_seq FROM jobs WHERE queue = ?1 ORDER BY last_seq LIMIT 1 OFFSET ?4))""",
            (queue, quiet_s, max_wait_s, MAX_CARRIED),
        )
        if cursor is None or unit != evaluator.unit:
            carried = []
            run("DELETE FROM jobs WHERE queue = ?", (queue,))
        else:
            keys = [key for (key,) in run("SELECT key FROM jobs WHERE queue = ?", (queue,))]
            carried = standing_for(reader, evaluator, keys, cursor)
        if start is not None:
            both = (start, old_coverage_id, evaluator.coverage_id)
            run("DELETE FROM coverage WHERE live AND low >= ?1 AND lane IN (?2, ?3)", both)
            run("UPDATE coverage SET high = ?1 WHERE live AND high > ?1 AND lane IN (?2, ?3)", both)
            run("UPDATE cursors SET seq = ? WHERE queue = ?", (start, queue))
            run("DELETE FROM jobs WHERE queue = ? AND last_seq > ?", (queue, start))
        run(
            """INSERT INTO coverage SELECT ?3, seq - 1, seq, rate, live, NULL, NULL
               FROM (SELECT value AS seq FROM json_each(?1))
               JOIN coverage ON lane = ?2 AND live AND low < seq AND seq <= high
               WHERE NOT EXISTS (SELECT 1 FROM coverage WHERE lane = ?3 AND live AND low < seq AND seq <= high)""",
            (
                msgspec.json.encode(sorted(carried)[:MAX_CARRIED_TARGETS]).decode(),
                old_coverage_id,
                evaluator.coverage_id,
            ),
        )

    def cursor(self, evaluator: MonitorEvaluator) -> int | None:
        rows = self.database.rows("SELECT seq FROM cursors WHERE queue = ?", (evaluator.queue_id,))
        return int(rows[0][0]) if rows else None

    def advance(self, evaluator: MonitorEvaluator, covered: Covered, arrivals: Iterable[Arrival]) -> None:
        """Queue the arrivals, record the range's rate and move the cursor, all or nothing."""
        quiet_s, max_wait_s = evaluator.spec.quiet_s, evaluator.spec.max_wait_s
        since_s = "iif(due_s = 9e999, excluded.since_s, since_s)"
        with self.database.transaction() as db:
            db.executemany(
                f"""INSERT INTO jobs VALUES ('{evaluator.queue_id}', ?1, ?2, ?3, ?3, 0, ?3 + {min(quiet_s, max_wait_s)})
                    ON CONFLICT DO UPDATE SET last_seq = ?2, last_s = ?3, since_s = {since_s}, attempts = 0,
                                              due_s = min(?3 + {quiet_s}, {since_s} + {max_wait_s})""",
                arrivals,
            )
            extended = db.execute(
                "UPDATE coverage SET high = ? WHERE lane = ? AND high = ? AND rate = ? AND live",
                (covered.high, evaluator.coverage_id, covered.low, covered.rate),
            )
            if not extended.rowcount:
                self.cover(evaluator, covered)
            db.execute("UPDATE cursors SET seq = ? WHERE queue = ?", (covered.high, evaluator.queue_id))

    def cover(self, evaluator: MonitorEvaluator, covered: Covered) -> None:
        row = (covered.low, covered.high, covered.rate, covered.live, covered.window.since_us, covered.window.until_us)
        self.database.rows("INSERT INTO coverage VALUES (?, ?, ?, ?, ?, ?, ?)", (evaluator.coverage_id, *row))

    def coverage(self, evaluator: MonitorEvaluator) -> list[Covered]:
        rows = self.database.rows(
            "SELECT DISTINCT * FROM coverage WHERE lane = ? ORDER BY low", (evaluator.coverage_id,)
        )
        return [Covered(low, high, rate, bool(live), Window(*window)) for _, low, high, rate, live, *window in rows]

    def take(self, evaluator: MonitorEvaluator, *, due_by_s: float, most: int) -> list[Job]:
        rows = self.database.rows(
            """UPDATE jobs SET due_s = ?2 WHERE queue = ?1
               AND key IN (SELECT key FROM jobs WHERE queue = ?1 AND due_s <= ?3 ORDER BY due_s LIMIT ?4)
               RETURNING key, last_seq, last_s, since_s, attempts""",
            (evaluator.queue_id, _TAKEN, due_by_s, most),
        )
        return [Job(*row) for row in rows]

    def release(self, evaluator: MonitorEvaluator) -> None:
        """Put back the jobs that were taken and never settled."""
        self.database.rows("UPDATE jobs SET due_s = last_s WHERE queue = ? AND due_s = ?", (evaluator.queue_id, _TAKEN))

    def settle(self, evaluator: MonitorEvaluator, done: Iterable[Job], postponed: Iterable[tuple[Job, float]]) -> None:
        same_job = f"queue = '{evaluator.queue_id}' AND key = ? AND last_seq = ?"
        with self.database.transaction() as db:
            db.executemany(f"DELETE FROM jobs WHERE {same_job}", ((job.key, job.last_seq) for job in done))
            db.executemany(
                f"UPDATE jobs SET due_s = ?, since_s = ?, attempts = ? WHERE {same_job}",
                ((due_s, job.since_s, job.attempts, job.key, job.last_seq) for job, due_s in postponed),
            )

    def next_due_s(self, evaluator: MonitorEvaluator) -> float:
        ((due_s,),) = self.database.rows("SELECT min(due_s) FROM jobs WHERE queue = ?", (evaluator.queue_id,))
        return math.inf if due_s is None else float(due_s)

    def queued(self, evaluator: MonitorEvaluator) -> tuple[int, float | None]:
        """How many units have a job, and the earliest time at which one was or will be due."""
        sql = "SELECT count(*), min(iif(due_s = ?, last_s + ?, due_s)) FROM jobs WHERE queue = ?"
        ((count, due_s),) = self.database.rows(sql, (_TAKEN, evaluator.spec.quiet_s, evaluator.queue_id))
        return count, due_s

    def job(self, evaluator: MonitorEvaluator, key: Key) -> tuple[Job, float] | None:
        """A unit's job and when it is due, which is infinity while it is being worked on."""
        sql = "SELECT key, last_seq, last_s, since_s, attempts, due_s FROM jobs WHERE queue = ? AND key = ?"
        return next(((Job(*row[:-1]), row[-1]) for row in self.database.rows(sql, (evaluator.queue_id, key))), None)

    def note(self, topic: str, subject: str = "") -> Any:
        """A small fact that other processes should see, such as why an evaluator waits. None if there is none."""
        rows = self.database.rows("SELECT value FROM notes WHERE topic = ? AND subject = ?", (topic, subject))
        return msgspec.json.decode(rows[0][0]) if rows else None

    def set_note(self, topic: str, subject: str, value: object) -> None:
        self.database.rows("REPLACE INTO notes VALUES (?, ?, ?)", (topic, subject, msgspec.json.encode(value).decode()))
