import json
import re
from dataclasses import dataclass

import pytest
from pydantic import BaseModel

from spanjudge import (
    ContainsKeyword,
    EvalOutcome,
    HallucinationEvaluator,
    NotApplicable,
    UsageError,
    WordOverlap,
    agent_eval_target,
    contains,
    create_classification_evaluator,
    create_evaluator,
    define_metric,
    exact_match,
    llm_judge,
    llm_score,
    run_eval_suite,
    semantic_similarity,
)
from tests import otlp
from tests.judge_server import verdict


def outcome(metric, output, **case):
    (result,) = run_eval_suite("suite", [{"input": "question", **case}], lambda _: output, [metric]).results
    return result.metrics[0].outcome


class NoHandoff:
    name = "no_handoff"

    async def evaluate(self, args):
        return EvalOutcome.failed(False, comment="handed off") if "support" in args.output else EvalOutcome.passed(True)


@pytest.mark.parametrize(
    ("metric", "output", "expected", "status"),
    [
        (exact_match(), {"a": [1]}, {"a": [1]}, "passed"),
        (exact_match(), 0, 0, "passed"),
        (exact_match(), 1, True, "failed"),
        (exact_match(), "x", None, "invalid"),
        (exact_match(actual=lambda output: len(output.strip()) > 0, expected=True), " ", None, "failed"),
        (exact_match(actual=lambda args: args["output"], expected=lambda case: case.input), "question", "x", "passed"),
        (exact_match(actual="output", expected="output"), "other", None, "passed"),
        (exact_match(actual=lambda output: output.missing), "x", "x", "invalid"),
        (contains(), "within 30 days", "30 days", "passed"),
        (contains(), "a+b", "a.b", "failed"),
        (contains(), "within 30 days", re.compile(r"\d+ days"), "passed"),
        (contains(["30", "weeks"]), "within 30 days", None, "failed"),
        (contains(), "anything", "", "invalid"),
        (NoHandoff(), "contact support", None, "failed"),
        ({"name": "plain", "evaluate": lambda output: EvalOutcome.passed(output)}, "text", None, "passed"),
        (define_metric(name="unsure", evaluate=lambda: EvalOutcome.invalid("no data")), "x", None, "invalid"),
        (lambda topic: topic == "billing", "x", None, "invalid"),
        (ContainsKeyword("30"), "within 30 days", None, "passed"),
        (create_evaluator(lambda: 0.9, direction="minimize"), "x", None, "failed"),
        (lambda output: len(output), "a count", None, "invalid"),
    ],
)
def test_outcomes(metric, output, expected, status):
    assert outcome(metric, output, expected=expected).status == status


def test_an_outcome_tells_its_status():
    failed = EvalOutcome.failed(0.25, comment="Too short.")
    assert (failed.passed, failed.failed, failed.score, failed.comment) == (False, True, 0.25, "Too short.")
    assert EvalOutcome.invalid("no data").reason == "no data"


def test_an_evaluators_own_threshold_direction_and_scale_decide(judge):
    stars = create_classification_evaluator(
        judge.judge(), name="stars", prompt_template="{{output}}", choices={"bad": 1, "good": 5}
    )
    judge.script(verdict("hallucinated"), verdict("bad"))

    assert outcome(HallucinationEvaluator(judge.judge()), "x", reference="y").failed
    assert outcome(stars, "x").failed
    assert outcome(WordOverlap(threshold=0.7), "red green blue", reference="red green").failed


def test_judges_keep_their_feedback(judge):
    class Policy(BaseModel):
        passed: bool
        reason: str

    policy = llm_judge(judge.judge(), schema=Policy, passes=lambda it: it.passed, instructions="Check the policy.")
    rating = llm_score(judge.judge(), threshold=0.8, criteria=["is brief"])
    scores = (json.dumps({"feedback": "Wordy.", "score": score}) for score in (0.6, 0.8, 7))
    judge.script(json.dumps({"passed": False, "reason": "Says 60."}), *scores)

    judged = outcome(policy, "60 days", expected="30 days")
    assert (judged.status, judged.comment, judged.metadata["judgment"]["passed"]) == ("failed", "Says 60.", False)
    assert all(text in judge.requests[0].prompt for text in ("Check the policy.", "question", "60 days", "30 days"))
    rated = [outcome(rating, "x") for _ in range(3)]
    assert [(each.status, each.score) for each in rated] == [("failed", 0.6), ("passed", 0.8), ("invalid", None)]
    assert "- is brief" in judge.requests[1].prompt


def test_semantic_similarity_passes_at_its_threshold(judge):
    metric = semantic_similarity(judge.judge(), threshold=0.9)
    assert outcome(metric, "listen", expected="silent").passed
    assert outcome(metric, "listen", expected="crab").failed


def test_of_an_agents_response_only_the_answer_is_checked():
    @dataclass
    class Response:
        output: str
        prompt: str

    class Agent:
        async def run(self, prompt, deps):
            return Response(deps, prompt)

    metrics = [contains(), contains(actual=lambda output: output.prompt)]
    result = run_eval_suite(
        "agent", [{"input": "30?", "expected": "30"}], agent_eval_target(Agent(), deps="No"), metrics
    )
    assert [(m.name, m.outcome.status) for m in result.results[0].metrics] == [
        ("contains", "failed"),
        ("contains_2", "passed"),
    ]


def test_a_metrics_version_follows_its_values_selectors_and_code():
    metrics = [
        contains("a"),
        contains("b"),
        contains("a", actual=lambda output: output.lower()),
        contains("a", actual=lambda output: output.upper()),
        define_metric(lambda output: output == 1),
        define_metric(lambda output: output == 2),
    ]
    assert len({metric.version for metric in metrics}) == len(metrics)
    assert contains("a").version == metrics[0].version


def test_a_metric_runs_in_a_monitor(project):
    project.write(
        "monitored_metrics.py",
        """
        from spanjudge import EvalOutcome, contains, define_metric

        days = contains("days")

        @define_metric
        def brief(args):
            return EvalOutcome.invalid("a greeting") if args.output == "Hi" else EvalOutcome.passed()
        """,
    )
    project.configure("""
        evaluators: {days: {python: "monitored_metrics:days"}, brief: {python: "monitored_metrics:brief"}}
        monitors: {all: {evaluators: [days, brief]}}
    """)
    project.send(otlp.span(output="30 days"), otlp.span(output="Hi"))
    project.cli("backfill", "all")

    assert project.sql("SELECT name, status, score FROM annotations ORDER BY ALL") == [
        ("brief", "ok", 1),
        ("brief", "skipped", None),
        ("days", "ok", 0),
        ("days", "ok", 1),
    ]
    with pytest.raises(NotApplicable):
        contains().evaluate(output="no expectation")


@pytest.mark.parametrize(
    "check",
    [
        lambda x: "support" not in x,
        lambda x: len(x) < 50,
        lambda x: x != "",
        lambda o: "support" not in str(o),
        lambda o: "support" not in f"{o}",
        lambda result: bool(result),
        lambda context: all(word != "support" for word in context),
    ],
)
def test_all_the_arguments_are_never_judged_in_mistake_for_the_output(check):
    for metric in (check, exact_match(actual=check, expected=True)):
        assert "name it `output`" in outcome(metric, "contact support").reason


@pytest.mark.parametrize(
    "check",
    [
        lambda x: x.output == "a",
        lambda result: result["output"] == "a" and "expected" in result,
        lambda payload: payload.get("rivals") is None,
        lambda args: "rivals" not in args,
    ],
)
def test_a_lone_parameter_reads_any_of_the_arguments(check):
    assert outcome(check, "a").passed


def test_outcomes_are_made_by_their_verbs_too():
    assert EvalOutcome.fail(False, comment="no") == EvalOutcome.failed(False, comment="no")
    assert EvalOutcome.pass_(True) == EvalOutcome.passed(True)


def test_options_given_as_one_dict_are_not_taken_for_the_expected_value():
    with pytest.raises(UsageError, match="as keywords"):
        exact_match({"name": "not_blank", "actual": lambda output: bool(output), "expected": True})


def test_an_agent_that_answers_with_a_dict_is_judged_on_its_output_alone():
    target = agent_eval_target(lambda question: {"input": question, "output": "No idea."})
    metrics = [contains(), contains(actual=lambda output: output.output), contains("No", actual=lambda output: output)]
    result = run_eval_suite("agent", [{"input": "Is it 30 days?", "expected": "30 days"}], target, metrics)
    assert [each.outcome.status for each in result.results[0].metrics] == ["failed", "failed", "passed"]
