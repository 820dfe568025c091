"""What the pages and the API read of annotations, without a pass over all their text."""

from collections.abc import Mapping, Sequence

import pyarrow as pa

from spanjudge.storage.lookup import SESSION_MARK, SUBJECT, find, members
from spanjudge.storage.reader import Among, Reader, Row, Within
from spanjudge.storage.views import ANNOTATION_COLUMNS, GENERATION

_SUBJECTS = f"SELECT DISTINCT unnest([trace_id, span_id, '{SESSION_MARK}' || session_id]) AS id FROM span_rows"
_TARGET_ID = "coalesce(span_id, trace_id, session_id)"


def concerning(reader: Reader, seqs: Sequence[int]) -> Within:
    """Narrows a query to these spans, and to the annotations of them, their traces and their sessions."""
    ids = reader.table(_SUBJECTS, within={"spans": Among(seqs)})["id"].drop_null()
    found = find(reader, SUBJECT, ids.to_pylist())
    return {"spans": Among(seqs), "annotations": Among(found["seq"].to_pylist())}


def annotations(reader: Reader, within: Within, *, span_id: str | None = None, limit: int) -> list[Row]:
    """The rows of `annotations` but those of trials, smallest scope first, and for each name the one that counts first.

    With `span_id`, those of other spans are left out.
    """
    return reader.rows(
        f"""SELECT {ANNOTATION_COLUMNS}, digest, current FROM ranked_annotations
            WHERE $span IS NULL OR span_id IS NULL OR span_id = $span
            ORDER BY span_id NULLS LAST, scope DESC, name, position, rank, seq DESC LIMIT $limit""",
        {"span": span_id, "limit": limit},
        within=within,
    )


def verdicts(reader: Reader, within: Within, by: str) -> dict[str, list[Row]]:
    """For each `trace_id`, `span_id` or `session_id`, one summary per name of the results at or below it."""
    rows = reader.rows(
        f"""SELECT {by} AS key, name, avg(score) AS score, count(*) FILTER (status = 'ok') AS scored,
                   CASE WHEN min(label) = max(label) THEN left(min(label), 60) END AS label,
                   arg_max(annotator, rank) AS annotator, bool_and(current) AS current
            FROM (FROM chosen_results WHERE {by} IS NOT NULL
                  QUALIFY {GENERATION} = min({GENERATION}) OVER (PARTITION BY {by}, name))
            WHERE status <> 'skipped' GROUP BY ALL ORDER BY name""",
        within=within,
    )
    grouped: dict[str, list[Row]] = {}
    for row in rows:
        grouped.setdefault(row["key"], []).append(row)
    return grouped


def annotation_page(
    reader: Reader, equal: Mapping[str, str], *, before: int | None, limit: int, only_results: bool = False
) -> tuple[list[Row], int | None]:
    """Current rows whose columns have these values, newest first, and the `before` of the next page if there is one.

    They are rows of `annotations` or, with `only_results`, of `results`. Replaced rows take up a place, so a page may
    be short.
    """
    tests = {column: f"{column} = ${column}" for column in equal}
    values: dict[str, object] = {**equal, "before": 2**63 - 1 if before is None else before}
    if "session_id" in tests:
        tests["session_id"] = "session_id IN $session_id"
        values["session_id"] = reader.stored_forms(equal["session_id"])
    if "trace_id" in tests:  # a result from outside may name only its span
        its_spans = "SELECT span_id FROM span_rows WHERE trace_id = $trace_id"
        tests["trace_id"] = f"(trace_id = $trace_id OR trace_id IS NULL AND span_id IN ({its_spans}))"
    page = reader.table(
        f"""SELECT seq, name, {_TARGET_ID} AS target FROM annotation_rows
            WHERE {" AND ".join([*tests.values(), "seq < $before"])} ORDER BY seq DESC LIMIT {limit + 1:d}""",
        values,
    )
    given: dict[str, pa.Table] = {"page": page[:limit]}
    rivals = reader.table(
        f"SELECT seq FROM annotation_rows WHERE (name, {_TARGET_ID}) IN (SELECT (name, target) FROM page)", given=given
    )
    within: Within = {"annotations": Among(rivals["seq"].to_pylist())}
    columns, view = ANNOTATION_COLUMNS, "current_annotations"
    if only_results:
        columns, view = f"{columns}, current, weight", "weighted_results"
        within = {**within, "spans": Among(_spans_under(reader, within))}
    rows = reader.rows(
        f"SELECT {columns} FROM {view} WHERE seq IN (SELECT seq FROM page) ORDER BY seq DESC",
        within=within,
        given=given,
    )
    return rows, page["seq"][limit - 1].as_py() if page.num_rows > limit else None


def _spans_under(reader: Reader, within: Within) -> list[int]:
    """Of the traces and sessions that these annotations are about. Their weights depend on no other spans."""
    ids = reader.table("SELECT DISTINCT trace_id, session_id FROM placed_annotations", within=within)
    units = ("trace", "session")
    return list({seq for unit in units for seq in members(reader, unit, ids[f"{unit}_id"].drop_null().to_pylist())})


def versions(reader: Reader, names: Sequence[str]) -> list[Row]:
    """Every version of these evaluators that has written a result, newest first."""
    return reader.rows(
        """SELECT name, version, count(*) AS results, min(received_at) AS first_at, max(received_at) AS last_at
           FROM annotation_rows WHERE name IN $names AND version IS NOT NULL
           GROUP BY ALL ORDER BY last_at DESC LIMIT 100""",
        {"names": list(names)},
    )


def labels(reader: Reader, name: str, version: str) -> dict[str, float | None]:
    """The commonest labels that an evaluator has given, each with its score if that is always the same."""
    rows = reader.rows(
        """SELECT label, CASE WHEN min(score) = max(score) THEN min(score) END AS score FROM annotation_rows
           WHERE name = ? AND version = ? AND label IS NOT NULL GROUP BY label ORDER BY count(*) DESC LIMIT 9""",
        [name, version],
    )
    return {row["label"]: row["score"] for row in rows}
