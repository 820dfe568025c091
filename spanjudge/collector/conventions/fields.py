"""What normalising yields. A value that is absent is None. Only an `output` that was recorded as empty is empty."""

from collections.abc import Callable
from typing import Any, NotRequired, TypedDict

from msgspec import Struct

from spanjudge.collector.conventions.usage import Usage
from spanjudge.collector.conventions.values import Attributes


class StoredToolCall(TypedDict):
    name: str
    arguments: Any
    id: str | None


class Message(TypedDict):
    role: str  # system, user, assistant or tool
    content: str  # empty if the message had no text, or if its text was not recorded
    tool_calls: NotRequired[list[StoredToolCall]]
    tool_call_id: NotRequired[str]
    name: NotRequired[str]
    error: NotRequired[bool]  # only on a tool's result that is marked as a failure


class Tool(TypedDict):
    name: str
    description: str | None
    parameters: Any


class Document(TypedDict):
    content: str
    id: NotRequired[str]
    score: NotRequired[float]
    metadata: NotRequired[Any]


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
    input: str | None = None  # the column itself, with nothing to look for in it
    output: str | None = None
    request: Any = None
    response: Any = None
    empty_response: bool = False  # it was recorded, as an empty text
    unanswered: bool = False  # it asked for tools or was cut off, so an empty text is not its answer
    tool_calls: list[StoredToolCall] | None = None
    tool_name: str | None = None
    entity_name: str | None = None  # the name of the traced function, whatever its kind
    available_tools: list[Tool] | None = None
    documents: list[Document] | None = None
    prompt_tokens: int | None = None
    completion_tokens: int | None = None
    cached_tokens: int = 0
    cache_write_tokens: int = 0
    cache_apart: bool = False  # `prompt_tokens` leaves out the two counts above
    total_tokens: int | None = None
    reasoning_tokens: int = 0
    shares: dict[str, int] = {}
    usage: Usage | None = None
    cost_usd: float | None = None
    session_id: str | None = None
    user_id: str | None = None
    failed: bool = False


Events = list[dict[str, Any]]
Amend = Callable[[Found, str, Attributes, Events], None]  # gets the span's name too, and changes only what was found


class SpanFields(Struct):
    """The columns of a span that depend on its conventions."""

    kind: str = "UNKNOWN"
    model: str | None = None
    provider: str | None = None
    input: str | None = None
    output: str | None = None
    input_messages: list[Message] | None = None
    output_messages: list[Message] | None = None
    tool_calls: list[StoredToolCall] | None = None
    tool_name: str | None = None
    available_tools: list[Tool] | None = None
    documents: list[Document] | None = None
    prompt_tokens: int | None = None
    completion_tokens: int | None = None
    cost_usd: float | None = None
    session_id: str | None = None
    user_id: str | None = None
    convention: str | None = None
    awaits_logs: bool = False  # a model call with no content, which may yet come as log records
    failed: bool = False  # the call failed, whatever the span's status says


class LogFields(Struct):
    """One log record's share of its span's content."""

    # Empty, not None, for a user message whose text is missing, so that an older turn never stands in for it.
    input: str | None = None
    output: str | None = None
    input_messages: list[Message] | None = None
    output_messages: list[Message] | None = None
    tool_calls: list[StoredToolCall] | None = None
    available_tools: list[Tool] | None = None
