import asyncio
import enum
import functools
import math
import pickle
from collections import namedtuple

import numpy as np
import pytest

from spanjudge import EvaluationResult, Failed, NotApplicable, Scored, Skipped, UsageError, create_evaluator


class Tone(enum.StrEnum):
    WARM = "warm"


@create_evaluator
def echo(value=None):
    return value


@pytest.mark.parametrize(
    ("returned", "expected"),
    [
        (True, EvaluationResult(1.0, "true")),
        (False, EvaluationResult(0.0, "false")),
        (0.25, EvaluationResult(0.25)),
        (0, EvaluationResult(0.0)),
        ("warm", EvaluationResult(label="warm")),
        (Tone.WARM, EvaluationResult(label="warm")),
        ((0.5, "fair", "so-so"), EvaluationResult(0.5, "fair", "so-so")),
        (enum.Enum("Plain", {"WARM": "warm"}).WARM, EvaluationResult(label="warm")),
        ({"label": enum.Enum("Plain", {"WARM": "warm"}).WARM}, EvaluationResult(label="warm")),
        (namedtuple("Verdict", "score label")(1, "fair"), EvaluationResult(1.0, "fair")),
        (namedtuple("Verdict", "value why")(1, "so-so"), EvaluationResult(1.0, explanation="so-so")),
        ((0.5, "so-so"), EvaluationResult(0.5, explanation="so-so")),
        ({"score": 1, "label": "a", "metadata": {"k": 1}, "n": 2}, EvaluationResult(1.0, "a", None, {"k": 1, "n": 2})),
        (EvaluationResult(explanation="a note"), EvaluationResult(explanation="a note")),
        (np.float32(0.5), EvaluationResult(0.5)),
        (np.int64(3), EvaluationResult(3.0)),
        (np.True_, EvaluationResult(1.0, "true")),
        ({"score": np.False_, "label": np.str_("no")}, EvaluationResult(0.0, "no")),
    ],
)
def test_each_return_form_becomes_a_result(returned, expected):
    result = echo.evaluate(value=returned)

    assert result == expected
    assert type(result.score) in (float, type(None))
    assert type(result.label) in (str, type(None))


@pytest.mark.parametrize(
    "returned", [None, math.nan, -math.inf, np.nan, {"score": math.nan}, {"scor": 1}, ("a", "b", "c"), [1], 10**400]
)
def test_what_is_no_verdict_is_a_failure_and_never_a_score(returned):
    assert isinstance(echo.attempt_now({"value": returned}), Failed)


def test_a_decorated_function_keeps_its_name_and_can_still_be_called():
    @create_evaluator(name="length", direction="minimize")
    def count(output, per=1):
        return len(output) / per

    assert (echo.name, count.name, count.kind, count.direction) == ("echo", "length", "code", "minimize")
    assert count("abcd", per=2) == count.evaluate({"output": "abcd", "spare": 1}, per=2).score == 2


def test_async_functions_work_from_sync_and_async_code_even_behind_a_plain_wrapper():
    async def mood(output):
        await asyncio.sleep(0)
        return {"label": output}

    for function in (mood, functools.wraps(mood)(lambda output: mood(output))):
        evaluator = create_evaluator(function)

        assert evaluator.evaluate(output="calm").label == "calm"
        assert asyncio.run(evaluator.async_evaluate(output="calm")).label == "calm"
        assert evaluator.attempt_now({"output": "calm"}).result.label == "calm"


def test_many_records_each_get_their_own_outcome_and_outcomes_pickle():
    @create_evaluator
    def inverse(n):
        if n < 0:
            raise NotApplicable("negative")
        return 1 / n

    outcomes = inverse.evaluate_many([{"n": 2}, {"n": -1}, {"n": 0}, {}])

    assert pickle.loads(pickle.dumps(outcomes)) == [
        Scored(EvaluationResult(0.5)),
        Skipped("negative"),
        Failed("ZeroDivisionError: division by zero"),
        Skipped("missing input 'n': nothing at n"),
    ]


def test_a_coroutine_that_overruns_its_timeout_is_a_retryable_failure():
    @create_evaluator
    async def stuck():
        await asyncio.Event().wait()

    assert asyncio.run(stuck.attempt({}, timeout_s=0.01)) == Failed("timed out after 0.01s", retryable=True)


def test_misuse_is_explained():
    with pytest.raises(UsageError, match="direction must be one of"):
        create_evaluator(direction="up")(lambda output: 1)
    with pytest.raises(UsageError, match="an evaluator already"):
        create_evaluator(echo, name="other")
    with pytest.raises(UsageError, match="one mapping or as keywords"):
        echo.evaluate("text")
