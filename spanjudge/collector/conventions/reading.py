"""Collect what a span states, in its attributes and its events, before anything is derived from it."""

from functools import lru_cache, partial
from typing import Any

from spanjudge.collector.conventions.documents import read_documents
from spanjudge.collector.conventions.events import CHOICE, CONTENT_EVENTS, TOOL_MESSAGE, conversation_in, listed_events
from spanjudge.collector.conventions.fields import Amend, Events, Found
from spanjudge.collector.conventions.history import HistoryReader
from spanjudge.collector.conventions.layout import FieldReader, Parser
from spanjudge.collector.conventions.libraries import AMENDMENTS, CONVENTIONS, SCOPED, scoped
from spanjudge.collector.conventions.messages import read_calls, read_listed_messages, read_messages
from spanjudge.collector.conventions.tools import read_tools
from spanjudge.collector.conventions.usage import read_usage
from spanjudge.collector.conventions.values import Attributes, amount, content, count, label, recorded, structure, text
from spanjudge.prices import SHARES


def _kind(value: Any) -> str | None:
    kind = value.upper() if type(value) is str else ""
    return kind if kind.isidentifier() and kind != "UNKNOWN" else None


_PARSERS: dict[str, Parser] = {
    **dict.fromkeys(("model", "provider", "tool_name", "entity_name", "session_id", "user_id"), label),
    **dict.fromkeys(("prompt_tokens", "completion_tokens", "cached_tokens", "cache_write_tokens"), count),
    **dict.fromkeys(("total_tokens", "reasoning_tokens", *SHARES), count),
    "input": text,
    "output": lambda value: "" if value == "" else text(value),
    "request": content,
    "response": recorded,
    "kind": _kind,
    "system": structure,
    "input_messages": HistoryReader().read,
    "output_messages": partial(read_listed_messages, role="assistant"),
    "history": read_messages,
    "listed_events": listed_events,
    "tool_calls": read_calls,
    "available_tools": read_tools,
    "documents": read_documents,
    "usage": read_usage,
    "cost_usd": amount,
    **dict.fromkeys(("failed", "unanswered", "cache_apart"), bool),
}
_SHARES = frozenset(SHARES)
_QUERY_RESULT = "db.query.result"  # OpenLLMetry's event for each match from a vector database

OwnKeys = tuple[tuple[str, tuple[str, ...]], ...]  # a user's attributes for each field, which come before all others


@lru_cache(maxsize=256)
def _reading(scope_name: str, own_keys: OwnKeys) -> tuple[FieldReader, Amend | None]:
    library = scoped(scope_name)
    return _reader(library.name if library and library.keys else None, own_keys), library.amend if library else None


@lru_cache(maxsize=16)
def _reader(library_name: str | None, own_keys: OwnKeys) -> FieldReader:
    plain_words = {library.name: library.keys for library in SCOPED.values() if library.name == library_name}
    return FieldReader([(None, dict(own_keys)), *CONVENTIONS, *plain_words.items()], _PARSERS)


def read_span(name: str, attributes: Attributes, events: Events, scope_name: str, own_keys: OwnKeys = ()) -> Found:
    """Read a span. What its attributes state wins over its events."""
    for event in events:
        if event["name"] in CONTENT_EVENTS:
            attributes = event["attributes"] | attributes
    reader, amend = _reading(scope_name, own_keys)
    fields = reader.read(attributes)
    if not _SHARES.isdisjoint(fields):
        fields["shares"] = {name: size for name in SHARES if (size := fields.pop(name, 0))}
    found = Found(**fields)
    if amend := amend or AMENDMENTS.get(found.convention):
        amend(found, name, attributes, events)
        for field, keys in own_keys:
            if field in fields and not attributes.keys().isdisjoint(keys):
                setattr(found, field, fields[field])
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
