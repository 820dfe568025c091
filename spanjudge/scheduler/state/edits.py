"""Brings the queues in line with the config: new evaluators, removed ones, and work queued before an edit."""

from collections.abc import Sequence

import msgspec

from spanjudge.scheduler.monitor_evaluator import MonitorEvaluator, Unit
from spanjudge.scheduler.selection import standing_for
from spanjudge.scheduler.state.queue import Queue
from spanjudge.scheduler.state.values import StoredValue
from spanjudge.storage.folder import Folder
from spanjudge.storage.reader import Reader
from spanjudge.storage.sqlite import Database

MAX_CARRIED = 200  # put-off jobs that an edit takes over one by one; each is a term in every ledger's query
MAX_CARRIED_TARGETS = 2_000  # likewise; any more are still judged, and count once a backfill has covered them


def make_live(folder: Folder, database: Database, evaluators: Sequence[MonitorEvaluator]) -> None:
    """Make these the live evaluators. A new one starts with the next spans; a removed one loses its cursor."""
    queues = {evaluator.queue_id for evaluator in evaluators}
    queued_for = StoredValue(database, "queued_for", tuple[str, Unit, float, float])
    newest = folder.inbox.progress().last_seq
    reader = Reader(folder)  # one for all evaluators, since each reader learns the store's ids anew
    with database.transaction() as db:
        gone = {queue for (queue,) in db.execute("SELECT queue FROM cursors")} - queues
        db.executemany("DELETE FROM cursors WHERE queue = ?", [(queue,) for queue in gone])
        for evaluator in evaluators:
            if (before := queued_for.get(evaluator.queue_id)) and before[0] != evaluator.coverage_id:
                _hand_over(database, reader, evaluator, *before)
            now = (evaluator.coverage_id, evaluator.unit, evaluator.spec.quiet_s, evaluator.spec.max_wait_s)
            queued_for.set(now, evaluator.queue_id)
        db.executemany("INSERT OR IGNORE INTO cursors VALUES (?, ?)", [(queue, newest) for queue in queues])


def _hand_over(
    database: Database,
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
    run, queue, cursor = database.rows, evaluator.queue_id, Queue(database, evaluator).cursor()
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
