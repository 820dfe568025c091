"""How fast evaluators run with default settings: judges against mock_judge.py on loopback, and code in process.

python -m benchmarks.evaluators [--labelled DIR]

With a folder of labelled JSON Lines files it prints the keyless evaluators' accuracy on them instead.
"""

import argparse
import json
import socket
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path
from urllib.request import urlopen

from spanjudge.evaluators import (
    LLM,
    ContainsKeyword,
    Evaluator,
    HallucinationEvaluator,
    Scored,
    SemanticSimilarity,
    ToolArgumentsValid,
    WordOverlap,
    bind_evaluator,
)


@contextmanager
def mock_judge(*, latency_s: float, rps: float) -> Iterator[str]:
    """The address of a mock judge in a process of its own."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    script = Path(__file__).with_name("mock_judge.py")
    with subprocess.Popen([sys.executable, script, str(port), f"--latency={latency_s}", f"--rps={rps}"]) as process:
        try:
            while process.poll() is None:
                with socket.socket() as probe:
                    if probe.connect_ex(("127.0.0.1", port)) == 0:
                        break
                time.sleep(0.05)
            yield f"http://127.0.0.1:{port}/v1"
        finally:
            process.terminate()


def judge_rate(targets: int, *, latency_s: float, rps: float) -> dict[str, float]:
    records = [{"input": f"Question {n}?", "reference": "A fact.", "output": "An answer."} for n in range(targets)]
    with mock_judge(latency_s=latency_s, rps=rps) as url:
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


def keyless_accuracy(folder: Path) -> Iterator[tuple[str, str, int, int]]:
    """File, evaluator, rows judged rightly and all rows, with default options. A skipped or failed row is not right."""
    tools = {"tool_calls": "output", "available_tools": "tools"}
    cases: list[tuple[str, Evaluator, dict[str, str], dict[str, str]]] = [
        ("hallucination", WordOverlap(), {}, {"grounded": "factual", "ungrounded": "hallucinated"}),
        (
            "document_relevance",
            WordOverlap(),
            {"output": "input", "reference": "document"},
            {"grounded": "relevant", "ungrounded": "irrelevant"},
        ),
        (
            "correctness",
            WordOverlap(),
            {"output": "reference", "reference": "output"},
            {"grounded": "correct", "ungrounded": "incorrect"},
        ),
        ("tool_invocation", ToolArgumentsValid(), tools, {"true": "correct", "false": "incorrect"}),
    ]
    if find_spec("fastembed"):
        labels = {"similar": "similar", "dissimilar": "dissimilar"}
        cases.append(("semantic_similarity", SemanticSimilarity(), {"expected": "reference"}, labels))
    for file, evaluator, mapping, labels in cases:
        rows = [json.loads(line) for line in (folder / f"{file}.jsonl").read_bytes().splitlines()]
        outcomes = bind_evaluator(evaluator, mapping).evaluate_many(rows)
        right = sum(
            isinstance(outcome, Scored) and labels[outcome.result.label or ""] == row["expected_label"]
            for row, outcome in zip(rows, outcomes, strict=True)
        )
        yield file, evaluator.name, right, len(rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--labelled", type=Path, metavar="DIR")
    if folder := parser.parse_args().labelled:
        for file, evaluator, right, rows in keyless_accuracy(folder):
            print(f"{evaluator} on {file}: {right} of {rows} ({right / rows:.1%})")
        return
    for measure in (rate_limited_judge, unlimited_judge, code_evaluator):
        print(measure.__name__, {name: round(value, 3) for name, value in measure().items()})


if __name__ == "__main__":
    main()
