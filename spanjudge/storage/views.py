"""The SQL views, each defined on those before it and on the stored rows: `span_rows`, `log_rows`, `annotation_rows`."""

from collections.abc import Sequence

from spanjudge.storage.schema import ARRIVAL, SPANS

PUBLIC = ("spans", "traces", "annotations", "retrievals")

SPAN_COLUMNS: tuple[str, ...] = (
    *("project", "trace_id", "span_id", "parent_id", "name", "kind", "status", "start_time", "end_time"),
    *("duration_ms", "model", "provider", "input", "output", "input_messages", "output_messages", "tool_calls"),
    *("tool_name", "documents", "prompt_tokens", "completion_tokens", "cost_usd", "session_id", "user_id"),
    *("attributes", "resource", "events"),
)
SPAN_COLUMNS += tuple(name for name in SPANS.names + ARRIVAL.names if name not in SPAN_COLUMNS)

_FROM_LOGS = ("input", "output", "input_messages", "output_messages", "tool_calls", "available_tools")
JSON_COLUMNS = frozenset({*_FROM_LOGS[2:], "documents", "attributes", "resource", "events", "links", "otel"})

RESULT_FIELDS = ("score", "label", "explanation", "status", "annotator")

# Where one value per target is needed: a person's, then one that is not an error, then the newest.
PRECEDENCE = "annotator = 'human' DESC, status = 'error', seq DESC"

# Among one annotator's rows: an error never hides a score, nor a slow judgement of old inputs one of newer inputs.
CURRENT_FIRST = "status = 'error', as_of DESC, seq DESC"

HAS_USAGE = "coalesce(prompt_tokens, completion_tokens, cost_usd) IS NOT NULL"

TRACE_DURATION_NS = "max(end_ns) FILTER (duration_ms IS NOT NULL) - min(start_ns) FILTER (duration_ms IS NOT NULL)"

# The top of a trace is its root, or, while that is missing, the span that encloses the most.
_TOP = "(parent_id IS NOT NULL, start_ns, -end_ns, span_id)"


def _spans(*, with_logs: bool) -> str:
    def column(name: str) -> str:
        value = f"coalesce(s.{name}, l.{name})" if with_logs and name in _FROM_LOGS else f"s.{name}"
        return f"{value}{'::JSON' if name in JSON_COLUMNS else ''} AS {name}"

    join = "LEFT JOIN log_content l USING (trace_id, span_id)" if with_logs else ""
    return f"SELECT {', '.join(map(column, SPAN_COLUMNS))} FROM span_rows s {join}"


def _joined_lists(column: str) -> str:
    return f"'[' || string_agg({column}[2:-2], ',' ORDER BY time_ns, seq) || ']' AS {column}"


_LOG_CONTENT = f"""
    SELECT trace_id, span_id,
           nullif(arg_max(input, (time_ns, seq)), '') AS input,  -- a last turn with no text hides the older ones
           arg_min(output, (time_ns, seq)) AS output,
           {", ".join(map(_joined_lists, _FROM_LOGS[2:]))}
    FROM log_rows GROUP BY trace_id, span_id
"""

# Libraries repeat a model call's usage on the spans above it, so a span counts only if none below it has usage.
# A model call that reaches another through a tool is no repeat. UNION ends the walk on a cycle.
_REPEATS = f"""
    WITH RECURSIVE above(trace_id, span_id, past_tool) AS (
        SELECT trace_id, parent_id, false FROM span_rows
        WHERE {HAS_USAGE} AND parent_id <> span_id
        UNION
        SELECT s.trace_id, s.parent_id, a.past_tool OR s.kind = 'TOOL'
        FROM above a JOIN span_rows s USING (trace_id, span_id) WHERE s.parent_id <> s.span_id)
    SELECT trace_id, span_id, bool_and(past_tool) AS past_tool FROM above GROUP BY ALL
"""

# Whether a span's usage counts, once `usage_repeats r` is joined onto it.
USAGE_COUNTS = "r.past_tool IS NULL OR (r.past_tool AND kind = 'LLM')"

_SESSION_OF_TRACE = f"SELECT trace_id, arg_min(session_id, {_TOP}) AS session_id FROM span_rows GROUP BY trace_id"

_TRACES = f"""
    WITH s AS NOT MATERIALIZED (
        SELECT spans.*, {_TOP} AS top, {USAGE_COUNTS} AS counts,
               parent_id IS NULL AS is_root,
               kind <> 'LLM' OR dropped_attributes = 0 AS whole  -- else its last user message may be among the lost
        FROM spans LEFT JOIN usage_repeats r USING (trace_id, span_id))
    SELECT arg_min(project, top) AS project, trace_id, arg_min(name, top) AS name,
           coalesce(min(start_time) FILTER (duration_ms IS NOT NULL), min(start_time)) AS start_time,
           ({TRACE_DURATION_NS}) / 1e6 AS duration_ms,
           CASE WHEN bool_or(status = 'ERROR') THEN 'ERROR' ELSE arg_min(status, top) END AS status,
           coalesce(arg_min(input, top) FILTER (is_root AND whole),
                    arg_min(input, top) FILTER (kind IN ('AGENT', 'LLM') AND whole)) AS input,
           coalesce(arg_min(output, top) FILTER (is_root),
                    arg_max(output, (end_ns, -start_ns, span_id)) FILTER (kind IN ('AGENT', 'LLM'))) AS output,
           count(*) AS span_count,
           try_cast(sum(prompt_tokens) FILTER (counts) AS BIGINT) AS prompt_tokens,
           try_cast(sum(completion_tokens) FILTER (counts) AS BIGINT) AS completion_tokens,
           sum(cost_usd) FILTER (counts) AS cost_usd,
           arg_min(session_id, top) AS session_id, arg_min(user_id, top) AS user_id,
           arg_min(span_id, top) AS top_span_id, bool_or(is_root) AS has_root
    FROM s GROUP BY trace_id
"""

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


def literal(text: str) -> str:
    """Text as SQL, for the places that take no bound value."""
    return "('" + text.replace("'", "''").replace("\0", "' || chr(0) || '") + "')"


def joined_results(names: Sequence[str], prefix: str) -> str:
    """SQL that joins each name's result onto `spans`, as the columns `<prefix>0_score`, `<prefix>0_label` and so on."""
    return "".join(
        f""" LEFT JOIN (SELECT trace_id, span_id, {", ".join(f"{f} AS {prefix}{index}_{f}" for f in RESULT_FIELDS)}
                        FROM span_results WHERE name = {literal(name)}) USING (trace_id, span_id)"""
        for index, name in enumerate(names)
    )


def definitions(*, with_logs: bool) -> dict[str, str]:
    """Every view by name. Most stores have no log records, and are spared the join."""
    return {
        "log_content": _LOG_CONTENT,
        "spans": _spans(with_logs=with_logs),
        "usage_repeats": _REPEATS,
        "session_of_trace": _SESSION_OF_TRACE,
        "traces": _TRACES,
        "placed_annotations": _PLACED,
        "current_annotations": _CURRENT,
        "annotations": _ANNOTATIONS,
        "preferred_annotations": _PREFERRED,
        "span_results": _SPAN_RESULTS,
        "retrievals": _RETRIEVALS,
    }
