"""How far a cap in USD can be passed by a judge that has no `max_tokens`."""

import threading

import pytest

from tests.judge_server import verdict
from tests.scheduler.configs import GROUNDED, answer, answers, configure
from tests.scheduler.process import extend_config

PRICE = {"price": {"input": 0, "output": 1}}  # so 1,024 tokens, or about 0.001 USD, are reserved at first
LONG_TOKENS, LONG_USD = 15_000, 0.015


@pytest.mark.parametrize("evaluators", [1, 3])
@pytest.mark.parametrize("cap_usd", [0.02, 0.5])
def test_long_replies_pass_a_cap_by_one_call_at_most(project, judge, cap_usd, evaluators):
    configure(project, GROUNDED, judge=judge, judge_options=PRICE, budget={"usd_per_day": cap_usd})
    named = {f"e{n}": {"use": "criteria", "criteria": f"Has {n} parts."} for n in range(evaluators)}
    extend_config(project, evaluators=named, monitors={"m": {"evaluators": list(named)}})
    judge.respond = verdict("true", completion_tokens=LONG_TOKENS)
    project.send(*(answer(n, f"Reply {n}.") for n in range(1, 101)))

    project.cli("backfill", "m", code=3)
    assert project.ledger()["usd_today"] == pytest.approx(judge.calls * LONG_USD)
    assert cap_usd - 2 * LONG_USD <= judge.calls * LONG_USD <= cap_usd + LONG_USD


def test_an_allowance_holds_when_replies_grow_longer(project, judge):
    configure(project, GROUNDED, judge=judge, judge_options=PRICE)
    judge.script(*[verdict("factual", completion_tokens=1_000)] * 40)
    judge.respond = verdict("factual", completion_tokens=LONG_TOKENS)
    project.send(*answers(200))

    (summary,) = project.cli("backfill", "m", "--max-usd", 0.2, "--json", code=3).json
    assert 0.2 - 2 * LONG_USD <= summary["cost_usd"] <= 0.2 + LONG_USD


@pytest.mark.parametrize(("options", "cap_usd"), [({}, 0.3), ({"max_tokens": 1_000}, 0.017)])
def test_calls_go_together_while_the_cap_has_room_for_them(project, judge, options, cap_usd):
    configure(project, GROUNDED, judge=judge, judge_options=PRICE | options, budget={"usd_per_day": cap_usd})
    together = threading.Barrier(16, timeout=20)
    judge.respond = lambda _: (together.wait(), verdict("factual"))[1]
    project.send(*answers(16))

    project.cli("backfill", "m")
    assert (judge.peak_concurrency, project.ledger()["scored"]) == (16, 16)


def test_a_lane_waits_for_the_reservations_of_another_rather_than_calling_the_budget_spent(project, judge):
    configure(
        project, GROUNDED, judge=judge, judge_options=PRICE | {"max_tokens": 1_000}, budget={"usd_per_day": 0.0019}
    )
    named = {f"e{n}": {"use": "criteria", "criteria": f"Has {n} parts."} for n in range(4)}
    extend_config(project, evaluators=named, monitors={"m": {"evaluators": list(named)}})
    judge.respond = lambda _: (judge.closing.wait(0.05), verdict("true", completion_tokens=10))[1]
    project.send(*(answer(n, f"Reply {n}.") for n in range(1, 6)))

    assert [evaluator["scored"] for evaluator in project.cli("backfill", "m", "--json").json] == [5] * 4
