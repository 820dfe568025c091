"""A cap in USD is never passed, whatever the judge replies, and most of it can be used."""

import asyncio
import json
import threading

import pytest

from spanjudge.config import load_config
from spanjudge.evaluators.judge.hooks import OverBudget
from spanjudge.scheduler.spending.budget import Budget, SharedBudget
from spanjudge.scheduler.state import State
from tests.judge_server import error, long_verdict, verdict
from tests.scheduler.configs import GROUNDED, answer, answers, configure
from tests.scheduler.process import extend_config

PRICE = {"price": {"input": 0, "output": 1}}  # so a token of a reply costs a millionth of a dollar
LONG_TOKENS, LONG_USD = 16_000, 0.016


def billing(judge, respond):
    """Have the judge respond so, and return the list of what it charges for each reply."""
    charged = []

    def bill(request):
        reply = respond(request)
        charged.append(reply.body.get("usage", {}).get("completion_tokens", 0) / 1e6)
        return reply

    judge.respond = bill
    return charged


@pytest.mark.parametrize("evaluators", [1, 3])
def test_long_replies_stay_under_a_cap_and_use_most_of_it(project, judge, evaluators):
    configure(project, GROUNDED, judge=judge, judge_options=PRICE, budget={"usd_per_day": 0.3})
    named = {f"e{n}": {"use": "criteria", "criteria": f"Has {n} parts."} for n in range(evaluators)}
    extend_config(project, evaluators=named, monitors={"m": {"evaluators": list(named)}})
    charged = billing(judge, long_verdict("true", LONG_TOKENS))
    project.send(*(answer(n, f"Reply {n}.") for n in range(1, 41)))

    project.cli("backfill", "m", code=3)

    ledger = project.ledger()
    assert ledger["usd_today"] == pytest.approx(sum(charged))
    assert 0.8 * 0.3 <= charged.count(LONG_USD) * LONG_USD <= sum(charged) <= 0.3 + 1e-12
    assert ledger["failed"] == 0


@pytest.mark.parametrize("refused", [(), ("max_tokens",), ("max_tokens", "max_completion_tokens")])
def test_an_allowance_holds_when_replies_grow_longer_whichever_bounds_the_judge_refuses(project, judge, refused):
    def respond(request):
        if name := next((name for name in refused if name in request.body), None):
            return error(400, f"Unsupported parameter: '{name}'.")
        return long_verdict("factual", 100 if len(charged) < 50 else LONG_TOKENS)(request)

    configure(project, GROUNDED, judge=judge, judge_options=PRICE)
    charged = billing(judge, respond)
    project.send(*answers(100))

    (summary,) = project.cli("backfill", "m", "--max-usd", 0.2, "--json", code=3).json
    assert summary["cost_usd"] == pytest.approx(sum(charged))
    assert 0.05 < sum(charged) <= 0.2 + 1e-12


def test_a_server_that_ignores_the_bound_is_reserved_for_in_full_from_then_on(project, judge):
    configure(project, GROUNDED, judge=judge, judge_options=PRICE | {"limits": {"concurrency": 1}})
    charged = billing(judge, long_verdict("factual", LONG_TOKENS, reads=()))
    project.send(*answers(20))

    stopped = project.cli("backfill", "m", "--max-usd", 0.2, code=3)
    assert sum(charged) <= 0.2
    assert "keeps to no max_tokens" in stopped.out + stopped.err


def test_a_cap_under_the_default_bound_is_still_mostly_used(project, judge):
    configure(project, GROUNDED, judge=judge, judge_options=PRICE, budget={"usd_per_day": 0.001})
    charged = billing(judge, long_verdict("factual", 50))
    project.send(*answers(30))

    project.cli("backfill", "m", code=3)
    assert (project.sql("SELECT count(score) FROM annotations"), sum(charged)) == ([(18,)], pytest.approx(0.0009))


def test_a_prompt_is_reserved_for_at_a_token_for_each_byte_of_the_request(project, judge):
    def respond(request):
        return verdict("factual", prompt_tokens=len(json.dumps(request.body, ensure_ascii=False).encode()))

    configure(project, GROUNDED, judge=judge, judge_options={"price": {"input": 1, "output": 0}})
    judge.respond = respond
    project.send(*answers(2))
    (first,) = project.cli("backfill", "m", "--json").json
    project.send(*answers(2, first=3))

    (second,) = project.cli("backfill", "m", "--max-usd", 0.999 * first["cost_usd"], "--json", code=3).json
    assert second["scored"] == 1


def test_a_reply_that_never_ends_does_not_use_up_every_days_budget(project, judge):
    configure(project, GROUNDED, judge=judge, judge_options=PRICE, budget={"usd_per_day": 0.01})
    judge.respond = lambda request: long_verdict("factual", 10**6 if "Question 1?" in request.prompt else 20)(request)
    project.monitor()
    project.send(answer(1))
    project.monitor()

    assert (project.ledger()["failed"], judge.calls) == (1, 2)


def test_calls_go_together_while_the_cap_has_room_for_them(project, judge):
    configure(project, GROUNDED, judge=judge, judge_options=PRICE, budget={"usd_per_day": 0.017})
    together = threading.Barrier(16, timeout=20)
    judge.respond = lambda _: (together.wait(), verdict("factual"))[1]
    project.send(*answers(16))

    project.cli("backfill", "m")
    assert (judge.peak_concurrency, project.ledger()["scored"]) == (16, 16)


@pytest.mark.parametrize("allowance_usd", [None, 1])
def test_meters_that_share_only_the_folder_share_a_cap_and_wait_for_each_others_calls(project, judge, allowance_usd):
    async def story():
        (evaluator,) = load_config(None).evaluators_of("m")
        one, other = (
            Budget(State(project.store.folder), SharedBudget(allowance_usd, "run"), "m", "default", evaluator.caps)
            for _ in "ab"
        )
        reservation = await one.reserve(0.75)
        waiting = asyncio.create_task(other.reserve(0.75))
        await asyncio.sleep(0)
        assert not waiting.done()
        one.settle(reservation, 0.25, billed=True)
        other.settle(await waiting, 0.5, billed=True)
        with pytest.raises(OverBudget) as refusal:
            await one.reserve(0.5)
        assert refusal.value.room_usd == 0.25

    configure(project, GROUNDED, judge=judge, judge_options=PRICE, budget={"usd_per_day": 1})
    asyncio.run(story())


def test_two_processes_stay_under_one_cap_together(project, judge):
    options = PRICE | {"max_tokens": 100, "limits": {"concurrency": 2}}
    configure(project, GROUNDED, judge=judge, judge_options=options, budget={"usd_per_day": 0.001})
    monitors = {name: {"where": f"output = 'From {name}.'", "evaluators": ["e"]} for name in "ab"}
    extend_config(project, monitors=monitors)
    project.send(*(answer(n + 1, f"From {name}.") for n, name in enumerate("ab" * 30)))
    asking = {name: threading.Event() for name in "ab"}

    def respond(request):
        asking["a" if "From a." in request.prompt else "b"].set()
        for each in asking.values():  # so that the two overlap
            each.wait(60)
        return verdict("factual", completion_tokens=40)

    charged = billing(judge, respond)
    runs = [project.spawn("backfill", name) for name in "ab"]
    for run in runs:
        run.communicate()

    assert [run.returncode for run in runs] == [3, 3]
    assert all(each.is_set() for each in asking.values())
    assert 0.0009 < sum(charged) <= 0.001
