import asyncio
import json
import os
import signal
import threading
from pathlib import Path

import pytest

from spanjudge.config import load_config
from spanjudge.scheduler.pipeline import Pipeline, running
from spanjudge.scheduler.targets import SPANS_AT_ONCE
from tests.judge_server import error
from tests.otlp import span
from tests.scheduler.configs import GROUNDED, KEYWORD, answer, answers, configure
from tests.server import eventually

CAPTURES = Path(__file__).parents[1] / "fixtures" / "captures"
PRICED = {"price": {"input": 1.0, "output": 1.0}}


def backfill(project, *options, code=0):
    (summary,) = project.cli("backfill", "m", "--json", *options, code=code).json
    return summary


@pytest.mark.parametrize("scope", ["span", "trace", "session"])
def test_a_second_run_evaluates_nothing_again(project, judge, scope):
    configure(project, GROUNDED, judge=judge, scope=scope)
    project.send(*(answer(n, session_id=str(n)) for n in range(1, 6)), span(output="no sources", session_id="other"))

    first, second = backfill(project), backfill(project)
    assert (first["scored"], first["skipped"], second["scored"], second["already_done"]) == (5, 1, 0, 6)
    assert (judge.calls, project.sql("SELECT count(*) FROM annotation_rows")) == (5, [(6,)])


def test_an_edited_evaluator_is_a_new_version_and_the_old_rows_stay(project):
    project.send(span(output="a refund"))
    configure(project)
    old = backfill(project)["version"]
    configure(project, sample=0.999, where="kind = 'LLM'")
    assert backfill(project)["version"] == old

    configure(project, KEYWORD | {"keyword": "exchange"})
    new = backfill(project)["version"]
    assert project.sql("SELECT version, score FROM annotations ORDER BY created_at") == [(old, 1), (new, 0)]
    assert project.store.spans().get_spans_dataframe()["eval.e.score"].tolist() == [0]


def test_a_larger_sample_holds_the_smaller_and_the_ledger_follows(project):
    configure(project, sample=0.1)
    project.monitor()
    project.send(*answers(200))
    project.monitor()
    live = project.ledger()["scored"]

    summary = backfill(project, "--sample", 0.5)
    ledger = project.ledger()
    assert 0 < summary["already_done"] == live < 40
    assert 75 < ledger["scored"] == live + summary["scored"] < 125
    assert (ledger["seen"], ledger["waiting"]) == (200, 0)


def test_since_until_and_where_narrow_it(project):
    configure(project)
    day_ns = 86_400 * 10**9
    project.send(
        *(span(str(day), output="x", start_ns=(19_723 + day) * day_ns) for day in range(4)), span("now", output="x")
    )
    judged = "SELECT s.name FROM annotations JOIN spans s USING (trace_id, span_id) ORDER BY 1"

    backfill(project, "--since", "2024-01-02", "--until", "2024-01-03T00:00:01Z")
    assert project.sql(judged) == [("1",), ("2",)]
    backfill(project, "--since", "1h")
    backfill(project, "--where", "annotations['e'].score IS NULL AND name = '0'")
    assert project.sql(judged) == [("0",), ("1",), ("2",), ("now",)]
    assert (project.ledger()["seen"], project.ledger()["not_seen"]) == (3, 2)
    assert "not a time" in project.cli("backfill", "m", "--since", "01/02/2024", code=2).err


def test_failed_rows_are_tried_again(project, judge):
    configure(project, GROUNDED, judge=judge)
    project.send(*answers(3))
    judge.respond = lambda request: error(400) if "Question 2?" in request.prompt else None
    assert backfill(project)["failed"] == 1
    assert project.sql("SELECT score, label FROM annotations WHERE status = 'error'") == [(None, None)]

    judge.respond = None
    assert (backfill(project)["scored"], project.ledger()["scored"]) == (1, 3)


def test_max_usd_stops_it_with_a_fair_sample_and_leaves_the_daily_budget_alone(project, judge):
    configure(project, GROUNDED, judge=judge, judge_options=PRICED, budget={"usd_per_day": 0})
    project.send(*answers(200))

    stopped = backfill(project, "--max-usd", 0.03, code=3)
    ledger = project.ledger()
    assert 0.02 < stopped["cost_usd"] <= 0.03
    assert 20 < stopped["scored"] == judge.calls < 200
    assert (ledger["waiting"], ledger["seen"]) == (0, 200)
    assert 0.7 * stopped["scored"] < ledger["scored"] <= stopped["scored"]

    backfill(project, "--max-usd", 1)
    assert judge.calls == project.ledger()["scored"] == 200


def test_the_daily_budget_is_a_hard_cap_across_runs_and_opens_again_the_next_day(project, judge):
    configure(project, GROUNDED, judge=judge, judge_options=PRICED, budget={"usd_per_day": 0.02})
    project.monitor()
    project.send(*answers(150))
    assert "budget" in project.cli("backfill", "m", code=3).err
    calls = judge.calls
    project.monitor()
    ledger = project.ledger()
    assert 0.012 < ledger["usd_today"] <= 0.02
    assert (judge.calls, ledger["waiting"]) == (calls, 150 - calls)

    project.monitor(after_s=86_400)
    assert judge.calls > 1.5 * calls


def test_a_judge_with_no_price_is_capped_by_calls(project, judge):
    configure(project, GROUNDED, judge=judge)
    assert project.ledger()["caps"] == ["10,000 calls a day for judge default"]
    assert "price:" in project.cli("backfill", "m", "--max-usd", 1, code=2).err

    configure(project, GROUNDED, judge=judge, budget={"calls_per_day": 4})
    project.send(*answers(9))
    assert (backfill(project, code=3)["scored"], judge.calls) == (4, 4)


def test_preview_shows_the_exact_prompt_and_stores_no_result(project, judge):
    configure(project, GROUNDED, judge=judge, scope="trace")
    project.send(answer(1, "if a < b && {{input}}"))

    (shown,) = project.cli("preview", "m", "--json").json
    assert (shown["inputs"]["output"], shown["status"], judge.calls) == ("if a < b && {{input}}", None, 0)
    assert "-- ok |" in project.cli("preview", "m", "--run").out
    assert project.sql("SELECT count(*) FROM annotation_rows") == [(0,)]
    backfill(project)
    assert [request.body["messages"] for request in judge.requests] == [shown["prompt"]]  # the backfill paid nothing


def test_hallucination_needs_no_mapping_for_any_library_that_records_sources(project, judge):
    configure(project, GROUNDED, judge=judge, scope="trace")
    project.cli("import", *CAPTURES.glob("*/traces-*"), *CAPTURES.glob("*/logs-*"))
    backfill(project)

    with_sources = """SELECT trace_id FROM spans WHERE documents IS NOT NULL OR (kind = 'TOOL' AND output IS NOT NULL)
                      OR (list_contains(input_messages->>'$[*].role', 'tool') AND input IS NOT NULL)"""
    judged = project.sql(
        f"SELECT a.status, t.input, t.output FROM annotations a JOIN traces t USING (trace_id) "
        f"WHERE trace_id IN ({with_sources})"
    )
    assert len(judged) > 20
    assert [row for row in judged if row[0] != "ok" or row[1][0] in "[{" or row[2][0] in "[{"] == []


def test_redaction_that_was_just_configured_holds_for_the_judge(project, judge):
    configure(project, GROUNDED, judge=judge)
    project.send(answer(1, "Write to ada@example.com."))
    config = json.loads(Path("spanjudge.yaml").read_text())
    project.configure(json.dumps(config | {"redact": {"rules": ["email"], "before": "judge"}}))
    backfill(project)

    assert "Write to " in judge.requests[0].prompt
    assert "ada@" not in judge.requests[0].prompt


def test_a_judge_that_no_budget_can_reach_is_not_passed_off_as_free_or_capped(project):
    project.write(
        "checks.py",
        """
        from spanjudge import create_evaluator

        grounded = create_evaluator(lambda output: 1, kind="llm")
        """,
    )
    configure(project, {"python": "checks:grounded"})
    project.send(*answers(3))

    assert backfill(project, "--dry-run")["cost_usd"] is None
    assert "no allowance can stop" in project.cli("backfill", "m", "--max-usd", 0, code=2).err


def test_huge_traces_are_loaded_a_few_at_a_time_and_all_are_judged(project):
    async def sizes():
        async with running(project.store) as engine:
            parts = Pipeline(engine, *load_config(None).evaluators_of("m")).parts([f"{n:032x}" for n in (1, 2, 3)])
            return [len(units) async for _, units in parts]

    configure(project, scope="trace")
    children = (span(trace_id=n, parent_id=1) for n in (1, 2, 3) for _ in range(SPANS_AT_ONCE // 3))
    project.send(*answers(3), *children)

    assert asyncio.run(sizes()) == [1, 2]
    assert (backfill(project)["scored"], project.ledger()["scored"]) == (3, 3)


def test_a_backfill_whose_targets_all_fail_has_failed_and_says_how_many(project, judge):
    configure(project, GROUNDED, judge=judge)
    judge.respond = lambda _: "not JSON"
    project.send(*answers(2))

    ran = project.cli("backfill", "m", "--json", code=1)
    assert (ran.json[0]["scored"], ran.json[0]["failed"]) == (0, 2)
    assert ran.err.startswith("e last failed with")  # and no progress bar went into the pipe


@pytest.mark.parametrize("presses", [1, 2])
def test_ctrl_c_keeps_the_calls_under_way_unless_it_is_pressed_again(project, judge, presses):
    configure(project, GROUNDED, judge=judge, judge_options={"limits": {"concurrency": 2}})
    project.send(*answers(8))
    released = threading.Event()
    judge.script(None, None, None)
    judge.respond = lambda _: released.wait() and None
    with project.spawn("backfill", "m") as running:
        eventually(lambda: judge.calls == 5)
        assert "running already" in project.cli("backfill", "m", code=1).err
        os.killpg(running.pid, signal.SIGINT)
        assert "waiting for the calls under way" in running.stderr.readline()
        released.set() if presses == 1 else os.killpg(running.pid, signal.SIGINT)
        _, said = running.communicate()
    assert (running.returncode, "Traceback" in said, "resumes" in said) == (130, False, True)

    released.set()
    summary = backfill(project)
    assert (summary["already_done"], judge.calls) == ((5, 8) if presses == 1 else (3, 10))
    assert project.ledger()["scored"] == 8
