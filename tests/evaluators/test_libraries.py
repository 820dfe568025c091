"""Metrics of other libraries, by stand-ins with the same methods. benchmarks/libraries.py runs the real ones."""

import asyncio
import math
import sys
from enum import Enum
from types import SimpleNamespace

import pytest

from spanjudge.errors import UsageError
from spanjudge.evaluators import Failed, Skipped, bind_evaluator, create_evaluator
from spanjudge.experiments import run_eval_suite
from tests.otlp import span

Param = Enum("Param", {"INPUT": "input", "SOURCES": "retrieval_context"})


@pytest.fixture(autouse=True)
def _sample_types(monkeypatch):
    monkeypatch.setitem(sys.modules, "deepeval.test_case", SimpleNamespace(LLMTestCase=SimpleNamespace))
    monkeypatch.setitem(sys.modules, "ragas", SimpleNamespace(SingleTurnSample=SimpleNamespace))


class Factuality:
    def __init__(self, model="small"):
        self.model, self.messages = model, [{"content": "Does {{output}} say {{{expected}}}?"}]

    def eval(self, output, expected=None, **others):
        return SimpleNamespace(score=float(output == expected), metadata={"rationale": "Compared."}, error=None)

    async def eval_async(self, output, expected=None, **others):
        raise TypeError("its client is not async")


class Faithfulness:
    name = "faithfulness"

    async def ascore(self, response, retrieved_contexts):
        return SimpleNamespace(value=float(response in retrieved_contexts) if response else math.nan, reason=None)


class ToxicityMetric:
    _required_params = list(Param)  # noqa: RUF012

    def __init__(self, threshold=0.5):
        self.threshold = threshold

    def measure(self, test_case): ...

    async def a_measure(self, test_case):
        self.score, self.reason = float("rude" in test_case.actual_output), test_case.input
        self.error = "no reply" if test_case.input == "down" else None
        await asyncio.sleep(0)

    def is_successful(self):
        return self.score <= self.threshold


def test_they_are_metrics_of_a_suite_as_they_are_and_a_failure_or_a_gap_is_no_score():
    cases = [
        {"input": "kind", "expected": "kind", "reference": ["kind"]},
        {"input": "rude", "expected": "kind", "reference": "kind"},
        {"input": "down", "reference": ["kind"]},
    ]

    result = run_eval_suite(
        "s", cases, lambda text: text.replace("down", ""), [Factuality, Faithfulness(), ToxicityMetric()]
    )

    runs = list(result.experiment.runs.values())
    assert [[(each.status, each.score, each.passed) for each in run.results.values()] for run in runs] == [
        [("ok", 1, True), ("ok", 1, True), ("ok", 0, True)],
        [("ok", 0, False), ("ok", 0, False), ("ok", 1, False)],
        [("skipped", None, None), ("error", None, None), ("error", None, None)],
    ]
    assert result.experiment.directions == {
        "factuality": "maximize",
        "faithfulness": "maximize",
        "toxicity": "minimize",
    }
    assert [run.results["toxicity"].explanation for run in runs] == ["kind", "rude", "no reply"]


def test_inputs_have_the_names_of_a_records_fields_and_can_be_mapped():
    class Recall:
        required_columns = {"SINGLE_TURN": {"reference", "retrieved_contexts"}}  # noqa: RUF012

        def get_required_columns(self, with_optional):
            return self.required_columns

        async def single_turn_ascore(self, sample):
            return sample.retrieved_contexts.count(sample.reference) / len(sample.retrieved_contexts)

    recall = bind_evaluator(Recall(), {"expected": "truth"})
    scored, empty = recall.evaluate_many([{"truth": 4, "reference": ["4", "5"]}, {"truth": 4, "reference": []}])

    assert (scored.result.score, type(empty)) == (0.5, Skipped)
    assert isinstance(create_evaluator(Faithfulness()).evaluate_many([{"output": "", "reference": "a"}])[0], Failed)


def test_settings_are_part_of_the_version():
    metrics = [Factuality(), Factuality("large"), ToxicityMetric(), ToxicityMetric(0.2), Factuality()]

    assert len({create_evaluator(metric).version for metric in metrics}) == 4


def test_one_that_cannot_read_a_record_is_refused():
    class GoalAccuracy:
        async def multi_turn_ascore(self, sample): ...

    with pytest.raises(UsageError, match="goal_accuracy cannot run on a record"):
        create_evaluator(GoalAccuracy())


def test_in_a_monitor_its_cost_is_unknown(project):
    project.write(
        "theirs.py",
        """
        from types import SimpleNamespace

        class Length:
            async def ascore(self, response):
                return SimpleNamespace(value=len(response), reason="Counted.")

        length = Length()
        """,
    )
    project.configure("{evaluators: {length: {python: 'theirs:length'}}, monitors: {m: {evaluators: [length]}}}")
    project.send(span(output="four"))

    (done,) = project.cli("backfill", "m", "--json").json

    assert (done["scored"], done["cost_usd"]) == (1, None)
    assert project.sql("SELECT score, explanation FROM results") == [(4, "Counted.")]
    assert "no allowance can stop" in project.cli("backfill", "m", "--max-usd", 1, code=2).err
