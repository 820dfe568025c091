import pytest

from spanjudge import create_classification_evaluator
from spanjudge.evaluators.result import EvaluationError
from tests.judge_server import error

FILLER = "Nothing much happened. " * 4
MIDDLE = [{"role": role, "content": FILLER} for role in ("assistant", "user") * 50]
CONVERSATION = [
    {"role": "user", "content": "THE TASK"},
    *MIDDLE,
    {"role": "tool", "content": "THE ERROR", "error": True},
    *MIDDLE,
    {"role": "assistant", "content": f"{FILLER * 200} THE ENDING"},
]
STEPS = ["user: THE TASK", *[FILLER] * 100, "FAILED call pay() -> THE ERROR", *[FILLER] * 100, "answer: THE ENDING"]
TRAJECTORY = "\n".join(f"{number}. {step}" for number, step in enumerate(STEPS, 1))


@pytest.fixture
def evaluator(judge):
    judge.respond = lambda request: error(400, "prompt is too long") if len(request.prompt) > 7_000 else None
    return create_classification_evaluator(judge.judge(), name="j", prompt_template="{{run}}", choices={"a": 1, "b": 0})


@pytest.mark.parametrize("run", [CONVERSATION, TRAJECTORY], ids=["conversation", "trajectory"])
def test_what_is_too_long_for_the_judge_keeps_its_task_errors_and_ending(judge, evaluator, run):
    result = evaluator.evaluate(run=run)

    prompt = judge.requests[-1].prompt
    assert prompt.index("THE TASK") < prompt.index("left out") < prompt.index("THE ERROR") < prompt.index("THE ENDING")
    assert result.metadata["truncated"].startswith("too long for the judge")


def test_what_fits_is_left_whole_and_other_text_is_never_cut(judge, evaluator):
    assert "truncated" not in evaluator.evaluate(run=CONVERSATION[:20]).metadata

    with pytest.raises(EvaluationError, match="prompt too long"):
        evaluator.evaluate(run="\n".join(f"{number}. {FILLER}" for number in range(1, 200)))
    assert judge.calls == 2
