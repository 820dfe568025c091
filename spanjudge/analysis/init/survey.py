"""What the newest stored spans offer to evaluators, project by project."""

from dataclasses import dataclass

from spanjudge.storage.filters import Filter
from spanjudge.storage.reader import Reader
from spanjudge.storage.within import Between, Within

MAX_SPANS = 20_000

# How to turn content on, by a word in the instrumentation scope's name or else in the convention. First match wins.
_CONTENT_SWITCHES = {
    "openinference": "unset the OPENINFERENCE_HIDE_* variables",
    "pydantic-ai": "remove include_content=False from its InstrumentationSettings",
    "com.anthropic.sdk": "add an instrumentor that records text, such as OpenInference's",
    "litellm": "unset turn_off_message_logging",
    "openlit": "remove capture_message_content=False from openlit.init",
    "gcp.vertex": "set OTEL_INSTRUMENTATION_GENAI_CAPTURE_MESSAGE_CONTENT=SPAN_ONLY",
    "haystack": "set HAYSTACK_CONTENT_TRACING_ENABLED=true",
    "langfuse": "set capture_input and capture_output to true",
    "langsmith": "unset LANGSMITH_HIDE_INPUTS and LANGSMITH_HIDE_OUTPUTS",
    "vercel": "set recordInputs and recordOutputs to true",
    "openllmetry": "set TRACELOOP_TRACE_CONTENT=true",
    "opentelemetry.instrumentation.openai.v1": "set TRACELOOP_TRACE_CONTENT=true",
    "genai": (
        "set OTEL_SEMCONV_STABILITY_OPT_IN=gen_ai_latest_experimental "
        "and OTEL_INSTRUMENTATION_GENAI_CAPTURE_MESSAGE_CONTENT=SPAN_ONLY"
    ),
}
_ANY_SWITCH = "see its documentation on recording prompts and replies"

_NOT_OURS = Filter().without_own_projects().sql

_PROJECTS = f"""
    WITH held AS (
        SELECT trace_id, list(DISTINCT convention) AS conventions,
               bool_or(kind = 'LLM') AS model_calls, bool_or(documents IS NOT NULL) AS documents,
               bool_or(kind = 'TOOL' AND output IS NOT NULL
                       OR list_contains(input_messages ->> '$[*].role', 'tool')) AS tool_results,
               bool_or(list_has_any(input_messages ->> '$[*].role', ['system', 'developer'])) AS system_prompt,
               bool_or(tool_calls IS NOT NULL OR kind = 'TOOL') AS tool_calls,
               bool_or(tool_calls IS NOT NULL AND available_tools IS NOT NULL) AS calls_with_tools
        FROM spans GROUP BY trace_id)
    SELECT project, sum(span_count) AS spans, count(*) AS traces,
           list_sort(list_distinct(flatten(list(conventions)))) AS conventions,
           avg(model_calls::INT) AS model_calls,
           avg((input IS NOT NULL)::INT) AS input, avg((output IS NOT NULL)::INT) AS output,
           avg(documents::INT) AS documents, avg((session_id IS NOT NULL)::INT) AS session,
           avg(coalesce(tool_results, false)::INT) AS tool_results, avg(tool_calls::INT) AS tool_calls,
           avg(calls_with_tools::INT) AS calls_with_tools, avg(coalesce(system_prompt, false)::INT) AS system_prompt
    FROM traces JOIN held USING (trace_id) WHERE {_NOT_OURS} GROUP BY project ORDER BY traces DESC, project
"""

# A bare span beside one with content is a second library's view of the same call, and nothing is missing there.
_WITHOUT_CONTENT = f"""
    SELECT project, library, convention, count(*) FILTER (is_bare AND status <> 'ERROR') AS calls
    FROM (SELECT project, otel ->> '$.scope.name' AS library, convention, status,
                 bool_and(input IS NULL AND output IS NULL) OVER (PARTITION BY trace_id) AS is_bare
          FROM spans WHERE kind = 'LLM' AND {_NOT_OURS})
    GROUP BY ALL HAVING calls > 0 ORDER BY calls DESC, library
"""


@dataclass(frozen=True)
class Shares:
    """Of a project's traces, the share that has each thing."""

    model_calls: float
    input: float
    output: float
    documents: float
    session: float
    tool_results: float
    tool_calls: float
    calls_with_tools: float  # tool calls together with the tools that were on offer
    system_prompt: float


@dataclass(frozen=True)
class ContentOff:
    library: str
    calls: int  # model calls that came with no prompt and no reply
    fix: str


@dataclass(frozen=True)
class Findings:
    project: str
    spans: int
    traces: int
    conventions: list[str]
    shares: Shares
    content_off: list[ContentOff]


def survey(reader: Reader, *, max_spans: int = MAX_SPANS) -> list[Findings]:
    """What the spans that arrived last hold. The project with the most traces comes first."""
    newest = f"SELECT min(seq) AS seq FROM (SELECT seq FROM span_rows WHERE {_NOT_OURS} ORDER BY seq DESC LIMIT ?)"
    within: Within = {"spans": Between(reader.rows(newest, [max_spans])[0]["seq"] or 0)}
    content_off: dict[str, list[ContentOff]] = {}
    for row in reader.rows(_WITHOUT_CONTENT, within=within):
        library = row["library"] or row["convention"] or "an unnamed library"
        off = ContentOff(library, row["calls"], _switch(f"{library} {row['convention']}"))
        content_off.setdefault(row["project"], []).append(off)
    return [
        Findings(
            project := row.pop("project"),
            row.pop("spans"),
            row.pop("traces"),
            row.pop("conventions"),
            Shares(**row),
            content_off.get(project, []),
        )
        for row in reader.rows(_PROJECTS, within=within)
    ]


def _switch(names: str) -> str:
    return next((fix for word, fix in _CONTENT_SWITCHES.items() if word in names), _ANY_SWITCH)
