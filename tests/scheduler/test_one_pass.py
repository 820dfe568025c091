"""Evaluators share the reading of rows, and nothing else."""

import asyncio
import json

import pytest

from spanjudge.config import load_config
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
