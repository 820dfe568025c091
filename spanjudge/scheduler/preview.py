"""A look before spending: what a monitor would do with a few stored targets, and what a backfill would cost."""

import asyncio
from collections.abc import Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any

import pyarrow as pa

from spanjudge.execution.assess import Assessment
from spanjudge.scheduler.monitor_evaluator import MonitorEvaluator
from spanjudge.scheduler.pipeline import Engine, Pipeline, running
from spanjudge.scheduler.selection import Window, history
from spanjudge.scheduler.targets import Target, TargetGroup
from spanjudge.store import Store

FORECAST_FROM_UNITS = 500


@dataclass
class TargetPreview:
    name: str
    version: str
    trace_id: str | None
    span_id: str | None
    position: int | None
    session_id: str | None
    inputs: dict[str, Any] | None
    prompt: list[dict[str, Any]] | None
    status: str | None = None  # set for a skip or a failure, and for every target that was run
    score: float | None = None
    label: str | None = None
    explanation: str | None = None


@dataclass(frozen=True)
class Forecast:
    """Scaled up from a fair sample of at most `FORECAST_FROM_UNITS`; exact counts for a history no larger."""

    name: str
    version: str
    targets: int
    to_evaluate: int  # the others have a result already, or lack an input
    prompt_tokens: int
    completion_tokens: int
    cost_usd: float | None  # None for a judge with no known price, and for a user's code, which may call anything


async def preview(
    store: Store, evaluators: Sequence[MonitorEvaluator], *, limit: int, run: bool
) -> list[TargetPreview]:
    """The newest targets that match, sampled or not. `run` evaluates them within the budget, storing no result."""
    await asyncio.to_thread(store.writer.catch_up)
    async with running(store) as engine:
        return [shown for evaluator in evaluators for shown in await _preview(engine, evaluator, limit=limit, run=run)]


async def forecast(
    store: Store, evaluators: Sequence[MonitorEvaluator], *, window: Window, sample: float | None
) -> list[Forecast]:
    """What a backfill would do. Nothing is evaluated."""
    await asyncio.to_thread(store.writer.catch_up)
    async with running(store) as engine:
        return [await _forecast(engine, evaluator, window=window, sample=sample) for evaluator in evaluators]


async def _preview(engine: Engine, evaluator: MonitorEvaluator, *, limit: int, run: bool) -> list[TargetPreview]:
    pipeline = Pipeline(engine, evaluator)
    keys = (await _history(engine, evaluator, Window(), rate=1, by_hash=False))[::-1][:limit]
    previews: list[TargetPreview] = []
    async for _, units in pipeline.parts(keys.to_pylist()):
        found = [(unit, target) for unit in units for target in unit.targets]
        previews += await _preview_targets(pipeline, found[: limit - len(previews)], run=run)
        if len(previews) == limit:
            break
    return previews


async def _preview_targets(
    pipeline: Pipeline, found: list[tuple[TargetGroup, Target]], *, run: bool
) -> list[TargetPreview]:
    evaluator = pipeline.evaluator
    cases = [target.case(unit) for unit, target in found]
    bound = [each for each in await pipeline.pool.show(cases) if each is not None]
    previews = []
    for (_, target), each in zip(found, bound, strict=True):
        ids = (target.trace_id, target.span_id, target.position, target.session_id)
        previews.append(TargetPreview(evaluator.name, evaluator.version, *ids, each.inputs, each.prompt))

    def deliver(index: int, assessment: Assessment) -> None:
        if assessment is not None:
            row = pipeline.annotation(*found[index], *assessment)
            shown = previews[index]
            shown.status, shown.score, shown.label, shown.explanation = (
                row.status,
                row.score,
                row.label,
                row.explanation,
            )

    def surround(index: int) -> AbstractContextManager[None]:
        unit, target = found[index]
        return pipeline.hooks(target.record, unit.trace_ids, target.seq)

    if run:
        await pipeline.pool.assess(cases, deliver, surround)
    else:
        for index, each in enumerate(bound):
            deliver(index, None if each.outcome is None else (0, each.outcome))
    return previews


async def _forecast(engine: Engine, evaluator: MonitorEvaluator, *, window: Window, sample: float | None) -> Forecast:
    pipeline = Pipeline(engine, evaluator)
    keys = await _history(
        engine, evaluator, window, rate=evaluator.spec.sample if sample is None else sample, by_hash=True
    )
    some = keys[:FORECAST_FROM_UNITS].to_pylist()
    judge = engine.judges.get(evaluator.judge or "")
    targets, to_evaluate, calls = 0, 0, []
    async for _, units in pipeline.parts(some):
        shown = await pipeline.pool.show(await pipeline.cases(units))
        todo = [each for each in shown if each is not None and each.outcome is None]
        targets, to_evaluate = targets + len(shown), to_evaluate + len(todo)
        calls += [judge.estimate(each.prompt) for each in todo if judge and each.prompt]
    priced = judge.priced if judge else not evaluator.definition.spec.python
    scale = len(keys) / len(some) if some else 0
    return Forecast(
        name=evaluator.name,
        version=evaluator.version,
        targets=round(targets * scale),
        to_evaluate=round(to_evaluate * scale),
        prompt_tokens=round(sum(call[0] for call in calls) * scale),
        completion_tokens=round(sum(call[1] for call in calls) * scale),
        cost_usd=sum(call[2] or 0 for call in calls) * scale if priced else None,
    )


async def _history(
    engine: Engine, evaluator: MonitorEvaluator, window: Window, *, rate: float, by_hash: bool
) -> pa.ChunkedArray:
    store = engine.store
    through = store.folder.inbox.progress().written_seq
    found = await asyncio.to_thread(
        history, store.reader, evaluator, through=through, window=window, rate=rate, by_hash=by_hash
    )
    return found["key"]
