"""What `spanjudge export` writes. A row has all that was sent, so the other columns are worked out again."""

from collections.abc import Callable

from spanjudge.collector.exported_logs import RECORD_ID_KEY
from spanjudge.collector.formats import cells
from spanjudge.collector.formats.batch import Batch, any_value, event_of, pairs, span_of, status_of
from spanjudge.collector.formats.cells import CsvRow, Record, nested
from spanjudge.storage.export import unescaped
from spanjudge.text import as_text

_NEEDED = {"trace_id", "span_id", "start_ns", "end_ns", "attributes", "resource"}
_CONTENT_KEYS = {
    "input_messages": "gen_ai.input.messages",
    "output_messages": "gen_ai.output.messages",
    "available_tools": "gen_ai.tool.definitions",
}


def reader_for(keys: set[str]) -> Callable[[Record, Batch], None] | None:
    return _read_row if keys >= _NEEDED else None


def _read_row(row: Record, batch: Batch) -> None:
    if isinstance(row, CsvRow):
        row = {key: cell and unescaped(cell) for key, cell in row.items()}
    ids = (cells.trace_id(row["trace_id"]), cells.span_id(row["span_id"]))
    attributes, otel = nested(row, "attributes") or {}, nested(row, "otel") or {}
    if "log_records" not in row and str(row.get("awaits_logs")).lower() == "true":
        attributes |= _logged_content(row)
    span = span_of(
        (*ids, cells.span_id(row["parent_id"]) if row.get("parent_id") else None),
        row.get("name"),
        (cells.whole(row["start_ns"], "start_ns"), cells.whole(row["end_ns"], "end_ns")),
        {},
        status=status_of(row.get("status"), row.get("status_message")),
        kind=otel.get("kind", 0),
        events=[
            event_of(each["name"], each["time_ns"], {}) | _attributed(each) for each in nested(row, "events") or ()
        ],
        links=[
            {"traceId": each["trace_id"], "spanId": each["span_id"]} | _context(each) | _attributed(each)
            for each in nested(row, "links") or ()
        ],
        droppedAttributesCount=cells.whole(row.get("dropped_attributes") or 0, "dropped_attributes"),
        droppedEventsCount=otel.get("dropped_events", 0),
        droppedLinksCount=otel.get("dropped_links", 0),
        **_context(otel),
    )
    span["attributes"] = _with_overwritten(attributes, otel.get("overwritten_attributes", []))
    batch.span(span, _resource(nested(row, "resource") or {}, otel.get("resource", {})), _scope(otel.get("scope", {})))
    for record in nested(row, "log_records") or ():
        batch.log(_log_record(ids, record))
    if "annotations" not in row:
        read_eval_columns(row, ids, batch)
    for annotation in nested(row, "annotations") or ():
        batch.result(annotation)


def read_eval_columns(row: Record, ids: tuple[str, str], batch: Batch) -> None:
    """`eval.<name>.score` and the like, which tell neither a result's scope nor who gave it."""
    names = dict.fromkeys(key[5:].rpartition(".")[0] for key in row if key.startswith("eval."))
    for name in filter(None, names):
        said = {field: row.get(f"eval.{name}.{field}") for field in ("label", "explanation")}
        said = {field: as_text(value) for field, value in said.items() if value is not None}
        score = cells.number(row.get(f"eval.{name}.score"), f"eval.{name}.score")
        if said or score is not None:
            target = {"scope": "span", "trace_id": ids[0], "span_id": ids[1]}
            batch.result({"name": name, "annotator": "code", "score": score} | said | target)
            batch.warn("result", "stored for spans and as given by code, since eval.* columns tell neither")


def _logged_content(row: Record) -> Record:
    """0.1.0 exported the messages of a span's log records, but not the records."""
    return {key: as_text(value) for column, key in _CONTENT_KEYS.items() if (value := nested(row, column))}


def _with_overwritten(attributes: Record, overwritten: list[list[object]]) -> list[Record]:
    """A key keeps the place where it was first sent, and the last of its values."""
    earlier: dict[object, list[object]] = {}
    for key, value in overwritten:
        earlier.setdefault(key, []).append(value)
    return pairs((key, value) for key, last in attributes.items() for value in (*earlier.get(key, ()), last))


def _attributed(stored: Record) -> Record:
    dropped = stored.get("dropped_attributes", 0)
    return {"attributes": pairs(stored.get("attributes", {})), "droppedAttributesCount": dropped}


def _context(stored: Record) -> Record:
    return {"traceState": stored.get("trace_state", ""), "flags": stored.get("flags", 0)}


def _resource(attributes: Record, rest: Record) -> Record:
    names = {"schema_url": "schemaUrl", "type": "type", "id_keys": "idKeys", "description_keys": "descriptionKeys"}
    entities = [{names[key]: value for key, value in entity.items()} for entity in rest.get("entities", ())]
    resource = _attributed(rest | {"attributes": attributes}) | {"entityRefs": entities}
    return {"resource": resource, "schemaUrl": rest.get("schema_url", "")}


def _scope(stored: Record) -> Record:
    named = {"name": stored.get("name", ""), "version": stored.get("version", "")}
    return {"scope": named | _attributed(stored), "schemaUrl": stored.get("schema_url", "")}


def _log_record(ids: tuple[str, str], stored: Record) -> Record:
    return {
        "traceId": ids[0],
        "spanId": ids[1],
        "timeUnixNano": stored["time_ns"],
        "eventName": stored["event_name"] or "",
        "body": any_value(stored["body"]),
        "attributes": pairs(stored["attributes"] | {RECORD_ID_KEY: stored["record_id"]}),
    }
