"""The views of annotations and results, defined on `annotation_rows`."""

from collections.abc import Sequence

from spanjudge.storage.views.quoting import literal

RESULT_FIELDS = ("score", "label", "explanation", "status", "annotator")

# Where one value per target is needed: a person's, then one that is not an error, then the newest.
PRECEDENCE = "annotator = 'human' DESC, status = 'error', seq DESC"

# Among one annotator's rows: an error never hides a score, nor a slow judgement of old inputs one of newer inputs.
CURRENT_FIRST = "status = 'error', as_of DESC, seq DESC"

# A result from outside may name a span without its trace, even before the span arrives.
_PLACED = """
    FROM annotation_rows WHERE trace_id IS NOT NULL OR span_id IS NULL
    UNION ALL
    SELECT a.* REPLACE (s.trace_id AS trace_id)
    FROM annotation_rows a LEFT JOIN span_rows s USING (span_id) WHERE a.trace_id IS NULL AND a.span_id IS NOT NULL
"""

TARGET = "scope, trace_id, span_id, position, CASE WHEN scope = 'session' THEN session_id END"

_CURRENT = f"""
    FROM placed_annotations QUALIFY row_number() OVER (
        PARTITION BY {TARGET}, name, version, annotator, identifier
        ORDER BY {CURRENT_FIRST}) = 1
"""

_ANNOTATIONS = """
    SELECT name, version, scope, trace_id, span_id, position, session_id, status, score, label, explanation,
           annotator, monitor, metadata::JSON AS metadata, received_at AS created_at, identifier
    FROM current_annotations
"""

_PREFERRED = f"""
    FROM current_annotations QUALIFY row_number() OVER (PARTITION BY {TARGET}, name ORDER BY {PRECEDENCE}) = 1
"""

_RESULT = "a.name, a.status, a.score, a.label, a.explanation, a.annotator, a.seq"

# One result per span and name. A trace's or session's applies to each of its spans; documents' are averaged.
_SPAN_RESULTS = f"""
    FROM (
        SELECT trace_id, span_id, {_RESULT} FROM current_annotations a WHERE scope = 'span'
        UNION ALL
        SELECT trace_id, span_id, name, coalesce(any_value(status) FILTER (status = 'ok'), min(status)), avg(score),
               CASE WHEN min(label) = max(label) THEN min(label) END, NULL, min(annotator), max(seq)
        FROM preferred_annotations WHERE scope = 'document' GROUP BY trace_id, span_id, name
        UNION ALL
        SELECT trace_id, s.span_id, {_RESULT}
        FROM current_annotations a JOIN span_rows s USING (trace_id) WHERE scope = 'trace'
        UNION ALL
        SELECT t.trace_id, s.span_id, {_RESULT}
        FROM current_annotations a JOIN session_of_trace t USING (session_id)
        JOIN span_rows s ON s.trace_id = t.trace_id WHERE scope = 'session')
    QUALIFY row_number() OVER (PARTITION BY trace_id, span_id, name ORDER BY {PRECEDENCE}) = 1
"""

# Ranking measures need every document's score, so a retrieval with one that is not scored has none.
_RETRIEVALS = """
    WITH judged AS (
        SELECT *, score >= 0.5 AS relevant, greatest(score, 0) AS gain,
               row_number() OVER (PARTITION BY trace_id, span_id, name, version, annotator, identifier
                                  ORDER BY score DESC) AS ideal_rank
        FROM current_annotations WHERE scope = 'document' AND position IS NOT NULL),
    totals AS (
        SELECT trace_id, span_id, name, version, annotator, identifier, count(score) AS scored,
               avg(relevant::INT) AS precision, max(relevant::INT)::DOUBLE AS hit_rate,
               coalesce(1 / (min(position) FILTER (relevant) + 1), 0) AS mrr,
               coalesce(sum(gain / log2(position + 2)) / nullif(sum(gain / log2(ideal_rank + 1)), 0), 0) AS ndcg
        FROM judged GROUP BY ALL)
    SELECT trace_id, span_id, t.name, version, annotator, json_array_length(s.documents)::BIGINT AS documents, scored,
           CASE WHEN scored >= json_array_length(s.documents) THEN COLUMNS('^(precision|hit_rate|mrr|ndcg)$') END
               AS "\\1"
    FROM totals t JOIN span_rows s USING (trace_id, span_id)
"""


def joined_results(names: Sequence[str], prefix: str) -> str:
    """SQL that joins each name's result onto `spans`, as the columns `<prefix>0_score`, `<prefix>0_label` and so on."""
    return "".join(
        f""" LEFT JOIN (SELECT trace_id, span_id, {", ".join(f"{f} AS {prefix}{index}_{f}" for f in RESULT_FIELDS)}
                        FROM span_results WHERE name = {literal(name)}) USING (trace_id, span_id)"""
        for index, name in enumerate(names)
    )


DEFINITIONS = {
    "placed_annotations": _PLACED,
    "current_annotations": _CURRENT,
    "annotations": _ANNOTATIONS,
    "preferred_annotations": _PREFERRED,
    "span_results": _SPAN_RESULTS,
    "retrievals": _RETRIEVALS,
}
