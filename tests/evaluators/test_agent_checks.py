import itertools
import json
import random
from pathlib import Path

import pytest

from spanjudge import (
    EvaluationError,
    MaxCost,
    MaxLatency,
    MaxSteps,
    NoLoops,
    NotApplicable,
    NoToolErrors,
    TrajectoryMatch,
    UsageError,
)
from spanjudge.evaluators.spec import EvaluatorSpec, build_evaluator


def call(name, result="done", error=False, **arguments):
    return {"name": name, "arguments": json.dumps(arguments), "result": result, "error": error}


def wanted(name, **arguments):
    return {"name": name, "arguments": arguments}


CALLS = [
    call("find", id=1),
    call("book", "Error: full", True, seat=1),
    call("book", seat=2, who={"age": 3, "vip": True}),
]


@pytest.mark.parametrize(
    ("options", "expected", "why"),
    [
        ({}, ["find", "book"], None),
        ({}, "find, book", None),
        ({}, '[{"function": {"name": "find", "arguments": "{\\"id\\": 1.0}"}}]', None),
        ({}, [], None),
        ({}, ["book", "find"], "expected call 2, find, came at step 1, and not after step 3"),
        ({"order": "any", "extra": "forbid"}, ["book", "find"], None),
        ({"order": "any"}, ["book", "book"], "step 3 counts for another"),
        ({}, ["pay"], "expected call 1, pay, is missing"),
        ({"extra": "forbid"}, ["book"], 'step 1, find({"id": 1}), was not expected'),
        ({"extra": "forbid", "only": ["book"]}, ["pay", "book"], None),
        ({}, [wanted("find", id=True)], "step 1 differs in id"),
        ({}, [wanted("find")], "step 1 differs in id"),
        ({}, [wanted("book", seat=2)], "step 3 differs in who"),
        ({"arguments": "subset"}, [wanted("book", who={"age": 3})], None),
        ({"arguments": "subset"}, [wanted("book", seat=1)], "step 3 differs in seat"),
        ({"arguments": "ignore"}, [wanted("book", seat=9)], None),
    ],
)
def test_a_trajectory_is_matched_as_the_options_say(options, expected, why):
    evaluator = build_evaluator("path", EvaluatorSpec(use="trajectory", **options), {}, Path())
    result = evaluator.evaluate(tool_calls=CALLS, expected=expected)

    assert (result.score, evaluator.version) == (why is None, TrajectoryMatch(**options).version)
    assert why is None or why in result.explanation


def test_matching_agrees_with_trying_every_assignment():
    rng = random.Random(0)

    def some(chance):
        return [{key: 1 for key in "abcd" if rng.random() < chance} for _ in range(rng.randint(3, 5))]

    for _ in range(300):
        made, needed = some(0.55), some(0.3)
        record = {
            "tool_calls": [call("t", **each) for each in made],
            "expected": [wanted("t", **each) for each in needed],
        }
        for order, choose in (("any", itertools.permutations), ("in_order", itertools.combinations)):
            picks = choose(made, len(needed))
            possible = any(all(a.keys() <= b.keys() for a, b in zip(needed, pick, strict=True)) for pick in picks)
            assert TrajectoryMatch(order=order, arguments="subset").evaluate(record).score == possible


@pytest.mark.parametrize(
    ("calls", "why"),
    [
        ([call("a")] * 2 + [call("b")] + [call("a")] * 2, None),
        ([call("b"), *[call("a", q=1)] * 4], 'steps 2 to 5 make no progress: a({"q": 1}), 4 times'),
        ([call("c"), *[call("a"), call("b")] * 3, call("a")], "steps 2 to 7 make no progress: a, b, 3 times"),
        ([call("poll", f"{n}%") for n in range(9)], None),
        ([call("page", n=n) for n in range(9)], None),
        ([each for n in range(3) for each in (call("pay", f"Error {n}", True), call("think", n=n))], "steps 1, 3, 5"),
        ([call("a", x=1, y=2), call("a", y=2, x=1), {**call("a"), "arguments": {"x": 1, "y": 2}}], "steps 1 to 3"),
    ],
)
def test_a_loop_is_a_repeat_that_brings_nothing_new(calls, why):
    result = NoLoops().evaluate(tool_calls=calls)

    assert result.score == (why is None)
    assert why is None or why in result.explanation
    assert NoLoops(max_repeats=4).evaluate(tool_calls=calls).score == 1


def test_a_failed_call_is_named():
    assert NoToolErrors().evaluate(tool_calls=CALLS).explanation == "step 2, book, failed: Error: full"
    assert NoToolErrors().evaluate(tool_calls=CALLS[::2]).score == 1
    assert "step 2 failed" in TrajectoryMatch().evaluate(tool_calls=CALLS[:2], expected=["book"]).explanation


@pytest.mark.parametrize("none", [None, []])
def test_a_trace_with_no_calls_is_scored(none):
    evaluators = (NoLoops(), NoToolErrors(), MaxSteps(0), TrajectoryMatch())

    assert [each.evaluate(tool_calls=none, expected=["find"]).score for each in evaluators] == [1, 1, 1, 0]


def test_what_was_not_recorded_is_not_judged():
    names_only = [{"name": "find", "arguments": None, "result": None}] * 3
    record = {"tool_calls": names_only, "expected": [wanted("find", id=1)], "cost_usd": None}

    for evaluator in (NoLoops(), TrajectoryMatch(), MaxCost(1)):
        with pytest.raises(NotApplicable):
            evaluator.evaluate(record)
    with pytest.raises(EvaluationError, match="should list tool names"):
        TrajectoryMatch().evaluate(record | {"expected": {"answer": "Paris"}})


def test_a_limit_may_be_reached_but_not_passed():
    record = {"tool_calls": CALLS, "cost_usd": 0.1 + 0.2, "duration_ms": 120_000}
    passed = [each.evaluate(record) for each in (MaxSteps(2), MaxCost(0.29), MaxLatency(119))]

    assert [each.evaluate(record).score for each in (MaxSteps(3), MaxCost(0.3), MaxLatency("2m"))] == [1, 1, 1]
    assert [each.score for each in passed] == [0, 0, 0]
    assert passed[0].explanation == "3 steps; step 3, book, is past the limit"
    for make in (
        lambda: MaxCost(float("nan")),
        lambda: NoLoops(max_repeats=0),
        lambda: TrajectoryMatch(order="strict"),
    ):
        with pytest.raises(UsageError):
            make()
