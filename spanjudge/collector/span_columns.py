"""The columns of the `spans` table, from spans as they were sent."""

from collections.abc import Iterable, Sequence
from operator import attrgetter
from typing import Any

import msgspec

from spanjudge.collector.attribute_index import index_of
from spanjudge.collector.conventions import SpanFields, normalise_span
from spanjudge.collector.conventions.history import SharedMessages
from spanjudge.collector.id_attributes import redacted_attributes
from spanjudge.collector.otlp import messages as otlp
from spanjudge.collector.otlp.messages import Message
from spanjudge.privacy.policy import Policy
from spanjudge.privacy.pseudonyms import StorageRedactor, is_masked
from spanjudge.privacy.redaction import redacted
from spanjudge.storage import schema
from spanjudge.storage.schema import PROJECT_KEY

Row = tuple[Any, ...]
Columns = dict[str, Sequence[Any]]

INT64_MAX = 2**63 - 1
EARLIEST_NS = 10**17  # March 1973. A present-day time in seconds, milliseconds or microseconds is below it.
DAY_NS = 86_400 * 10**9

_SENT = ("span", "origin", *schema.ARRIVAL.names, "trace_id", "span_id", "parent_id")
_TIMES = ("start_time", "end_time", "start_ns", "end_ns", "duration_ms", "warning")
_JSON = ("attributes", "input_messages", "output_messages", "tool_calls", "available_tools", "documents")
_PLAIN = [name for name in SpanFields.__struct_fields__ if name not in (*_JSON, "session_id")]
_READ = (*_JSON, "session_id", *_PLAIN)

_json = msgspec.json.Encoder().encode
_plain_fields = attrgetter(*_PLAIN)


def _enum(prefix: str, *names: str) -> dict[int | str, str]:
    """An enum's names, under each way in which it is sent."""
    return {key: name for number, name in enumerate(names) for key in (number, str(number), name, prefix + name)}


_STATUSES = _enum("STATUS_CODE_", "UNSET", "OK", "ERROR")
_SPAN_KINDS = _enum("SPAN_KIND_", "UNSPECIFIED", "INTERNAL", "SERVER", "CLIENT", "PRODUCER", "CONSUMER")


class Origin:
    """What the spans of one resource and scope have in common, worked out once."""

    def __init__(
        self, resource: dict[str, Any], outer: Message, inner: Message, redact: StorageRedactor | None
    ) -> None:
        scope = inner.scope
        self.resource_json = _json(resource)
        self._named_project = _name(resource.get(PROJECT_KEY))
        self.project = self._named_project or _name(resource.get("service.name")) or "default"
        self.scope_name: str = scope.name
        self._shared = _present(
            scope=_present(
                name=scope.name,
                version=scope.version,
                schema_url=inner.schema_url,
                attributes=redacted_attributes(scope.attributes, redact),
                dropped_attributes=scope.dropped_attributes_count,
            ),
            resource=_present(
                schema_url=outer.schema_url,
                dropped_attributes=outer.resource.dropped_attributes_count,
                entities=[_entity(entity) for entity in outer.resource.entity_refs],
            ),
        )
        self.size = len(self.resource_json) + len(_json(self._shared))
        self._encoded: dict[Row, bytes] = {}

    def project_of(self, on_span: Any) -> str:
        """The resource's name wins, except over an experiment's, whose spans come through the application's own SDK."""
        name = _name(on_span)
        return name if name.startswith(schema.OWN_PROJECTS) else self._named_project or name or self.project

    def otel_json(self, span: Message, overwritten: list[list[Any]] | None) -> bytes:
        key = (span.kind, span.flags, span.trace_state, span.dropped_events_count, span.dropped_links_count)
        if not overwritten and key in self._encoded:
            return self._encoded[key]
        kind, flags, trace_state, dropped_events, dropped_links = key
        own = _present(
            kind=_SPAN_KINDS.get(kind, kind),
            flags=flags,
            trace_state=trace_state,
            dropped_events=dropped_events,
            dropped_links=dropped_links,
            overwritten_attributes=overwritten,
        )
        encoded = _json(own | self._shared)
        if not overwritten:
            self._encoded[key] = encoded
        return encoded


def span_columns(sent: Sequence[Row], redact: StorageRedactor | None, policy: Policy) -> Columns:
    """Each of `sent` is a span, its `Origin`, its values for `schema.ARRIVAL` and its three ids.

    A step at a time for all the spans is a fifth faster than a span at a time.
    """
    columns = by_name(_SENT, sent)
    spans, origins = columns["span"], columns["origin"]
    statuses, pairs = [span.status for span in spans], [span.attributes for span in spans]
    names, messages = [span.name for span in spans], [status.message for status in statuses]
    if redact:
        names, messages = list(map(redact, names)), list(map(redact, messages))
    attributes = [redacted_attributes(each, redact) for each in pairs]
    events = [[_event(event, redact) for event in each] if (each := span.events) else [] for span in spans]
    codes = [_STATUSES.get(status.code, "UNSET") for status in statuses]
    scopes = [origin.scope_name for origin in origins]
    columns |= by_name(_TIMES, map(_times, spans, columns["received_at"]))

    read, warnings = [], list(columns["warning"])
    for name, own, happened, scope, code in zip(names, attributes, events, scopes, codes, strict=True):
        try:
            fields = normalise_span(
                name, own, happened, scope, failed=code == "ERROR", own_keys=policy.attributes, own_prices=policy.prices
            )
            read.append(_encoded(fields, own))
        except Exception as error:
            failure = f"could not be normalised: {error!r:.200}"
            warnings[len(read)] = "; ".join(filter(None, [warnings[len(read)], failure]))
            read.append(_encoded(SpanFields(), own))
    columns |= by_name(_READ, read) | by_name(schema.SPAN_INDEX.names, map(index_of, attributes, scopes))

    return columns | {
        "project": [
            origin.project_of(own[PROJECT_KEY]) if PROJECT_KEY in own else origin.project
            for origin, own in zip(origins, attributes, strict=True)
        ],
        "name": names,
        "status": ["ERROR" if failed else code for failed, code in zip(columns["failed"], codes, strict=True)],
        "status_message": [message or None for message in messages],
        "resource": [origin.resource_json for origin in origins],
        "events": [_json(each) if each else None for each in events],
        "links": [_json([_link(link, redact) for link in each]) if (each := span.links) else None for span in spans],
        "otel": [
            origin.otel_json(span, _overwritten(each, redact) if len(own) < len(each) else None)
            for span, origin, each, own in zip(spans, origins, pairs, attributes, strict=True)
        ],
        "dropped_attributes": [span.dropped_attributes_count for span in spans],
        "warning": warnings,
    }


def by_name(names: Sequence[str], rows: Iterable[Row]) -> Columns:
    return dict(zip(names, zip(*rows, strict=True), strict=True))


def _encoded(fields: SpanFields, attributes: dict[str, Any]) -> Row:
    """The values for `_READ`. Encoding here lets a value that is nested too deeply fail only its own span."""
    sent, replies, calls = fields.input_messages, fields.output_messages, fields.tool_calls
    if type(sent) is SharedMessages:
        attributes = {key: sent.quoted if value is sent.text else value for key, value in attributes.items()}
    return (
        _json(attributes),
        None if sent is None else sent.json if type(sent) is SharedMessages else _json(sent),
        None if replies is None else _json(replies),
        None if calls is None else _json(calls),
        None if fields.available_tools is None else _json(fields.available_tools),
        None if fields.documents is None else _json(fields.documents),
        None if is_masked(fields.session_id or "") else fields.session_id,  # else all such sessions would be one
        *_plain_fields(fields),
    )


def _times(span: Message, received_us: int) -> Row:
    start, end = span.start_time_unix_nano, span.end_time_unix_nano
    if EARLIEST_NS <= start <= end <= INT64_MAX:
        warning = "the span starts more than a day after it arrived" if start > received_us * 1000 + DAY_NS else None
        return start // 1000, end // 1000, start, end, (end - start) / 1e6, warning
    return _microseconds(start), _microseconds(end), clamped(start), clamped(end), None, _clock_fault(start, end)


def _event(event: Message, redact: StorageRedactor | None) -> dict[str, Any]:
    return {
        "name": redact(event.name) if redact else event.name,
        "time_ns": event.time_unix_nano,
        "attributes": redacted_attributes(event.attributes, redact),
    } | _present(dropped_attributes=event.dropped_attributes_count)


def _link(link: Message, redact: StorageRedactor | None) -> dict[str, Any]:
    return {
        "trace_id": _linked_id(link.trace_id, otlp.TRACE_ID_BYTES),
        "span_id": _linked_id(link.span_id, otlp.SPAN_ID_BYTES),
        "attributes": redacted_attributes(link.attributes, redact),
    } | _present(trace_state=link.trace_state, flags=link.flags, dropped_attributes=link.dropped_attributes_count)


def _linked_id(sent: bytes | str, size: int) -> str:
    """A link may point nowhere, so an invalid id is kept as it came."""
    return otlp.hex_id(sent, size) or (sent if isinstance(sent, str) else sent.hex())


def _entity(entity: Message) -> dict[str, Any]:
    keys = {"id_keys": list(entity.id_keys), "description_keys": list(entity.description_keys)}
    return _present(type=entity.type, schema_url=entity.schema_url, **keys)


def _overwritten(pairs: Sequence[Message], redact: StorageRedactor | None) -> list[list[Any]]:
    """The earlier values of keys that were sent more than once, or that redaction made alike, as [key, value]."""
    keys = [redact.name(pair.key) if redact else pair.key for pair in pairs]
    last = {key: position for position, key in enumerate(keys)}
    return [
        [key, redacted(otlp.plain(pairs[position].value), redact, key)]
        for position, key in enumerate(keys)
        if position < last[key]
    ]


def _clock_fault(start: int, end: int) -> str:
    for which, time_ns in (("start", start), ("end", end)):
        if time_ns == 0:
            return f"the {which} time is missing"
        if time_ns < EARLIEST_NS:
            return f"the {which} time, {time_ns}, is before 1973: is it in nanoseconds?"
        if time_ns > INT64_MAX:
            return f"the {which} time, {time_ns}, is after 2262"
    return "the span ends before it starts"


def _microseconds(time_ns: int) -> int | None:
    return time_ns // 1000 if 0 < time_ns <= INT64_MAX else None


def clamped(time_ns: int) -> int:
    return max(0, min(time_ns, INT64_MAX))


def _name(value: Any) -> str:
    return str(value) if isinstance(value, str | int) else ""


def _present(**fields: Any) -> dict[str, Any]:
    return {key: value for key, value in fields.items() if value}
