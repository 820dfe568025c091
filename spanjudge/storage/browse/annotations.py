"""What the pages and the API read of annotations, without a pass over all their text."""

from collections.abc import Mapping, Sequence
from typing import Literal

import pyarrow as pa

from spanjudge.storage.annotations import IS_PICKED
from spanjudge.storage.lookup import SESSION_MARK, SUBJECT, find, members
from spanjudge.storage.reader import Reader, Row
from spanjudge.storage.views import ANNOTATION_COLUMNS, GENERATION
from spanjudge.storage.views.results import is_named
from spanjudge.storage.within import Among, Within

_SUBJECTS = f"SELECT DISTINCT unnest([trace_id, span_id, '{SESSION_MARK}' || session_id]) AS id FROM span_rows"
_TARGET_ID = "coalesce(span_id, trace_id, session_id)"

Unit = Literal["span", "trace", "session"]

_RESULT = "a.name, a.score, a.label, a.status, a.annotator, a.rank, a.current"
_OF_SPANS = f"SELECT s.seq AS id, {_RESULT} FROM {{}} a JOIN span_rows s USING (trace_id, span_id)"
_OWN = {
    "span": _OF_SPANS.format("chosen_results"),
    "trace": f"SELECT trace_id AS id, {_RESULT} FROM chosen_results a",
    "session": f"""SELECT coalesce(t.session_id, a.session_id) AS id, {_RESULT}
                   FROM chosen_results a LEFT JOIN session_of_trace t USING (trace_id)""",
}
_SEEN = _OWN | {
    "span": _OF_SPANS.format("span_results"),
    "trace": f"""{_OWN["trace"]} UNION ALL SELECT t.trace_id, {_RESULT}
                 FROM session_of_judged t JOIN chosen_results a USING (session_id) WHERE scope = 'session'""",
}


def concerning(reader: Reader, seqs: Sequence[int], *, until: int = 2**63 - 1) -> Within:
    """Narrows a query to these spans, and to the annotations of them, their traces and their sessions.

    Annotations with a `seq` past `until` are left out.
    """
    return {"spans": Among(seqs), "annotations": Among([seq for seq in _seqs_concerning(reader, seqs) if seq <= until])}


def _seqs_concerning(reader: Reader, spans: Sequence[int]) -> list[int]:
    ids = reader.table(_SUBJECTS, within={"spans": Among(spans)})["id"].drop_null()
    return list(find(reader, SUBJECT, ids.to_pylist())["seq"].to_pylist())


def annotations(reader: Reader, within: Within, *, span_id: str | None, limit: int) -> list[Row]:
    """The rows of `annotations` but those of trials, smallest scope first, and for each name the one that counts first.

    Those of other spans than `span_id` are left out, and with None all but those of sessions.
    """
    return reader.rows(
        f"""SELECT {ANNOTATION_COLUMNS}, digest, current FROM ranked_annotations
            WHERE scope = 'session' OR $span IS NOT NULL AND (span_id IS NULL OR span_id = $span)
            ORDER BY span_id NULLS LAST, scope DESC, name, position, rank, seq DESC LIMIT $limit""",
        {"span": span_id, "limit": limit},
        within=within,
    )


def verdicts(reader: Reader, within: Within, unit: Unit, names: Sequence[str] = ()) -> dict[int | str, list[Row]]:
    """For each span's `seq`, `trace_id` or `session_id`, one summary per name of the results at or below it.

    Given `names`, it has those alone, as a filter sees them: with the results of what the span or trace is part of.
    """
    sql = scores_sql(unit, names) if names else _summaries(_OWN[unit])
    grouped: dict[int | str, list[Row]] = {}
    for row in reader.rows(f"{sql} ORDER BY name", within=within):
        grouped.setdefault(row["id"], []).append(row)
    return grouped


def scores_sql(unit: Unit, names: Sequence[str]) -> str:
    return _summaries(f"FROM ({_SEEN[unit]}) WHERE {is_named(names)}")


def _summaries(results: str) -> str:
    return f"""SELECT id, name, avg(score) AS score, count(*) FILTER (status = 'ok') AS scored,
                      CASE WHEN min(label) = max(label) THEN left(min(label), 60) END AS label,
                      arg_max(annotator, rank) AS annotator, bool_and(current) AS current
               FROM (FROM ({results}) WHERE id IS NOT NULL
                     QUALIFY {GENERATION} = min({GENERATION}) OVER (PARTITION BY id, name))
               WHERE status <> 'skipped' GROUP BY ALL"""


def stored_names(reader: Reader) -> list[str]:
    return list(reader.table("SELECT DISTINCT name FROM annotation_rows")[0].to_pylist())


def label_names(reader: Reader) -> list[Row]:
    """The names and scopes under which labels were picked by hand, each with some of its `labels`."""
    return reader.rows(
        f"""SELECT name, scope, coalesce(list(DISTINCT label) FILTER (label IS NOT NULL), [])[:20] AS labels
            FROM annotation_rows WHERE annotator = 'human' AND {IS_PICKED}
            GROUP BY ALL ORDER BY count(*) DESC LIMIT 100"""
    )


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
    seqs = rivals["seq"].to_pylist()
    within: Within = {"annotations": Among(seqs)}
    columns, view = ANNOTATION_COLUMNS, "current_annotations"
    if only_results:
        columns, view = f"{columns}, current, weight", "weighted_results"
        spans = _spans_under(reader, within)  # in a cascade, a weight depends on their other results too
        within = {"spans": Among(spans), "annotations": Among([*{*seqs, *_seqs_concerning(reader, spans)}])}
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
