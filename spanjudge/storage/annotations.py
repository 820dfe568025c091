"""Annotations on their way to the table: as rows, as an inbox entry, and back."""

from collections.abc import Mapping, Sequence
from operator import attrgetter
from typing import Any, Literal

import msgspec
import pyarrow as pa

from spanjudge.storage import compute as pc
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

_SHARED = "shared"  # the column that `shared_rows` makes
_SHARED_UP_TO_BYTES = 256
_CHUNK_ROWS = 1_000  # shorter chunks cost more to handle than to copy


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


def shared_rows(annotations: Sequence[Annotation], picks: pa.Array, own: pa.Table) -> pa.Table:
    """For `table_entry`: rows that have `own` columns, and the rest from the annotations at the places `picks`.

    Those cross the inbox once, which halves its work. Long ones do not, as the writer bounds a batch by its size there.
    """
    shared = annotation_table(annotations).drop_columns(own.column_names).to_struct_array().combine_chunks()
    texts = (shared.field(name) for name in ("label", "explanation", "metadata"))
    if any((pc.max(pc.binary_length(text)).as_py() or 0) > _SHARED_UP_TO_BYTES for text in texts):
        shared, picks = shared.take(picks), pa.arange(0, len(picks)).cast(picks.type)
    return own.append_column(_SHARED, pa.DictionaryArray.from_arrays(picks, shared))


def table_entry(rows: pa.Table) -> Entry:
    sink, schema = pa.BufferOutputStream(), rows.schema if _SHARED in rows.column_names else ANNOTATIONS
    with pa.ipc.new_stream(sink, schema) as stream:
        stream.write_table(rows.select(schema.names))
    return Entry("annotations", "arrow", sink.getvalue().to_pybytes(), rows.num_rows)


def decode_annotations(queued: Sequence[Queued]) -> pa.Table:
    parts = []
    for item in queued:
        content = pa.ipc.open_stream(item.entry.body).read_all()
        columns, count = dict(zip(content.column_names, content.columns, strict=True)), content.num_rows
        if _SHARED in columns:
            shared = pa.chunked_array([chunk.dictionary_decode() for chunk in columns[_SHARED].chunks])
            columns |= zip((field.name for field in shared.type), shared.flatten(), strict=True)
        columns["seq"] = pa.arange(item.last_seq - count + 1, item.last_seq + 1)
        columns["received_at"] = pa.repeat(pa.scalar(item.received_us, ARRIVAL.field("received_at").type), count)
        columns["imported"] = pa.repeat(item.entry.imported, count)
        parts.append(pa.table(columns, schema=pa.schema([*ARRIVAL, *ANNOTATIONS])))
    rows = pa.concat_tables(parts)
    return rows.combine_chunks() if rows.num_rows < _CHUNK_ROWS * len(parts) else rows


def _array(values: Sequence[Any], kind: pa.DataType) -> pa.Array:
    try:
        return pa.array(values, kind)
    except UnicodeEncodeError:  # half an emoji, from a judge or a user's slicing
        return pa.array([value and well_formed(value) for value in values], kind)
