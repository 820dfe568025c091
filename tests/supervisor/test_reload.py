"""Edits of the config and of users' code under a running server."""

import asyncio
import json
import sqlite3
from contextlib import closing

import pytest

from spanjudge.errors import StorageUnavailable
from spanjudge.server.monitoring import Monitoring
from spanjudge.server.reload import Reloader
from tests.otlp import request, span
from tests.scheduler.configs import KEYWORD, configure
from tests.server import eventually


@pytest.mark.slow
def test_good_edits_are_picked_up_and_bad_ones_leave_the_old_running(project):
    (project.path / "evals").mkdir()
    project.write("evals/checks.py", "from evals.words import WORD\ndef check(output): return WORD")
    project.write("evals/words.py", "WORD = 'old'")
    configure(project, {"python": "evals.checks:check"})
    config, server = project.path / "spanjudge.yaml", project.serve()
    written = config.read_text()

    def label_of(trace_id):
        server.export(request(span(trace_id=trace_id, output="x")))
        found = eventually(lambda: project.sql("SELECT label FROM annotations WHERE trace_id = ?", f"{trace_id:032x}"))
        return found[0][0]

    for mistake, reason in [
        (lambda: configure(project, sampel=1), "sampel"),
        (lambda: config.write_text(""), "is empty"),
        (config.unlink, "No such file"),
        (lambda: (project.write("evals/words.py", "WORD = ("), config.write_text(written)), "SyntaxError"),
    ]:
        mistake()
        eventually(lambda: reason in server.log)  # noqa: B023
    assert ("reloaded" in server.log, "the old one still runs" in server.log) == (False, True)
    assert label_of(1) == "old"  # by a worker that has started since

    project.write("evals/words.py", "WORD = 'new'")
    eventually(lambda: "reloaded" in server.log)
    assert label_of(2) == "new"

    with closing(sqlite3.connect(project.path / ".spanjudge" / "scheduler.db", timeout=60)) as locked:
        locked.execute("BEGIN IMMEDIATE")
        project.configure(json.dumps(json.loads(written) | {"evaluators": {"e": KEYWORD}}))
        (project.path / ".spanjudge" / "monitors.json").write_text(
            '[{"name": "lost", "evaluator": {"use": "relevance"}}]'
        )
        eventually(lambda: "lost is left out" in server.log)  # the last thing said before it needs the lock
        server.export(request(span(trace_id=3, output="x")))
        assert [server.request("GET", path)[0] for path in ("/healthz", "/v1/monitors")] == [200, 200]
        assert "locked" not in server.log
    eventually(lambda: server.log.count("reloaded") == 2)
    assert label_of(4) == "false"


def test_a_change_that_cannot_be_recorded_starts_the_old_monitors_again(project, monkeypatch):
    def locked(_):
        raise StorageUnavailable("scheduler.db: database is locked")

    async def run():
        configure(project)
        reloader = Reloader(None)
        monitoring = Monitoring(project.store.folder, reloader.read())
        monitoring.start()
        before = monitoring.monitors
        configure(project, KEYWORD | {"keyword": "exchange"})
        monkeypatch.setattr(monitoring.state, "start", locked)
        try:
            with pytest.raises(StorageUnavailable):
                await monitoring.adopt(reloader.read())
            await monitoring.process.ready.wait()
            assert monitoring.monitors == before
        finally:
            await monitoring.stop()

    asyncio.run(run())
