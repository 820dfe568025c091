"""Spans with their results beside them, as `Store.spans()` and `spanjudge export` give them."""

import itertools
from collections.abc import Iterator

import pyarrow as pa

from spanjudge.storage.filters import Filter
from spanjudge.storage.reader import Among, Reader
from spanjudge.storage.views import joined_results

_FIELDS = ("score", "label", "explanation")
_PART_ROWS = 10_000


def joined_spans(reader: Reader, where: Filter) -> Iterator[pa.Table]:
    """One row per matching span, in order of arrival, with `eval.<name>.*` columns. In parts, at least one.

    The results are joined first and the spans' text is read a part at a time, so memory does not grow with the text.
    """
    names = [row["name"] for row in reader.rows("SELECT DISTINCT name FROM annotation_rows ORDER BY name")]
    titles = {
        f"joined{index}_{field}": f"eval.{name}.{field}"
        for (index, name), field in itertools.product(enumerate(names), _FIELDS)
    }
    source = where.source + joined_results(names, "joined")
    results = reader.table(f"SELECT {', '.join(['seq', *titles])} FROM {source} WHERE {where.sql} ORDER BY seq")
    for start in range(0, results.num_rows or 1, _PART_ROWS):
        wanted = results.slice(start, _PART_ROWS)
        part = reader.table(
            "SELECT spans.*, wanted.* EXCLUDE (seq) FROM spans JOIN wanted USING (seq) ORDER BY seq"
            if titles
            else "FROM spans ORDER BY seq",
            within={"spans": Among(wanted["seq"].to_pylist())},
            given={"wanted": wanted},
        )
        fields = [field.with_name(titles.get(field.name, field.name)) for field in part.schema]
        yield pa.Table.from_arrays(part.columns, schema=pa.schema(fields))
