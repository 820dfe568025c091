"""MLflow, Phoenix and phoenix-evals on the same workload, each from a virtual environment of its own."""

import json
import os
import signal
import socket
import sqlite3
import subprocess
import tempfile
import time
from contextlib import closing, suppress
from pathlib import Path
from urllib.request import urlopen

from benchmarks import harness
from benchmarks.harness import Figures

_PHOENIX_EVALS = """
import time
from phoenix.evals import bind_evaluator, create_evaluator

@create_evaluator(name="mentions", kind="code")
def mentions(output: str) -> bool:
    return "refund" in output.lower()

bound = bind_evaluator(mentions, {"output": "reply.text"})
records = [{"reply": {"text": f"Refund {n} is on its way."}} for n in range(20_000)]
began = time.perf_counter()
for record in records:
    bound.evaluate(record)
print(len(records) / (time.perf_counter() - began))
"""


def mlflow(venv: Path, spans: int, seed: int) -> Figures:
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    command = [venv / "bin/mlflow", "server", "--host=127.0.0.1", f"--port={port}", "--workers=1"]
    offline = {"MLFLOW_DISABLE_TELEMETRY": "true", "MLFLOW_MODEL_CATALOG_URI": ""}
    env = os.environ | offline | {"PATH": f"{venv / 'bin'}{os.pathsep}{os.environ['PATH']}"}
    bodies = list(harness.bodies(spans, seed))

    def healthy() -> bool:
        assert server.poll() is None, "MLflow did not start"
        with suppress(OSError), urlopen(f"http://127.0.0.1:{port}/health"):
            return True
        return False

    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    with (
        tempfile.TemporaryDirectory() as folder,
        subprocess.Popen(
            [*command, "--backend-store-uri=sqlite:///m.db"], cwd=folder, env=env, start_new_session=True, **quiet
        ) as server,
    ):
        try:
            harness.wait_for(healthy, 0.2)
            time.sleep(20)  # its job workers are still starting
            began = time.perf_counter()
            harness.send_all(bodies, lambda: harness.over_http(port, **{"x-mlflow-experiment-id": "0"}), 1)
            with closing(sqlite3.connect(f"{folder}/m.db", timeout=30)) as database:
                harness.wait_for(lambda: database.execute("SELECT count(*) FROM spans").fetchone()[0] == spans)
            return {"spans_per_s": spans / (time.perf_counter() - began)}
        finally:
            os.killpg(server.pid, signal.SIGKILL)


def phoenix(venv: Path, spans: int, seed: int) -> Figures:
    python = venv / "bin/python"
    with tempfile.TemporaryDirectory() as folder:
        for number, body in enumerate(harness.bodies(spans, seed)):
            Path(folder, f"{number:06}.pb").write_bytes(body)
        figures = json.loads(subprocess.check_output([python, Path(__file__).with_name("phoenix_peer.py"), folder]))
    return figures | {"code_evaluations_per_s": float(subprocess.check_output([python, "-c", _PHOENIX_EVALS]))}
