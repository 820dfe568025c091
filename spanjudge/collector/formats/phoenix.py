"""Phoenix's spans and annotations: its client's data frames, its REST API's and CLI's JSON, and its UI's downloads."""

import ast
import math
import re
from collections.abc import Callable, Iterator
from typing import Any

from spanjudge.collector.formats import cells
from spanjudge.collector.formats.batch import Batch, event_of, span_of, status_of
from spanjudge.collector.formats.cells import CsvRow, Record
from spanjudge.collector.formats.own import read_eval_columns
from spanjudge.collector.otlp import messages as otlp
from spanjudge.collector.otlp.messages import Message
from spanjudge.text import as_text

ANNOTATION_MARK = ".annotation.name"

_ANNOTATION_KEY = re.compile(r"(?:(trace|session)\.)?annotations\.(\d+)\.annotation\.(\w+)")
_KEPT_AS_JSON = ("metadata", "prompt_template.variables", "tool.parameters", "json_schema", "invocation_parameters")
# Columns that hold text, even where it reads as a number or a list.
_TEXT_COLUMN = re.compile(r"[._](value|id|name|template|query|description|version|invocation_parameters)$")
_PLAIN_NUMBER = re.compile(r"-?(0|[1-9]\d*)(\.\d+)?(e[+-]\d+)?")
_NUMPY_ARRAY = re.compile(r"\barray\(\[|[}'\"]\s+[{'\"]")


def reader_for(keys: set[str]) -> Callable[[Record, Batch], None] | None:
    if keys >= {"context.span_id", "context.trace_id", "start_time"}:
        return _read_frame_row
    if keys >= {"context", "name", "start_time", "status_code"}:
        return _read_span
    if keys >= {"span_id", "trace_id", "start_time_unix_nano"}:
        return _read_otlp_span
    if keys >= {"traceId", "spans", "rootSpan"} or keys >= {"traceId", "spans", "status"}:
        return _read_trace
    if "annotator_kind" in keys and not keys.isdisjoint(("name", "annotation_name")):
        return _read_annotation
    return None


def annotation(stated: Record) -> Record:
    """One of ours, from the fields that Phoenix's API has. The scope is the narrowest that they name."""
    said = stated.get("result") or {
        field: stated.get(f"result.{field}", stated.get(field)) for field in ("score", "label", "explanation")
    }
    metadata = stated.get("metadata")
    if "annotation_name" in stated:  # a frame's row
        metadata = _literal("metadata", metadata) if isinstance(metadata, str) else _present(metadata)
    return _target(stated) | {
        "name": stated.get("annotation_name") or stated.get("name"),
        "annotator": (stated.get("annotator_kind") or "HUMAN").strip().lower(),
        "identifier": stated.get("identifier") or stated.get("user_id"),
        "score": cells.number(said.get("score"), "the score"),
        "label": None if said.get("label") is None else as_text(said["label"]),
        "explanation": said.get("explanation"),
        "metadata": metadata or None,
        "as_of": cells.time_ns(stated.get("updated_at")) // 1000 or None,
    }


def _target(stated: Record) -> Record:
    trace_id = stated.get("trace_id") or stated.get("context.trace_id")
    ids = {"trace_id": cells.trace_id(trace_id)} if trace_id else {}
    if span_id := stated.get("span_id") or stated.get("context.span_id"):
        if (position := stated.get("document_position")) is not None:
            return ids | {"scope": "document", "span_id": cells.span_id(span_id), "position": position}
        return ids | {"scope": "span", "span_id": cells.span_id(span_id)}
    if ids:
        return ids | {"scope": "trace"}
    if stated.get("session_id"):
        return {"scope": "session", "session_id": str(stated["session_id"])}
    raise ValueError("an annotation has no span_id, trace_id or session_id; call reset_index() before saving a frame")


def _read_annotation(stated: Record, batch: Batch) -> None:
    result = annotation(stated)
    if all(result[field] is None for field in ("score", "label", "explanation")):
        batch.warn("annotation", "left out, with no score, label or explanation")
    else:
        batch.result(result)


def _read_trace(trace: Record, batch: Batch) -> None:
    for span in trace["spans"]:
        _read_span(span, batch)
    _read_listed(trace, {"trace_id": trace["traceId"]}, batch)


def _read_listed(holder: Record, target: Record, batch: Batch) -> None:
    for each in (*(holder.get("annotations") or ()), *(holder.get("notes") or ())):
        _read_annotation(each | target, batch)


def _read_span(span: Record, batch: Batch) -> None:
    context = span["context"]
    _add_span(span, context["trace_id"], context["span_id"], span.get("attributes") or {}, batch)
    _read_listed(span, {"trace_id": context["trace_id"], "span_id": context["span_id"]}, batch)


def _read_frame_row(row: Record, batch: Batch) -> None:
    if isinstance(row["context.span_id"], dict):
        raise ValueError('this is a frame that was saved by column; give to_json(orient="records", lines=True)')
    attributes = {}
    for column, value in row.items():
        if column.startswith("attributes.") and value is not None:
            key = column.removeprefix("attributes.")
            value = _typed(key, value) if isinstance(row, CsvRow) else value
            if isinstance(value, float) and "token_count" in key and value.is_integer():
                value = int(value)  # pandas has no whole numbers in a column with gaps
            if not (isinstance(value, float) and math.isnan(value)):
                attributes[key] = value
    if isinstance(row.get("events"), str):
        row = row | {"events": _literal("events", row["events"])}
    read_eval_columns(row, _add_span(row, row["context.trace_id"], row["context.span_id"], attributes, batch), batch)
    if row.get("annotation_name"):  # the two frames, joined
        _read_annotation(row, batch)


def _add_span(span: Record, trace_id: Any, span_id: Any, nested: Record, batch: Batch) -> tuple[str, str]:
    ids = (cells.trace_id(trace_id), cells.span_id(span_id))
    attributes = dict(_flat(_with_whole_metadata(nested)))
    if (kind := span.get("span_kind")) and kind != "UNKNOWN":
        attributes.setdefault("openinference.span.kind", kind)
    _read_attached(*ids, attributes, batch)
    events = [
        event_of(each.get("name"), cells.time_ns(each.get("timestamp")), dict(_flat(each.get("attributes") or {})))
        for each in span.get("events") or ()
    ]
    converted = span_of(
        (*ids, cells.span_id(span["parent_id"]) if span.get("parent_id") else None),
        span.get("name"),
        (cells.time_ns(span["start_time"]), cells.time_ns(span.get("end_time"))),
        attributes,
        status=status_of(span.get("status_code"), span.get("status_message")),
        events=events,
    )
    batch.span(converted, batch.resource())
    return ids


def _read_otlp_span(span: Record, batch: Batch) -> None:
    batch.span(span, batch.resource())


def read_attached(request: Message, batch: Batch) -> None:
    """The annotations in the attributes of an OTLP request, which is how the UI's download has them."""
    for span in otlp.spans(request):
        try:
            ids = otlp.record_ids(span)
        except ValueError:
            continue  # the span was rejected, and counted
        _read_attached(*ids, otlp.attributes(span.attributes), batch)


def _read_attached(trace_id: str, span_id: str, attributes: Record, batch: Batch) -> None:
    targets: dict[str | None, Record] = {
        None: {"trace_id": trace_id, "span_id": span_id},
        "trace": {"trace_id": trace_id},
        "session": {"session_id": attributes.get("session.id")},
    }
    found: dict[tuple[str | None, int], Record] = {}
    for key, value in attributes.items():
        if "annotations." in key and (parts := _ANNOTATION_KEY.fullmatch(key)):
            found.setdefault((parts[1], int(parts[2])), {"annotator_kind": "CODE"})[parts[3]] = value
    for (scope, _), stated in reversed(found.items()):  # Phoenix lists the newest first
        try:
            _read_annotation(stated | {"metadata": cells.nested(stated, "metadata")} | targets[scope], batch)
        except (ValueError, AttributeError):
            batch.warn("annotation", "not valid, and kept only in their spans' attributes")


def _with_whole_metadata(attributes: Record) -> Record:
    """The REST API splits a document's metadata into a key for each of its fields."""
    whole: Record = {}
    for key, value in attributes.items():
        document, split, field = key.partition(".document.metadata.")
        if split:
            whole.setdefault(f"{document}.document.metadata", {})[field] = value
        else:
            whole[key] = value
    return whole


def _flat(nested: Record, prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Phoenix nests what was sent under dotted keys, and decodes some JSON. Parquet adds other rows' keys, as null."""
    for name, value in nested.items():
        key = f"{prefix}{name}"
        if isinstance(value, dict) and key.endswith(_KEPT_AS_JSON):
            yield key, as_text(_present(value))
        elif isinstance(value, dict):
            yield from _flat(value, f"{key}.")
        elif isinstance(value, list) and any(isinstance(item, dict) for item in value):
            yield from _flat({str(place): item for place, item in enumerate(value)}, f"{key}.")
        elif value is not None:
            yield key, value


def _present(value: Any) -> Any:
    return {k: _present(v) for k, v in value.items() if v is not None} if isinstance(value, dict) else value


def _typed(key: str, cell: str) -> Any:
    if "token_count" in key or key.startswith("llm.cost."):
        return cells.number(cell, key)
    if _TEXT_COLUMN.search(key):
        return cell
    if cell.startswith(("[{'", "['", "{'")) or cell in ("[]", "{}", "True", "False") or _PLAIN_NUMBER.fullmatch(cell):
        return _literal(key, cell)
    return cell


def _literal(key: str, cell: str) -> Any:
    """pandas writes a list or an object to CSV as Python prints it."""
    try:
        value = ast.literal_eval(cell.strip())
        # NumPy prints no commas, and Python would join its texts into one.
        if not (isinstance(value, list) and repr(value) != cell.strip() and _NUMPY_ARRAY.search(cell)):
            return value
    except (ValueError, SyntaxError, MemoryError):
        pass
    raise ValueError(f"{key} is not a list or an object as Python prints it; save the frame as Parquet or JSON Lines")
