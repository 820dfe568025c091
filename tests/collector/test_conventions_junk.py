"""Whatever the keys that we read hold, the fields have their types and the attributes are left alone."""

import json
import math
import random
import re
from pathlib import Path

import msgspec
import pytest

from spanjudge.collector import conventions
from spanjudge.collector.conventions import normalise_log, normalise_span
from spanjudge.collector.conventions.events import CONTENT_EVENTS, ROLE_OF_EVENT
from spanjudge.collector.conventions.libraries import EVERY_TABLE, SCOPED

# Junk only reaches the corners if it is made of the words that the readers look for.
CODE = "".join(path.read_text() for path in sorted(Path(conventions.__file__).parent.glob("*.py")))
WORDS = sorted(set(re.findall(r'"([\w.-]+)"', CODE)))
COMMON = [
    "role",
    "content",
    "type",
    "parts",
    "text",
    "name",
    "messages",
    "tool_calls",
    "id",
    "user",
    "tool",
    "assistant",
]
SOURCES = [
    (source, False) if isinstance(source, str) else (source.key, source.indexed)
    for convention in EVERY_TABLE
    for sources in convention.values()
    for source in sources
]
SCALARS = [None, True, 0, -1, 7, 2**63 - 1, 10**400, 0.5, 1e308, math.nan, math.inf, "", " ", "[", "{}", "null", "é\0"]
SCALARS += [r'"\ud83d"', r'{"content": "\ud83d"}', "1e999", "9" * 5_000, "gpt-4o"]
KINDS = ["LLM", "TOOL", "AGENT", "RETRIEVER", "EMBEDDING", None]
EVENT_NAMES = [*ROLE_OF_EVENT, *sorted(CONTENT_EVENTS), "db.query.result", "tool.output", "exception"]


def word(rng):
    return rng.choice(rng.choice([WORDS, COMMON]))


def junk(rng, depth=4):
    shape = rng.randrange(8 if depth else 2)
    if shape < 2:
        return word(rng) if shape else rng.choice(SCALARS)
    if shape == 2:
        return json.dumps(junk(rng, depth - 1))
    if shape < 5:
        return [junk(rng, depth - 1) for _ in range(rng.randrange(3))]
    return {word(rng): junk(rng, depth - 1) for _ in range(rng.randrange(5))}


def junk_attributes(rng):
    attributes = {}
    for key, is_indexed in rng.sample(SOURCES, 6):
        for _ in range(4 if is_indexed else 1):
            inner = rng.choice(["", f".0.{word(rng)}"])
            attributes[f"{key}.{rng.randrange(2)}.{word(rng)}{inner}" if is_indexed else key] = junk(rng)
    return attributes


def assert_well_typed(fields):
    plain = msgspec.to_builtins(fields)
    msgspec.convert(plain, type(fields))
    json.dumps(plain, ensure_ascii=False).encode()
    assert [] not in plain.values()
    for message in (fields.input_messages or []) + (fields.output_messages or []):
        assert message["role"] in ("system", "user", "assistant", "tool")


@pytest.mark.parametrize("seed", range(4))
def test_junk_never_breaks_a_span(seed):
    rng = random.Random(seed)
    for _ in range(1_000):
        attributes = junk_attributes(rng) | {"openinference.span.kind": rng.choice(KINDS)}
        attributes |= {key: junk(rng) for key in ("input.value", "output.value") if rng.random() < 0.5}
        events = [
            {"name": rng.choice(EVENT_NAMES), "time_ns": 0, "attributes": {word(rng): junk(rng) for _ in range(3)}}
            for _ in range(rng.randrange(3))
        ]
        before = repr((attributes, events))

        span = normalise_span("work", attributes, events, rng.choice(["", "", "", *SCOPED]))

        assert repr((attributes, events)) == before
        assert_well_typed(span)
        assert span.kind == span.kind.upper()
        assert "" not in (span.input, span.model, span.tool_name, span.session_id)
        assert all(0 <= (tokens or 0) < 2**63 for tokens in (span.prompt_tokens, span.completion_tokens))
        assert all(map(math.isfinite, [span.cost_usd or 0, *(item.get("score", 0) for item in span.documents or [])]))


def test_junk_never_breaks_a_log_record():
    rng = random.Random(0)
    for _ in range(2_000):
        record = (rng.choice(EVENT_NAMES), junk(rng), junk_attributes(rng))
        before = repr(record)
        if share := normalise_log(*record):
            assert_well_typed(share)
        assert repr(record) == before
