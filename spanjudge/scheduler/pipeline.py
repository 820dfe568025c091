"""The one path from units to annotations, for live evaluators and backfills: load, bind, evaluate, store."""

import asyncio
from collections import Counter, defaultdict
from collections.abc import AsyncIterator, Callable, Collection, Sequence
from contextlib import AbstractContextManager, asynccontextmanager, suppress
from dataclasses import replace
from functools import cached_property, partial
from types import NoneType
from typing import Any, cast

import numpy as np
import pyarrow as pa

from spanjudge.errors import StorageUnavailable, UsageError
from spanjudge.evaluators.judge.client import Judge
from spanjudge.evaluators.judge.hooks import judge_hooks
from spanjudge.evaluators.result import Failed, Scored, Skipped
from spanjudge.execution.assess import Cases
from spanjudge.execution.columns import Assessments
from spanjudge.execution.pools import Pool, open_pool
from spanjudge.execution.processes import LocalProcesses, StartProcesses
from spanjudge.privacy.tombstones import Tombstones
from spanjudge.scheduler.batch import UnitBatch
from spanjudge.scheduler.loading import Loader
from spanjudge.scheduler.monitor_evaluator import Key, MonitorEvaluator
from spanjudge.scheduler.redaction import redacted_prompt
from spanjudge.scheduler.spending.budget import Budget, SharedBudget, require_price
from spanjudge.scheduler.spending.erasure_guard import ERASED, ErasureGuard
from spanjudge.scheduler.spending.reply_cache import Replies
from spanjudge.scheduler.state import State
from spanjudge.scheduler.targets import TargetGroup
from spanjudge.storage.annotations import table_entry
from spanjudge.store import Store

FLUSH_EVERY_S = 0.25
JUDGED_AT_ONCE = 1_000  # units; enough to keep a provider busy

_COUNTED_AS = {Scored: "scored", Skipped: "skipped", Failed: "failed"}

_Rows = Callable[[Assessments], pa.Table]  # `UnitBatch.annotations`, for one evaluator
_Unsaved = tuple[_Rows, Assessments]


class Engine:
    """What the evaluators of one process share. Make one with `running`."""

    def __init__(self, store: Store, allowance_usd: float | None) -> None:
        self.store = store
        self.shared_budget = SharedBudget(allowance_usd)
        self.state = State(store.folder)
        self.replies = Replies(store.folder)
        self.tombstones = Tombstones(store.folder)
        self.judges: dict[str, Judge] = {}
        self.pools: list[Pool] = []
        self._unsaved: list[_Unsaved] = []
        self._saving = asyncio.Lock()
        self._saver: asyncio.Task[None] | None = None

    async def save(self) -> None:
        """Return once every annotation made so far is in the inbox."""
        await asyncio.shield(self._save())

    def keep(self, rows: _Rows, found: Assessments) -> None:
        """Save these soon, so that they show while the rest of their batch still waits for a slow judge."""
        self._unsaved.append((rows, found))
        self._saver = self._saver or asyncio.create_task(self._save_later())

    async def _save_later(self) -> None:
        await asyncio.sleep(FLUSH_EVERY_S)
        self._saver = None
        with suppress(StorageUnavailable):  # the batch's own save will meet it, and report it
            await self.save()

    async def close(self) -> None:
        if self._saver:
            self._saver.cancel()
        try:
            await self.save()
        finally:
            await asyncio.gather(*(asyncio.to_thread(pool.close) for pool in self.pools))
            await asyncio.gather(*(judge.aclose() for judge in self.judges.values()))

    async def _save(self) -> None:
        async with self._saving:
            if count := len(self._unsaved):
                await asyncio.to_thread(self._put, self._unsaved[:count])
                del self._unsaved[:count]

    def _put(self, unsaved: Sequence[_Unsaved]) -> None:
        merged: dict[_Rows, list[Assessments]] = defaultdict(list)
        for rows, found in unsaved:
            merged[rows].append(found)
        tables = (rows(Assessments.joined(parts)) for rows, parts in merged.items())
        self.store.folder.inbox.put([table_entry(pa.concat_tables(tables))])


@asynccontextmanager
async def running(store: Store, *, allowance_usd: float | None = None) -> AsyncIterator[Engine]:
    """An engine that, however the block ends, saves what is finished and stops its workers."""
    engine = Engine(store, allowance_usd)
    try:
        yield engine
    finally:
        await engine.close()


class Pipeline:
    """Loads, evaluates and stores the targets of one monitor's evaluator, within its budget."""

    def __init__(self, engine: Engine, evaluator: MonitorEvaluator, processes: StartProcesses = LocalProcesses) -> None:
        self.engine, self.evaluator = engine, evaluator
        account = evaluator.definition.account or ""
        self.budget = Budget(engine.state, engine.shared_budget, evaluator.monitor, account, evaluator.caps)
        self.counts: Counter[str] = Counter()  # of targets: scored, skipped, failed, already_done
        self.last_error: str | None = None
        self.pool = open_pool(
            evaluator.definition,
            evaluator.info.version,
            binding=evaluator.info.binding,
            judges=engine.judges,
            processes=processes,
        )
        engine.pools.append(self.pool)
        has_allowance = engine.shared_budget.allowance_usd is not None
        if has_allowance and evaluator.judge:
            require_price(evaluator.judge, priced=engine.judges[evaluator.judge].priced)
        elif has_allowance and self._has_own_client:
            raise UsageError(
                f"{evaluator.name} calls a model that no allowance can stop. Run fewer targets, or have its module "
                "make one of spanjudge's judges when it is imported, and call that"
            )
        self._loading, self._version_key = asyncio.Lock(), evaluator.version_key

    @property
    def cost_usd(self) -> float | None:
        """What it has spent, or None if it has made calls whose price nobody knows."""
        is_unknown = self.pool.has_unmetered_calls or self.budget.has_unpriced_calls or self._has_own_client
        return None if is_unknown else self.budget.usd

    @cached_property
    def _has_own_client(self) -> bool:
        evaluator = self.evaluator
        return evaluator.calls_a_model and not (evaluator.judge or evaluator.info.holds_judge)

    def hooks(
        self, record: dict[str, Any], trace_ids: Collection[str] | None = None, seq: int | None = None
    ) -> AbstractContextManager[None]:
        """Meters, caches and redacts the judge calls for a record. Replies are kept only if it has traces."""
        # What is known to call a model has a redacted record already. Other code sees the original.
        redact = None if self.evaluator.calls_a_model else partial(redacted_prompt, self.engine.store.folder, record)
        meter = ErasureGuard(self.budget, self.engine.tombstones, trace_ids or ())
        return judge_hooks(cache=self.engine.replies.about(trace_ids, seq=seq), meter=meter, redact=redact)

    @property
    def batch(self) -> int:
        return self.batch_of(1)

    def batch_of(self, share: float) -> int:
        """How many units to load together, if this share of them is then evaluated.

        Many, as each load costs some queries, but not too many to hold.
        """
        heavy = not self.evaluator.fields.isdisjoint({"attributes", "spans", "traces"})
        size = {"span": 8_192, "trace": 2_048, "session": 256}[self.evaluator.unit] // (4 if heavy else 1)
        return int(min(size, JUDGED_AT_ONCE // 4 / share)) if self.evaluator.judge and share else size

    @property
    def at_once(self) -> int:
        """How many units to have in hand, so that the next batch is loaded before the last one ends."""
        return self.batch * (4 if self.evaluator.judge else 2)

    async def parts(
        self, keys: Sequence[Key], loader: Loader | None = None, own: Collection[Key] | None = None
    ) -> AsyncIterator[tuple[Sequence[Key], UnitBatch]]:
        """`Loader.parts`, from a loader that is shared with other evaluators or else from one of its own."""
        parts = (loader or Loader(self.engine.store, [self.evaluator])).parts(self.evaluator, keys, own)
        while True:
            async with self._loading:  # batches start in the order in which they were asked for
                part = await anext(parts, None)
            if part is None:
                return
            yield part

    def cases(self, units: Sequence[TargetGroup]) -> Cases:
        """A case for each target of the units, in order, with the digest of its current result."""
        return UnitBatch.of(units).cases(self._version_key)

    async def evaluate(
        self, units: Sequence[TargetGroup], finished: Callable[[np.ndarray], None] | None = None
    ) -> dict[Key, Failed]:
        """Store an annotation for each target whose inputs have none. Returns the units that are worth another try.

        A target whose judge is paused or over budget gets no row: it waits. For every other one, `finished` gets
        the place of its unit.
        """
        batch = UnitBatch.of(units)
        again: dict[Key, Failed] = {}
        rows = partial(batch.annotations, self.evaluator)

        def deliver(found: Assessments) -> None:
            found = self._without_waiting(batch, found, again)
            if new := found[~found.are(NoneType)]:
                self.engine.keep(rows, new)
            counts = {name: int(np.count_nonzero(new.are(kind))) for kind, name in _COUNTED_AS.items()}
            self.counts += Counter(counts | {"already_done": len(found) - len(new)})
            if finished:
                finished(batch.places[found.indexes])

        def surround(index: int) -> AbstractContextManager[object]:
            target = batch.targets[index]
            return self.hooks(target.record, batch.owners[index].trace_ids, target.seq)

        if batch.targets:
            await self.pool.assess(self.cases(batch), deliver, surround)
            await self.engine.save()
        return again

    def _without_waiting(self, batch: UnitBatch, found: Assessments, again: dict[Key, Failed]) -> Assessments:
        """What is finished of these. The units that are worth another try are added to `again`."""
        if not (rows := np.flatnonzero(found.are(Failed)).tolist()):
            return found
        units = [batch.owners[index] for index in found.indexes[rows].tolist()]
        erased = self.engine.tombstones.traces_among(id for unit in units for id in unit.trace_ids)
        picks, is_kept = found.picks.copy(), np.ones(len(found), bool)
        for row, unit, pick in zip(rows, units, picks[rows].tolist(), strict=True):
            if erased and any(id in erased for id in unit.trace_ids):
                picks[row] = len(found.outcomes)  # the writer keeps a row only for a session that lives on
                continue
            failed = cast(Failed, found.outcomes[pick])
            if failed.waiting or (failed.retryable and unit.key not in again):
                again[unit.key] = failed
            if failed.waiting:
                is_kept[row] = False
            else:
                self.last_error = failed.error
        return replace(found, picks=picks, outcomes=[*found.outcomes, Skipped(ERASED)])[is_kept]
