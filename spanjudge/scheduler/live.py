"""A live evaluator: follows the writer with its cursor, queues what is sampled, and evaluates it once it is ready."""

import asyncio
import logging
import math
import operator
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace

import msgspec

from spanjudge.errors import SpanjudgeError, StorageUnavailable
from spanjudge.evaluators.result import Failed
from spanjudge.scheduler.loading import Loader
from spanjudge.scheduler.monitor_evaluator import Key
from spanjudge.scheduler.pipeline import Pipeline
from spanjudge.scheduler.sampling.live import LiveSampler
from spanjudge.scheduler.selection import Arrival, NewRows
from spanjudge.scheduler.state.queue import RETRY_AFTER_S, SAMPLED, Job, Shed
from spanjudge.scheduler.targets import TargetGroup
from spanjudge.scheduler.timer import Timer
from spanjudge.storage.inbox import WriterProgress
from spanjudge.storage.sampling import Covered
from spanjudge.storage.within import Between

SCAN_ROWS = 100_000
CONTENT_WAIT_S = 10  # for log records; the SDKs send theirs every 1 to 5 s
HOLD_S = 10  # between tries while the judge is paused or the budget is spent, or after a fault of our own

log = logging.getLogger(__name__)

ReadRows = Callable[[Between], NewRows]


class LiveEvaluator:
    """`LiveMonitors` gives it its turns: `take`, in a thread, and then `start`, with `stepping` held throughout."""

    def __init__(self, pipeline: Pipeline) -> None:
        self.pipeline, self.evaluator = pipeline, pipeline.evaluator
        self.state, self._folder = pipeline.engine.state, pipeline.engine.store.folder
        self.queue = self.state.queue(self.evaluator)
        self.share = 1.0  # of the configured sample rate; pacing lowers it
        self.settled = 0  # sampled units
        self.reopened = 0  # units queued again only because a higher rate had sampled them
        self.has_more = False  # rows to scan or jobs that are due, which its last turn left
        self.stepping = asyncio.Lock()
        self._in_hand: dict[asyncio.Task[None], int] = {}
        self._held: str | None = None  # why nothing can be evaluated
        self._pause = Timer(self._folder.inbox.clock)  # before the next try while held
        self._latest_s = math.inf  # the latest time that a job may have been stamped with
        self._may_have_strays = False  # jobs that a turn took before it failed
        self._has_sampled_jobs = False  # in the last batch that it took
        self._sampler = LiveSampler.of(pipeline)
        self.queue.release()
        self.state.held.set(None, self.evaluator.queue_id)

    @property
    def in_hand(self) -> int:
        return sum(size for task, size in self._in_hand.items() if not task.done())

    def backlog(self) -> int:
        """How many of the queued units will be evaluated."""
        size = self.queue.size()
        if self._sampler is None:
            return size
        sampled = self.queue.size(SAMPLED)
        return sampled + round((size - sampled) * self._sampler.sampled_share)

    def take(self, progress: WriterProgress, read: ReadRows, in_hand: int) -> tuple[bool, list[list[Job]]]:
        """Queue what has arrived. Returns whether the cursor moved, and the batches of jobs to start on."""
        self._follow_clock(in_hand)
        paused, cursor = self.state.paused.get(self.evaluator.monitor), self.queue.cursor()
        moved = self.has_more = False
        if cursor is not None and cursor < progress.written_seq:
            spec = self.evaluator.spec
            self.queue.plan(progress.written_seq, 0 if paused else spec.base_rate(spec.sample * self.share))
            while not self.has_more and self._scan(read):
                moved = True
        if paused or self.has_more:  # among the rows that are left may be more of a trace that looks quiet
            return moved, []
        batches: list[list[Job]] = []
        if not in_hand and self._may_have_strays:
            self.queue.release()
            self._may_have_strays = False
        # Behind a backlog every trace looks quiet, so time here is the arrival time that the writer has reached.
        while (due_s := self.queue.next_due_s()) <= progress.reached_s and (room := self._room(in_hand)):
            batches.append(self.queue.take(due_by_s=progress.reached_s, most=room))
            in_hand += len(batches[-1])
            self._has_sampled_jobs = any(job.reason in SAMPLED for job in batches[-1])
        self.has_more = due_s <= progress.reached_s and not self._held
        if self._held and not in_hand and due_s == math.inf:
            self._hold(None)  # no work is left that could end it
        if self.evaluator.judge and not self._held and in_hand > self._batch:
            self.state.behind.set(self._now(), self.evaluator.judge)  # which pauses backfills
        return moved, batches

    def start(self, jobs: Sequence[Job], reached_s: float, loader: Loader, loaded: Sequence[Key]) -> asyncio.Task[None]:
        """Work on a batch. `loaded` has its keys, among those that the loader's other evaluators ask for."""
        task = asyncio.create_task(self._work(jobs, reached_s, loader, loaded))
        self._in_hand[task] = len(jobs)
        task.add_done_callback(self._in_hand.pop)
        return task

    async def shed(self, share: float) -> bool:
        """Thin the backlog to a fair sample of this share, unless some is being evaluated. Says whether it did."""
        async with self.stepping:
            if self._in_hand or (cursor := self.queue.cursor()) is None or self.queue.backlog_start() == cursor:
                return False
            backlog, evaluator = self.backlog(), self.evaluator
            rate = await asyncio.to_thread(self.queue.thin, share)
            self.state.shed.set(Shed(self._now(), backlog, rate), evaluator.coverage_id)
            log.warning(
                "%s/%s cut a backlog of %d to a sample of %.3g", evaluator.monitor, evaluator.name, backlog, rate
            )
            reader = self.pipeline.engine.store.reader
            while await asyncio.to_thread(self._scan, lambda rows: NewRows(reader, rows, [evaluator])):
                pass
            return True

    async def finish(self, within_s: float | None = None) -> None:
        """Wait for the work that has been started. What is cut off stays queued."""
        with suppress(TimeoutError):
            await asyncio.wait_for(asyncio.gather(*self._in_hand, return_exceptions=True), within_s)

    def _now(self) -> float:
        now_s = self._folder.inbox.clock()
        self._latest_s = max(self._latest_s, now_s)
        return now_s

    def _follow_clock(self, in_hand: int) -> None:
        """After a start, or once the clock has been set back, no job may be left waiting for a time that was wrong."""
        if (now_s := self._now()) < self._latest_s - 1:
            self.queue.pull_forward(now_s)
            if not in_hand:  # else they may yet be put back with such a time
                self._latest_s = now_s

    def _scan(self, read: ReadRows) -> bool:
        """Move the cursor over the next rows that have one rate, if there are any and the queue has room."""
        cursor = self.queue.cursor()
        planned = None if cursor is None else self.state.coverage.next_after(self.evaluator, cursor)
        if planned is None or self.queue.is_full(self._now()):
            return False
        high, rows = planned.high, 0
        for file in self._folder.tables["spans"].files():
            if file.bounds["seq"][1] > planned.low and (rows := rows + file.rows) >= SCAN_ROWS:
                high = min(file.bounds["seq"][1], high)
                break
        self.queue.advance(high, self._sampled(read(Between(planned.low + 1, high)), planned.rate), self._now())
        self.has_more = high < planned.high
        return True

    def _sampled(self, rows: NewRows, rate: float) -> list[Arrival]:
        """The units to queue. With a sampler, those are all that have a chance."""
        evaluator = self.evaluator

        def reach(rate: float) -> float:
            return float(rate > 0) if self._sampler else rate

        def covered() -> list[Covered]:
            return [replace(part, rate=reach(part.rate)) for part in self.state.coverage.of(evaluator)]

        found = rows.triggered(evaluator, covered()) if rows.has_triggers(evaluator) else []
        found += rows.arrivals(evaluator, reach(rate))
        if reach(rate) < 1 and rows.may_continue(evaluator):
            earlier = rows.continued(evaluator, reach(rate), covered())
            self.reopened += sum(self.queue.job(key) is None for key, _, _ in earlier)
            found += earlier
        return found

    def _room(self, in_hand: int) -> int:
        """How many more units to take now."""
        if self._held:  # one batch finds out whether the hold is over; a single unit might need no judge
            return 0 if in_hand or self._pause.running else self.pipeline.batch
        free = max(self.pipeline.at_once, 2 * self._batch) - in_hand
        return min(free, self._batch) if free >= self._batch // 2 else 0

    @property
    def _batch(self) -> int:
        """A sampler looks at every unit and passes on few. Those that have waited for the judge are all passed on."""
        if self._sampler is None or self._has_sampled_jobs:
            return self.pipeline.batch
        return self.pipeline.batch_of(self._sampler.sampled_share)

    async def _work(self, jobs: Sequence[Job], reached_s: float, loader: Loader, loaded: Sequence[Key]) -> None:
        by_key = {job.key: job for job in jobs}
        calls, scored = self.pipeline.budget.calls, self.pipeline.counts["scored"]
        again: dict[Key, Failed] = {}
        left_out: set[Key] = set()
        try:
            async for some, units in self.pipeline.parts(loaded, loader, by_key):
                ready: Sequence[TargetGroup]
                ready = [each for unit in units if (each := self._if_ready(by_key[unit.key], unit, reached_s))]
                if len(ready) == len(units) and all(map(operator.is_, ready, units)):
                    ready = units  # which other evaluators share
                if self._sampler:
                    ready = await self._sampler.sampled(ready, jobs, self.share)
                    left_out |= set(some) - {unit.key for unit in ready}
                again |= await self.pipeline.evaluate(ready)
            for job in jobs:
                if job.key in again:
                    self._retry(job, again[job.key])
                elif job.status == "running" and self._quiet_s(job) > reached_s:
                    job.put_off("quiet", self._quiet_s(job))
                    job.since_s = reached_s  # or every further span would find max_wait over, and be paid for
            # A paused judge lets one call through. If that worked, the rest need not sit out another hold.
            pause_s = 0 if self.pipeline.budget.calls > calls else HOLD_S
            if len(left_out) < len(jobs):  # or nothing has shown that a hold is over
                self._hold(next((failed.error for failed in again.values() if failed.waiting), None), pause_s)
        except Exception as error:
            self.fault(error)
            for job in jobs:
                reason = job.reason
                job.put_off("held", self._now() + HOLD_S)
                job.reason = reason if self._sampler else "held"  # it may have yet to be looked at
        await self._settle(jobs, scored_s=self._now() if self.pipeline.counts["scored"] > scored else None)
        self.settled += sum(job.status == "running" and job.key not in left_out for job in jobs)

    def _if_ready(self, job: Job, unit: TargetGroup, reached_s: float) -> TargetGroup | None:
        """The unit to evaluate now. If it needs another look, its job is put off until then."""
        # A job that a result has made does not start the wait for a root anew.
        give_up_s = min(job.since_s, unit.newest_s) + self.evaluator.spec.max_wait_s
        if unit.partial and give_up_s > reached_s:
            job.put_off("root", give_up_s)
            return None
        if unit.content_due_s and (until_s := min(unit.content_due_s + CONTENT_WAIT_S, give_up_s)) > reached_s:
            job.put_off("logs", until_s)
            return None
        is_cut_short = self._quiet_s(job) > reached_s  # by max_wait
        return msgspec.structs.replace(unit, partial=True) if is_cut_short else unit

    def _quiet_s(self, job: Job) -> float:
        return job.last_s + self.evaluator.spec.quiet_s

    def _retry(self, job: Job, failed: Failed) -> None:
        if failed.waiting:
            job.put_off("held", self._now())
        elif job.attempts < len(RETRY_AFTER_S):
            job.put_off("retry", self._now() + RETRY_AFTER_S[job.attempts])
            job.attempts += 1

    async def _settle(self, jobs: Sequence[Job], *, scored_s: float | None) -> None:
        while True:
            try:
                await asyncio.to_thread(self.queue.settle, jobs, scored_s=scored_s)
            except SpanjudgeError as error:
                self.fault(error)
                await asyncio.sleep(1)
            else:
                return

    def _hold(self, reason: str | None, pause_s: float = HOLD_S) -> None:
        before, self._held = self._held, reason
        self._pause.start(pause_s)
        if reason != before:
            if reason:
                log.warning("%s/%s waits: %s", self.evaluator.monitor, self.evaluator.name, reason)
            self.state.held.set(reason, self.evaluator.queue_id)

    def fault(self, error: Exception) -> None:
        """Something other than an evaluation failed. The work is kept, and `status` says why it waits."""
        self._may_have_strays = True
        if not isinstance(error, SpanjudgeError):
            log.error("%s/%s met a fault", self.evaluator.monitor, self.evaluator.name, exc_info=error)
        with suppress(StorageUnavailable):
            self._hold(str(error) or repr(error))
