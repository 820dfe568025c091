"""Gives the live evaluators their turns together, so that new rows are read once and a unit is loaded once for all."""

import asyncio
import functools
import math
import time
from collections import defaultdict
from collections.abc import Hashable, Sequence
from contextlib import AsyncExitStack
from dataclasses import dataclass

from spanjudge.scheduler.live import LiveEvaluator
from spanjudge.scheduler.loading import Loader, source_of
from spanjudge.scheduler.monitor_evaluator import Key, MonitorEvaluator
from spanjudge.scheduler.pipeline import Engine, Pipeline
from spanjudge.scheduler.selection import NewRows
from spanjudge.scheduler.state.queue import Job
from spanjudge.storage.inbox import WriterProgress

BUSY_POLL_S, IDLE_POLL_S, IDLE_AFTER_S = 0.1, 0.3, 5
AFTER_FAULT_S = 1
# A turn costs a few queries however little it finds. One that waits for quiet anyway can wait a fifth longer.
LONGEST_BEAT_S, BEATS_PER_QUIET = 2, 5
FEW_UNITS = 100  # below this, reading another evaluator's units as well costs less than a load of its own

WAIT_FOR_OTHERS_S = 2

Taken = tuple[LiveEvaluator, list[Job]]


@dataclass
class _Shared:
    """A large batch of several code evaluators. Those that end it first would take another next, and read it alone.

    So it counts as in their hands until all have ended it, unless that takes long.
    """

    size: int
    work: dict[LiveEvaluator, asyncio.Task[None]]
    until: float = math.inf

    def is_over(self, now: float) -> bool:
        ended = [task.done() for task in self.work.values()]
        if any(ended):
            self.until = min(self.until, now + WAIT_FOR_OTHERS_S)
        return all(ended) or now > self.until

    def held_by(self, live: LiveEvaluator) -> int:
        return self.size if live in self.work and self.work[live].done() else 0


class LiveMonitors:
    """Only the reading is shared. No turn waits long for an evaluation, and one evaluator's fault stops no other."""

    def __init__(self, engine: Engine, evaluators: Sequence[MonitorEvaluator]) -> None:
        self.evaluators = [LiveEvaluator(Pipeline(engine, evaluator)) for evaluator in evaluators]
        self._store = engine.store
        self._resting_until: dict[LiveEvaluator, float] = {}
        self._shared: list[_Shared] = []

    async def run(self) -> None:
        """Step until cancelled."""
        active = before = time.monotonic()
        due = self.evaluators
        while self.evaluators:
            if due and await self.step(due):
                active = time.monotonic()
            await asyncio.sleep(BUSY_POLL_S if time.monotonic() - active < IDLE_AFTER_S else IDLE_POLL_S)
            now = time.monotonic()
            due, before = [live for live in self.evaluators if self._is_due(live, before, now)], now

    async def step(self, evaluators: Sequence[LiveEvaluator] | None = None) -> bool:
        """Queue what has arrived and start on what is due. Returns whether there was anything."""
        free = [live for live in evaluators or self.evaluators if not live.stepping.locked()]
        async with AsyncExitStack() as held:
            for live in free:
                await held.enter_async_context(live.stepping)
            try:
                progress = self._store.folder.inbox.progress()
            except Exception as error:
                for live in free:
                    self._fault(live, error)
                return False
            self._shared = [each for each in self._shared if not each.is_over(time.monotonic())]
            in_hand = {live: live.in_hand + sum(each.held_by(live) for each in self._shared) for live in free}
            moved, taken = await asyncio.to_thread(self._take, in_hand, progress)
            self._start(taken, progress.reached_s)
        return moved or any(in_hand[live] or live.in_hand for live in free)  # some may have ended meanwhile

    async def finish(self, within_s: float | None = None) -> None:
        """Wait for the work that has been started. What is cut off stays queued."""
        await asyncio.gather(*(live.finish(within_s) for live in self.evaluators))

    def _is_due(self, live: LiveEvaluator, before: float, now: float) -> bool:
        """Beats are counted from the clock's zero, so that evaluators with the same one fall due together."""
        if now < self._resting_until.get(live, 0):
            return False
        beat_s = min(live.evaluator.spec.quiet_s / BEATS_PER_QUIET, LONGEST_BEAT_S)
        return live.has_more or not beat_s or now // beat_s != before // beat_s

    def _take(self, in_hand: dict[LiveEvaluator, int], progress: WriterProgress) -> tuple[bool, list[Taken]]:
        evaluators = [live.evaluator for live in in_hand]
        read = functools.cache(lambda rows: NewRows(self._store.reader, rows, evaluators))
        any_moved, taken = False, []
        for live, count in in_hand.items():
            try:
                moved, batches = live.take(progress, read, count)
            except Exception as error:
                self._fault(live, error)
            else:
                any_moved |= moved
                taken += [(live, jobs) for jobs in batches]
        return any_moved, taken

    def _start(self, taken: Sequence[Taken], reached_s: float) -> None:
        together: dict[tuple[Hashable, tuple[Key, ...] | None], list[Taken]] = defaultdict(list)
        for live, jobs in taken:
            keys = tuple(job.key for job in jobs) if len(jobs) >= FEW_UNITS else None
            together[source_of(live.evaluator), keys].append((live, jobs))
        for (_, keys), batches in together.items():
            loader = Loader(self._store, [live.evaluator for live, _ in batches])
            all_keys = list(dict.fromkeys(job.key for _, jobs in batches for job in jobs))
            work = {live: live.start(jobs, reached_s, loader, all_keys) for live, jobs in batches}
            free = {live: task for live, task in work.items() if not live.evaluator.calls_a_model}
            if keys and len(free) > 1:
                self._shared.append(_Shared(len(all_keys), free))

    def _fault(self, live: LiveEvaluator, error: Exception) -> None:
        live.fault(error)
        self._resting_until[live] = time.monotonic() + AFTER_FAULT_S
