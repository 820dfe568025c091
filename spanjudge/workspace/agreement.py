"""Gathering people's labels, measuring a judge against them, and improving its prompt from them."""

from dataclasses import dataclass
from typing import Annotated, Any

from pydantic import Field

from spanjudge.analysis.review import Labelling, Pile, known_spelling, labelling, next_to_label
from spanjudge.errors import UsageError, suggestion
from spanjudge.evaluators.judge.client import Judge
from spanjudge.evaluators.runner import run_sync
from spanjudge.execution.definition import EvaluatorDefinition, EvaluatorInfo
from spanjudge.execution.pools import inspect_evaluator
from spanjudge.experiments.benchmark.align import Alignment, align, prompted
from spanjudge.experiments.benchmark.measure import Benchmark, Labelled, LabelRule, benchmark_of, checked_examples
from spanjudge.experiments.benchmark.stored import peoples_labels
from spanjudge.experiments.benchmark.trial_run import TrialRun
from spanjudge.scheduler.pipeline import running
from spanjudge.workspace.backfills import Allowance
from spanjudge.workspace.operations import Service, local_only, operation


@dataclass(frozen=True)
class Round:
    reviewer: str  # as their earlier labels spell it
    targets: list[dict[str, Any]]  # the ids of each, and its `place` in the reviewer's order


class AgreementService(Service):
    @operation("read", catch_up=False)
    def next_round(
        self,
        monitor: str,
        evaluator: str,
        reviewer: str,
        *,
        pile: Pile = "new",
        after: str = "",
        limit: Annotated[int, Field(ge=1, le=1_000)] = 20,
    ) -> Round:
        """Scored targets for this reviewer to label, in a random order."""
        reader, state, own = (
            self.workspace.reader,
            self.workspace.state,
            self.workspace.monitors.evaluator(monitor, evaluator),
        )
        targets = next_to_label(reader, state, own, reviewer, pile=pile, after=after, limit=limit)
        return Round(known_spelling(reader, reviewer), targets)

    @operation("read")
    def labelling(self, monitor: str, evaluator: str) -> Labelling:
        """People's labels beside the evaluator's results, and each reviewer's agreement."""
        workspace, own = self.workspace, self.workspace.monitors.evaluator(monitor, evaluator)
        key = ("labelling", monitor, evaluator)
        return workspace.total(key, lambda: labelling(workspace.reader, workspace.state, own))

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
                trial = TrialRun(engine, "(benchmark)", definition, info, workspace.config.budget)
                return benchmark_of(examples, await trial.outcomes(examples), rule)

        return run_sync(run())
