"""Runs evaluators over stored spans. It keeps no cursor: a rerun skips the targets that have a result."""

import asyncio
import hashlib
import itertools
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import aclosing, contextmanager
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import pyarrow as pa
from filelock import Timeout

from spanjudge.errors import SpanjudgeError
from spanjudge.evaluators.draining import Drain
from spanjudge.evaluators.runner import run_each
from spanjudge.execution.processes import LocalProcesses, StartProcesses
from spanjudge.scheduler.adoption import adopt_backfilled
from spanjudge.scheduler.batch import UnitBatch
from spanjudge.scheduler.loading import Loader, source_of
from spanjudge.scheduler.monitor_evaluator import Key, MonitorEvaluator
from spanjudge.scheduler.pipeline import Engine, Pipeline, running
from spanjudge.scheduler.sampling.decisions import with_only
from spanjudge.scheduler.sampling.history import HistorySampler
from spanjudge.scheduler.selection import sampled_units
from spanjudge.scheduler.targets import TargetGroup
from spanjudge.storage.folder import Folder
from spanjudge.storage.sampling import ALL_TIME, Covered, Window
from spanjudge.store import Store

WRITE_EVERY_S = 1
PAUSE_FOR_LIVE_S = 2  # after a live evaluator last said that it was behind


class AlreadyRunning(SpanjudgeError):
    """Two backfills of one monitor would both pay for the targets that they share."""

    def __init__(self, monitor: str) -> None:
        super().__init__(f"a backfill of {monitor} is running already; wait for it to end, or cancel it")


@dataclass
class EvaluatorProgress:
    """Changes while the backfill runs, for a progress bar to read."""

    evaluator: MonitorEvaluator
    total: int | None = None  # units; unknown until the history has been searched
    done: int = 0
    counts: Counter[str] = field(default_factory=Counter)  # of targets
    cost_usd: float | None = 0  # None if it is not known
    last_error: str | None = None
    stopped: str | None = None  # why it ended early: a spent budget, or a paused judge

    @property
    def all_failed(self) -> bool:
        """It scored nothing. Retrying the few failures of an earlier run in vain does not count."""
        return not self.counts["scored"] and self.counts["failed"] > self.counts["already_done"]

    def summary(self) -> dict[str, Any]:
        counts = {name: self.counts[name] for name in ("scored", "skipped", "failed", "already_done")}
        return counts | {"cost_usd": self.cost_usd}


@contextmanager
def sole_backfill(folder: Folder, monitor: str) -> Iterator[None]:
    """Keep any other process from running one of this monitor, or raise `AlreadyRunning`."""
    lock = folder.lock(f"backfill-{hashlib.sha256(monitor.encode()).hexdigest()[:16]}")
    try:
        lock.acquire(timeout=0.2)  # a server may be checking just now
    except Timeout:
        raise AlreadyRunning(monitor) from None
    try:
        yield
    finally:
        lock.release()


class Backfill:
    def __init__(
        self,
        store: Store,
        evaluators: Sequence[MonitorEvaluator],
        *,
        window: Window = ALL_TIME,
        sample: float | None = None,
        max_usd: float | None = None,
        processes: StartProcesses = LocalProcesses,
    ) -> None:
        self._store, self._window, self._sample, self._max_usd = store, window, sample, max_usd
        self._processes = processes
        self.progress = [EvaluatorProgress(evaluator) for evaluator in evaluators]

    async def run(self, *, on_drain: Callable[[], None] = lambda: None) -> None:
        """Cancelled, it calls `on_drain`, and waits to keep the calls under way. Cancelled again, it drops them."""
        with sole_backfill(self._store.folder, self.progress[0].evaluator.monitor):
            drain = Drain()
            work = drain.start(self._run())
            try:
                await asyncio.shield(work)
            except asyncio.CancelledError:
                drain.close()
                if drain.calls:
                    on_drain()
                await drain.idle()
                raise
            finally:
                work.cancel()
                await asyncio.wait([work])

    async def _run(self) -> None:
        await asyncio.to_thread(self._store.writer.catch_up)
        through = self._store.folder.inbox.progress().written_seq
        writing = asyncio.create_task(self._keep_writing())
        try:
            async with running(self._store, allowance_usd=self._max_usd) as engine:
                alike: dict[Hashable, list[_EvaluatorRun]] = defaultdict(list)
                for each in self.progress:
                    evaluator = each.evaluator
                    run = _EvaluatorRun(Pipeline(engine, evaluator, self._processes), each)
                    alike[evaluator.monitor, source_of(evaluator), evaluator.calls_a_model].append(run)
                await asyncio.to_thread(adopt_backfilled, self._store.folder, [run.evaluator for run in self.progress])
                await run_each(alike.values(), lambda runs: self._run_alike(runs, through), concurrency=len(alike))
        finally:
            writing.cancel()
            await asyncio.to_thread(self._store.writer.catch_up)

    async def _run_alike(self, runs: Sequence["_EvaluatorRun"], through: int) -> None:
        """These want the same units in the same order, so they share one search of the history and one loader."""
        evaluator, window = runs[0].evaluator, self._window
        rate = evaluator.spec.sample if self._sample is None else self._sample
        covers = Covered(0, through, rate, live=False, window=window)
        if evaluator.spec.is_selective and 0 < rate < 1:
            await run_each(runs, lambda run: run.run_in_rounds(covers), concurrency=len(runs))
            return
        # Paid work goes in order of hash, so that wherever it stops, what is done is a fair sample.
        # Free work goes in order of arrival, which reads each file once.
        by_hash = evaluator.calls_a_model
        units = await asyncio.to_thread(
            sampled_units, self._store.reader, evaluator, through=through, window=window, rate=rate, by_hash=by_hash
        )
        loader = Loader(self._store, [run.evaluator for run in runs], units["key"] if by_hash else None)
        batch = min(run.pipeline.batch for run in runs)
        plan = _Plan(units, covers, by_hash, loader, batch)
        await run_each(runs, lambda run: run.run(plan), concurrency=len(runs))

    async def _keep_writing(self) -> None:
        """With no server, someone has to move the results from the inbox to the table."""
        while True:
            await asyncio.sleep(WRITE_EVERY_S)
            await asyncio.to_thread(
                self._store.writer.write_if_free, through=self._store.folder.inbox.progress().last_seq
            )


@dataclass(frozen=True)
class _Plan:
    units: pa.Table  # as `sampled_units` gives them
    covers: Covered  # once all are done
    by_hash: bool
    loader: Loader
    batch: int


class _EvaluatorRun:
    def __init__(self, pipeline: Pipeline, progress: EvaluatorProgress) -> None:
        self.pipeline, self.evaluator, self._progress = pipeline, pipeline.evaluator, progress
        progress.counts = pipeline.counts
        self._only: set[Key] | None = None  # the targets to evaluate, where a unit's are not sampled together

    async def run(self, plan: _Plan) -> None:
        pipeline, coverage = self.pipeline, self.pipeline.engine.state.coverage
        self._progress.total, finished = plan.units.num_rows, np.zeros(plan.units.num_rows, bool)
        try:
            await self._run_keys(plan.loader, plan.units["key"], plan.batch, finished)
        finally:
            self._progress.cost_usd, self._progress.last_error = pipeline.cost_usd, pipeline.last_error
            await pipeline.engine.save()
            if finished.all():
                coverage.add(self.evaluator, plan.covers)
            elif plan.by_hash and finished[0]:
                reached = plan.units["sample_hash"][int(finished.argmin())].as_py()
                coverage.add(self.evaluator, replace(plan.covers, rate=reached))

    async def run_in_rounds(self, covers: Covered) -> None:
        """For a monitor whose targets have probabilities of their own."""
        pipeline, progress = self.pipeline, self._progress
        sampler = await asyncio.to_thread(HistorySampler, pipeline, covers)
        async with aclosing(sampler.rounds()) as rounds:
            async for each in rounds:
                progress.total = max(sampler.mean_size, progress.done + len(each.keys))
                self._only, finished = each.targets, np.zeros(len(each.keys), bool)
                keys = pa.array(each.keys)
                loader = Loader(pipeline.engine.store, [self.evaluator], keys)
                try:
                    await self._run_keys(loader, keys, pipeline.batch, finished)
                finally:
                    progress.cost_usd, progress.last_error = pipeline.cost_usd, pipeline.last_error
                    await pipeline.engine.save()
                    if finished.all() or finished[0]:
                        sampler.record(each, 1 if finished.all() else each.shares[int(finished.argmin())])
                if progress.stopped:
                    return
        progress.total = progress.done

    async def _run_keys(self, loader: Loader, keys: pa.ChunkedArray, size: int, finished: np.ndarray) -> None:
        """Evaluate these units in order, and mark in `finished` each that is done, even if this is cancelled."""

        async def batch(start: int) -> None:
            await self._batch(loader, keys[start : start + size].to_pylist(), finished[start:])

        concurrency = self.pipeline.at_once // self.pipeline.batch
        await run_each(range(0, len(keys), size), batch, concurrency=concurrency)

    async def _batch(self, loader: Loader, keys: list[Key], finished: np.ndarray) -> None:
        progress = self._progress
        while not progress.stopped and _live_work_waits(self.pipeline.engine, self.evaluator):
            await asyncio.sleep(0.5)
        if progress.stopped:
            return
        async for some, units in self.pipeline.parts(keys, loader):
            await self._evaluate(some, with_only(self.evaluator, units, self._only), finished)
            if progress.stopped:
                return
            finished = finished[len(some) :]

    async def _evaluate(self, keys: Sequence[Key], units: Sequence[TargetGroup], finished: np.ndarray) -> None:
        progress, budget = self._progress, self.pipeline.budget
        batch = UnitBatch.of(units)
        left, places = batch.sizes.copy(), np.arange(len(keys))  # of each unit: its targets, and its place in `keys`
        if len(batch) < len(keys):
            by_key = dict(zip(keys, itertools.count()))
            places = np.array([by_key[unit.key] for unit in batch], int)

        def count_down(own: np.ndarray) -> None:
            np.subtract.at(left, own, 1)
            ended = np.unique(own[left[own] == 0])
            finished[places[ended]] = True
            progress.done += len(ended)
            if budget.calls:
                progress.cost_usd = self.pipeline.cost_usd

        finished[: len(keys)] = True
        finished[places[left > 0]] = False
        progress.done += len(keys) - int(np.count_nonzero(left))
        again = await self.pipeline.evaluate(batch, count_down)
        progress.cost_usd, progress.last_error = self.pipeline.cost_usd, self.pipeline.last_error
        progress.stopped = progress.stopped or next((failed.error for failed in again.values() if failed.waiting), None)


def _live_work_waits(engine: Engine, evaluator: MonitorEvaluator) -> bool:
    """Whether a running server is behind on work for the same judge, and could do it if given the room."""
    if evaluator.judge is None:
        return False
    state, now = engine.state, engine.store.folder.inbox.clock()
    behind = state.behind.get(evaluator.judge)
    return behind is not None and 0 <= now - behind < PAUSE_FOR_LIVE_S
