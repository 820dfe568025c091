"""Evaluators and judges that misbehave cost their own records at most."""

import pytest

from tests.judge_server import error
from tests.otlp import request, span
from tests.scheduler.configs import GROUNDED, answers, configure
from tests.server import eventually, is_gone

pytestmark = pytest.mark.slow

RESULTS = "SELECT s.output, a.status, a.explanation FROM annotations a JOIN spans s USING (span_id)"


def test_an_evaluator_that_eats_memory_is_stopped_at_the_limit(project):
    code = """
        import time
        def check(output):
            kept = []
            while output == "grows" and len(kept) < 200:
                kept.append(b"x" * 10_000_000)
                time.sleep(0.01)
            if output == "gulps":
                kept.append(bytes(8 << 30))  # zeroes, which take no real memory should the limit fail
            return True
    """
    project.write("checks.py", code)
    configure(project, {"python": "checks:check"})
    server = project.serve(env={"SPANJUDGE_WORKER_MEMORY_MIB": "300"})
    server.export(request(*(span(output=output) for output in ("before", "grows", "gulps", "after"))))
    eventually(lambda: len(project.sql(RESULTS)) == 4)
    results = {output: result for output, *result in project.sql(RESULTS)}

    assert [results[output][0] for output in ("before", "grows", "gulps", "after")] == ["ok", "error", "error", "ok"]
    assert "more than 300 MiB" in results["grows"][1]
    assert "MemoryError" in results["gulps"][1]


def test_workers_that_are_killed_as_they_start_or_once_at_work_cost_no_record(project):
    code = """
        import os, pathlib
        with open("starts", "a") as starts:
            starts.write(".")
        if pathlib.Path("starts").stat().st_size in (2, 3, 4):  # the first only reads the evaluator's version
            os.kill(os.getpid(), 9)
        def check(output):
            if not pathlib.Path("killed").exists():
                pathlib.Path("killed").touch()
                os.kill(os.getpid(), 9)
            return True
    """
    project.write("checks.py", code)
    configure(project, {"python": "checks:check"})
    project.send(span(output="only"))
    project.cli("backfill", "m")

    assert project.sql(RESULTS) == [("only", "ok", None)]


def test_a_worker_that_is_killed_while_idle_is_replaced(project):
    project.write("checks.py", "import os\ndef check(output): return os.getpid()")
    configure(project, {"python": "checks:check"})
    server = project.serve()
    server.export(request(span(output="before")))
    ((pid,),) = eventually(lambda: project.sql("SELECT score::INT FROM annotations"))
    (worker,) = [child for child in server.children() if child.pid == pid]
    worker.kill()
    eventually(lambda: is_gone(worker))
    server.export(request(span(output="after")))

    eventually(lambda: sorted(project.sql(RESULTS)) == [("after", "ok", None), ("before", "ok", None)], timeout_s=30)


def test_after_a_judge_was_down_for_minutes_every_target_is_scored_once(project, judge):
    configure(project, GROUNDED, judge=judge)
    project.monitor()
    judge.respond = error(503, retry_after=0.001)
    for step in range(4):
        project.send(*answers(2, first=1 + 2 * step))
        project.monitor(after_s=120)
    down = project.ledger()
    assert (down["scored"], down["failed"] + down["waiting"]) == (0, 8)
    assert down["last_error"]

    judge.respond, before = None, judge.calls
    project.monitor(after_s=900)
    assert (project.ledger()["scored"], judge.calls - before) == (8, 8)
