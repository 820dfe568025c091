"""Runs an evaluator on labelled examples in a data folder, without storing a result."""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from dataclasses import replace

from spanjudge.evaluators.judge.client import Judge
from spanjudge.evaluators.result import Outcome
from spanjudge.execution import pools
from spanjudge.execution.definition import EvaluatorDefinition, EvaluatorInfo
from spanjudge.experiments.benchmark.measure import Labelled
from spanjudge.scheduler.monitor_evaluator import MonitorEvaluator
from spanjudge.scheduler.pipeline import Engine, Pipeline
from spanjudge.scheduler.redaction import redact_for_judge
from spanjudge.scheduler.spec import BudgetSpec, MonitorSpec
from spanjudge.scheduler.spending.budget import caps_for


class TrialRun:
    """An evaluator that runs as a monitor's does, with redaction, the budget and the cache, but stores no result."""

    def __init__(
        self, engine: Engine, command: str, definition: EvaluatorDefinition, info: EvaluatorInfo, budget: BudgetSpec
    ) -> None:
        """Its spend is recorded under `command`."""
        priced = Judge(definition.judge).priced if definition.judge else None
        account = definition.account
        caps = caps_for(command, BudgetSpec(), budget, judge=account, priced=priced) if account else ()
        definition, spec = replace(definition, sources=info.sources), MonitorSpec(evaluators=[definition.name])
        self._pipeline = Pipeline(engine, MonitorEvaluator(command, spec, definition, info, caps))

    @property
    def cost_usd(self) -> float | None:
        return self._pipeline.cost_usd

    def redacted(self, examples: Sequence[Labelled]) -> list[Labelled]:
        """As the evaluator may see them."""
        records, notes = [dict(each.record) for each in examples], [{"note": each.note} for each in examples]
        redact_for_judge(self._pipeline.engine.store.folder, self._pipeline.evaluator, [*records, *notes])
        return [
            replace(each, record=record, note=note["note"])
            for each, record, note in zip(examples, records, notes, strict=True)
        ]

    async def outcomes(self, examples: Sequence[Labelled]) -> list[Outcome]:
        records = [each.record for each in self.redacted(examples)]

        def surround(index: int) -> AbstractContextManager[None]:
            return self._pipeline.hooks(records[index], examples[index].trace_ids, examples[index].seq)

        return await pools.outcomes(self._pipeline.pool, records, surround)
