"""Backfills on Ray. The tests share one cluster, and the last of them takes a node from it."""

import ipaddress
import json
import os
import shutil
import socket
import subprocess
import sys
import time
from contextlib import suppress
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path

import psutil
import pytest

from spanjudge.store import Store
from tests.otlp import span
from tests.scheduler.configs import CALL_USD, answer, configure, own_judge

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not find_spec("ray") and not os.environ.get("CI"), reason="pip install ray"),
    pytest.mark.xdist_group("ray"),
]

ROWS = "SELECT * EXCLUDE (seq, received_at) FROM annotation_rows ORDER BY name, target_seq"

# Each process notes where it runs. While the file `hold` exists, it waits in the middle of a batch.
CHECKS = """
    import json, os, signal, sys, time
    from pathlib import Path
    from rules.length import measure

    NOTES = Path({notes!r})

    def check(output):
        print("noise")
        if output.startswith("hold"):
            note = dict(node=os.environ.get("RAY_RAYLET_PID"), paths=[__file__, os.getcwd(), *sys.path])
            (NOTES / f"draft{{os.getpid()}}").write_text(json.dumps(note))
            (NOTES / f"draft{{os.getpid()}}").replace(NOTES / f"{{os.getpid()}}.json")
            while (NOTES / "hold").exists():
                time.sleep(0.02)
        if output == "raises": raise ValueError("no good")
        if output == "dies": os._exit(9)
        return measure(output)
"""


@dataclass
class Cluster:
    process: subprocess.Popen
    address: str
    env: dict
    second: str  # the process id of that node's raylet

    def kill_second_node(self):
        print(file=self.process.stdin, flush=True)


@pytest.fixture(scope="module")
def running_cluster(tmp_path_factory):
    script = Path(__file__).with_name("ray_cluster.py")
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, script], cwd=tmp_path_factory.mktemp("nodes"), **pipes) as process:
        yield Cluster(process, **json.loads(process.stdout.readline()))
        started = psutil.Process(process.pid).children(recursive=True)
    assert_all_end(started)


@pytest.fixture
def cluster(running_cluster, monkeypatch):
    for name, value in running_cluster.env.items():
        monkeypatch.setenv(name, value)
    return running_cluster


class Run:
    """A backfill on Ray, held in the middle of a batch, to compare with a local run on a copy of the data."""

    def __init__(self, project, notes):
        self.project, self.notes, self.process = project, notes, None
        (project.path / "rules").mkdir()
        project.write("rules/__init__.py", "")
        project.write("rules/unit.txt", "10")
        project.write(
            "rules/length.py",
            """
            from pathlib import Path
            def measure(text): return len(text) / int(Path(__file__).with_name("unit.txt").read_text())
            """,
        )
        project.write("checks.py", CHECKS.format(notes=str(notes)))
        configure(project, {"python": "checks:check"})

    def start(self, address, *more_outputs, workers=2):
        """Returns each worker's note by its process id, once they all wait."""
        outputs = [*("x" * size for size in range(1, 21)), *(f"hold {n}" for n in range(4)), *more_outputs, "last"]
        self.project.send(*(span(output=output) for output in outputs))
        shutil.copytree(self.project.path / ".spanjudge", self.project.path / "copy")
        (self.notes / "hold").touch()
        self.process = self.project.spawn("backfill", "m", "--ray", address, "--json")
        while len(found := list(self.notes.glob("*.json"))) < workers:
            assert self.process.poll() is None, self.process.communicate()
            time.sleep(0.05)
        return {int(path.stem): json.loads(path.read_text()) for path in found}

    def finish(self):
        """Checks the rows against a local run's, and returns the summary."""
        (self.notes / "hold").unlink()
        summary = finished(self.process)
        assert summary == self.project.cli("backfill", "m", "--data", "copy", "--json").json
        assert self.project.store.reader.rows(ROWS) == Store("copy").reader.rows(ROWS)
        return summary[0]


@pytest.fixture
def run(project, tmp_path_factory):
    yield (run := Run(project, tmp_path_factory.mktemp("notes")))
    if run.process and run.process.returncode is None:
        run.process.terminate()
        run.process.communicate()


def finished(process):
    out, err = process.communicate()
    assert process.returncode == 0, err
    return json.loads(out)


def assert_all_end(processes):
    def runs(process):
        with suppress(psutil.NoSuchProcess):
            return process.status() != psutil.STATUS_ZOMBIE

    deadline = time.monotonic() + 20
    while left := list(filter(runs, processes)):
        assert time.monotonic() < deadline, left
        time.sleep(0.05)


def test_a_node_sees_the_very_record_that_a_local_worker_sees(cluster, project):
    project.write("checks.py", "def check(**record): return {'score': 1, 'explanation': repr(record)}")
    configure(project, {"python": "checks:check"}, scope="session")
    values = [2**63 - 1, 1, 1.0, True, "1", [1, "a"], {"inner": None}, {}]
    huge = {"llm.input_messages.0.message.tool_calls.0.tool_call.function.arguments": json.dumps({"id": 10**30})}
    project.send(*(span(session_id=f"s{n}", attributes={"v": value} | huge) for n, value in enumerate(values)))
    shutil.copytree(project.path / ".spanjudge", project.path / "copy")

    (summary,) = finished(project.spawn("backfill", "m", "--ray", cluster.address, "--json"))
    project.cli("backfill", "m", "--data", "copy")

    assert summary["scored"] == len(values)
    assert project.store.reader.rows(ROWS) == Store("copy").reader.rows(ROWS)


def test_a_local_run_is_resumed_and_a_judge_that_a_node_calls_is_metered(cluster, project, judge):
    own_judge(project, judge, "def check(input, output): return coherent.evaluate(input=input, output=output)")
    evaluators = {
        "judged": {"use": "hallucination"},
        "matched": {"use": "matches_regex", "pattern": "30"},
        "own": {"python": "checks:check"},
    }
    judges = {"default": {"model": "test-judge", "base_url": judge.url}}
    monitors = {"m": {"evaluators": list(evaluators)}}
    project.configure(json.dumps({"evaluators": evaluators, "judges": judges, "monitors": monitors}))
    spans = [answer(n, f"Answer {n}: 30 days.") for n in range(1, 6)]
    project.send(*spans[:2])
    project.cli("backfill", "m")
    project.send(*spans[2:])

    summary = finished(project.spawn("backfill", "m", "--ray", cluster.address, "--json"))

    assert [(evaluator["scored"], evaluator["already_done"]) for evaluator in summary] == [(3, 2)] * 3
    assert summary[2]["cost_usd"] == pytest.approx(3 * CALL_USD)
    assert judge.calls == 10


def test_a_library_that_the_nodes_lack_stops_the_run_and_blames_no_record(cluster, project, tmp_path_factory):
    (only_here := tmp_path_factory.mktemp("site-packages", numbered=False)).joinpath("rare_library.py").touch()
    code = f"""
        import os, sys
        if "RAY_RAYLET_PID" not in os.environ: sys.path.append({str(only_here)!r})
        import rare_library
        def check(output): return 1
    """
    project.write("checks.py", code)
    configure(project, {"python": "checks:check"})
    project.send(span(output="a"))

    process = project.spawn("backfill", "m", "--ray", cluster.address)
    _, err = process.communicate()

    assert process.returncode == 1
    assert "No module named 'rare_library'" in err
    assert "Traceback" not in err
    assert project.sql("FROM annotations") == []


def test_an_address_where_nothing_listens_is_named(project):
    configure(project)
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{unused.getsockname()[1]}"
        process = project.spawn("backfill", "m", "--ray", address)
        _, err = process.communicate()

    assert process.returncode == 1
    assert f"cannot use the Ray cluster at '{address}'" in err
    assert "refused" in err


@pytest.mark.parametrize("address", ["", "Local", "local://", "127.0.0.1"])
def test_what_is_no_address_is_refused(project, address):
    configure(project)

    assert "HOST:PORT" in project.cli("backfill", "m", "--ray", address, code=2).err


def test_a_ray_whose_cloud_detection_cannot_be_turned_off_is_not_started(project, monkeypatch, tmp_path_factory):
    (private := tmp_path_factory.mktemp("libraries") / "ray" / "_private").mkdir(parents=True)
    (private.parent / "__init__.py").write_text("def init(*_, **__): open('started', 'w')\ndef shutdown(): pass")
    (private / "ray_constants.py").write_text("ENABLE_RAY_CLUSTER = True")
    (private / "node.py").write_text("class Node: pass")
    monkeypatch.setenv("PYTHONPATH", str(private.parents[1]))
    configure(project)

    process = project.spawn("backfill", "m", "--ray", "local")
    _, err = process.communicate()

    assert process.returncode == 1
    assert "cloud metadata" in err
    assert "start_api_server" in err
    assert "Traceback" not in err
    assert not (project.path / "started").exists()


def test_two_nodes_give_the_rows_of_a_local_run_from_shipped_code_though_one_is_lost(cluster, run, project):
    workers = run.start(cluster.address, "raises", "dies")
    assert len({note["node"] for note in workers.values()}) == 2
    assert not [path for note in workers.values() for path in note["paths"] if Path(path).is_relative_to(project.path)]
    (on_head,) = [psutil.Process(pid) for pid, note in workers.items() if note["node"] != cluster.second]
    (on_second,) = [psutil.Process(pid) for pid in workers if pid != on_head.pid]
    on_head.kill()
    cluster.kill_second_node()
    assert_all_end([on_head, on_second])

    summary = run.finish()

    assert (summary["scored"], summary["failed"]) == (25, 2)


def test_a_local_cluster_stays_on_loopback_and_leaves_no_process(run):
    pid, *_ = run.start("local", workers=1)
    started = psutil.Process(run.process.pid).children(recursive=True)
    sockets, commands = [], []
    for process in started:
        with suppress(psutil.NoSuchProcess):
            sockets += process.net_connections()
            commands += process.cmdline()
    psutil.Process(pid).parent().kill()  # Ray's own worker

    assert run.finish()["failed"] == 0
    addresses = {
        ipaddress.ip_address(end.ip.removeprefix("::ffff:")) for s in sockets for end in (s.laddr, s.raddr) if end
    }
    assert addresses
    assert all(address.is_loopback for address in addresses), addresses
    assert not [part for part in commands if part.endswith("dashboard.py")]  # which asks cloud metadata services
    assert_all_end(started)
