"""Processes that are told to stop, are killed, or stand still."""

import itertools
import os
import signal
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from http.client import HTTPException
from types import SimpleNamespace

import pytest

from spanjudge.collector.checking import check
from spanjudge.privacy.orders import ErasureOrder, request_erasure
from spanjudge.server.health import Health
from tests.otlp import request, span
from tests.scheduler.configs import answers, configure
from tests.server import eventually, is_gone

pytestmark = pytest.mark.slow

# It heeds no signal and holds the GIL, so nothing inside its process can end it.
HANGS = """
    import ctypes, pathlib, signal
    def check(output):
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGALRM, signal.SIGTERM])
        pathlib.Path("hanging").touch()
        ctypes.PyDLL(None).sleep(100)
"""


@pytest.fixture
def hung(project):
    project.write("checks.py", HANGS)
    configure(project, {"python": "checks:check"})
    server = project.serve()
    server.export(request(span(kind="TOOL", output="x")))
    eventually((project.path / "hanging").exists)
    return server


def test_sigterm_under_load_keeps_what_was_acknowledged_and_leaves_no_process(project, hung):
    numbers, acknowledged = itertools.count(1, 50), []

    def send():
        with pytest.raises((OSError, HTTPException)):  # noqa: PT012
            for first in numbers:
                hung.export(request(*answers(50, first)))
                acknowledged.extend(range(first, first + 50))

    children = hung.children()
    with ThreadPoolExecutor(4) as pool, closing(hung.connect()) as slow:
        slow.request("POST", "/v1/traces", b"{", {"Content-Type": "application/json", "Content-Length": "2"})
        senders = [pool.submit(send) for _ in range(4)]
        eventually(lambda: len(acknowledged) >= 2_000)
        assert hung.stop() == 0
        assert slow.getresponse().status == 503
    eventually(lambda: all(map(is_gone, children)), timeout_s=10)

    assert [sender.result() for sender in senders] == [None] * 4
    assert project.store.folder.inbox.progress().waiting_bytes == 0
    stored = [int(trace_id, 16) for (trace_id,) in project.sql("SELECT trace_id FROM spans WHERE kind = 'AGENT'")]
    assert sorted(stored) == sorted(acknowledged)
    assert project.ledger()["waiting"] == len(acknowledged) + 1
    assert "Traceback" not in hung.log


@pytest.fixture
def sigio_discarded():
    """As on macOS. Children inherit it."""
    before = signal.signal(signal.SIGIO, signal.SIG_IGN)
    yield
    signal.signal(signal.SIGIO, before)


def test_a_hung_evaluator_does_not_outlive_a_killed_server(sigio_discarded, hung):
    children = hung.children()
    hung.process.kill()
    hung.process.wait()

    eventually(lambda: all(map(is_gone, children)), timeout_s=10)


def test_a_backlog_is_healthy_for_as_long_as_the_writer_gets_on_with_it_or_erases(project):
    inbox, now = project.store.folder.inbox, 0
    monitoring = SimpleNamespace(process=None, live={})
    health = Health(project.store.folder, None, monitoring, lambda: now)
    *written, _ = [inbox.put([check(request(span()), "spans", "protobuf").entry]) for _ in range(5)]
    for seq in written:
        now += 10
        inbox.discard(through=seq)
        health.look()
        assert health.problem() is None

    now += 13
    health.look()
    assert "stored none for 13 s" in health.problem()

    request_erasure(project.store.folder, ErasureOrder(["ab" * 16]))
    now += 600
    health.look()
    assert health.problem() is None

    monitoring.live = {"m": []}
    assert health.problem() == "the evaluation process is not running"


def test_health_fails_while_the_writer_stands_still_and_spans_are_taken_meanwhile(project):
    server = project.serve()
    with server.writer_stopped():
        server.export(request(span()))
        assert server.request("GET", "/healthz")[0] == 200
        eventually(lambda: server.request("GET", "/healthz")[0] == 503, timeout_s=25)
        assert b"the writer" in server.request("GET", "/healthz")[1]
        server.export(request(span()))
    eventually(lambda: server.request("GET", "/healthz")[0] == 200)

    assert project.sql("SELECT count(*) FROM spans") == [(2,)]


def test_a_file_in_the_current_folder_does_not_stand_in_for_a_library(project):
    (project.path / "pyarrow.py").write_text("raise SystemExit('not the library')")
    project.serve().export(request(span()))

    eventually(lambda: project.store.folder.tables["spans"].files())


def test_sigterm_to_the_whole_group_is_no_error(project):
    configure(project)
    server = project.serve()
    os.killpg(server.process.pid, signal.SIGTERM)

    assert server.process.wait(30) == 0
    assert "ERROR" not in server.log
