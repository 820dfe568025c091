"""Spans with their results beside them, as `Store.spans()` and `spanjudge export` give them."""

from collections.abc import Iterator

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from spanjudge.storage.filters import Filter
from spanjudge.storage.history import merged, read_history
from spanjudge.storage.parts import in_parts
from spanjudge.storage.reader import Reader
from spanjudge.storage.within import Among

_FIELDS = ("score", "label", "explanation", "version", "current")
_PART_ROWS = 10_000


def joined_spans(reader: Reader, where: Filter) -> Iterator[pa.Table]:
    """One row per matching span, in order of arrival, with `eval.<name>.*` columns. In parts, at least one.

    The results are joined first and the spans' text is read a part at a time, so memory does not grow with the text.
    """
    tried = merged(read_history(folder.path) for folder in reader.folders).unadopted_trials()
    stored = reader.rows("SELECT DISTINCT name, scope, version FROM annotation_rows")
    names = sorted({row["name"] for row in stored if tuple(row.values()) not in tried})
    key = "seq" if len(reader.folders) == 1 else "seq, trace_id, span_id"  # each folder has its own `seq`
    matching = f"SELECT seq, trace_id, span_id FROM {where.source} WHERE {where.sql}"
    # One join for all names, since the time to plan a join for each grows far faster than their number.
    results = reader.table(
        f"""SELECT {key}, list(struct_pack(name, {", ".join(_FIELDS)})) AS results
            FROM ({matching}) LEFT JOIN (SELECT * EXCLUDE (seq) FROM span_results) USING (trace_id, span_id)
            GROUP BY {key} ORDER BY seq"""
        if names
        else f"SELECT {key} FROM ({matching}) ORDER BY seq"
    )
    for wanted in _parts(reader, results):
        keys = wanted.select(key.split(", ")).append_column("place", pa.array(np.arange(wanted.num_rows)))
        part = reader.table(
            f"SELECT spans.*, place FROM spans JOIN wanted USING ({key}) ORDER BY seq",
            within={"spans": Among(wanted["seq"].to_pylist())},
            given={"wanted": keys},
        )
        columns = dict(_eval_columns(wanted["results"].take(part["place"]), names)) if names else {}
        part = part.drop_columns("place")
        fields = [*part.schema, *(pa.field(title, column.type) for title, column in columns.items())]
        yield pa.Table.from_arrays([*part.columns, *columns.values()], schema=pa.schema(fields))


def _eval_columns(results: pa.ChunkedArray, names: list[str]) -> Iterator[tuple[str, pa.Array]]:
    """`results` has a list for each span, with at most one result of each name."""
    lists = results.combine_chunks()
    every, owners, spans = pc.list_flatten(lists), pc.list_parent_indices(lists), pa.array(np.arange(len(lists)))
    for name in names:
        is_named = pc.equal(every.field("name"), name)
        own = every.filter(is_named).take(pc.index_in(spans, owners.filter(is_named)))
        yield from ((f"eval.{name}.{field}", pc.struct_field(own, field)) for field in _FIELDS)


def _parts(reader: Reader, rows: pa.Table) -> Iterator[pa.Table]:
    if not rows.num_rows:
        yield rows
    for start in range(0, rows.num_rows, _PART_ROWS):
        some = rows.slice(start, _PART_ROWS)
        yield from (some[part] for part in in_parts(reader, some["seq"].to_pylist()))
