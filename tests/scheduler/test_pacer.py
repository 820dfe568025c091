import asyncio

from tests.judge_server import verdict
from tests.scheduler.configs import GROUNDED, answer, answers, configure
from tests.scheduler.process import run_once, set_clock, started


def sample_rate(project):
    return project.ledger()["evaluators"][0]["sample"]


def test_under_a_tenfold_spike_at_noon_the_cap_holds_is_mostly_used_and_every_hour_has_scores(project, judge):
    """A call costs 0.001 USD, so the cap is 720 calls. The morning needs 288 of them, and the afternoon 2,880."""
    price = {"price": {"input": 0, "output": 1}}
    configure(project, GROUNDED, judge=judge, judge_options=price, budget={"usd_per_day": 0.72})
    judge.respond = verdict("factual", completion_tokens=1_000)
    set_clock(project, hour=0)

    async def live_through(halves, count):
        async with started(project) as step:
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
