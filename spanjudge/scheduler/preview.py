"""A look before spending: what a monitor would do with a few stored targets."""

import asyncio
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any

from spanjudge.evaluators.result import Outcome
from spanjudge.execution.assess import Cases
from spanjudge.scheduler.batch import as_stored
from spanjudge.scheduler.monitor_evaluator import MonitorEvaluator
from spanjudge.scheduler.pipeline import Engine, Pipeline, running
from spanjudge.scheduler.selection import sampled_units
from spanjudge.scheduler.targets import Target, TargetGroup
from spanjudge.storage.sampling import Window
from spanjudge.store import Store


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


async def preview(
    store: Store, evaluators: Sequence[MonitorEvaluator], *, limit: int, run: bool
) -> list[TargetPreview]:
    """The newest targets that match, sampled or not. `run` evaluates them within the budget, storing no result."""
    async with running(store) as engine:
        return [shown for evaluator in evaluators for shown in await _preview(engine, evaluator, limit=limit, run=run)]


async def _preview(engine: Engine, evaluator: MonitorEvaluator, *, limit: int, run: bool) -> list[TargetPreview]:
    pipeline = Pipeline(engine, evaluator)
    reader, through = engine.store.reader, engine.store.folder.inbox.progress().written_seq
    found = await asyncio.to_thread(
        sampled_units, reader, evaluator, through=through, window=Window(), rate=1, by_hash=False
    )
    keys = found["key"][::-1][:limit]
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
    cases = Cases(target.case(unit) for unit, target in found)
    bound = [each for each in await pipeline.pool.show(cases) if each is not None]
    previews = []
    for (_, target), each in zip(found, bound, strict=True):
        ids = (target.trace_id, target.span_id, target.position, target.session_id)
        previews.append(TargetPreview(evaluator.name, evaluator.version, *ids, each.inputs, each.prompt))

    def deliver(outcomes: Mapping[int, Outcome]) -> None:
        for index, outcome in outcomes.items():
            flat, shown = as_stored(outcome, found[index][1].gap), previews[index]
            shown.status, shown.score, shown.label = flat.status, flat.score, flat.label
            shown.explanation = flat.explanation

    def surround(index: int) -> AbstractContextManager[None]:
        unit, target = found[index]
        return pipeline.hooks(target.record, unit.trace_ids, target.seq)

    if run:
        await pipeline.pool.assess(cases, lambda some: deliver(some.by_index()), surround)
    else:
        deliver({index: each.outcome for index, each in enumerate(bound) if each.outcome})
    return previews
