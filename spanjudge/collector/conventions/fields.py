"""What normalising yields. A value that is absent is None. Only an `output` that was recorded as empty is empty."""

from typing import Any, NotRequired, TypedDict

from msgspec import Struct


class ToolCall(TypedDict):
    name: str
    arguments: Any
    id: str | None


class Message(TypedDict):
    role: str  # system, user, assistant or tool
    content: str  # empty if the message had no text, or if its text was not recorded
    tool_calls: NotRequired[list[ToolCall]]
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


class SpanFields(Struct):
    """The columns of a span that depend on its conventions."""

    kind: str = "UNKNOWN"
    model: str | None = None
    provider: str | None = None
    input: str | None = None
    output: str | None = None
    input_messages: list[Message] | None = None
    output_messages: list[Message] | None = None
    tool_calls: list[ToolCall] | None = None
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
    tool_calls: list[ToolCall] | None = None
    available_tools: list[Tool] | None = None
