"""Queues the sampled targets that need work although no new row says so.

A trace or session may have gone on while this version was not live: before a revert, or after a backfill.
A target may also come to match a filter on results when another version of those results becomes current.
"""

import asyncio
from typing import NamedTuple

from spanjudge.analysis.target_status import target_status
from spanjudge.scheduler.monitor_evaluator import Key, MonitorEvaluator
from spanjudge.scheduler.state import State
from spanjudge.scheduler.state.values import StoredValue
from spanjudge.storage.history import read_history
from spanjudge.storage.reader import Reader

LOOK_EVERY_S = 5


class _Moment(NamedTuple):
    """Work that is under way, or whose rows are still in the inbox, looks just like work that is missing."""

    versions: dict[str, str]
    cursor: int | None
    queued: set[Key]
    last_seq: int  # the work up to the cursor that has no job has its rows by here


class Unqueued:
    """It reads the store once when the evaluator goes live, and whenever a version of its triggers has changed."""

    def __init__(self, reader: Reader, state: State, evaluator: MonitorEvaluator) -> None:
        self._reader, self._state, self._evaluator = reader, state, evaluator
        self._queue = state.queue(evaluator)
        self._looked_at = StoredValue(state.database, "unqueued", str)
        self._versions: dict[str, str] | None = None
        self._moment: _Moment | None = None

    async def step(self) -> None:
        evaluator, folder = self._evaluator, self._state.folder
        newest = read_history(folder.path).newest()
        versions = {name: newest[name].version for name in evaluator.spec.triggers if name in newest}
        run = f"{evaluator.coverage_id} {self._queue.began_seq()}"
        if versions == (self._versions or {}) and run == self._looked_at.get(evaluator.queue_id):
            self._versions = versions
            return
        if self._moment is None or self._moment.versions != versions:
            self._moment = await asyncio.to_thread(self._now, versions)
        if folder.inbox.progress().written_seq >= self._moment.last_seq:
            await asyncio.to_thread(self._add, self._moment)
            self._versions, self._moment = versions, None
            self._looked_at.set(run, evaluator.queue_id)

    def _now(self, versions: dict[str, str]) -> _Moment:
        """Read in this order, since a job is made as the cursor passes, and deleted once its rows are in the inbox."""
        cursor = self._queue.cursor()
        may_be_outdated = self._versions not in (None, versions)  # a running job has seen the other version's results
        queued = set() if may_be_outdated else set(self._queue.keys())
        return _Moment(versions, cursor, queued, self._state.folder.inbox.progress().last_seq)

    def _add(self, moment: _Moment) -> None:
        """A target whose later spans changed none of its inputs costs a load, and no call."""
        keys = self._reader.table(
            f"""SELECT DISTINCT {self._evaluator.key_column} FROM ({target_status(self._state, [self._evaluator])})
                WHERE target_seq <= ?
                AND (stage0 = 'waiting' OR stage0 IN ('scored', 'failed', 'skipped') AND as_of0 < target_seq)""",
            [moment.cursor],
        )
        self._queue.add_missing(set(keys[0].to_pylist()) - moment.queued, self._state.folder.inbox.clock())
