"""Judges that users' own Python calls, in a worker."""

import asyncio
import json
import os
import signal

import pytest

from spanjudge.config import load_config
from spanjudge.server.on_demand import OnDemand
from tests.judge_server import error, verdict
from tests.scheduler.configs import CALL_USD, answer, configure, own_judge


def distinct(count):
    return [answer(n, f"Answer {n}.") for n in range(1, count + 1)]


def backfill(project, *options, code=0):
    return project.cli("backfill", "m", "--json", *options, code=code).json[0]


def test_they_are_capped_costed_and_cached_even_in_a_thread_and_behind_an_except(project, judge):
    code = """
        from concurrent.futures import ThreadPoolExecutor

        def check(output):
            try:
                with ThreadPoolExecutor() as thread:
                    return thread.submit(coherent.evaluate, output=output).result()
            except Exception:
                return 0
    """
    own_judge(project, judge, code)
    configure(project, {"python": "checks:check"})
    project.send(*distinct(8))

    capped = backfill(project, "--max-usd", 0.15, code=3)
    assert 0 < judge.calls == capped["scored"] < 8
    assert capped["cost_usd"] == pytest.approx(judge.calls * CALL_USD)
    assert capped["cost_usd"] <= 0.15

    own_judge(project, judge, code.replace("return 0", "return 0.0 + 0"))  # a new version, with the same questions
    assert (backfill(project)["scored"], judge.calls) == (8, 8)
    assert project.sql("SELECT DISTINCT score FROM annotations") == [(1,)]


def test_a_default_that_stands_in_for_a_judge_that_is_down_is_no_score(project, judge):
    code = """
        def check(output):
            try:
                return coherent.evaluate(output=output)
            except Exception:
                return 0
    """
    own_judge(project, judge, code)
    configure(project, {"python": "checks:check"})
    project.send(*distinct(2))

    judge.respond = error(401, "Incorrect API key.")
    assert backfill(project, code=3)["scored"] == 0

    # What is wrong with one record is for the code to interpret.
    judge.respond = lambda request: "not JSON" if "Answer 1" in request.prompt else verdict("coherent")
    backfill(project)
    assert project.sql("SELECT score FROM annotations ORDER BY trace_id") == [(0,), (1,)]


def test_the_call_of_a_worker_that_dies_keeps_its_reservation(project, judge):
    code = """
        import os

        def check(output):
            return coherent.evaluate(output=output)

        with open("pid", "w") as file:
            file.write(str(os.getpid()))
    """
    own_judge(project, judge, code)
    configure(project, {"python": "checks:check"}, budget={"usd_per_day": 1})
    project.send(answer(1))
    judge.respond = lambda _: os.kill(int((project.path / "pid").read_text()), signal.SIGKILL)

    summary = backfill(project, code=1)

    assert (summary["failed"], summary["cost_usd"]) == (1, pytest.approx(0.1 * judge.calls))  # for 100 tokens each
    assert project.ledger()["caps_used"] == {"1 USD a day for all monitors": pytest.approx(summary["cost_usd"])}


def test_a_daily_cap_holds_in_a_monitor_and_the_rest_waits(project, judge):
    own_judge(project, judge, "check = coherent")
    configure(project, {"python": "checks:check"}, budget={"calls_per_day": 3})
    project.monitor()
    project.send(*distinct(5))
    project.monitor(after_s=60)

    ledger = project.ledger()
    assert (judge.calls, ledger["scored"], ledger["waiting"], ledger["failed"]) == (3, 3, 2, 0)


def test_the_judge_gets_redacted_text_and_each_vote_is_a_call_of_its_own(project, judge):
    code = """
        async def check(output, input):
            votes = [(await coherent.async_evaluate(output=f'{input}: {output}')).score for _ in range(3)]
            return sum(votes), output
    """
    own_judge(project, judge, code)
    redact = {"rules": ["email"], "patterns": {"account": "^A[0-9]+$"}, "before": "judge"}
    monitors = {"m": {"evaluators": ["e"]}}
    project.configure(
        json.dumps({"evaluators": {"e": {"python": "checks:check"}}, "monitors": monitors, "redact": redact})
    )
    project.send(answer(1, "Ask ada@example.com.", input="A1842"))
    judge.script(verdict("coherent"), verdict("incoherent"), verdict("coherent"))

    project.cli("preview", "m", "--run")
    backfill(project)

    assert project.sql("SELECT score, explanation FROM annotations") == [(2, "Ask ada@example.com.")]
    assert [("ada@" in request.prompt, "A1842" in request.prompt) for request in judge.requests] == [(False, False)] * 3


def test_the_cost_of_another_client_is_unknown(project, judge):
    code = f"""
        import urllib.request

        def check(output):
            body = b'{{"model": "m", "messages": [{{"role": "user", "content": "Hello"}}]}}'
            return urllib.request.urlopen("{judge.url}/chat/completions", body).status == 200
    """
    project.write("checks.py", code)
    configure(project, {"python": "checks:check"})
    project.send(answer(1))

    assert backfill(project, "--dry-run")["cost_usd"] is None
    summary = backfill(project)
    assert (summary["scored"], summary["cost_usd"]) == (1, None)


def test_a_record_given_to_the_api_is_redacted_and_its_reply_is_not_kept(project, judge):
    project.configure(f"""
        judges: {{default: {{model: test, base_url: "{judge.url}"}}}}
        monitors: {{m: {{evaluators: [e]}}}}
        evaluators: {{e: {{use: coherence}}}}
        redact: {{rules: [email], before: judge}}
    """)
    project.send(answer(1, "Stored."))
    backfill(project)
    (evaluator,) = load_config(None).evaluators_of("m")

    async def evaluate(*outputs):
        on_demand = OnDemand(project.store.folder)
        for output in outputs:
            await on_demand.evaluate(evaluator, {"output": output})
        await on_demand.close()

    asyncio.run(evaluate("Stored.", "Ask ada@example.com.", "Ask ada@example.com."))

    assert ["[REDACTED:email]" in request.prompt for request in judge.requests] == [False, True, True]
