import asyncio

import pytest

from spanjudge.config import load_config
from spanjudge.scheduler.state import State
from tests.judge_server import verdict
from tests.scheduler.configs import GROUNDED, answer, answers, configure
from tests.scheduler.process import run_once, set_clock


def sample_rate(project):
    return project.ledger()["evaluators"][0]["sample"]


def test_under_a_tenfold_spike_at_noon_the_cap_holds_is_mostly_used_and_every_hour_has_scores(project, judge):
    """A call costs 0.001 USD, so the cap is 720 calls. The morning needs 288 of them, and the afternoon 2,880."""
    price = {"price": {"input": 0, "output": 1}}
    configure(project, GROUNDED, judge=judge, judge_options=price, budget={"usd_per_day": 0.72})
    judge.respond = verdict("factual", completion_tokens=1_000)
    set_clock(project, hour=0)

    async def live_through(halves, count):
        async with project.evaluation() as step:
            for half in halves:
                start_ns = int(project.store.folder.inbox.clock() * 1e9)
                project.send(*(answer(half * 1_000 + n + 1, start_ns=start_ns) for n in range(count)))
                await step(1_800 if half < 47 else 0)

    asyncio.run(live_through(range(24), 12))
    assert sample_rate(project) == 1
    asyncio.run(live_through(range(24, 36), 120))
    asyncio.run(live_through(range(36, 48), 120))  # after a restart

    ledger, hours = project.ledger(), project.cli("report", "m", "--by", "hour", "--json").json
    assert 0.8 * 0.72 <= ledger["usd_total"] <= 0.72
    assert (ledger["seen"], ledger["waiting"]) == (3_168, 0)
    assert len([hour for hour in hours if hour["n"]]) == 24


def test_a_lowered_rate_survives_a_restart_and_a_raised_budget_lifts_it(project, judge):
    configure(project, GROUNDED, judge=judge, budget={"calls_per_day": 100})
    set_clock(project, hour=1)
    run_once(project)
    project.send(*answers(60))
    run_once(project)
    project.send(*answers(60, first=100))
    run_once(project)
    assert sample_rate(project) < 0.2
    assert judge.calls < 75

    configure(project, GROUNDED, judge=judge, budget={"calls_per_day": 10_000})
    project.send(*answers(5, first=200))
    run_once(project)
    assert sample_rate(project) == 1


def test_a_session_that_began_before_pacing_is_judged_on_its_later_turns_too(project, judge):
    configure(project, GROUNDED, judge=judge, budget={"calls_per_day": 200}, scope="session", quiet=0)
    set_clock(project, hour=1)
    run_once(project)
    project.send(*(answer(n, session_id=f"chat {n}") for n in range(1, 91)))
    run_once(project)
    project.send(*(answer(100 + n, "WRONG", session_id=f"chat {n}") for n in range(1, 11)))
    run_once(project)

    assert sample_rate(project) < 0.2
    assert project.sql("SELECT count(*) FROM annotations GROUP BY label ORDER BY 1") == [(10,), (80,)]


def live_for_days(project, days, *, per_step, steps_a_day):
    """Steady traffic. Gives the size of the queue at the end of each day."""

    async def run():
        queue, sizes = State(project.store.folder).queue(*load_config(None).evaluators_of("m")), []
        async with project.evaluation() as step:
            for n in range(days * steps_a_day):
                project.send(*answers(per_step, first=10_000 + n * per_step))
                await step(86_400 / steps_a_day)
                sizes.append(queue.size())
        return sizes[steps_a_day - 1 :: steps_a_day]

    return asyncio.run(run())


def test_a_backlog_beyond_the_days_cap_lowers_the_rate_and_is_paid_off(project, judge):
    configure(project, GROUNDED, judge=judge, budget={"calls_per_day": 25})
    set_clock(project, hour=0)
    run_once(project, 0)
    project.send(*answers(60))

    sizes = live_for_days(project, 4, per_step=12, steps_a_day=6)

    assert sizes[0] > sizes[1] > sizes[2] >= sizes[3] < 25
    assert 90 <= judge.calls <= 100


def test_a_backlog_that_no_budget_could_pay_for_is_thinned_and_its_weight_stays_right(project, judge):
    """The 40 answers that are judged at once are good, and the 960 that wait are bad."""
    configure(project, GROUNDED, judge=judge, budget={"calls_per_day": 40})
    set_clock(project, hour=1)
    run_once(project)
    project.send(*answers(40), *(answer(n, "WRONG") for n in range(41, 1_001)))
    run_once(project)

    ledger = project.ledger()
    assert (ledger["seen"], judge.calls, ledger["evaluators"][0]["shed"]["backlog"]) == (1_000, 40, 960)
    thinned_out = judge.calls - ledger["scored"]  # judged ahead of their turn, and then left out with their peers
    assert 0 <= thinned_out <= 10
    assert 25 < ledger["waiting"] < 55
    assert "could not pay for 960" in project.cli("status").out

    project.monitor(after_s=86_400)
    project.monitor(after_s=86_400)
    (line,) = project.cli("report", "m", "--json").json
    assert (line["n"], project.ledger()["waiting"]) == (judge.calls - thinned_out, 0)
    assert line["mean"] == pytest.approx(0.96, abs=0.02)
