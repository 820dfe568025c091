"""From acknowledged requests to rows of the `spans` and `logs` tables. Every stored span passes through here once."""

import hashlib
import logging
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

import msgspec
import pyarrow as pa
import pyarrow.compute as pc

from spanjudge.collector.conventions import LogFields, normalise_log
from spanjudge.collector.exported_logs import pop_exported_id
from spanjudge.collector.id_attributes import redacted_attributes
from spanjudge.collector.limits import MAX_REPEATED_BYTES
from spanjudge.collector.otlp import messages as otlp
from spanjudge.collector.span_columns import Columns, Origin, Row, by_name, clamped, span_columns
from spanjudge.privacy.policy import Policy
from spanjudge.privacy.pseudonyms import StorageRedactor
from spanjudge.privacy.redaction import redacted
from spanjudge.storage import schema
from spanjudge.storage.inbox import Queued

BYTES_AT_ONCE = 3 << 20  # of requests whose rows are held as Python objects, which take several times the memory

_SPAN_ROW = pa.schema([*schema.ARRIVAL, *schema.SPANS, *schema.SPAN_INDEX])
_LOG_ROW = pa.schema([*schema.ARRIVAL, *schema.LOGS])

log = logging.getLogger(__name__)
_json = msgspec.json.Encoder().encode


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
    held: list[Row] = []
    repeated_bytes = held_bytes = 0
    for index, item in enumerate(queued):
        for origin, own in _spans(item, redact):
            held += own
            repeated_bytes += origin.size * len(own)
        if index and repeated_bytes > MAX_REPEATED_BYTES:
            raise BatchTooLarge(queued[index - 1].last_seq)
        held_bytes += item.entry.size
        if held and (held_bytes >= BYTES_AT_ONCE or item is queued[-1]):
            parts.append(_table(span_columns(held, redact, policy or Policy()), _SPAN_ROW))
            held, held_bytes = [], 0
    return pa.concat_tables(parts) if parts else _SPAN_ROW.empty_table()


def log_rows(queued: Sequence[Queued], *, redact: StorageRedactor | None = None) -> pa.Table:
    """A row for each log record that names a span and holds GenAI content. `redact` is as for `span_rows`."""
    rows = [row for item in queued for row in _logs(item, redact)]
    return _table(by_name(_LOG_ROW.names, rows), _LOG_ROW) if rows else _LOG_ROW.empty_table()


def _table(columns: Columns, row: pa.Schema) -> pa.Table:
    return pa.table([_array(columns[name], kind) for name, kind in zip(row.names, row.types, strict=True)], schema=row)


def _array(values: Sequence[Any], kind: pa.DataType) -> pa.Array:
    if not isinstance(next(filter(None, values), None), bytes):
        return pa.array(values, kind)
    # JSON that we encoded, which is most of the bytes. Joined in one copy, it takes a sixth of pa.array's time.
    sizes = pa.array([0, *[len(value) if value else 0 for value in values]], pa.int64())
    present, offsets = sizes[1:].cast(pa.bool_()), pc.cumulative_sum(sizes)
    buffers = [present.buffers()[1], offsets.buffers()[1], pa.py_buffer(b"".join(filter(None, values)))]
    return pa.Array.from_buffers(pa.large_string(), len(values), buffers).cast(kind)


def _spans(item: Queued, redact: StorageRedactor | None) -> Iterator[tuple[Origin, list[Row]]]:
    entry = item.entry
    seq = item.last_seq - entry.count
    for resource_spans in otlp.decode(entry.body, "spans", entry.encoding).resource_spans:
        resource = redacted_attributes(resource_spans.resource.attributes, redact)
        for scope_spans in resource_spans.scope_spans:
            origin, own = Origin(resource, resource_spans, scope_spans, redact), []
            for span in scope_spans.spans:
                try:
                    ids = otlp.span_ids(span)
                except ValueError:
                    continue  # the sender was told
                seq += 1
                own.append((span, origin, seq, item.received_us, entry.imported, *ids))
            yield origin, own


def _logs(item: Queued, redact: StorageRedactor | None) -> Iterator[Row]:
    entry = item.entry
    seq = item.last_seq - entry.count
    occurrences: Counter[bytes] = Counter()
    for record in otlp.log_records(otlp.decode(entry.body, "logs", entry.encoding)):
        try:
            ids = otlp.record_ids(record)
        except ValueError:
            continue
        attributes, body = redacted_attributes(record.attributes, redact), redacted(otlp.plain(record.body), redact)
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
        time_ns = clamped(times[0] or times[1])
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
