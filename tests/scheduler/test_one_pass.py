"""Evaluators share the reading of rows, and nothing else."""

import asyncio
import json
import math

import pytest

from spanjudge.config import load_config
from spanjudge.evaluators import JSONParsable
from spanjudge.execution.pools import InProcessPool, outcomes
from spanjudge.scheduler import live_monitors
from spanjudge.scheduler.live_monitors import LiveMonitors
from spanjudge.scheduler.pipeline import running
from spanjudge.storage.reader import Reader
from tests.scheduler.configs import GROUNDED, KEYWORD, answer, answers, stall_after


def configure(project, evaluators, monitors, judge=None):
    judges = {"default": {"model": "test-judge", "base_url": judge.url}} if judge else {}
    project.configure(json.dumps({"judges": judges, "evaluators": evaluators, "monitors": monitors}))
    project.monitor()


@pytest.fixture
def reads_of_content(monkeypatch):
    """The queries that have read the spans' output."""
    found, table = [], Reader.table

    def noted(reader, sql, *values, **options):
        found.extend([sql] if "lacks_content" in sql else [])
        return table(reader, sql, *values, **options)

    monkeypatch.setattr(Reader, "table", noted)
    return found


def test_monitors_with_their_own_filters_and_inputs_load_a_trace_once(project, reads_of_content):
    evaluators = {name: KEYWORD | {"keyword": "2"} for name in "abc"}
    evaluators["b"] |= {"input_mapping": {"output": "input"}}
    monitors = {
        "all": {"scope": "trace", "evaluators": ["a", "b"]},
        "some": {"scope": "trace", "where": "output = 'only 2'", "evaluators": ["c"]},
    }
    configure(project, evaluators, monitors)
    project.send(answer(1, "only 2"), answer(2, "no"))
    project.monitor(after_s=11)
    scores = "SELECT name, list(score ORDER BY trace_id) FROM results GROUP BY 1 ORDER BY 1"
    assert (project.sql(scores), len(reads_of_content)) == ([("a", [1, 0]), ("b", [0, 1]), ("c", [1])], 1)

    project.send(answer(3, "no"))
    counts = project.cli("backfill", "all", "--json").json
    assert (project.sql(scores)[:2], len(reads_of_content)) == ([("a", [1, 0, 0]), ("b", [0, 1, 0])], 2), counts


def test_a_judge_that_hangs_does_not_hold_up_the_check_that_shares_its_load(project, judge):
    async def run():
        async with running(project.store) as engine:
            live = LiveMonitors(engine, load_config(None).evaluators_of("m"))
            hanging, check = live.evaluators
            for first in (1, 4):
                project.send(*answers(3, first))
                await live.step()
                await check.finish()
            await hanging.finish(0)

    configure(
        project, {"j": GROUNDED, "k": KEYWORD}, {"m": {"scope": "trace", "quiet": 0, "evaluators": ["j", "k"]}}, judge
    )
    stall_after(judge, 0)
    asyncio.run(run())

    assert [(each["scored"], each["waiting"]) for each in project.ledger()["evaluators"]] == [(0, 6), (6, 0)]


def test_targets_with_the_same_input_share_a_check_and_keep_their_own_rows(project):
    regex = {"use": "matches_regex", "pattern": "^(a+)+$", "timeout": "300ms"}
    configure(project, {"k": KEYWORD, "r": regex}, {"m": {"scope": "trace", "evaluators": ["k", "r"]}})
    outputs = ["a", "refund", "a", "a" * 50 + "!", None, "a" * 50 + "!"]
    project.send(*(answer(n, output) for n, output in enumerate(outputs, 1)), answer(7, "a", parent_id=9))
    project.cli("backfill", "m")

    rows = """SELECT list(coalesce(label, status) ORDER BY trace_id),
                     list(right(trace_id, 1)) FILTER ((metadata->>'partial') = 'true')
              FROM annotations GROUP BY name ORDER BY name"""
    assert project.sql(rows) == [
        (["false", "true", "false", "false", "skipped", "false", "false"], ["7"]),
        (["true", "false", "true", "error", "skipped", "error", "true"], ["7"]),
    ]


def test_users_code_is_called_for_every_target_wherever_it_is_bound(project):
    project.write(
        "mine.py",
        """
        import itertools
        from spanjudge import bind_evaluator, create_evaluator

        with open("imports", "a") as file:
            file.write("x")
        calls = itertools.count(1)

        def here(output):
            return next(calls)

        there = bind_evaluator(create_evaluator(here), {"output": lambda record: record["output"]})
        """,
    )
    evaluators = {name: {"python": f"mine:{name}"} for name in ("here", "there")}
    project.configure(json.dumps({"evaluators": evaluators, "monitors": {"m": {"evaluators": list(evaluators)}}}))
    project.send(answer(1, "same"), answer(2, None), answer(3, "same"))
    project.cli("backfill", "m")

    assert (project.path / "imports").read_text() == "xxx"  # once to inspect both, and once in each one's worker
    scores = "SELECT list(score ORDER BY trace_id) FROM annotations GROUP BY name"
    assert project.sql(scores) == [([1, None, 2],)] * 2
    digests = "SELECT DISTINCT digest FROM annotation_rows WHERE name = 'here' AND status = 'ok'"
    assert project.sql(digests) == [(7017155580954674227,)]  # as a worker made it, so stored results stay current
    assert [each["already_done"] for each in project.cli("backfill", "m", "--json").json] == [3, 3]


def test_records_from_a_file_are_not_taken_for_the_same_by_their_digests():
    found = asyncio.run(outcomes(InProcessPool(JSONParsable(), None), [{"output": [None]}, {"output": [math.nan]}]))
    assert [each.result.score for each in found] == [1, 0]


@pytest.mark.slow
def test_behind_a_backlog_a_quick_check_stays_in_step_with_a_slower_one(project, reads_of_content, monkeypatch):
    async def run():
        async with running(project.store) as engine:
            live = LiveMonitors(engine, load_config(None).evaluators_of("m"))
            while await live.step():
                await live.evaluators[0].finish()

    monkeypatch.setattr(live_monitors, "WAIT_FOR_OTHERS_S", 60)
    monitor = {"scope": "session", "quiet": 0, "evaluators": ["k", "r"]}
    configure(project, {"k": KEYWORD, "r": {"use": "matches_regex", "pattern": "a"}}, {"m": monitor})
    project.send(*(answer(n, session_id=f"s{n}") for n in range(1, 1_025)))
    asyncio.run(run())

    assert (project.sql("SELECT count(score) FROM results"), len(reads_of_content)) == ([(2_048,)], 4)
