"""τ-bench's recorded agent conversations as OTLP, in the OpenTelemetry GenAI convention.

A conversation is a session, each customer's turn a trace, and each model call holds the whole history so far, as
real instrumentation sends it. Further copies get new ids, and a mark in every message but the system prompt, so that
no copy repeats another's messages.
"""

import gzip
import itertools
import json
import random
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest
from opentelemetry.proto.trace.v1.trace_pb2 import Span

SPANS_PER_REQUEST = 100
Json = dict[str, Any]


def read_runs(path: Path) -> list[Json]:
    """From a file of τ-bench's `historical_trajectories`, gzipped or not."""
    with (gzip.open if path.suffix == ".gz" else open)(path, "rb") as file:
        runs: list[Json] = json.load(file)
    return runs


def session_id(run: Json) -> str:
    return f"task-{run['task_id']}-trial-{run['trial']}"


def message(raw: Json, mark: str) -> Json:
    text = (raw["content"] or "") + ("" if raw["role"] == "system" or not raw["content"] else mark)
    if raw["role"] == "tool":
        return {"role": "tool", "parts": [{"type": "tool_call_response", "id": raw["tool_call_id"], "response": text}]}
    parts: list[Json] = [{"type": "text", "content": text}] if text else []
    for call in raw.get("tool_calls") or []:
        function = call["function"]
        parts.append(
            {
                "type": "tool_call",
                "id": call["id"],
                "name": function["name"],
                "arguments": json.loads(function["arguments"]),
            }
        )
    return {"role": raw["role"], "parts": parts}


def session(run: Json, copy: int, start: int, rng: random.Random) -> Iterator[Span]:
    raw, clock = run["traj"], itertools.count(start, 10**9)
    chat = [message(each, f" [{copy}]" if copy else "") for each in raw]
    common = {"gen_ai.conversation.id": session_id(run) + (f"-{copy}" if copy else "")}

    def span(name: str, trace: bytes, parent: bytes, begin: int, attributes: Json, failed: bool = False) -> Span:
        made = Span(trace_id=trace, span_id=rng.randbytes(8), parent_span_id=parent, name=name, kind=1)
        made.start_time_unix_nano, made.end_time_unix_nano, made.status.code = begin, begin + 9 * 10**8, 2 * failed
        for key, value in (common | attributes).items():
            made.attributes.add(key=key).value.string_value = value if isinstance(value, str) else json.dumps(value)
        return made

    turns = [at for at, each in enumerate(raw) if each["role"] == "user"]
    for first, end in itertools.pairwise([*turns, len(raw)]):
        if end == first + 1:
            continue
        answers = [each for each in chat[first:end] if each["role"] == "assistant"]
        agent: Json = {
            "gen_ai.operation.name": "invoke_agent",
            "gen_ai.input.messages": [chat[first]],
            "gen_ai.output.messages": answers[-1:],
        }
        agent["expected_calls"] = run["info"]["task"]["actions"]
        root = span("invoke_agent airline", rng.randbytes(16), b"", next(clock), agent)
        for at in range(first + 1, end):
            if raw[at]["role"] == "assistant":
                call = {
                    "gen_ai.operation.name": "chat",
                    "gen_ai.provider.name": "openai",
                    "gen_ai.request.model": "gpt-4o",
                }
                content = {"gen_ai.input.messages": chat[:at], "gen_ai.output.messages": [chat[at]]}
                yield span("chat gpt-4o", root.trace_id, root.span_id, next(clock), call | content)
            else:
                asked = next(part for part in chat[at - 1]["parts"] if part["type"] == "tool_call")
                tool = {
                    "gen_ai.operation.name": "execute_tool",
                    "gen_ai.tool.name": asked["name"],
                    "gen_ai.tool.call.id": asked["id"],
                }
                content = {
                    "gen_ai.tool.call.arguments": asked["arguments"],
                    "gen_ai.tool.call.result": chat[at]["parts"][0]["response"],
                }
                failed = raw[at]["content"].startswith("Error")
                yield span(
                    f"execute_tool {asked['name']}", root.trace_id, root.span_id, next(clock), tool | content, failed
                )
        root.end_time_unix_nano = next(clock)
        yield root


def requests(runs: list[Json], copies: int = 1) -> Iterator[bytes]:
    rng, first = random.Random(0), time.time_ns() - 7_200 * 10**9
    spans = (
        span
        for number, (copy, run) in enumerate(itertools.product(range(copies), runs))
        for span in session(run, copy, first + number * 3_600 * 10**9 // (copies * len(runs)), rng)
    )
    while batch := list(itertools.islice(spans, SPANS_PER_REQUEST)):
        request = ExportTraceServiceRequest()
        resource = request.resource_spans.add()
        resource.resource.attributes.add(key="service.name").value.string_value = "airline-agent"
        resource.scope_spans.add().spans.extend(batch)
        yield request.SerializeToString()
