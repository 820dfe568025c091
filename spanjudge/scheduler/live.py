"""A live evaluator: follows the writer with its cursor, queues what is sampled, and evaluates it once it is ready."""

import asyncio
import logging
import math
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress

from spanjudge.errors import SpanjudgeError, StorageUnavailable
from spanjudge.evaluators.result import Failed
from spanjudge.scheduler.monitor_evaluator import Key
from spanjudge.scheduler.pipeline import Pipeline
from spanjudge.scheduler.selection import Arrival, Covered, arrivals, continued, has_logs
from spanjudge.scheduler.state.queue import Job
from spanjudge.scheduler.targets import TargetGroup
from spanjudge.storage.reader import Between

BUSY_POLL_S, IDLE_POLL_S, IDLE_AFTER_S = 0.1, 0.3, 5
SCAN_ROWS = 100_000
CONTENT_WAIT_S = 10  # for log records; the SDKs send theirs every 1 to 5 s
RETRY_AFTER_S = (5, 15, 45, 120, 300, 900, 3_600, 4 * 3_600)
HOLD_S = 10  # between tries while the judge is paused or the budget is spent, or after a fault of our own

log = logging.getLogger(__name__)


class LiveEvaluator:
    def __init__(self, pipeline: Pipeline) -> None:
        self.pipeline, self.evaluator = pipeline, pipeline.evaluator
        self.state, self._folder = pipeline.engine.state, pipeline.engine.store.folder
        self.queue = self.state.queue(self.evaluator)
        self.share = 1.0  # of the configured sample rate; pacing lowers it
        self.settled = 0  # units
        self.reopened = 0  # units queued again only because a higher rate had sampled them
        self._in_hand: dict[asyncio.Task[None], int] = {}
        self._held: tuple[str, float] | None = None  # why nothing can be evaluated, and until when not to try
        self.queue.release()
        self.state.held.set(None, self.evaluator.queue_id)

    async def run(self) -> None:
        """Step until cancelled."""
        active = time.monotonic()
        while True:
            try:
                active = time.monotonic() if await self.step() else active
            except Exception as error:
                self._fault(error)
                await asyncio.sleep(1)
            await asyncio.sleep(BUSY_POLL_S if time.monotonic() - active < IDLE_AFTER_S else IDLE_POLL_S)

    async def step(self) -> bool:
        """Queue what has arrived and start on what is due. Returns whether there was anything."""
        progress = self._folder.inbox.progress()
        cursor, paused = self.queue.cursor(), self.state.paused.get(self.evaluator.monitor)
        busy = cursor is not None and cursor < progress.written_seq
        while cursor is not None and cursor < progress.written_seq:
            rate = 0 if paused else self.evaluator.spec.sample * self.share
            cursor = await asyncio.to_thread(self._scan, cursor, progress.written_seq, rate)
        # Behind a backlog every trace looks quiet, so time here is the arrival time that the writer has reached.
        while not paused and (room := self._room()) and self.queue.next_due_s() <= progress.reached_s:
            jobs = await asyncio.to_thread(self.queue.take, due_by_s=progress.reached_s, most=room)
            task = asyncio.create_task(self._work(jobs, progress.reached_s))
            self._in_hand[task], busy = len(jobs), True
            task.add_done_callback(self._in_hand.pop)
        if self._held and not self._in_hand and self.queue.next_due_s() == math.inf:
            self._hold(None)  # no work is left that could end it
        if self.evaluator.judge and not self._held and sum(self._in_hand.values()) > self.pipeline.batch:
            self.state.behind.set(self._folder.inbox.clock(), self.evaluator.judge)  # backfills stand aside
        return busy or bool(self._in_hand)

    async def finish(self, within_s: float | None = None) -> None:
        """Wait for the work that has been started. What is cut off stays queued."""
        with suppress(TimeoutError):
            await asyncio.wait_for(asyncio.gather(*self._in_hand, return_exceptions=True), within_s)

    def _scan(self, cursor: int, written: int, rate: float) -> int:
        """Move the cursor over the next rows, and return where it is then."""
        high, rows = written, 0
        new = [file for file in self._folder.tables["spans"].files() if file.bounds["seq"][1] > cursor]
        for file in new:
            if (rows := rows + file.rows) >= SCAN_ROWS:
                high = min(file.bounds["seq"][1], written)
                break
        scanned = Between(cursor + 1, high)
        touched = new or has_logs(self.pipeline.engine.store.reader, scanned)
        found = self._sampled(scanned, rate) if touched else []
        self.queue.advance(Covered(cursor, high, rate, live=True), found)
        return high

    def _sampled(self, rows: Between, rate: float) -> list[Arrival]:
        reader, evaluator = self.pipeline.engine.store.reader, self.evaluator
        found = arrivals(reader, evaluator, rows, rate) if rate else []
        if rate < 1 and (evaluator.unit != "span" or has_logs(reader, rows)):
            earlier = continued(reader, evaluator, rows, rate, self.state.coverage.of(evaluator))
            self.reopened += sum(self.queue.job(key) is None for key, _, _ in earlier)
            found += earlier
        return found

    def _room(self) -> int:
        """How many more units to take now."""
        if self._held:  # one batch finds out whether the hold is over; a single unit might need no judge
            return 0 if self._in_hand or self._folder.inbox.clock() < self._held[1] else self.pipeline.batch
        free = self.pipeline.at_once - sum(self._in_hand.values())
        return min(free, self.pipeline.batch) if free >= self.pipeline.batch // 2 else 0

    async def _work(self, jobs: Sequence[Job], reached_s: float) -> None:
        by_key, calls = {job.key: job for job in jobs}, self.pipeline.budget.calls
        due: dict[Key, float] = {}
        again: dict[Key, Failed] = {}
        try:
            async for _, units in self.pipeline.parts(list(by_key)):
                again |= await self.pipeline.evaluate(self._ready(units, by_key, due, reached_s))
            due |= {key: at for key, failed in again.items() if (at := self._retry_s(by_key[key], failed))}
            # A paused judge lets one call through. If that worked, the rest need not sit out another hold.
            pause_s = 0 if self.pipeline.budget.calls > calls else HOLD_S
            self._hold(next((failed.error for failed in again.values() if failed.waiting), None), pause_s)
        except Exception as error:
            self._fault(error)
            due = {job.key: self._folder.inbox.clock() + HOLD_S for job in jobs}
        await self._settle(
            [job for job in jobs if job.key not in due], [(job, due[job.key]) for job in jobs if job.key in due]
        )

    def _ready(
        self, units: Sequence[TargetGroup], jobs: Mapping[Key, Job], due: dict[Key, float], reached_s: float
    ) -> list[TargetGroup]:
        """The units to evaluate now. Those that need another look get its time in `due`."""
        ready = []
        for unit in units:
            job = jobs[unit.key]
            if (ready_s := self._ready_s(job, unit)) > reached_s:
                due[job.key] = ready_s
                continue
            ready.append(unit)
            if (quiet_s := job.last_s + self.evaluator.spec.quiet_s) > reached_s:  # cut short by max_wait
                unit.partial, due[job.key] = True, quiet_s
                job.since_s = reached_s  # or every further span would find max_wait over, and be paid for
        return ready

    async def _settle(self, done: Sequence[Job], postponed: Sequence[tuple[Job, float]]) -> None:
        while True:
            try:
                await asyncio.to_thread(self.queue.settle, done, postponed)
            except SpanjudgeError as error:
                self._fault(error)
                await asyncio.sleep(1)
            else:
                self.settled += len(done)
                return

    def _ready_s(self, job: Job, unit: TargetGroup) -> float:
        """Due jobs are quiet already. They may still wait for a root, or for content that comes as logs."""
        give_up_s = job.since_s + self.evaluator.spec.max_wait_s
        if unit.partial:
            return give_up_s
        return min(unit.content_due_s + CONTENT_WAIT_S, give_up_s) if unit.content_due_s else 0

    def _retry_s(self, job: Job, failed: Failed) -> float | None:
        now = self._folder.inbox.clock()
        if failed.waiting:
            return now
        job.attempts += 1
        return now + RETRY_AFTER_S[job.attempts - 1] if job.attempts <= len(RETRY_AFTER_S) else None

    def _hold(self, reason: str | None, pause_s: float = HOLD_S) -> None:
        before = self._held and self._held[0]
        self._held = (reason, self._folder.inbox.clock() + pause_s) if reason else None
        if reason != before:
            if reason:
                log.warning("%s/%s waits: %s", self.evaluator.monitor, self.evaluator.name, reason)
            self.state.held.set(reason, self.evaluator.queue_id)

    def _fault(self, error: Exception) -> None:
        """Something other than an evaluation failed. The work is kept, and `status` says why it waits."""
        if not isinstance(error, SpanjudgeError):
            log.error("%s/%s met a fault", self.evaluator.monitor, self.evaluator.name, exc_info=error)
        with suppress(StorageUnavailable):
            self._hold(str(error) or repr(error))
