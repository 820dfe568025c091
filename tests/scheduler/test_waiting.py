"""When live work is put off, and when it is taken up again."""

import asyncio
import json
import sqlite3
from contextlib import closing

import pytest

from spanjudge.config import load_config
from spanjudge.scheduler.live import HOLD_S
from spanjudge.scheduler.live_monitors import LiveMonitors
from spanjudge.scheduler.pipeline import running
from spanjudge.scheduler.state import State, queue
from tests.judge_server import error
from tests.otlp import log_record, span
from tests.scheduler.configs import GROUNDED, answer, answers, configure


def with_evaluator(project, story):
    """Run `story(step)` on one live evaluator, which keeps its memory between steps."""

    async def run():
        async with running(project.store) as engine:
            live = LiveMonitors(engine, load_config(None).evaluators_of("m"))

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
    with_evaluator(project, story)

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
    with_evaluator(project, story)

    assert project.ledger()["last_error"] is None


@pytest.mark.parametrize("where", ["CAST(output AS INTEGER) > 1", "output::DOUBLE * 1e308 * 1e308 > 1"])
def test_a_value_that_the_filter_cannot_read_stalls_nothing(project, where):
    configure(project, where=where)
    project.monitor()
    project.send(span(output="many"), span(output="2"))
    project.monitor()

    assert (project.ledger()["scored"], project.ledger()["filtered_out"]) == (1, 1)


@pytest.mark.parametrize("restart", [True, False])
def test_jobs_that_were_queued_while_the_clock_was_a_day_ahead_are_not_due_tomorrow(project, restart):
    async def story(step):
        project.skew_s += 86_400
        project.send(*answers(3), span(trace_id=99, parent_id=1, output="x"))
        await step()
        await step(8)
        project.skew_s -= 86_400
        if not restart:
            await step()
            await step(11)

    configure(project, scope="trace")
    with_evaluator(project, story)
    if restart:
        project.monitor()
        project.monitor(after_s=11)
    project.store.writer.catch_up()
    assert project.sql("SELECT count(*) FROM annotations") == [(3,)]
    project.monitor(after_s=900)
    assert project.ledger()["scored"] == 4


def test_spans_that_nobody_reads_show_as_lag_after_the_clock_was_ahead(project):
    configure(project)
    project.skew_s = 86_400
    project.send(span())
    project.skew_s = -600
    project.monitor()
    project.send(span())

    assert project.ledger()["lag_s"] >= 600


def test_a_full_queue_stops_growing_and_loses_nothing(project, judge, monkeypatch):
    monkeypatch.setattr(queue, "MAX_DUE_JOBS", 3)
    configure(project, GROUNDED, judge=judge)
    judge.respond = error(401)
    project.monitor()
    for first in (10, 20, 30):
        project.send(*answers(3, first))
        project.monitor()
    assert State(project.store.folder).queue(*load_config(None).evaluators_of("m")).size() == 3
    assert project.ledger()["waiting"] == 9

    judge.respond = None
    project.monitor()
    assert project.ledger()["scored"] == 9


def test_jobs_that_format_1_left_keep_their_state_and_are_finished(project):
    configure(project, scope="trace")
    project.send(*answers(3), span(trace_id=4, parent_id=1, output="x"))
    (evaluator,), seq = load_config(None).evaluators_of("m"), project.store.folder.inbox.progress().last_seq
    at_s, own = seq / 1e6, evaluator.queue_id
    with closing(sqlite3.connect(project.store.folder.path / "scheduler.db")) as db, db:
        db.executescript("""
            CREATE TABLE cursors (queue TEXT PRIMARY KEY, seq INTEGER);
            CREATE TABLE jobs (queue TEXT, key, last_seq INTEGER, last_s REAL, since_s REAL, attempts INTEGER,
                               due_s REAL, PRIMARY KEY (queue, key)) WITHOUT ROWID;
            CREATE TABLE notes (topic TEXT, subject TEXT, value TEXT, PRIMARY KEY (topic, subject));
        """)
        db.execute("INSERT INTO cursors VALUES (?, ?)", (own, seq))
        owner = json.dumps([evaluator.coverage_id, "trace", 10, 900])
        db.execute("INSERT INTO notes VALUES ('queued_for', ?, ?)", (own, owner))
        for n, (attempts, wait_s) in enumerate([(0, 10), (0, float("inf")), (2, 25), (0, 900)], start=1):
            row = (own, f"{n:032x}", seq, at_s, at_s, attempts, at_s + wait_s)
            db.execute("INSERT INTO jobs VALUES (?, ?, ?, ?, ?, ?, ?)", row)

    jobs = map(State(project.store.folder).queue(evaluator).job, (f"{n:032x}" for n in range(1, 5)))
    assert [(job.reason, round(job.queued_s - at_s)) for job in jobs] == [
        ("quiet", 10),
        ("quiet", 0),
        ("retry", 10),
        ("root", 900),
    ]
    project.monitor(after_s=901)
    assert project.sql("SELECT count(*) FROM annotations") == [(4,)]
