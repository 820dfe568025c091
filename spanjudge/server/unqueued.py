"""Queues the sampled targets that need work although no new row says so.

A trace or session may have gone on while this version was not live: before a revert, or after a backfill.
A target may also come to match a filter on results when another version of those results becomes current.
"""

import asyncio

from spanjudge.analysis.target_status import target_status
from spanjudge.scheduler.monitor_evaluator import MonitorEvaluator
from spanjudge.scheduler.state import State
from spanjudge.scheduler.state.values import StoredValue
from spanjudge.storage.history import read_history
from spanjudge.storage.reader import Reader

LOOK_EVERY_S = 5


class Unqueued:
    """It reads the store once when the evaluator goes live, and whenever a version of its triggers has changed."""

    def __init__(self, reader: Reader, state: State, evaluator: MonitorEvaluator) -> None:
        self._reader, self._state, self._evaluator = reader, state, evaluator
        self._queue = state.queue(evaluator)
        self._looked_at = StoredValue(state.database, "unqueued", str)
        self._versions: dict[str, str] = {}

    async def step(self) -> None:
        evaluator, folder, began_seq = self._evaluator, self._state.folder, self._queue.began_seq()
        newest = read_history(folder.path).newest()
        versions = {name: newest[name].version for name in evaluator.spec.triggers if name in newest}
        run = f"{evaluator.coverage_id} {began_seq}"
        is_due = versions != self._versions or run != self._looked_at.get(evaluator.queue_id)
        if is_due and folder.inbox.progress().written_seq >= began_seq:
            await asyncio.to_thread(self._add)
            self._versions = versions
            self._looked_at.set(run, evaluator.queue_id)

    def _add(self) -> None:
        """A target whose later spans changed none of its inputs costs a load, and no call."""
        keys = self._reader.table(
            f"""SELECT DISTINCT {self._evaluator.key_column} FROM ({target_status(self._state, [self._evaluator])})
                WHERE target_seq <= ?
                AND (stage0 = 'waiting' OR stage0 IN ('scored', 'failed', 'skipped') AND as_of0 < target_seq)""",
            [self._queue.cursor()],
        )
        self._queue.add_missing(keys[0].to_pylist(), self._state.folder.inbox.clock())
