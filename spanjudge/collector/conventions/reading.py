"""Collect what a span states, in its attributes and its events, before anything is derived from it."""

from functools import partial
from typing import Any

from msgspec import Struct

from spanjudge.collector.conventions.documents import read_documents
from spanjudge.collector.conventions.events import CHOICE, CONTENT_EVENTS, TOOL_MESSAGE, conversation_in, listed_events
from spanjudge.collector.conventions.fields import Document, Message, Tool, ToolCall
from spanjudge.collector.conventions.layout import Parser, Reader
from spanjudge.collector.conventions.libraries import CONVENTIONS, PLAIN_WORD_SCOPES, PLAIN_WORDS
from spanjudge.collector.conventions.messages import read_calls, read_listed_messages, read_messages
from spanjudge.collector.conventions.tools import read_tools
from spanjudge.collector.conventions.usage import Usage, read_usage
from spanjudge.collector.conventions.values import Attributes, amount, content, count, label, recorded, structure
from spanjudge.prices import SHARES


class Found(Struct):
    """What a span states."""

    convention: str | None = None
    kind: str | None = None
    model: str | None = None
    provider: str | None = None
    system: Any = None  # a system prompt that was sent apart from the messages
    input_messages: list[Message] | None = None
    output_messages: list[Message] | None = None
    history: list[Message] | None = None  # an agent's whole conversation, as it stood at the end of its run
    listed_events: list[tuple[str, Attributes]] | None = None
    request: Any = None
    response: Any = None
    empty_response: bool = False  # it was recorded, as an empty text
    tool_calls: list[ToolCall] | None = None
    tool_name: str | None = None
    entity_name: str | None = None  # the name of the traced function, whatever its kind
    available_tools: list[Tool] | None = None
    documents: list[Document] | None = None
    prompt_tokens: int | None = None
    completion_tokens: int | None = None
    cached_tokens: int = 0
    cache_write_tokens: int = 0
    total_tokens: int | None = None
    reasoning_tokens: int = 0
    shares: dict[str, int] = {}
    usage: Usage | None = None
    cost_usd: float | None = None
    session_id: str | None = None
    user_id: str | None = None
    failed: bool = False


def _kind(value: Any) -> str | None:
    kind = value.upper() if type(value) is str else ""
    return kind if kind.isidentifier() and kind != "UNKNOWN" else None


_PARSERS: dict[str, Parser] = {
    **dict.fromkeys(("model", "provider", "tool_name", "entity_name", "session_id", "user_id"), label),
    **dict.fromkeys(("prompt_tokens", "completion_tokens", "cached_tokens", "cache_write_tokens"), count),
    **dict.fromkeys(("total_tokens", "reasoning_tokens", *SHARES), count),
    "request": content,
    "response": recorded,
    "kind": _kind,
    "system": structure,
    "input_messages": read_listed_messages,
    "output_messages": partial(read_listed_messages, role="assistant"),
    "history": read_messages,
    "listed_events": listed_events,
    "tool_calls": read_calls,
    "available_tools": read_tools,
    "documents": read_documents,
    "usage": read_usage,
    "cost_usd": amount,
    "failed": bool,
}
_READER = Reader(CONVENTIONS, _PARSERS)
_PLAIN_WORD_READER = Reader([*CONVENTIONS, ("logfire", PLAIN_WORDS)], _PARSERS)
_SHARES = frozenset(SHARES)
_QUERY_RESULT = "db.query.result"  # OpenLLMetry's event for each match from a vector database


def read_span(attributes: Attributes, events: list[dict[str, Any]], scope_name: str) -> Found:
    """Read a span. What its attributes state wins over its events."""
    for event in events:
        if event["name"] in CONTENT_EVENTS:
            attributes = event["attributes"] | attributes
    reader = _PLAIN_WORD_READER if scope_name.startswith(PLAIN_WORD_SCOPES) else _READER
    fields = reader.read(attributes)
    if not _SHARES.isdisjoint(fields):
        fields["shares"] = {name: size for name in SHARES if (size := fields.pop(name, 0))}
    found = Found(**fields)
    if found.response == "":
        found.response, found.empty_response = None, True
    if events or found.listed_events:
        _read_events(found, [(event["name"], event["attributes"]) for event in events] + (found.listed_events or []))
    return found


def _read_events(found: Found, events: list[tuple[str, Attributes]]) -> None:
    named = dict(events)
    if found.kind == "TOOL":  # Strands records a tool's arguments as a message to it, and its result as a choice
        found.request = found.request or named.get(TOOL_MESSAGE, {}).get("content")
        found.response = found.response or named.get(CHOICE, {}).get("message")
    else:
        sent, replies = conversation_in(events)
        found.input_messages = found.input_messages or sent or None
        found.output_messages = found.output_messages or replies or None
        if sent or replies:
            found.convention = found.convention or "genai"
    if _QUERY_RESULT in named and not found.documents:
        matches = (match for name, match in events if name == _QUERY_RESULT)
        found.documents = read_documents([{key.rpartition(".")[2]: m[key] for key in m} for m in matches])
    if found.convention == "langsmith" and "exception" in named:  # it leaves the status of a failed run OK
        found.failed = True
