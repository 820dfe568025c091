"""Jaeger's own JSON, as its query API answers and its UI downloads it."""

from collections.abc import Callable
from typing import Any

from spanjudge.collector.formats import cells
from spanjudge.collector.formats.batch import Batch, event_of, span_of, status_of
from spanjudge.collector.formats.cells import Record


def reader_for(keys: set[str]) -> Callable[[Record, Batch], None] | None:
    return _read_trace if keys >= {"spans", "processes"} else None


def _read_trace(trace: Record, batch: Batch) -> None:
    for span in trace["spans"]:
        process = span.get("process") or trace["processes"][span["processID"]]
        resource = {"service.name": process.get("serviceName")} | _tags(process.get("tags"))
        tags = _tags(span.get("tags"))
        scope = {}
        for part in ("name", "version"):
            library = tags.pop(f"otel.library.{part}", "")
            scope[part] = str(tags.pop(f"otel.scope.{part}", library))
        batch.span(_span(span, tags), batch.resource(resource), {"scope": scope})


def _span(span: Record, tags: Record) -> Record:
    trace_id, span_id = _ids(span)
    references = span.get("references") or []
    own = [each for each in references if _ids(each)[0] == trace_id]
    parent = next((each for each in own if each.get("refType") == "CHILD_OF"), own[0] if own else None)
    start_ns = cells.whole(span["startTime"], "startTime") * 1000
    failed = str(tags.get("error")).lower() == "true"
    if failed:
        del tags["error"]
    code, message = tags.pop("otel.status_code", None), tags.pop("otel.status_description", None)
    kind, trace_state = str(tags.pop("span.kind", "unspecified")).upper(), str(tags.pop("w3c.tracestate", ""))
    return span_of(
        (trace_id, span_id, _ids(parent)[1] if parent else None),
        span["operationName"],
        (start_ns, start_ns + cells.whole(span["duration"], "duration") * 1000),
        tags,
        kind=kind,
        traceState=trace_state,
        status=status_of("ERROR" if failed else {"0": None, "1": "OK", "2": "ERROR"}.get(str(code), code), message),
        events=[_event(log) for log in span.get("logs") or ()],
        links=[dict(zip(("traceId", "spanId"), _ids(each), strict=True)) for each in references if each is not parent],
    )


def _ids(named: Record) -> tuple[str, str]:
    """Jaeger leaves out leading zeros, and has trace ids of 64 bits too."""
    return named["traceID"].zfill(32), named["spanID"].zfill(16)


def _event(log: Record) -> Record:
    """The Collector puts an event's name under `event`. The SDKs' own exporters added it last, as `message`."""
    fields = list(log.get("fields") or ())
    keys = [field["key"] for field in fields]
    place = keys.index("event") if "event" in keys else -1 if keys[-1:] == ["message"] else None
    name = "log" if place is None else fields.pop(place)["value"]
    return event_of(name, cells.whole(log["timestamp"], "a log's timestamp") * 1000, _tags(fields))


def _tags(tags: list[Record] | None) -> Record:
    return {tag["key"]: _value(tag) for tag in tags or ()}


def _value(tag: Record) -> Any:
    """A large integer comes as text, and a whole float without its point."""
    kind, value = tag.get("type"), tag.get("value")
    if kind == "int64":
        return cells.whole(value, tag["key"])
    return cells.number(value, tag["key"]) if kind == "float64" else value
