"""OTLP/JSON as objects that read like the protobuf messages, so that one piece of code walks both.

`decode` is fast and takes only regular JSON. `repair` is slow, and rewrites whatever else senders write so that
`decode` takes it. Requests are repaired before they are acknowledged, so the writer never needs to.
"""

from __future__ import annotations

import functools
import json
import math
from collections import Counter
from collections.abc import Iterable
from typing import Annotated, Any

import msgspec
from msgspec import field, inspect

from spanjudge.collector.limits import FREE_PARTS, MAX_NESTING, TOO_DEEP, TOO_MANY_PARTS, BadRequest, TooLarge
from spanjudge.text import well_formed

Count = Annotated[int, msgspec.Meta(ge=0, lt=2**32)]

BYTES_PER_PART = 16  # the densest real data, an embedding, takes about 30

_SIGNAL_KEYS = [key for name in ("Spans", "Logs", "Metrics") for key in (f"resource{name}", f"resource_{name.lower()}")]
_OLD_KEYS = {  # from before OTLP 0.15, and still in Tempo's exports
    "batches": "resource_spans",
    "instrumentationLibrarySpans": "scope_spans",
    "instrumentationLibraryLogs": "scope_logs",
    "instrumentationLibrary": "scope",
}


# An unknown field sends a request through `repair`, which tells a snake_case key from one that can be ignored.
class JsonMessage(msgspec.Struct, rename="camel", forbid_unknown_fields=True, omit_defaults=True, gc=False):
    def ByteSize(self) -> int:  # noqa: N802 (protobuf's name)
        return len(msgspec.json.encode(self))


class AnyValue(JsonMessage):
    string_value: str | None = None
    int_value: int | float | str | None = None
    double_value: float | str | None = None
    bool_value: bool | None = None
    array_value: ArrayValue | None = None
    kvlist_value: KeyValueList | None = None
    bytes_value: str | None = None

    def WhichOneof(self, _group: str) -> str | None:  # noqa: N802 (protobuf's name)
        for name in self.__struct_fields__:
            if getattr(self, name) is not None:
                return name
        return None


class KeyValue(JsonMessage):
    key: str = ""
    value: AnyValue = field(default_factory=AnyValue)


class ArrayValue(JsonMessage):
    values: list[AnyValue] = field(default_factory=list)
    depth: int = 0

    def __post_init__(self) -> None:
        self.depth = _depth_around(self.values)


class KeyValueList(JsonMessage):
    values: list[KeyValue] = field(default_factory=list)
    depth: int = 0

    def __post_init__(self) -> None:
        self.depth = _depth_around(pair.value for pair in self.values)


def _depth_around(values: Iterable[AnyValue]) -> int:
    depth = 1 + max((inner.depth for value in values if (inner := value.array_value or value.kvlist_value)), default=0)
    if depth > MAX_NESTING:
        raise ValueError(TOO_DEEP)
    return depth


class Attributed(JsonMessage):
    attributes: list[KeyValue] = field(default_factory=list)
    dropped_attributes_count: Count = 0


class EntityRef(JsonMessage):
    schema_url: str = ""
    type: str = ""
    id_keys: list[str] = field(default_factory=list)
    description_keys: list[str] = field(default_factory=list)


class Resource(Attributed):
    entity_refs: list[EntityRef] = field(default_factory=list)


class Scope(Attributed):
    name: str = ""
    version: str = ""


class Event(Attributed):
    time_unix_nano: int = 0
    name: str = ""


class Link(Attributed):
    trace_id: str = ""
    span_id: str = ""
    trace_state: str = ""
    flags: Count = 0


class Status(JsonMessage):
    code: int | str = 0
    message: str = ""


class Span(Link):
    parent_span_id: str = ""
    name: str = ""
    kind: int | str = 0
    start_time_unix_nano: int = 0
    end_time_unix_nano: int = 0
    events: list[Event] = field(default_factory=list)
    dropped_events_count: Count = 0
    links: list[Link] = field(default_factory=list)
    dropped_links_count: Count = 0
    status: Status = field(default_factory=Status)


class LogRecord(Attributed):
    trace_id: str = ""
    span_id: str = ""
    flags: Count = 0
    time_unix_nano: int = 0
    observed_time_unix_nano: int = 0
    severity_number: int | str = 0
    severity_text: str = ""
    event_name: str = ""
    body: AnyValue = field(default_factory=AnyValue)


class ScopeSpans(JsonMessage):
    scope: Scope = field(default_factory=Scope)
    spans: list[Span] = field(default_factory=list)
    schema_url: str = ""


class ScopeLogs(JsonMessage):
    scope: Scope = field(default_factory=Scope)
    log_records: list[LogRecord] = field(default_factory=list)
    schema_url: str = ""


class ResourceSpans(JsonMessage):
    resource: Resource = field(default_factory=Resource)
    scope_spans: list[ScopeSpans] = field(default_factory=list)
    schema_url: str = ""


class ResourceLogs(JsonMessage):
    resource: Resource = field(default_factory=Resource)
    scope_logs: list[ScopeLogs] = field(default_factory=list)
    schema_url: str = ""


class TraceRequest(JsonMessage):
    resource_spans: list[ResourceSpans] = field(default_factory=list)


class LogsRequest(JsonMessage):
    resource_logs: list[ResourceLogs] = field(default_factory=list)


def decode(body: bytes, message: type[JsonMessage]) -> JsonMessage:
    """Raises `BadRequest` for anything but regular OTLP/JSON."""
    try:
        return msgspec.json.decode(body, type=message, strict=False)  # not strict: integers come as strings too
    except (ValueError, RecursionError) as error:
        raise BadRequest(f"not OTLP/JSON: {error}") from error


def check_parts(body: bytes, _message: type[JsonMessage]) -> None:
    """Raises `TooLarge` for a request that would take far more memory decoded than a real one of its size."""
    if len(body) > 2 * FREE_PARTS and body.count(b"{") + body.count(b"[") > FREE_PARTS + len(body) // BYTES_PER_PART:
        raise TooLarge(TOO_MANY_PARTS)


def repair(body: bytes, message: type[JsonMessage], reasons: Counter[str]) -> bytes:
    """The request as regular OTLP/JSON, without the spans or log records that are counted in `reasons`."""
    try:
        document = _unwrapped(json.loads(body))
        regular = _regular(document, _layout(message), reasons)
    except RecursionError:
        raise BadRequest(TOO_DEEP) from None
    except json.JSONDecodeError as error:
        raise BadRequest(f"not JSON: {error.msg} (character {error.pos + 1})") from error
    except ValueError as error:
        raise BadRequest(f"not JSON: {error}") from error
    if regular == {} and (others := [key for key in _SIGNAL_KEYS if document.get(key)]):
        raise BadRequest(f"expected {message.__struct_encode_fields__[0]}, but the request holds {others[0]}")
    return msgspec.json.encode(regular)


def _unwrapped(document: Any) -> Any:
    """The request out of a query API's reply: Tempo puts it under "trace", and Jaeger under "result"."""
    if isinstance(document, dict) and document.keys().isdisjoint((*_SIGNAL_KEYS, "batches")):
        return next((held for key in ("trace", "result") if isinstance(held := document.get(key), dict)), document)
    return document


def _regular(value: Any, layout: inspect.Type, reasons: Counter[str]) -> Any:
    """Mend what has one meaning. What has none is left as it is, for `decode` to name."""
    if isinstance(value, str):
        return value if value.isascii() else well_formed(value)  # most text is spared the call
    if isinstance(value, float):
        if not math.isfinite(value):
            return json.dumps(value)
        return int(value) if isinstance(layout, inspect.IntType) else value
    if isinstance(layout, inspect.UnionType):
        layout = layout.types[0]
    if isinstance(value, dict) and isinstance(layout, inspect.StructType):
        fields = _fields(layout.cls)
        return {
            known.encode_name: _regular(item, known.type, reasons)
            for key, item in value.items()
            if item is not None and (known := fields.get(key))
        }
    if isinstance(value, list) and isinstance(layout, inspect.ListType):
        part = getattr(layout.item_type, "cls", None)
        if part and not all(isinstance(item, dict) for item in value):
            return [None]  # the same fault, without a walk over what may be millions of numbers
        items = [_regular(item, layout.item_type, reasons) for item in value]
        return [item for item in items if _fits(item, part, reasons)] if part in (Span, LogRecord) else items
    return {} if isinstance(value, dict) else [] if isinstance(value, list) else value


def _fits(item: Any, record: type[JsonMessage], reasons: Counter[str]) -> bool:
    try:
        msgspec.convert(item, record, strict=False)
    except msgspec.ValidationError as error:
        reasons[str(error)[:200]] += 1
        return False
    return True


_layout = functools.cache(inspect.type_info)


@functools.cache
def _fields(message: type[JsonMessage]) -> dict[str, inspect.Field]:
    """A message's fields under each of their spellings."""
    layout = _layout(message)
    assert isinstance(layout, inspect.StructType)
    fields = {key: known for known in layout.fields if known.name != "depth" for key in (known.name, known.encode_name)}
    return fields | {old: fields[new] for old, new in _OLD_KEYS.items() if new in fields}
