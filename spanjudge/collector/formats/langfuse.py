"""Langfuse's traces, observations and scores, from its UI, its exports to a bucket, its API and its SDKs.

An observation becomes the span that Langfuse's own SDK would have sent for it.
"""

import re
from collections.abc import Callable
from decimal import Decimal
from functools import lru_cache
from typing import Any

from spanjudge.collector.conventions.values import as_dict, number, structure, unquoted
from spanjudge.collector.formats import cells
from spanjudge.collector.formats.batch import Batch, pairs, span_of, status_of
from spanjudge.collector.formats.cells import CsvRow, Record, nested
from spanjudge.text import as_text

_ANNOTATORS = {"ANNOTATION": "human", "EVAL": "llm"}
_TRUTHS: dict[object, bool] = {1: True, "true": True, 0: False, "false": False}
_SHARED = {
    "user.id": "user_id",
    "session.id": "session_id",
    "langfuse.environment": "environment",
    "langfuse.version": "version",
}
_OF_OBSERVATION = {
    "langfuse.trace.name": "trace_name",
    "langfuse.observation.level": "level",
    "langfuse.observation.prompt.name": "prompt_name",
    "langfuse.observation.prompt.version": "prompt_version",
}
# So that these are known in any letter case, and written as words.
_BY_LETTERS = {
    key.replace("_", ""): key
    for key in """author_user_id calculated_total_cost completion_start_time config_id cost_details data_type end_time
    html_path long_string_value model_parameters observation_id parent_observation_id prompt_name prompt_version
    provided_model_name session_id start_time status_message string_value tool_call_names tool_calls total_cost trace_id
    trace_name trace_tags updated_at usage_details user_id""".split()  # noqa: SIM905
}
_NOT_SCORES = {"tags", "trace_tags", "tool_calls", "tool_call_names", "observations", "scores", "input", "output"}
_SCORE_LIST = re.compile(r'\[(-?[\d.]|").*\]', re.DOTALL)


class NoTargetError(ValueError):
    """A score of a dataset run."""


def reader_for(keys: set[str]) -> Callable[[Record, Batch], None] | None:
    keys = set(map(_snake_case, keys))
    if keys >= {"id", "trace_id", "type", "start_time"}:
        return _read_observation
    if keys >= {"id", "name", "source"} and not keys.isdisjoint(("data_type", "value")):
        return _read_score
    if keys >= {"id", "timestamp"} and len(keys & {"tags", "bookmarked", "html_path", "release", "session_id"}) > 1:
        return _read_trace
    return None


def score(stated: Record) -> Record:
    """One of our annotations, with no annotator. Raises `ValueError` for a score that cannot be one."""
    stated = _fields(stated)
    value = next((stated[key] for key in ("value", "string_value") if stated.get(key) is not None), None)
    kind = str(stated.get("data_type") or ("CATEGORICAL" if isinstance(value, str) else "NUMERIC")).strip().upper()
    metadata = structure(stated.get("metadata"))
    result: Record = _target(stated) | {
        "name": stated.get("name"),
        "identifier": f"langfuse:{stated['id']}",
        "explanation": stated.get("comment"),
        "metadata": metadata if isinstance(metadata, dict | None) else {"metadata": metadata},
    }
    text = stated.get("long_string_value") or stated.get("string_value") or value
    if value is None:
        raise ValueError("a score has no value")
    worth = number(float(value) if isinstance(value, bool | Decimal) else value)
    if kind == "NUMERIC":
        if worth is None:
            raise ValueError("a numeric score is not a finite number such as 0.5")
        return result | {"score": worth}
    if kind == "BOOLEAN":
        if (truth := _TRUTHS.get(worth if worth is not None else str(value).strip().lower())) is None:
            raise ValueError("a boolean score is neither 1 nor 0")
        return result | {"score": float(truth), "label": str(truth).lower()}
    if kind == "CATEGORICAL":  # without a config, Langfuse gives every category the value 0
        has_worth = stated.get("config_id") and stated.get("string_value")
        return result | {
            "label": as_text(text),
            "score": cells.number(stated.get("value"), "a score") if has_worth else None,
        }
    if kind in ("TEXT", "CORRECTION"):
        comment = {"comment": stated["comment"]} if stated.get("comment") else {}
        return result | {"explanation": as_text(text), "metadata": (result["metadata"] or {}) | comment}
    raise ValueError("a score's dataType is not NUMERIC, BOOLEAN, CATEGORICAL, TEXT or CORRECTION")


def _target(stated: Record) -> Record:
    if subject := nested(stated, "subject"):
        stated = _fields(subject) | {f"{subject['kind']}_id": subject["id"]}
    ids = {"trace_id": cells.trace_id(stated["trace_id"])} if stated.get("trace_id") else {}
    if stated.get("observation_id"):
        return ids | {"scope": "span", "span_id": cells.span_id(stated["observation_id"])}
    if ids:
        return ids | {"scope": "trace"}
    if stated.get("session_id"):
        return {"scope": "session", "session_id": str(stated["session_id"])}
    raise NoTargetError("a score must name a trace, an observation or a session; a dataset run's cannot be stored")


def _read_score(stated: Record, batch: Batch) -> None:
    stated = _fields(stated)
    try:
        result = score(stated)
    except NoTargetError:
        batch.warn("score", "left out, as they name no trace, observation or session (from the API, ask for `subject`)")
        return
    result["annotator"] = _ANNOTATORS.get(str(stated["source"]).strip().upper(), "code")
    if result["annotator"] == "human" and stated.get("author_user_id"):
        result["identifier"] = stated["author_user_id"]
    made_ns = cells.time_ns(stated.get("updated_at") or stated.get("timestamp"))
    batch.result(result | {"as_of": made_ns // 1000 or None})


def _read_trace(stated: Record, batch: Batch) -> None:
    """A trace is a record of its own, with an input, an output, a user and a session, so it becomes a span."""
    trace = _fields(stated)
    if not (start_ns := cells.time_ns(trace["timestamp"])):
        raise ValueError("a trace has no timestamp")
    latency_s = cells.number(trace.get("latency"), "latency") if "html_path" in trace else None
    attributes = {
        "langfuse.observation.type": "span",
        "langfuse.trace.id": trace["id"],
        "langfuse.trace.name": trace.get("name"),
        "langfuse.trace.input": _payload(trace.get("input")),
        "langfuse.trace.output": _payload(trace.get("output")),
    }
    ids = (cells.trace_id(trace["id"]), cells.span_id(_own_span(trace["id"])), None)
    end_ns = start_ns + round(latency_s * 1000) * 10**6 if latency_s and latency_s > 0 else 0
    _add_span(trace, "trace", span_of(ids, trace.get("name"), (start_ns, end_ns), {}), attributes, batch)
    for key, read in (("observations", _read_observation), ("scores", _read_score)):
        for each in nested(trace, key) or ():
            if isinstance(each, dict):  # a list of traces has only their ids
                read(each, batch)


def _read_observation(stated: Record, batch: Batch) -> None:
    row = _fields(stated)
    kind, start_ns = str(row["type"]).strip().lower(), cells.time_ns(row["start_time"])
    parent, span_id = row.get("parent_observation_id"), cells.span_id(row["id"])
    # Before Langfuse used OpenTelemetry, a trace had no root: its top observations stood side by side.
    if not parent and span_id != row["id"] and row["id"] != _own_span(row["trace_id"]) and "session_id" not in row:
        parent = _own_span(row["trace_id"])
    attributes = {key: row.get(field) for key, field in _OF_OBSERVATION.items()} | {
        "langfuse.trace.id": row["trace_id"],
        "langfuse.observation.id": row["id"],
        "langfuse.observation.type": kind,
        "langfuse.observation.input": _payload(row.get("input")),
        "langfuse.observation.output": _payload(row.get("output")),
        "langfuse.observation.model.name": row.get("model") or row.get("provided_model_name"),
        "langfuse.observation.model.parameters": _payload(row.get("model_parameters") or None),
        "langfuse.observation.completion_start_time": _payload(row.get("completion_start_time")),
        "langfuse.observation.usage_details": _payload(_usage(row)),
        "langfuse.observation.cost_details": _payload(_cost(row)),
    }
    if "input" not in row and "output" not in row:
        batch.warn("observation", "exported without input and output, which a later import cannot add")
    span = span_of(
        (cells.trace_id(row["trace_id"]), span_id, cells.span_id(parent) if parent else None),
        row.get("name"),
        (start_ns, cells.time_ns(row.get("end_time")) or (start_ns if kind == "event" else 0)),
        {},
        status=status_of(
            "ERROR" if str(row.get("level")).strip().upper() == "ERROR" else None, row.get("status_message")
        ),
    )
    _add_span(row, "observation", span, attributes, batch)


def _own_span(trace_id: str) -> str:
    return f"t-{trace_id}"


def _add_span(row: Record, unit: str, span: Record, attributes: Record, batch: Batch) -> None:
    metadata = structure(row.get("metadata"))
    metadata = dict(metadata) if isinstance(metadata, dict) else {"metadata": metadata}
    # Langfuse files the rest of an OpenTelemetry span under these keys.
    resource, scope = as_dict(metadata.pop("resourceAttributes", None)), as_dict(metadata.pop("scope", None))
    attributes |= {key: row.get(field) for key, field in _SHARED.items()}
    attributes["langfuse.trace.tags"] = nested(row, "tags") or nested(row, "trace_tags") or None
    for key, value in metadata.items():
        attributes[f"langfuse.{unit}.metadata.{key}"] = as_text(value) if isinstance(value, dict | list) else value
    span["attributes"] = pairs(attributes, absent=False)
    origin = batch.resource(resource | ({"langfuse.release": row["release"]} if row.get("release") else {}))
    batch.span(span, origin, {"scope": {part: str(scope.get(part) or "") for part in ("name", "version")}})
    if any(_is_scores(value) for key, value in row.items() if key not in _NOT_SCORES):
        batch.warn(unit, "their score columns are averages, and are left out; import an export of the scores table")


def _is_scores(value: Any) -> bool:
    if isinstance(value, list):
        return bool(value) and isinstance(value[0], int | float | str)
    return isinstance(value, str) and _SCORE_LIST.fullmatch(value) is not None


def _usage(row: Record) -> Record | None:
    """Langfuse has zeros where nothing was counted."""
    if not (usage := nested(row, "usage_details")):
        older = nested(row, "usage") or {}
        usage = {key: older.get(key) for key in ("input", "output", "total")}
        usage = usage if older.get("unit") in (None, "TOKENS") else {}
    counts = {key: cells.whole(count, f"the usage of {key}") for key, count in usage.items() if count is not None}
    return counts if any(counts.values()) else None


def _cost(row: Record) -> Record | None:
    costs = {key: cells.number(cost, f"the cost of {key}") for key, cost in (nested(row, "cost_details") or {}).items()}
    total = cells.number(row.get("total_cost") or row.get("calculated_total_cost"), "the total cost")
    if "total" not in costs and (total := total or sum(filter(None, costs.values()))):
        costs["total"] = total
    return costs or None


def _payload(value: Any) -> str | None:
    return None if value is None else as_text(value)


def _fields(stated: Record) -> Record:
    """With the keys of an export to a bucket, which writes empty text where a value is absent."""
    # The UI's CSV may have a text in JSON's quotes.
    is_quoted = isinstance(stated, CsvRow) and _is_from_ui(tuple(stated))
    return {
        _snake_case(key): None if value == "" else unquoted(value) if is_quoted else value
        for key, value in stated.items()
    }


@lru_cache(maxsize=256)
def _is_from_ui(keys: tuple[str, ...]) -> bool:
    return any("_" not in key and _snake_case(key) in ("start_time", "session_id", "trace_id") for key in keys)


@lru_cache(maxsize=1024)
def _snake_case(key: str) -> str:
    return _BY_LETTERS.get(key.lower().replace(" ", "")) or re.sub(r"(?<=[a-z])(?=[A-Z])", "_", key).lower()
