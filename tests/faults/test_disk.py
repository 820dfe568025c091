"""Writes that fail: nothing is acknowledged that was not stored, and nothing acknowledged is lost."""

import os
import resource
import subprocess
from contextlib import suppress

import psutil
import pytest

from tests.otlp import request, span
from tests.scheduler.configs import configure
from tests.server import eventually

pytestmark = pytest.mark.slow

PROTOBUF = {"Content-Type": "application/x-protobuf"}
DISK_MIB = 24


@pytest.fixture
def small_disk(project):
    folder = project.path / ".spanjudge"
    folder.mkdir()
    if subprocess.run(["mount", "-t", "tmpfs", f"-osize={DISK_MIB}m", "tmpfs", folder], capture_output=True).returncode:
        pytest.skip("mounting a small disk needs root on Linux")
    yield folder
    project.close()
    subprocess.run(["umount", "--lazy", folder], check=True)


def body(number):
    return request(span(trace_id=number, span_id=1, output=f"refund {number} " + "words " * 40_000))


def send_until_refused(server, first):
    """Returns the number of the request that was refused."""
    number = first
    while (status := server.request("POST", "/v1/traces", body(number), PROTOBUF)[0]) == 200 and number < 1_000:
        number += 1
    assert status == 503
    return number


def assert_recovers(project, server, last):
    eventually(lambda: server.request("POST", "/v1/traces", body(last), PROTOBUF)[0] == 200)
    eventually(lambda: project.sql("SELECT count(*) FROM annotations WHERE score = 1") == [(last,)])
    assert project.sql("SELECT count(*), count(DISTINCT trace_id) FROM spans") == [(last, last)]
    assert "Traceback" not in server.log
    assert "dead letter" not in server.log


def test_a_full_disk_asks_for_a_retry_until_there_is_room(project, small_disk):
    configure(project)
    server = project.serve()
    with server.writer_stopped():
        server.export(body(1))
        with suppress(OSError), (small_disk / "other").open("wb", buffering=0) as other:
            while True:
                other.write(os.urandom(1 << 16))
    refused = send_until_refused(server, 2)
    eventually(lambda: "the writer will try again" in server.log)

    assert "disk is nearly full" in server.log
    (small_disk / "other").unlink()
    assert_recovers(project, server, refused)


def test_a_backlog_cannot_take_the_room_that_the_writer_needs_to_clear_it(project, small_disk):
    configure(project)
    server = project.serve()
    with server.writer_stopped():
        refused = send_until_refused(server, 1)

    assert refused > 5
    assert_recovers(project, server, refused)


def test_what_was_accepted_waits_through_any_number_of_failed_writes(project):
    configure(project)
    server = project.serve()
    front, unlimited = psutil.Process(server.process.pid), resource.RLIM_INFINITY
    server.writer().rlimit(resource.RLIMIT_FSIZE, (4_096, unlimited))
    server.export(body(1))
    eventually(lambda: server.log.count("the writer will try again") > 3)
    front.rlimit(resource.RLIMIT_FSIZE, (4_096, unlimited))

    assert send_until_refused(server, 2) == 2
    for process in (front, server.writer()):
        process.rlimit(resource.RLIMIT_FSIZE, (unlimited, unlimited))
    assert_recovers(project, server, 2)
