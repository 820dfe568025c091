"""How fast evaluators run with default settings: judges against mock_judge.py on loopback, and code in process."""

import json
import socket
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from urllib.request import urlopen

from spanjudge.evaluators import (
    LLM,
    ContainsKeyword,
    HallucinationEvaluator,
    Scored,
    bind_evaluator,
)


@contextmanager
def mock_judge(*, latency_s: float, rps: float, slots: int = 0, refuse: float = 0) -> Iterator[str]:
    """The address of a mock judge in a process of its own."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    script = Path(__file__).with_name("mock_judge.py")
    options = [f"--latency={latency_s}", f"--rps={rps}", f"--slots={slots}", f"--refuse={refuse}"]
    with subprocess.Popen([sys.executable, script, str(port), *options]) as process:
        try:
            while process.poll() is None:
                with socket.socket() as probe:
                    if probe.connect_ex(("127.0.0.1", port)) == 0:
                        break
                time.sleep(0.05)
            yield f"http://127.0.0.1:{port}/v1"
        finally:
            process.terminate()


def judge_rate(targets: int, *, latency_s: float, rps: float, slots: int = 0, refuse: float = 0) -> dict[str, float]:
    records = [{"input": f"Question {n}?", "reference": "A fact.", "output": "An answer."} for n in range(targets)]
    with mock_judge(latency_s=latency_s, rps=rps, slots=slots, refuse=refuse) as url:
        evaluator = HallucinationEvaluator(LLM(model="mock", base_url=url))
        evaluator.evaluate(records[0])  # Imports the client.
        started = time.perf_counter()
        outcomes = evaluator.evaluate_many(records)
        elapsed_s = time.perf_counter() - started
        with urlopen(f"{url}/stats") as response:
            stats = json.load(response)
    results = sum(isinstance(outcome, Scored) for outcome in outcomes)
    return {
        "results_per_s": results / elapsed_s,
        "share_answered_429": stats["limited"] / (stats["calls"] + stats["limited"]),
        "lost": targets - results,
    }


def rate_limited_judge(targets: int = 1_500) -> dict[str, float]:
    """A provider that takes half a second and allows 50 requests a second."""
    return judge_rate(targets, latency_s=0.5, rps=50)


def refusing_judge(targets: int = 1_500) -> dict[str, float]:
    """Providers that take half a second: one has room for 20 calls at once, and one refuses a tenth at random."""
    runs = {
        "20_slots": judge_rate(targets, latency_s=0.5, rps=0, slots=20),
        "random": judge_rate(targets, latency_s=0.5, rps=0, refuse=0.1),
    }
    return {f"{name}_{figure}": value for name, figures in runs.items() for figure, value in figures.items()}


def unlimited_judge(targets: int = 10_000) -> dict[str, float]:
    """A provider with no latency or limit, which leaves the client's own cost."""
    return judge_rate(targets, latency_s=0, rps=0)


def code_evaluator(records: int = 100_000) -> dict[str, float]:
    """A keyword check through `evaluate_many`, bound by a plain path and by a JSONPath filter."""
    turns = [("system", "Be brief."), ("user", "Hello"), ("assistant", "Hi"), ("user", "I want a refund")]
    messages = [{"role": role, "content": content} for role, content in turns]
    data = [{"reply": {"text": f"Refund {n} is on its way."}, "chat": {"messages": messages}} for n in range(records)]
    paths = {"plain_path": "reply.text", "jsonpath_filter": "$.chat.messages[?(@.role=='user')].content[-1]"}
    rates = {}
    for name, path in paths.items():
        evaluator = bind_evaluator(ContainsKeyword("refund"), {"output": path})
        started = time.perf_counter()
        outcomes = evaluator.evaluate_many(data)
        elapsed_s = time.perf_counter() - started
        rates[f"{name}_per_s"] = sum(isinstance(outcome, Scored) for outcome in outcomes) / elapsed_s
    return rates
