"""Pure functions that turn any instrumentation library's span, or GenAI log record, into our columns."""

from typing import Any

from spanjudge.collector.conventions.fields import LogFields, SpanFields
from spanjudge.collector.conventions.values import count, label, text
from spanjudge.prices import cost_usd

__all__ = ["LogFields", "SpanFields", "normalise_log", "normalise_span"]


def normalise_span(name: str, attributes: dict[str, Any], events: list[dict[str, Any]], scope_name: str) -> SpanFields:
    """Read a span's OpenInference attributes."""
    get = attributes.get
    kind = label(get("openinference.span.kind"))
    span = SpanFields(kind=(kind or "UNKNOWN").upper(), convention=kind and "openinference")
    span.model, span.provider = label(get("llm.model_name")), label(get("llm.provider") or get("llm.system"))
    span.input, span.output = text(get("input.value")), text(get("output.value"))
    span.session_id, span.user_id = label(get("session.id")), label(get("user.id"))
    span.tool_name = label(get("tool.name"))
    span.prompt_tokens = count(get("llm.token_count.prompt"))
    span.completion_tokens = count(get("llm.token_count.completion"))
    span.cost_usd = cost_usd(span.model, span.provider, span.prompt_tokens, span.completion_tokens)
    return span


def normalise_log(event_name: str, body: Any, attributes: dict[str, Any]) -> LogFields | None:
    """OpenInference sends no content as log records."""
    return None
