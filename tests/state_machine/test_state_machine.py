"""A monitor's figures stay right through any order of traffic, edits, faults and restarts.

A step and its checks take most of a second, so the suite runs a tour of all steps and only a few random ones. For more:
STATE_MACHINE_RUNS=50 STATE_MACHINE_SEED=1 pytest tests/state_machine
"""

import os

import pytest
from hypothesis import HealthCheck, Phase, seed, settings
from hypothesis.stateful import run_state_machine_as_test

from tests.state_machine.model import AMPLE_USD, DAY_S, TIGHT_USD
from tests.state_machine.steps import Steps

RUNS = int(os.environ.get("STATE_MACHINE_RUNS", "2"))
SEED = int(os.environ.get("STATE_MACHINE_SEED", "0"))


@pytest.mark.timeout(90 * RUNS)
def test_random_steps():
    limits = settings(
        max_examples=RUNS,
        stateful_step_count=min(3 * RUNS, 30),
        phases=[Phase.generate],  # shrinking would take hours; a failure prints its steps as a program
        suppress_health_check=list(HealthCheck),
    )
    run_state_machine_as_test(seed(SEED)(Steps), settings=limits)


def tour(state):
    yield state.start(scope="session", rate=0.75, cap=TIGHT_USD, features=set())
    yield state.send([("empty", True), ("failed", True), ("unrecorded", False)], rootless=False, then_s=20)
    yield state.try_another_prompt("today")
    yield state.send_late([(4, "blocked", True), (5, "failed", False)], then_s=1)
    yield state.edit("sorry", gold_only=True, rate=1, then_s=20)
    yield state.label(pick=6, label="no")
    yield state.cancel_a_backfill(at_call=1)
    yield state.send_late([(6, "sorry", True), (3, "empty", True)], then_s=20)
    yield state.step_the_clock(by_s=DAY_S)
    yield state.revert(then_s=20)
    yield state.break_or_mend_the_judge(then_s=1)
    yield state.restart([("a refund", True), ("sorry", True), ("sorry", False)], then_s=400)
    yield state.reformat(then_s=400)
    yield state.pause_or_resume(then_s=1)
    yield state.break_or_mend_the_judge(then_s=1)
    yield state.backfill(rate=1, hand_picked=False, allowance=100)
    yield state.pause_or_resume(then_s=20)
    yield state.spend_the_budget(days=4, then_s=20)
    yield state.step_the_clock(by_s=700)
    yield state.delete_the_monitor(then_s=1)


def selective(state):
    yield state.start(scope="trace", rate=0.5, cap=AMPLE_USD, features={"error rule", "adaptive"})
    yield state.send([("failed", True)] * 4, rootless=False, then_s=1)
    yield state.edit("sorry", gold_only=False, rate=0.5, then_s=20)


def cascade(state):
    yield state.start(scope="trace", rate=1, cap=TIGHT_USD, features={"follow-up"})
    yield state.label(pick=3, label="no")


@pytest.mark.parametrize("story", [pytest.param(tour, marks=pytest.mark.slow), selective, cascade])
def test_chosen_steps(story):
    state = Steps()
    try:
        for _ in story(state):
            state.check()
    finally:
        state.teardown()
