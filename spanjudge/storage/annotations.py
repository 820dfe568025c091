"""Annotations on their way to the table: as rows, as an inbox entry, and back."""

from collections.abc import Mapping, Sequence
from operator import attrgetter
from typing import Any, Literal

import msgspec
import pyarrow as pa

from spanjudge.storage.inbox import Entry, Queued
from spanjudge.storage.schema import ANNOTATIONS, ARRIVAL
from spanjudge.text import metadata_json, well_formed

Scope = Literal["span", "document", "trace", "session"]
Status = Literal["ok", "skipped", "error"]
Annotator = Literal["code", "llm", "human"]

FROM_EVENT = "otlp-event"  # starts the `identifier` of each annotation that came as an OTLP event

# A label given on a target's own page has this before its identifier. It is no part of a random sample.
PICKED = "picked:"
IS_PICKED = f"starts_with(identifier, '{PICKED}')"

# The columns that name a target of each scope.
IDS = {
    "span": ("trace_id", "span_id"),
    "document": ("trace_id", "span_id", "position"),
    "trace": ("trace_id",),
    "session": ("session_id",),
}
# The same as SQL for a monitor's results, which know their span's `seq`. That number joins faster than the ids.
SHORT_KEYS = {"span": "target_seq", "document": "target_seq, position", "trace": "trace_id", "session": "session_id"}


class Annotation(msgspec.Struct, kw_only=True, gc=False):
    """One row of `schema.ANNOTATIONS`."""

    name: str
    version: str | None = None
    scope: Scope
    trace_id: str | None = None
    span_id: str | None = None
    position: int | None = None
    session_id: str | None = None
    status: Status = "ok"
    score: float | None = None
    label: str | None = None
    explanation: str | None = None
    annotator: Annotator
    identifier: str = ""
    monitor: str | None = None
    metadata: Mapping[str, Any] | None = None
    digest: int | None = None
    target_seq: int | None = None
    as_of: int | None = None


def annotation_entry(annotations: Sequence[Annotation]) -> Entry:
    return table_entry(annotation_table(annotations))


def annotation_table(annotations: Sequence[Annotation]) -> pa.Table:
    columns = {name: list(map(attrgetter(name), annotations)) for name in Annotation.__struct_fields__}
    columns["metadata"] = [metadata_json(metadata) if metadata else None for metadata in columns["metadata"]]
    return pa.table([_array(columns[field.name], field.type) for field in ANNOTATIONS], schema=ANNOTATIONS)


def table_entry(rows: pa.Table) -> Entry:
    sink = pa.BufferOutputStream()
    with pa.ipc.new_stream(sink, ANNOTATIONS) as stream:
        stream.write_table(rows.select(ANNOTATIONS.names))
    return Entry("annotations", "arrow", sink.getvalue().to_pybytes(), rows.num_rows)


def decode_annotations(queued: Sequence[Queued]) -> pa.Table:
    parts = []
    for item in queued:
        content = pa.ipc.open_stream(item.entry.body).read_all()
        count = content.num_rows
        arrival = [
            pa.arange(item.last_seq - count + 1, item.last_seq + 1),
            pa.repeat(pa.scalar(item.received_us, ARRIVAL.field("received_at").type), count),
            pa.repeat(item.entry.imported, count),
        ]
        parts.append(pa.table([*arrival, *content.columns], schema=pa.schema([*ARRIVAL, *ANNOTATIONS])))
    return pa.concat_tables(parts).combine_chunks()


def _array(values: Sequence[Any], kind: pa.DataType) -> pa.Array:
    try:
        return pa.array(values, kind)
    except UnicodeEncodeError:  # half an emoji, from a judge or a user's slicing
        return pa.array([value and well_formed(value) for value in values], kind)
