"""The views of spans and traces, defined on `span_rows` and `log_rows`."""

from spanjudge.storage.schema import ARRIVAL, SPANS
from spanjudge.storage.trace_hashes import TRACE_HASH
from spanjudge.storage.views.quoting import literal

SPAN_COLUMNS: tuple[str, ...] = (
    *("project", "trace_id", "span_id", "parent_id", "name", "kind", "status", "start_time", "end_time"),
    *("duration_ms", "model", "provider", "input", "output", "input_messages", "output_messages", "tool_calls"),
    *("tool_name", "documents", "prompt_tokens", "completion_tokens", "cost_usd", "session_id", "user_id"),
    *("attributes", "resource", "events"),
)
SPAN_COLUMNS += tuple(name for name in SPANS.names + ARRIVAL.names if name not in SPAN_COLUMNS)

_FROM_LOGS = ("input", "output", "input_messages", "output_messages", "tool_calls", "available_tools")
JSON_COLUMNS = frozenset({*_FROM_LOGS[2:], "documents", "attributes", "resource", "events", "links", "otel"})

RELEASE_KEYS = ("service.version", "langfuse.release", "release", "vcs.ref.head.revision")
# The test for the key spares a parse of the whole resource.
_IF_NAMED = """CASE WHEN contains(resource, '"{0}"') THEN json_extract_string(resource, '$."{0}"') END"""
RELEASE = f"coalesce({', '.join(map(_IF_NAMED.format, RELEASE_KEYS))})"

HAS_USAGE = "coalesce(prompt_tokens, completion_tokens, cost_usd) IS NOT NULL"

SANE_CLOCK = "duration_ms IS NOT NULL"  # else the sender's times are absurd
TRACE_START_NS = "coalesce(min(start_ns) FILTER (duration_ms IS NOT NULL), min(start_ns))"
TRACE_DURATION_NS = "max(end_ns) FILTER (duration_ms IS NOT NULL) - min(start_ns) FILTER (duration_ms IS NOT NULL)"

# The top of a trace is its root, or, while that is missing, the span that encloses the most.
_TOP = "(parent_id IS NOT NULL, start_ns, -end_ns, span_id)"
SESSION_ID = f"arg_min(session_id, {_TOP}) FILTER (session_id IS NOT NULL)"  # of a trace


# As for a span's own content, a call that failed or only asked for tools has no answer, rather than an empty one.
# Libraries leave an empty text out of a choice, as they do with capture off; then the prompt's text is missing too.
_LOGGED_OUTPUT = """
    CASE WHEN l.output <> '' THEN l.output
         WHEN s.status <> 'ERROR' AND coalesce(s.tool_calls, l.tool_calls) IS NULL
              AND (l.output = '' OR l.choice_without_text AND coalesce(s.input, l.input) IS NOT NULL) THEN '' END
"""


def in_project(project: str | None) -> str:
    """SQL for whether a span is of this project. With None, every span is."""
    return "true" if project is None else f"project = {literal(project)}"


def period_start_s(start_ns: str, width_s: int) -> str:
    """SQL for the first second, since 1970, of the period of this length that holds the time."""
    return f"({start_ns}) // {width_s * 10**9:d} * {width_s:d}"


def _spans(*more: str, with_logs: bool) -> str:
    def column(name: str) -> str:
        logged = _LOGGED_OUTPUT if name == "output" else f"l.{name}"
        value = f"coalesce(s.{name}, {logged})" if with_logs and name in _FROM_LOGS else f"s.{name}"
        return f"{value}{'::JSON' if name in JSON_COLUMNS else ''} AS {name}"

    join = "LEFT JOIN log_content l USING (trace_id, span_id)" if with_logs else ""
    return f"SELECT {', '.join(map(column, SPAN_COLUMNS + more))} FROM span_rows s {join}"


def _joined_lists(column: str) -> str:
    return f"'[' || string_agg({column}[2:-2], ',' ORDER BY time_ns, seq) || ']' AS {column}"


_LOG_CONTENT = f"""
    SELECT trace_id, span_id,
           nullif(arg_max(input, (time_ns, seq)), '') AS input,  -- a last turn with no text hides the older ones
           arg_min(output, (output = '', time_ns, seq)) AS output,
           bool_or(CASE WHEN event_name = 'gen_ai.choice' AND output IS NULL THEN
                        (body ->> '$.message.content') IS NULL
                        AND NOT regexp_matches(body ->> '$.finish_reason', 'tool|function|error') END)
               AS choice_without_text,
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

# Many spans share a resource, so each distinct one is parsed once. A digest is taken of a file's dictionary alone.
_DIGEST = "(md5_number(resource) >> 64)::UBIGINT"
_RELEASED = f"""
    SELECT span_rows.*, release FROM span_rows
    JOIN (SELECT {_DIGEST} AS digest, {RELEASE} AS release FROM (SELECT DISTINCT resource FROM span_rows))
    ON {_DIGEST} = digest
"""

_SESSION_OF_TRACE = f"SELECT trace_id, {SESSION_ID} AS session_id FROM span_rows GROUP BY trace_id"
# The same for joining sessions' annotations. Where there are none, no span is read.
_SESSION_OF_JUDGED = f"""
    SELECT trace_id, {SESSION_ID} AS session_id
    FROM span_rows, (SELECT true FROM annotation_rows WHERE scope = 'session' LIMIT 1) GROUP BY trace_id
"""

# A trace's answer is its root's output, or else that of the agent or model call that ended last, unless the trace went
# on past it: to a call that failed or asked for tools, or to one whose reply was not recorded. A call without content
# that overlaps the answer is another library's view of the same call, and does not count.
_LAST_TEXT_NS = "max(end_ns) FILTER (is_call AND output IS NOT NULL)"
_FAILED_LAST = """(bool_or(is_root AND status = 'ERROR') OR coalesce(
    max((end_ns, start_ns)) FILTER (is_call AND output IS NULL AND status = 'ERROR')
    = max((end_ns, start_ns)) FILTER (is_call AND (output IS NOT NULL OR status = 'ERROR' OR wants_tools))
    AND (max(start_ns) FILTER (kind = 'LLM' AND status <> 'ERROR')
         >= max(end_ns) FILTER (is_call AND status = 'ERROR')) IS NOT true, false))"""
_WENT_ON = f"""(max(end_ns) FILTER (is_call AND output IS NULL AND wants_tools) > {_LAST_TEXT_NS}
    OR max(start_ns) FILTER (kind = 'LLM' AND output IS NULL AND NOT wants_tools) >= {_LAST_TEXT_NS})"""
_ANSWER = f"""coalesce(
    arg_min(output, top) FILTER (is_root),
    CASE WHEN ({_FAILED_LAST} OR {_WENT_ON}) IS NOT true
         THEN arg_max(output, (end_ns, output <> '', -start_ns, span_id)) FILTER (is_call) END)"""

_TRACES = f"""
    WITH s AS NOT MATERIALIZED (
        SELECT spans.*, {_TOP} AS top, {USAGE_COUNTS} AS counts,
               parent_id IS NULL AS is_root, kind IN ('AGENT', 'LLM') AS is_call,
               tool_calls IS NOT NULL AS wants_tools,
               kind <> 'LLM' OR dropped_attributes = 0 AS whole  -- else its last user message may be among the lost
        FROM spans LEFT JOIN usage_repeats r USING (trace_id, span_id))
    SELECT arg_min(project, top) AS project, trace_id, arg_min(name, top) AS name,
           coalesce(min(start_time) FILTER (duration_ms IS NOT NULL), min(start_time)) AS start_time,
           ({TRACE_DURATION_NS}) / 1e6 AS duration_ms,
           CASE WHEN bool_or(status = 'ERROR') THEN 'ERROR' ELSE arg_min(status, top) END AS status,
           coalesce(arg_min(input, top) FILTER (is_root AND whole),
                    arg_min(input, top) FILTER (is_call AND whole),
                    arg_min(output, top) FILTER (kind = 'STT')) AS input,  -- a model that hears gets no text
           {_ANSWER} AS output,
           count(*) AS span_count,
           try_cast(sum(prompt_tokens) FILTER (counts) AS BIGINT) AS prompt_tokens,
           try_cast(sum(completion_tokens) FILTER (counts) AS BIGINT) AS completion_tokens,
           sum(cost_usd) FILTER (counts) AS cost_usd,
           arg_min(session_id, top) AS session_id, arg_min(user_id, top) AS user_id,
           arg_min(span_id, top) AS top_span_id, bool_or(is_root) AS has_root,
           {_ANSWER} IS NULL AND {_FAILED_LAST} AS failed,
           arg_min({RELEASE}, top) AS release,
           arg_max_null(model, (whole, end_ns, start_ns)) FILTER (kind = 'LLM') AS model,
           arg_min(attributes, top) FILTER (is_root) AS attributes
    FROM s GROUP BY trace_id
"""


def definitions(*, with_logs: bool) -> dict[str, str]:
    """Most stores have no log records, and are spared the join."""
    return {
        "log_content": _LOG_CONTENT,
        "spans": _spans(with_logs=with_logs),
        "hashed_spans": _spans(TRACE_HASH.name, with_logs=with_logs),  # naming it gives `span_rows` that column
        "usage_repeats": _REPEATS,
        "released_spans": _RELEASED,
        "session_of_trace": _SESSION_OF_TRACE,
        "session_of_judged": _SESSION_OF_JUDGED,
        "traces": _TRACES,
    }
