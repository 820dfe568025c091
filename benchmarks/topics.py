"""Topics on labelled questions: how well they match the labels, and what they cost at scale."""

import gzip
import json
import os
import random
import time
from pathlib import Path

from benchmarks.harness import Figures, scratch
from benchmarks.monitors import fill
from tests import otlp
from tests.project import Project

# How many labels, and how many questions of each. The last is the whole of BANKING77's test split.
SUBSETS = ((3, 10), (5, 40), (10, 40), (25, 40), (77, 40))
OPENINGS = ("", "Hi, ", "Hello. ", "Quick question: ", "Good morning, ", "Sorry to ask, but ", "Please help. ")
CLOSINGS = ("", " Thanks.", " Thank you!", " It is urgent.", " Any idea?", " Regards.")


def quality(path: Path, seed: int) -> Figures:
    """Adjusted mutual information with the labels, where `new` counts as one more topic."""
    from sklearn.metrics import adjusted_mutual_info_score

    by_label, figures = _questions(path), {}
    for count, each in SUBSETS:
        chosen = random.Random(seed).sample(sorted(by_label), min(count, len(by_label)))
        rows = [(text, label) for label in chosen for text in by_label[label][:each]]
        with scratch() as project:
            _store(project, [text for text, _ in rows])
            for embed in ("local", "tfidf"):
                _run(project, "--embed", embed, "--name", embed)
                found = [label for (label,) in project.sql(_LABELS, embed)]
                name = f"{len(chosen)}_labels_{len(rows)}_texts_{embed}"
                figures[f"{name}_ami"] = round(adjusted_mutual_info_score([label for _, label in rows], found), 3)
                figures[f"{name}_topics"] = len(set(found) - {"new"})
    return figures


_LABELS = "SELECT label FROM results WHERE name = ? ORDER BY trace_id"


def scale(path: Path, traces: int, seed: int) -> Figures:
    """The questions with greetings and a random word, so that hardly any two are the same."""
    rng, texts = random.Random(seed), [text for own in _questions(path).values() for text in own]
    words = sorted({word for text in texts for word in text.split() if word.isalpha()})
    with scratch() as project:
        varied = (rng.choice(OPENINGS) + rng.choice(texts) + rng.choice(CLOSINGS) for _ in range(traces))
        _store(project, [f"{text} {rng.choice(words)}" for text in varied])
        figures = _run(project, "--embed", "local")
        return {"traces": len(project.sql(_LABELS, "topic"))} | figures


def _questions(path: Path) -> dict[str, list[str]]:
    by_label: dict[str, list[str]] = {}
    with gzip.open(path) as lines:
        for row in map(json.loads, lines):
            by_label.setdefault(row["expected_label"], []).append(row["input"])
    return by_label


def _store(project: Project, texts: list[str]) -> None:
    spans = [otlp.span(trace_id=number, input=text, output="An answer.") for number, text in enumerate(texts, 1)]
    fill(project, [otlp.request(*spans[start : start + 500]) for start in range(0, len(spans), 500)])


def _run(project: Project, *options: str) -> Figures:
    began = time.perf_counter()
    with project.spawn("topics", *options) as process:
        output = process.stdout.read() + process.stderr.read()
        _, status, usage = os.wait4(process.pid, 0)
    assert status == 0, output
    seconds, cpu_s = time.perf_counter() - began, usage.ru_utime + usage.ru_stime
    return {"seconds": round(seconds, 1), "cpu_s": round(cpu_s, 1), "peak_mb": round(usage.ru_maxrss / 1e3)}
