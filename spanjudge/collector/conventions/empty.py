"""Tell a reply that was empty from one whose text was never recorded. Both are stored with "" as their content."""

from typing import Any, cast

from spanjudge.collector.conventions.fields import Message
from spanjudge.collector.conventions.values import Attributes, as_dict, first, word

FINISH_KEYS = ("finish_reason", "finishReason", "stop_reason", "stopReason")
NOT_AN_ANSWER = ("tool_call", "tool_calls", "tool-calls", "tool_use", "function_call", "error")  # finish reasons
TEXT_TYPES = frozenset({"", "text", "input_text", "output_text", "refusal"})


class _Empty(dict[str, Any]):
    """A reply whose text was recorded, and is empty."""


class _Finished(dict[str, Any]):
    """A reply that ended with no text. Many libraries leave out an empty text, just as they do with capture off."""


def finish_reason(item: Attributes) -> str:
    return word(first(item, FINISH_KEYS)).lower()


def empty_reply() -> Message:
    return cast(Message, _Empty(role="assistant", content=""))


def marked(reply: Message, body: Any, finish: str) -> Message:
    """A reply with neither text nor tool calls, marked with what its raw content and finish reason show."""
    parts = [part for part in body if not is_reasoning(part)] if type(body) is list else [] if body is None else [body]
    if finish in NOT_AN_ANSWER or not all(map(_is_empty_text, parts)):  # such as an image, or a text that is hidden
        return reply
    if parts:
        return cast(Message, _Empty(reply))
    return cast(Message, _Finished(reply)) if finish or body is not None else reply


def is_empty(reply: Message, *, prompt_recorded: bool) -> bool:
    """A library that records the prompt's text would have recorded the reply's, had there been any."""
    return "tool_calls" not in reply and isinstance(reply, (_Empty, _Finished) if prompt_recorded else _Empty)


def is_reasoning(part: Any) -> bool:
    fields = as_dict(part)
    kind = word(fields.get("type"))
    return kind in ("thinking", "redacted_thinking", "reasoning") or bool(
        first(fields, ("thought", "reasoningContent", "reasoning"))
    )


def _is_empty_text(part: Any) -> bool:
    if type(part) is dict and word(part.get("type")) in TEXT_TYPES:
        part = first(part, ("text", "content"))
    return bool(part == "")
