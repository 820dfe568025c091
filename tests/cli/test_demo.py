import os
import re
import signal
import socket
import urllib.request
from contextlib import contextmanager, suppress

import psutil

from spanjudge.store import Store
from tests.otlp import span
from tests.server import eventually, is_gone


@contextmanager
def demo(project, *arguments):
    with project.spawn("demo", *arguments) as process:
        try:
            yield process
        finally:
            if process.poll() is None:
                with suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)


def run_once(project, *arguments):
    with demo(project, "--once", *arguments) as process:
        out, err = process.communicate()
    assert process.returncode == 0, err
    return out


def test_it_scores_every_scope_whatever_the_shell_and_folder_hold_and_can_run_again(project, monkeypatch):
    project.configure("not: [a config")
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        for name in ("OTEL_EXPORTER_OTLP_ENDPOINT", "http_proxy"):
            monkeypatch.setenv(name, f"http://127.0.0.1:{closed.getsockname()[1]}")
        monkeypatch.setenv("OTEL_SDK_DISABLED", "true")
        monkeypatch.setenv("OTEL_TRACES_SAMPLER", "always_off")
        out = run_once(project, "--data", "kept")

    assert "release is '" in out.partition("spanjudge explain answers")[2]
    store = Store(project.path / "kept")
    (traces,) = store.rows("SELECT count(*) AS n, count(*) FILTER (status = 'ERROR') AS failed FROM traces")
    assert 0 < traces["failed"] < 200 < traces["n"]
    assert f"{traces['n']} traces" in out
    assert {tuple(row.values()) for row in store.rows("SELECT DISTINCT scope, status, annotator FROM annotations")} == {
        (scope, "ok", "code") for scope in ("span", "document", "trace", "session")
    }
    for name in ("grounded", "valid_tool_call", "no_loops"):
        old, new = map(float, re.search(rf"^{name} +\w+ +\d+ +(\S+) +(\S+)", out, re.MULTILINE).groups())
        assert old > new + 0.1
        assert f"Flagged by {name}" in out
    ledgers = project.cli("status", "--data", "kept", "--config", "kept/demo.yaml", "--json").json
    assert [ledger["waiting"] for ledger in ledgers] == [0] * 5

    monkeypatch.setenv("SPANJUDGE_DATA", "kept")
    monkeypatch.setenv("SPANJUDGE_TOKEN", "0123456789abcdef" * 4)
    assert f"{2 * traces['n']} traces" in run_once(project)


def test_it_serves_until_ctrl_c_and_leaves_nothing_behind(project, monkeypatch):
    monkeypatch.setenv("TMPDIR", str(project.path))
    with demo(project, "--http", "127.0.0.1:0", "--grpc", "127.0.0.1:0") as process:
        url = next(found[1] for line in process.stdout if (found := re.search(r"The UI is at (\S+)\. ", line)))
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(f"{url}/healthz") as reply:
            assert reply.status == 200
        (folder,) = project.path.glob("spanjudge-demo-*")
        store = Store(folder)
        eventually(lambda: store.rows("FROM traces WHERE start_time > now() - INTERVAL 5 MINUTE"))
        children = psutil.Process(process.pid).children(recursive=True)

        process.send_signal(signal.SIGINT)
        _, err = process.communicate()

    assert process.returncode == 0, err
    assert "Traceback" not in err
    eventually(lambda: all(map(is_gone, children)))
    assert not folder.exists()
    assert not (project.path / ".spanjudge").exists()


def test_it_refuses_a_folder_that_holds_the_users_own_traces(project):
    project.send(span())

    assert "your own traces" in project.cli("demo", "--once", "--data", ".spanjudge", code=2).err
    assert project.sql("SELECT count(*) FROM spans") == [(1,)]
