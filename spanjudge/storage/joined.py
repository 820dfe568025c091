"""Spans with their results beside them, as `Store.spans()` and `spanjudge export` give them."""

import itertools
from collections.abc import Iterator

import pyarrow as pa

from spanjudge.storage.filters import Filter
from spanjudge.storage.history import merged, read_history
from spanjudge.storage.parts import in_parts
from spanjudge.storage.reader import Reader
from spanjudge.storage.views import joined_result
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
    titles = {
        f"joined{index}_{field}": f"eval.{name}.{field}"
        for (index, name), field in itertools.product(enumerate(names), _FIELDS)
    }
    source = where.source + "".join(joined_result(name, f"joined{index}") for index, name in enumerate(names))
    key = "seq" if len(reader.folders) == 1 else "seq, trace_id, span_id"  # each folder has its own `seq`
    results = reader.table(f"SELECT {', '.join([key, *titles])} FROM {source} WHERE {where.sql} ORDER BY seq")
    for wanted in _parts(reader, results):
        part = reader.table(
            f"SELECT spans.*, wanted.* EXCLUDE ({key}) FROM spans JOIN wanted USING ({key}) ORDER BY seq"
            if titles
            else f"FROM spans SEMI JOIN wanted USING ({key}) ORDER BY seq",
            within={"spans": Among(wanted["seq"].to_pylist())},
            given={"wanted": wanted},
        )
        fields = [field.with_name(titles.get(field.name, field.name)) for field in part.schema]
        yield pa.Table.from_arrays(part.columns, schema=pa.schema(fields))


def _parts(reader: Reader, rows: pa.Table) -> Iterator[pa.Table]:
    if not rows.num_rows:
        yield rows
    for start in range(0, rows.num_rows, _PART_ROWS):
        some = rows.slice(start, _PART_ROWS)
        yield from (some[part] for part in in_parts(reader, some["seq"].to_pylist()))
