"""When live work is put off, and when it is taken up again."""

import asyncio

import pytest

from spanjudge.config import load_config
from spanjudge.scheduler.live import HOLD_S, LiveEvaluator
from spanjudge.scheduler.pipeline import Pipeline, running
from tests.otlp import log_record, span
from tests.scheduler.configs import GROUNDED, answer, answers, configure


def with_lane(project, story):
    """Run `story(step)` on one live evaluator, which keeps its memory between steps."""

    async def run():
        async with running(project.store) as engine:
            live = LiveEvaluator(Pipeline(engine, *load_config(None).evaluators_of("m")))

            async def step(after_s=0):
                project.skew_s += after_s
                project.store.writer.catch_up()
                await live.step()
                await live.finish()

            await story(step)

    project.monitor()
    asyncio.run(run())


def let_a_day_pass(project):
    project.skew_s += 86_400
    project.send(span(kind="CHAIN"))
    project.monitor()


def test_a_session_that_is_never_quiet_is_judged_once_per_max_wait_and_not_at_every_turn(project, judge):
    configure(project, GROUNDED, judge=judge, scope="session", quiet="60s", max_wait="200s")
    project.monitor()
    for turn in range(1, 16):
        project.send(answer(turn, session_id="chat"))
        project.monitor(after_s=30)
    assert judge.calls == 2

    project.monitor(after_s=60)
    assert "Question 15?" in judge.requests[-1].prompt
    assert project.sql("SELECT metadata->>'partial' FROM annotations") == [(None,)]


def test_quiet_lets_a_span_wait_for_sources_from_another_service(project, judge):
    configure(project, GROUNDED, judge=judge, where="kind = 'AGENT'", quiet="5s")
    project.monitor()
    project.send(answer(1))
    project.monitor()
    project.send(span(kind="TOOL", trace_id=1, parent_id=1, output="A second source."))
    project.monitor(after_s=6)

    (asked,) = judge.requests
    assert "A second source." in asked.prompt


def test_a_span_with_no_session_id_finds_its_session_however_late(project, judge):
    configure(project, GROUNDED, judge=judge, scope="session", quiet=0)
    project.monitor()
    project.send(answer(1, session_id="chat"))
    project.monitor()
    let_a_day_pass(project)
    project.send(span(kind="TOOL", trace_id=1, parent_id=1, output="WRONG"))
    project.monitor()

    assert ["WRONG" in request.prompt for request in judge.requests] == [False, True]


def test_a_log_record_finds_its_span_however_late(project):
    configure(project, where="kind = 'LLM'")
    project.monitor()
    project.send(span(kind=None, trace_id=1, span_id=1, attributes={"gen_ai.operation.name": "chat"}))
    let_a_day_pass(project)
    project.send_logs(log_record("gen_ai.choice", {"message": {"content": "a refund"}}, trace_id=1, span_id=1))
    project.monitor()

    assert project.sql("SELECT status, label FROM annotations") == [("ok", "true")]


def test_a_target_that_needs_no_judge_does_not_end_a_hold(project, judge):
    async def story(step):
        project.send(*answers(2))
        await step()
        project.skew_s -= 1  # so that it is first in the queue
        project.send(span(output="no sources"))
        await step(HOLD_S + 2)

    configure(project, GROUNDED, judge=judge, budget={"calls_per_day": 0})
    with_lane(project, story)

    ledger = project.ledger()
    assert (ledger["skipped"], ledger["waiting"]) == (1, 2)
    assert "budget" in ledger["last_error"]


def test_a_hold_ends_when_nothing_is_left_to_wait(project, judge):
    async def story(step):
        project.send(answer(1))
        await step()
        await asyncio.to_thread(project.cli, "delete", "--where", "kind = 'AGENT'", "--yes")
        await step(HOLD_S)

    configure(project, GROUNDED, judge=judge, budget={"calls_per_day": 0})
    with_lane(project, story)

    assert project.ledger()["last_error"] is None


@pytest.mark.parametrize("where", ["CAST(output AS INTEGER) > 1", "output::DOUBLE * 1e308 * 1e308 > 1"])
def test_a_value_that_the_filter_cannot_read_stalls_nothing(project, where):
    configure(project, where=where)
    project.monitor()
    project.send(span(output="many"), span(output="2"))
    project.monitor()

    assert (project.ledger()["scored"], project.ledger()["filtered_out"]) == (1, 1)
