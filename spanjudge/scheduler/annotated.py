"""Finds the stored rows that new annotations are about."""

from collections.abc import Collection

from spanjudge.storage import lookup
from spanjudge.storage.browse.annotations import concerning
from spanjudge.storage.reader import Reader
from spanjudge.storage.views.results import is_named
from spanjudge.storage.within import Between, Within

_SPAN = lookup.Key("spans", "span_id")


def around_results(reader: Reader, rows: Between, names: Collection[str], *, sessions: bool) -> Within | None:
    """All stored rows of the traces, or the sessions, that have an annotation of these names among these rows."""
    seqs = _annotated_spans(reader, rows, names)
    if seqs and sessions:
        seqs = lookup.session_members(reader, seqs)
    return concerning(reader, seqs) if seqs else None


def _annotated_spans(reader: Reader, rows: Between, names: Collection[str]) -> list[int]:
    """The `seq` of every span in the traces that the annotations among these rows, with these names, are about."""
    if not names or not reader.may_have("annotations", rows):
        return []
    (ids,) = reader.rows(
        f"""SELECT list(DISTINCT trace_id) FILTER (trace_id IS NOT NULL) AS traces,
                   list(DISTINCT span_id) FILTER (trace_id IS NULL AND span_id IS NOT NULL) AS spans,
                   list(DISTINCT session_id) FILTER (scope = 'session') AS sessions
            FROM annotation_rows WHERE {is_named(names)}""",
        within={"annotations": rows},
    )
    traces = set(ids["traces"] or ())
    for key, own in ((_SPAN, ids["spans"]), (lookup.SESSION, ids["sessions"])):
        traces.update(lookup.find(reader, key, own)["trace_id"].to_pylist() if own else ())
    return lookup.members(reader, "trace", traces) if traces else []
