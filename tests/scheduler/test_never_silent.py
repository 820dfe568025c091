"""A monitor never scores a target twice, and never does nothing without saying why."""

import asyncio

import pytest

from spanjudge.config import load_config
from spanjudge.scheduler.live_monitors import LiveMonitors
from spanjudge.scheduler.pipeline import running
from spanjudge.scheduler.saved import SavedMonitor
from spanjudge.server.unqueued import Unqueued
from tests.otlp import span
from tests.scheduler.configs import GROUNDED, KEYWORD, answers, configure


def test_two_schedulers_at_once_and_a_resend_leave_one_result_for_each_target(project, judge):
    configure(project, GROUNDED, judge=judge, sample=0.5)
    spans = answers(60)

    async def run():
        async with project.evaluation() as first, project.evaluation() as second:
            for _ in range(2):
                project.send(*spans)
                await asyncio.gather(first(), second())

    asyncio.run(run())

    ledger = project.ledger()
    assert (ledger["seen"], ledger["waiting"]) == (60, 0)
    assert 20 < ledger["scored"] < 40
    assert project.sql("SELECT count(*), count(DISTINCT trace_id) FROM annotations") == [(ledger["scored"],) * 2]
    assert project.cli("report", "m", "--json").json[0]["n"] == ledger["scored"]


@pytest.mark.parametrize("ends", ["before", "during"])
def test_the_look_for_unqueued_targets_does_not_repeat_work_that_has_just_ended(project, monkeypatch, ends):
    async def run():
        async with running(project.store) as engine:
            (evaluator,) = load_config(None).evaluators_of("m")
            engine.state.start([evaluator])
            live, reader = LiveMonitors(engine, [evaluator]), project.store.reader
            look, loop, table = Unqueued(reader, engine.state, evaluator), asyncio.get_running_loop(), reader.table

            async def evaluate():
                while await live.step():
                    await live.finish()

            def slow_query(sql, *values, **options):
                found = table(sql, *values, **options)
                if "stage0" in sql:
                    project.skew_s += 2
                    asyncio.run_coroutine_threadsafe(evaluate(), loop).result()
                return found

            project.send(span(status="ERROR"))
            await evaluate()  # which only queues it, as it is not yet quiet
            if ends == "before":
                project.skew_s += 2
                await evaluate()  # its row is still in the inbox
            else:
                monkeypatch.setattr(reader, "table", slow_query)
            for _ in range(2):
                await look.step()
                project.store.writer.catch_up()
                await evaluate()
            return live.evaluators[0].pipeline.counts

    configure(project, scope="trace", quiet="2s")
    assert asyncio.run(run()) == {"failed": 1}


def test_a_call_that_raised_is_a_failure_and_not_a_skip(project):
    configure(project)
    project.send(span(status="ERROR"), span(), span(status="ERROR", output="half a refund"))

    (run,) = project.cli("backfill", "m", "--json").json

    assert (run["failed"], run["skipped"], run["scored"]) == (1, 1, 1)


def test_a_dead_evaluation_process_shows_as_waiting_and_lag(project):
    configure(project)
    project.monitor()
    project.skew_s = -600
    project.send(span(trace_id=1, output="a refund"))

    ledger = project.ledger()

    assert (ledger["seen"], ledger["waiting"]) == (1, 1)
    assert ledger["lag_s"] >= 600
    assert project.cli("why", f"{1:032x}", "--json").json[0]["stage"] == "waiting"


def test_a_filter_that_matches_nothing_is_named_as_the_cause(project):
    configure(project, where="model = 'misspelt'")
    project.monitor()
    project.send(span(output="a refund"))
    project.monitor()

    assert "the filter has matched nothing" in project.cli("status").out


@pytest.mark.parametrize(
    "where", ["start_time > NOW() - INTERVAL 1 HOUR", "date(start_time) = today()", "end_time < current_timestamp"]
)
def test_a_filter_that_reads_the_clock_is_for_a_backfill_and_not_for_a_monitor(project, where):
    configure(project, where=where)
    assert "--since" in project.cli("status", code=2).err
    with pytest.raises(ValueError, match="--since"):
        SavedMonitor(name="m", evaluator=KEYWORD, where=where)

    configure(project, where="output <> 'now()' AND start_time < received_at + INTERVAL 1 HOUR")
    project.cli("backfill", "m", "--where", where)
