"""Derive the columns from what a span or a log record states."""

from typing import Any

from spanjudge.collector.conventions import payloads
from spanjudge.collector.conventions.documents import read_documents
from spanjudge.collector.conventions.events import CHOICE, ROLE_OF_EVENT, event_messages
from spanjudge.collector.conventions.fields import Events, Found, LogFields, Message, SpanFields
from spanjudge.collector.conventions.messages import answer_text, calls_in, last_user_text, reply_text
from spanjudge.collector.conventions.reading import OwnKeys, read_span
from spanjudge.collector.conventions.tools import read_tools, tools_of_request
from spanjudge.collector.conventions.usage import Usage, may_detail_usage, reconciled, usage_of_response
from spanjudge.collector.conventions.values import (
    Attributes,
    as_dict,
    count,
    first,
    label,
    structure,
    text,
)
from spanjudge.prices import OwnPrice, cost_usd, has_own_price

_SDK_ATTRIBUTE_LIMIT = 128  # by default an SDK silently drops the attributes past this many
_CONVENTIONS_WITH_LOGS = ("genai", "openllmetry")


def normalise_span(
    name: str,
    attributes: Attributes,
    events: Events,
    scope_name: str,
    *,
    failed: bool = False,
    own_keys: OwnKeys = (),
    own_prices: tuple[OwnPrice, ...] = (),
) -> SpanFields:
    """The columns of a span, each of its promised type whatever the attributes hold. The arguments are not changed."""
    found = read_span(name, attributes, events, scope_name, own_keys)
    kind = found.kind or _implied_kind(found)
    span = SpanFields(kind, failed=failed or found.failed)
    if kind == "LLM":
        _fill_model_call(span, found, may_be_cut=len(attributes) >= _SDK_ATTRIBUTE_LIMIT)
    elif kind == "TOOL":
        _fill_tool(span, found, name)
    elif kind == "EMBEDDING":
        _fill_embedding(span, found)
    else:
        _fill_step(span, found)
    span.model, span.provider, span.available_tools = found.model, found.provider, found.available_tools
    span.session_id, span.user_id = found.session_id, found.user_id
    span.convention, span.documents = found.convention, found.documents
    if span.output is None and found.empty_response and kind not in ("EMBEDDING", "RETRIEVER", "RERANKER"):
        span.output = ""
    span.input = found.input or span.input
    if found.output is not None:
        span.output, span.awaits_logs = found.output, False
    if span.output == "" and (span.failed or span.tool_calls or found.unanswered):  # no answer is not an empty one
        span.output = None
    _fill_usage(span, found, own_prices)
    return span


def normalise_log(name: str, body: Any, attributes: Attributes) -> LogFields | None:
    """A log record's share of its span's content. None if the record is not GenAI content."""
    if name in ROLE_OF_EVENT:
        messages = event_messages(name, attributes if body is None or body == "" else body) or None
        found = Found(output_messages=messages) if name == CHOICE else Found(input_messages=messages)
    elif name.startswith("gen_ai.") or "gen_ai.input.messages" in attributes or "gen_ai.output.messages" in attributes:
        found = read_span(name, as_dict(body) | attributes, [], "")
        _read_raw_call(found, may_be_cut=False)
    else:
        return None
    sent, replies = payloads.with_system(found.system, found.input_messages), found.output_messages
    if not (sent or replies or found.available_tools):
        return None
    asked = last_user_text(sent or [])
    return LogFields(
        input=asked,
        output=reply_text(replies or [], prompt_recorded=bool(asked)),
        input_messages=sent,
        output_messages=replies,
        tool_calls=calls_in(replies or []),
        available_tools=found.available_tools,
    )


def _implied_kind(found: Found) -> str:
    if found.tool_name:
        return "TOOL"
    if found.documents:
        return "RETRIEVER"
    if found.model and "embed" in found.model:
        return "EMBEDDING"
    return "LLM" if found.model or found.input_messages or found.output_messages else "UNKNOWN"


def _fill_model_call(span: SpanFields, found: Found, *, may_be_cut: bool) -> None:
    _read_raw_call(found, may_be_cut=may_be_cut)
    sent, replies = found.input_messages, found.output_messages
    if sent:
        span.input_messages = payloads.with_system(found.system, sent)
        span.input = last_user_text(sent) or None
    if found.tool_calls and not (replies and calls_in(replies)):  # the calls have an attribute of their own
        replies = replies or [{"role": "assistant", "content": ""}]
        replies[0]["tool_calls"] = found.tool_calls
    if replies:
        span.output_messages, span.tool_calls = replies, calls_in(replies)
        span.output = reply_text(replies, prompt_recorded=bool(span.input))
    elif not sent:
        span.awaits_logs = found.convention in _CONVENTIONS_WITH_LOGS


def _read_raw_call(found: Found, *, may_be_cut: bool) -> None:
    """Take from the raw request and response what the span does not state more exactly."""
    sent, replies = found.input_messages, found.output_messages
    if found.request is not None and (may_be_cut or not sent or not last_user_text(sent)):
        request = payloads.request_of(found.request)
        raw = payloads.request_messages(request)
        if not sent or (raw and type(request) is not str and len(raw) >= len(sent)):
            found.input_messages = raw
        found.available_tools = found.available_tools or read_tools(tools_of_request(request))
        found.model = found.model or label(first(as_dict(request), ("model", "modelId")))
    if found.response is not None and (not replies or not _is_one_whole_reply(replies)):
        response = structure(found.response)
        if not replies or type(response) is not str:
            found.output_messages = payloads.response_messages(found.response, response) or replies
        if type(response) is dict:
            found.usage = found.usage or usage_of_response(response)
    elif not found.usage and (found.prompt_tokens is None or may_detail_usage(found.response)):
        found.usage = usage_of_response(as_dict(found.response)) if found.response else None


def _is_one_whole_reply(replies: list[Message]) -> bool:
    """Several messages may be choices or a reply's reasoning and text, which only the raw response tells apart."""
    return len(replies) == 1 and bool(replies[0]["content"] or "tool_calls" in replies[0])


def _fill_tool(span: SpanFields, found: Found, name: str) -> None:
    span.tool_name = found.tool_name or found.entity_name or name.removeprefix("execute_tool ") or None
    span.input = payloads.tool_input(found.request)
    span.output, marked_failed = payloads.tool_output(found.response)
    span.failed = span.failed or marked_failed
    # Some libraries record the call and its result as messages.
    if span.input is None and found.input_messages:
        calls = calls_in(found.input_messages)
        span.input = text(calls[-1]["arguments"] if calls else found.input_messages[-1]["content"])
    if span.output is None and found.output_messages:
        span.output = text(found.output_messages[-1]["content"])


def _fill_embedding(span: SpanFields, found: Found) -> None:
    span.input = payloads.embedded_text(found.input_messages or found.request)
    found.usage = found.usage or (None if found.prompt_tokens else usage_of_response(as_dict(found.response)))


def _fill_step(span: SpanFields, found: Found) -> None:
    """An agent, a chain, a retriever or anything else: its question and answer if plain, else its payloads as sent."""
    # The payload comes first, as OpenInference gives a LangChain chain only the first of its messages.
    asked = payloads.question_in(found.request) or found.input_messages or _until_last_question(found.history)
    if isinstance(asked, list):
        span.input_messages = payloads.with_system(found.system, asked)
        span.input = last_user_text(asked) or None
    else:
        span.input = payloads.telling(asked or text(found.request))

    if span.kind in ("RETRIEVER", "RERANKER"):
        found.documents = found.documents or read_documents(found.response)
        span.output = text(found.response)
        return
    answered = payloads.answer_in(found.response)
    answered = answered or found.output_messages or answered
    if answered is None and found.response is None and found.history:
        answered = found.history[len(_until_last_question(found.history) or ()) :] or None
    if isinstance(answered, list):
        span.output_messages, span.output = answered, answer_text(answered, prompt_recorded=bool(span.input))
    else:
        span.output = payloads.telling(text(found.response) if answered is None else answered)
    if span.kind == "AGENT":  # calls that it leaves to its caller; those that it ran are on its model calls
        span.tool_calls = found.tool_calls or calls_in(answered[-1:] if isinstance(answered, list) else [])


def _until_last_question(history: list[Message] | None) -> list[Message] | None:
    if history is None:
        return None
    return (
        history[: max((end for end, message in enumerate(history, 1) if message["role"] == "user"), default=0)] or None
    )


def _fill_usage(span: SpanFields, found: Found, own_prices: tuple[OwnPrice, ...]) -> None:
    span.cost_usd = found.cost_usd
    if found.prompt_tokens is None and found.completion_tokens is None and not found.usage:
        return
    prompt, completion, shares = found.prompt_tokens, found.completion_tokens, found.shares
    cached, written, total = found.cached_tokens, found.cache_write_tokens, found.total_tokens
    if found.cache_apart and prompt is not None:
        prompt = count(prompt + cached + written)
    if found.usage or cached or written or found.reasoning_tokens or (total or 0) > (prompt or 0) + (completion or 0):
        stated = Usage(prompt, completion, cached, written, total, shares)
        prompt, completion, cached, written, _, shares = reconciled(
            stated, found.usage, found.model or "", found.reasoning_tokens
        )
    span.prompt_tokens, span.completion_tokens = prompt, completion
    # A cost that a library states is only its own guess from list prices, and is often 0 for a model that it lacks.
    if found.cost_usd is None or has_own_price(found.model, found.provider, own_prices):
        span.cost_usd = cost_usd(
            found.model,
            found.provider,
            prompt,
            completion,
            cached_tokens=cached,
            cache_write_tokens=written,
            shares=shares,
            own=own_prices,
        )
