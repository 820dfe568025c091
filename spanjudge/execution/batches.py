"""Cases as an Arrow batch, for the way to other machines. What is unpacked equals what was packed.

The record is a struct column. A field that is text or None throughout is Arrow text. Any other is JSON text, as in the
tables: an inferred type would turn 1 into 1.0, refuse a big integer, and give each object the keys of its neighbours.
"""

import json  # msgspec would write NaN and infinity as null
from collections.abc import Sequence
from typing import Any

import pyarrow as pa

from spanjudge.execution.assess import Case

_ABSENT = object()
_JSON = {b"encoding": b"json"}  # in such a field, Arrow's null is an absent key, and None is the text `null`


def pack(cases: Sequence[Case]) -> pa.RecordBatch:
    """The records must hold only what JSON can, with their fields in one order, as those of an evaluator do."""
    names = dict.fromkeys(name for case in cases for name in case.record)
    packed = [_pack_field(name, [case.record.get(name, _ABSENT) for case in cases]) for name in names]
    kind = pa.struct(field for field, _ in packed)
    return pa.record_batch(
        {
            "record": pa.StructArray.from_buffers(kind, len(cases), [None], children=[array for _, array in packed]),
            "partial": pa.array([case.partial for case in cases], pa.bool_()),
            "known": pa.array([case.known for case in cases], pa.int64()),
            "refusal": pa.array([case.refusal for case in cases], pa.string()),
            "failed": pa.array([case.failed for case in cases], pa.bool_()),
            "former": pa.array([json.dumps(case.former) for case in cases], pa.large_string()),
        }
    )


def unpack(batch: pa.RecordBatch) -> list[Case]:
    cases = [Case(**row | {"former": json.loads(row["former"])}) for row in batch.to_pylist()]
    for name in (field.name for field in batch["record"].type if field.metadata == _JSON):
        for case in cases:
            if (text := case.record[name]) is None:
                del case.record[name]
            else:
                case.record[name] = json.loads(text)
    return cases


def _pack_field(name: str, values: list[Any]) -> tuple[pa.Field, pa.Array]:
    field = pa.field(name, pa.large_string())
    if not all(value is None or isinstance(value, str) for value in values):
        field = field.with_metadata(_JSON)
        values = [None if value is _ABSENT else json.dumps(value) for value in values]
    return field, pa.array(values, field.type)
