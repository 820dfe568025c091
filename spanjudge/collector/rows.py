"""From acknowledged requests to rows of the `spans` and `logs` tables. Every stored span passes through here once."""

import hashlib
import logging
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

import msgspec
import pyarrow as pa
import pyarrow.compute as pc

from spanjudge.collector.attribute_index import index_of
from spanjudge.collector.conventions import LogFields, SpanFields, normalise_log, normalise_span
from spanjudge.collector.conventions.history import SharedMessages
from spanjudge.collector.exported_logs import pop_exported_id
from spanjudge.collector.id_attributes import redacted_attribute
from spanjudge.collector.limits import MAX_REPEATED_BYTES
from spanjudge.collector.otlp import messages as otlp
from spanjudge.collector.otlp.messages import Message
from spanjudge.privacy.policy import Policy
from spanjudge.privacy.pseudonyms import StorageRedactor, is_masked
from spanjudge.privacy.redaction import redacted
from spanjudge.storage import schema
from spanjudge.storage.inbox import Queued
from spanjudge.storage.schema import PROJECT_KEY

Row = tuple[Any, ...]

INT64_MAX = 2**63 - 1
EARLIEST_NS = 10**17  # March 1973. A present-day time in seconds, milliseconds or microseconds is below it.
DAY_NS = 86_400 * 10**9
BYTES_AT_ONCE = 3 << 20  # of requests whose rows are held as Python objects, which take several times the memory

_SPAN_ROW = pa.schema([*schema.SPANS, *schema.SPAN_INDEX])

log = logging.getLogger(__name__)
_json = msgspec.json.Encoder().encode


def _enum(prefix: str, *names: str) -> dict[int | str, str]:
    """An enum's names, under each way in which it is sent."""
    return {key: name for number, name in enumerate(names) for key in (number, str(number), name, prefix + name)}


_STATUSES = _enum("STATUS_CODE_", "UNSET", "OK", "ERROR")
_SPAN_KINDS = _enum("SPAN_KIND_", "UNSPECIFIED", "INTERNAL", "SERVER", "CLIENT", "PRODUCER", "CONSUMER")


class BatchTooLarge(Exception):
    """With a resource in each row, the requests make too much for one batch. Those up to `fitting_seq` do not."""

    def __init__(self, fitting_seq: int) -> None:
        self.fitting_seq = fitting_seq


def span_rows(
    queued: Sequence[Queued], *, redact: StorageRedactor | None = None, policy: Policy | None = None
) -> pa.Table:
    """A row for each span with valid ids, repeats included. `redact` rewrites every string value first.

    `policy` has the user's own attributes and prices.
    """
    parts: list[pa.Table] = []
    rows: list[Row] = []
    repeated_bytes = held_bytes = 0
    for index, item in enumerate(queued):
        for origin, own in _spans(item, redact, policy or Policy()):
            rows += own
            repeated_bytes += origin.size * len(own)
        if index and repeated_bytes > MAX_REPEATED_BYTES:  # so far, the rows only point to what they share
            raise BatchTooLarge(queued[index - 1].last_seq)
        if (held_bytes := held_bytes + len(item.entry.body)) >= BYTES_AT_ONCE:
            parts.append(_table(rows, _SPAN_ROW))
            rows, held_bytes = [], 0
    return pa.concat_tables([*parts, _table(rows, _SPAN_ROW)])


def log_rows(queued: Sequence[Queued], *, redact: StorageRedactor | None = None) -> pa.Table:
    """A row for each log record that names a span and holds GenAI content. `redact` is as for `span_rows`."""
    return _table([row for item in queued for row in _logs(item, redact)], schema.LOGS)


def _table(rows: list[Row], content: pa.Schema) -> pa.Table:
    columns = pa.schema([*schema.ARRIVAL, *content])
    if not rows:
        return columns.empty_table()
    values = zip(zip(*rows, strict=True), columns.types, strict=True)
    return pa.table([_array(column, kind) for column, kind in values], schema=columns)


def _array(values: Sequence[Any], kind: pa.DataType) -> pa.Array:
    if not isinstance(next(filter(None, values), None), bytes):
        return pa.array(values, kind)
    # JSON that we encoded, which is most of the bytes. Joined in one copy, it takes a sixth of pa.array's time.
    sizes = pa.array([0, *[len(value) if value else 0 for value in values]], pa.int64())
    present, offsets = sizes[1:].cast(pa.bool_()), pc.cumulative_sum(sizes)
    buffers = [present.buffers()[1], offsets.buffers()[1], pa.py_buffer(b"".join(filter(None, values)))]
    return pa.Array.from_buffers(pa.large_string(), len(values), buffers).cast(kind)


def _spans(item: Queued, redact: StorageRedactor | None, policy: Policy) -> Iterator[tuple["_Origin", list[Row]]]:
    entry = item.entry
    seq = item.last_seq - entry.count
    for resource_spans in otlp.decode(entry.body, "spans", entry.encoding).resource_spans:
        resource = _attributes(resource_spans.resource.attributes, redact)
        for scope_spans in resource_spans.scope_spans:
            origin, rows = _Origin(resource, resource_spans, scope_spans, redact), []
            for span in scope_spans.spans:
                try:
                    ids = otlp.span_ids(span)
                except ValueError:
                    continue  # the sender was told
                seq += 1
                rows.append(_span(span, ids, seq, item, origin, redact, policy))
            yield origin, rows


class _Origin:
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
                attributes=_attributes(scope.attributes, redact),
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


def _span(
    span: Message,
    ids: tuple[str, str, str | None],
    seq: int,
    item: Queued,
    origin: _Origin,
    redact: StorageRedactor | None,
    policy: Policy,
) -> Row:
    pairs, status = span.attributes, span.status
    name, status_message = span.name, status.message
    if redact:
        name, status_message = redact(name), redact(status_message)
    attributes = _attributes(pairs, redact)
    events = [_event(event, redact) for event in sent] if (sent := span.events) else []
    links = [_link(link, redact) for link in sent] if (sent := span.links) else []
    overwritten = _overwritten(pairs, redact) if len(attributes) < len(pairs) else None
    attributes_json, events_json = _json(attributes), _json(events) if events else None

    start, end = span.start_time_unix_nano, span.end_time_unix_nano
    warning = None
    if EARLIEST_NS <= start <= end <= INT64_MAX:
        times: Row = (start // 1000, end // 1000, start, end, (end - start) / 1e6)
        if start > item.received_us * 1000 + DAY_NS:
            warning = "the span starts more than a day after it arrived"
    else:
        times = (_microseconds(start), _microseconds(end), _clamped(start), _clamped(end), None)
        warning = _clock_fault(start, end)

    sent_status = _STATUSES.get(status.code, "UNSET")
    try:
        fields = normalise_span(
            name,
            attributes,
            events,
            origin.scope_name,
            failed=sent_status == "ERROR",
            own_keys=policy.attributes,
            own_prices=policy.prices,
        )
        content = _content(fields)
    except Exception as error:
        fields = SpanFields(kind="UNKNOWN")
        content = _content(fields)
        warning = "; ".join(filter(None, [warning, f"could not be normalised: {error!r:.200}"]))

    return (  # in the order of the schema
        seq,
        item.received_us,
        item.entry.imported,
        origin.project_of(attributes[PROJECT_KEY]) if PROJECT_KEY in attributes else origin.project,
        *ids,
        name,
        fields.kind,
        "ERROR" if fields.failed else sent_status,
        status_message or None,
        *times,
        *content,
        attributes_json,
        origin.resource_json,
        events_json,
        _json(links) if links else None,
        origin.otel_json(span, overwritten),
        fields.convention,
        span.dropped_attributes_count,
        warning,
        fields.awaits_logs,
        *index_of(attributes, origin.scope_name),
    )


def _content(fields: SpanFields) -> Row:
    sent = fields.input_messages
    return (
        fields.model,
        fields.provider,
        fields.input,
        fields.output,
        None if sent is None else sent.json if type(sent) is SharedMessages else _json(sent),
        None if fields.output_messages is None else _json(fields.output_messages),
        None if fields.tool_calls is None else _json(fields.tool_calls),
        fields.tool_name,
        None if fields.available_tools is None else _json(fields.available_tools),
        None if fields.documents is None else _json(fields.documents),
        fields.prompt_tokens,
        fields.completion_tokens,
        fields.cost_usd,
        None if is_masked(fields.session_id or "") else fields.session_id,  # else all such sessions would be one
        fields.user_id,
    )


def _event(event: Message, redact: StorageRedactor | None) -> dict[str, Any]:
    return {
        "name": redact(event.name) if redact else event.name,
        "time_ns": event.time_unix_nano,
        "attributes": _attributes(event.attributes, redact),
    } | _present(dropped_attributes=event.dropped_attributes_count)


def _link(link: Message, redact: StorageRedactor | None) -> dict[str, Any]:
    return {
        "trace_id": _linked_id(link.trace_id, otlp.TRACE_ID_BYTES),
        "span_id": _linked_id(link.span_id, otlp.SPAN_ID_BYTES),
        "attributes": _attributes(link.attributes, redact),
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


def _clamped(time_ns: int) -> int:
    return max(0, min(time_ns, INT64_MAX))


def _logs(item: Queued, redact: StorageRedactor | None) -> Iterator[Row]:
    entry = item.entry
    seq = item.last_seq - entry.count
    occurrences: Counter[bytes] = Counter()
    for record in otlp.log_records(otlp.decode(entry.body, "logs", entry.encoding)):
        try:
            ids = otlp.record_ids(record)
        except ValueError:
            continue
        attributes, body = _attributes(record.attributes, redact), redacted(otlp.plain(record.body), redact)
        exported_id = pop_exported_id(record, attributes) if entry.imported else None
        event_name = otlp.event_name(record, attributes)
        times = (record.time_unix_nano, record.observed_time_unix_nano)
        raw = (event_name or None, None if body is None else _json(body), _json(attributes))
        if (content := _log_content(event_name, body, attributes)) is None:
            continue
        # A user may say "yes" twice within one tick of the clock. Only a request that is sent again repeats both.
        digest = hashlib.blake2b(_json([ids, times, raw]), digest_size=16)
        occurrences[digest.digest()] += 1
        digest.update(b"%d" % occurrences[digest.digest()])
        seq += 1
        time_ns = _clamped(times[0] or times[1])
        yield (seq, item.received_us, entry.imported, *ids, exported_id or digest.hexdigest(), time_ns, *raw, *content)


def _log_content(event_name: str, body: Any, attributes: dict[str, Any]) -> Row | None:
    try:
        fields = normalise_log(event_name, body, attributes)
    except Exception as error:
        log.warning("A log record could not be normalised (%s) and is stored raw.", type(error).__name__)
        fields = LogFields()
    if fields is None:
        return None
    lists = (fields.input_messages, fields.output_messages, fields.tool_calls, fields.available_tools)
    return (fields.input, fields.output, *(None if items is None else _json(items) for items in lists))


def _attributes(pairs: Sequence[Message], redact: StorageRedactor | None) -> dict[str, Any]:
    attributes = otlp.attributes(pairs)
    if not redact:
        return attributes
    return {redact.name(key): redacted_attribute(key, value, redact) for key, value in attributes.items()}


def _name(value: Any) -> str:
    return str(value) if isinstance(value, str | int) else ""


def _present(**fields: Any) -> dict[str, Any]:
    return {key: value for key, value in fields.items() if value}
