"""Read the GenAI events that carry one message each. They come as span events or as log records, in the same form."""

from collections.abc import Iterable
from typing import Any

from spanjudge.collector.conventions.empty import finish_reason
from spanjudge.collector.conventions.fields import Message
from spanjudge.collector.conventions.messages import parts_or_text, read_messages
from spanjudge.collector.conventions.values import Attributes, as_dict, as_list, first, word

CHOICE = "gen_ai.choice"
TOOL_MESSAGE = "gen_ai.tool.message"
ROLE_OF_EVENT = {
    "gen_ai.system.message": "system",
    "gen_ai.developer.message": "system",
    "gen_ai.user.message": "user",
    "gen_ai.assistant.message": "assistant",
    TOOL_MESSAGE: "tool",
    CHOICE: "assistant",
}
# These carry all of a call's content, under the keys that a span would use.
CONTENT_EVENTS = frozenset(
    {"gen_ai.client.inference.operation.details", "gen_ai.content.prompt", "gen_ai.content.completion"}
)
_BODY_KEYS = ("gen_ai.event.content", "body")  # a span event has no body; Azure, Semantic Kernel and Koog put it here


def event_messages(name: str, body: Any) -> list[Message]:
    """The messages of one event. With content capture off there is still one, which has only its role."""
    fields = as_dict(body) or {"content": body or None}
    fields = as_dict(first(fields, _BODY_KEYS)) or fields
    message, finish = fields.get("message"), {"finish_reason": finish_reason(fields)} if name == CHOICE else {}
    if message is not None:
        # Some put a choice's tool calls beside its message, not in it.
        fields = {"tool_calls": fields.get("tool_calls")} | (message if type(message) is dict else {"content": message})
    if fields.get("role") == "tool" and fields.get("tool_calls"):  # Koog's role for a message that calls tools
        fields = fields | {"role": "assistant"}
    role = ROLE_OF_EVENT[name]
    item = {"role": role, **finish, **fields, "content": parts_or_text(fields.get("content"))}
    return read_messages([item], role) or []


def conversation_in(events: Iterable[tuple[str, Attributes]]) -> tuple[list[Message], list[Message]]:
    """The messages sent and the replies among a span's events."""
    sent: list[Message] = []
    replies: list[Message] = []
    for name, body in events:
        if name in ROLE_OF_EVENT:
            (replies if name == CHOICE else sent).extend(event_messages(name, body))
    return sent, replies


def listed_events(value: Any) -> list[tuple[str, Attributes]]:
    """The events that Logfire and older pydantic-ai list in an attribute."""
    return [(word(event.get("event.name")), event) for event in map(as_dict, as_list(value))]
