"""Queues the targets that came to match a filter on results although no new result arrived.

That happens when another version of them becomes current, as after a revert, or while the monitor was not live.
"""

import asyncio

from spanjudge.analysis.target_status import target_status
from spanjudge.scheduler.monitor_evaluator import MonitorEvaluator
from spanjudge.scheduler.state import State
from spanjudge.storage.history import read_history
from spanjudge.storage.reader import Reader

LOOK_EVERY_S = 5


class Unqueued:
    """It reads the store once after a start, and then whenever such a version has changed."""

    def __init__(self, reader: Reader, state: State, evaluator: MonitorEvaluator) -> None:
        self._reader, self._state, self._evaluator = reader, state, evaluator
        self._versions: dict[str, str] | None = None

    async def step(self) -> None:
        newest = read_history(self._state.folder.path).newest()
        versions = {name: newest[name].version for name in self._evaluator.spec.triggers if name in newest}
        if versions != self._versions:
            await asyncio.to_thread(self._queue)
            self._versions = versions

    def _queue(self) -> None:
        evaluator, queue = self._evaluator, self._state.queue(self._evaluator)
        keys = self._reader.table(
            f"""SELECT DISTINCT {evaluator.key_column} FROM ({target_status(self._state, [evaluator])})
                WHERE stage0 = 'waiting' AND target_seq <= ?""",
            [queue.cursor()],
        )
        queue.add_missing(keys[0].to_pylist(), self._state.folder.inbox.clock())
