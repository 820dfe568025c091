"""Measuring a judge against people's labels, and improving its prompt from them."""

from typing import Annotated

from pydantic import Field

from spanjudge.errors import UsageError, suggestion
from spanjudge.evaluators.judge.client import Judge
from spanjudge.evaluators.runner import run_sync
from spanjudge.execution.definition import EvaluatorDefinition, EvaluatorInfo
from spanjudge.execution.pools import inspect_evaluator
from spanjudge.experiments.benchmark.align import Alignment, align, prompted
from spanjudge.experiments.benchmark.measure import Benchmark, Labelled, LabelRule, benchmark_of, checked_examples
from spanjudge.experiments.benchmark.stored import Trial, peoples_labels
from spanjudge.scheduler.pipeline import running
from spanjudge.workspace.backfills import Allowance
from spanjudge.workspace.operations import Service, local_only, operation


class AgreementService(Service):
    @operation("admin")
    def align(
        self,
        evaluator: str,
        *,
        labels: str | None = None,
        examples: list[Labelled] | None = None,
        writer: str | None = None,
        limit: Annotated[int, Field(ge=1)] = 400,
        max_usd: Allowance | None = None,
    ) -> Alignment:
        """A candidate prompt for one of the config's judges, with both prompts' agreement on labels it did not see.

        It learns from `examples`, or else from people's stored labels under `labels` or the evaluator's own name.
        """
        workspace, definition = self.workspace, self.workspace.config.definition(evaluator)
        prompted(definition)
        writer, judges = writer or definition.spec.judge_name or "", workspace.config.judges
        if writer not in judges:
            raise UsageError(f"the config has no judge {writer!r:.80}{suggestion(writer, judges)}")
        workspace.apply_policy()
        if examples is None:
            found = peoples_labels(workspace.reader, labels or evaluator, EvaluatorInfo.of(definition), limit=limit)
        else:
            # A caller's examples are of no stored trace, whatever they say.
            found = [Labelled(each.place, each.record, each.label, each.category) for each in examples[:limit]]

        async def run() -> Alignment:
            async with running(workspace.store, allowance_usd=max_usd) as engine:
                client = engine.judges.setdefault(writer, Judge(judges[writer], name=writer))
                return await align(engine, definition, found, workspace.config.budget, client)

        return run_sync(run())

    @local_only("the evaluator would come from this machine; run the command beside the data folder")
    def benchmark(
        self, definition: EvaluatorDefinition, labels: str, rule: LabelRule, *, limit: int | None, max_usd: float | None
    ) -> Benchmark:
        """Measure an evaluator against people's stored labels of this name."""
        workspace, info = self.workspace, inspect_evaluator(definition)
        workspace.apply_policy()
        examples = checked_examples(definition, info, peoples_labels(workspace.reader, labels, info, limit=limit), rule)

        async def run() -> Benchmark:
            async with running(workspace.store, allowance_usd=max_usd) as engine:
                trial = Trial(engine, "(benchmark)", definition, info, workspace.config.budget)
                return benchmark_of(examples, await trial.outcomes(examples), rule)

        return run_sync(run())
