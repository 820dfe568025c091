"""Seeded traffic in which a known slice fails, among correlated attributes and 200 that do not matter."""

import json
import math
from collections.abc import Iterator
from dataclasses import dataclass

import msgspec
import numpy as np

BASE_RATE, BAD_RATE = 0.05, 0.5
IRRELEVANT = 200
DAY_NS = 86_400 * 10**9

# How a cause shows over time: the slice got worse, came with a release, was always bad, or was bad and grew.
SHAPES = ("worse", "release", "chronic", "grew")


@dataclass
class Traffic:
    columns: dict[str, np.ndarray]
    failed: np.ndarray
    causes: list[np.ndarray]  # the traces of each planted slice
    later: np.ndarray  # the traces in which the causes are at work


def traffic(n: int, seed: int, *, causes: int = 1) -> Traffic:
    rng = np.random.default_rng(seed)
    shape, late = SHAPES[seed % len(SHAPES)], np.arange(n) >= n * rng.uniform(0.35, 0.65)
    columns = _columns(rng, n, late)
    planted: list[np.ndarray] = []
    while len(planted) < causes:
        members = _slice(rng, columns, with_release=shape == "release")
        if 0.05 <= members.mean() <= 0.12 and not any((members & other).sum() > members.sum() / 3 for other in planted):
            planted.append(members)
    bad = np.logical_or.reduce([np.zeros(n, bool), *planted])
    if shape == "grew":  # most of the early traces of the slice are replaced by others
        rows = np.arange(n)
        swapped = bad & ~late & (rng.random(n) < 0.8)
        rows[swapped] = rng.choice(np.flatnonzero(~bad & ~late), swapped.sum())
        columns, planted, bad = {k: v[rows] for k, v in columns.items()}, [each[rows] for each in planted], bad[rows]
    later = late if shape == "worse" else np.ones(n, bool)
    return Traffic(columns, rng.random(n) < np.where(bad & later, BAD_RATE, BASE_RATE), planted, later)


def _columns(rng: np.random.Generator, n: int, late: np.ndarray) -> dict[str, np.ndarray]:
    def pick(prefix: str, count: int, skew: float = 0.7) -> np.ndarray:
        shares = 1 / np.arange(1, count + 1) ** skew
        return np.array([f"{prefix}{i}" for i in range(count)])[rng.choice(count, n, p=shares / shares.sum())]

    def like(source: np.ndarray, prefix: str, count: int, strength: float) -> np.ndarray:
        follows = np.array([f"{prefix}{i % count}" for i in np.unique(source, return_inverse=True)[1]])
        return np.where(rng.random(n) < strength, follows, pick(prefix, count))

    tenant, tokens = pick("tenant-", 12), rng.lognormal(6.5, 0.7, n).astype(int)
    language = like(tenant, "lang-", 5, 0.5)
    columns = {
        "release": np.where(late & (rng.random(n) < 0.7), "2.0", "1.0"),
        "tenant": tenant,
        "language": language,
        "plan": like(tenant, "plan-", 3, 0.7),
        "region": like(language, "region-", 4, 0.8),
        "model": pick("model-", 4),
        "tool": pick("tool_", 6),
        "document": pick("doc-", 15),
        "prompt": pick("You are a support agent. Follow policy ", 3),
        "tokens": tokens,
        "latency": (tokens * rng.lognormal(0, 0.5, n)).astype(int) + 50,
    }
    for i in range(IRRELEVANT):
        number = rng.normal(size=n).round(3)
        columns[f"app.extra_{i}"] = (number, number > rng.normal(), pick("v", 2 + i % 9), pick("v", 2 + i % 30))[i % 4]
    return columns


def _slice(rng: np.random.Generator, columns: dict[str, np.ndarray], *, with_release: bool) -> np.ndarray:
    names = [name for name in columns if name != "release" and not name.startswith("app.")]
    members = columns["release"] == "2.0" if with_release else np.ones(len(columns["release"]), bool)
    for name in rng.choice(names, rng.integers(1, 3 if with_release else 4), replace=False):
        values = columns[name]
        if values.dtype.kind == "i":
            members = members & (values >= np.quantile(values, rng.uniform(0.5, 0.95)))
        else:
            members = members & (values == rng.choice(values))
    return members


def trace_id(row: int) -> str:
    return f"{row + 1:032x}"


def requests(made: Traffic, *, ends_ns: int, extra_spans: int = 0) -> Iterator[bytes]:
    """The traffic as OTLP/JSON, over one day. A failed trace answers "WRONG"."""
    n, columns = len(made.failed), {name: values.tolist() for name, values in made.columns.items()}
    for start in range(0, n, 500):
        by_release: dict[str, list[object]] = {}
        for row in range(start, min(start + 500, n)):
            own = {name: values[row] for name, values in columns.items()}
            spans = _spans(row, own, ends_ns - math.ceil(DAY_NS * (1 - row / n)), made.failed[row], extra_spans)
            by_release.setdefault(own["release"], []).extend(spans)
        resources = [
            {
                "resource": {"attributes": _pairs({"service.name": "shop", "service.version": release})},
                "scopeSpans": [{"spans": spans}],
            }
            for release, spans in by_release.items()
        ]
        yield msgspec.json.encode({"resourceSpans": resources})


def _spans(row: int, own: dict, start_ns: int, failed: bool, extra_spans: int) -> Iterator[object]:
    said = {"input.value": f"Question {row}", "output.value": "WRONG" if failed else "Right"}
    root = {"metadata": json.dumps({"tenant": own["tenant"], "plan": own["plan"]}), "request.id": f"r{row}"}
    root |= {name: value for name, value in own.items() if name in ("language", "region") or name.startswith("app.")}
    call = {"llm.model_name": own["model"], "llm.token_count.prompt": own["tokens"]}
    call |= {"llm.input_messages.0.message.role": "system", "llm.input_messages.0.message.content": own["prompt"]}
    found = {"retrieval.documents.0.document.id": own["document"], "retrieval.documents.0.document.content": "Text."}
    parts = [("AGENT", root | said), ("RETRIEVER", found), ("TOOL", {"tool.name": own["tool"]}), ("LLM", call | said)]
    for place, (kind, attributes) in enumerate(parts + [("CHAIN", {})] * extra_spans, 1):
        yield {
            "traceId": trace_id(row),
            "spanId": f"{row * 64 + place:016x}",
            "parentSpanId": f"{row * 64 + 1:016x}" if place > 1 else "",
            "name": kind.lower(),
            "startTimeUnixNano": start_ns,
            "endTimeUnixNano": start_ns + (own["latency"] if place == 1 else 10) * 10**6,
            "attributes": _pairs({"openinference.span.kind": kind, **attributes}),
        }


def _pairs(attributes: dict[str, object]) -> list[object]:
    kinds = {str: "stringValue", bool: "boolValue", int: "intValue", float: "doubleValue"}
    return [{"key": key, "value": {kinds[type(value)]: value}} for key, value in attributes.items()]
