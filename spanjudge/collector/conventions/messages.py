"""Read chat messages in any provider's shape.

The shapes differ in little but their words for the same things, so one reader knows all the words: OpenAI chat and
Responses, Anthropic, Gemini, Bedrock, GenAI parts, Vercel AI, LangChain, LlamaIndex, Haystack and Genkit.
"""

from functools import lru_cache
from typing import Any

from spanjudge.collector.conventions.empty import TEXT_TYPES, finish_reason, is_empty, marked
from spanjudge.collector.conventions.fields import Message, StoredToolCall
from spanjudge.collector.conventions.layout import with_plain_keys
from spanjudge.collector.conventions.values import (
    NO_CONTENT,
    Attributes,
    as_list,
    content,
    first,
    label,
    structure,
    text,
    word,
)

_ROLES = {
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("user", "human"), "user"),
    **dict.fromkeys(("assistant", "ai", "model", "chatbot", "bot", "agent", "tool-call"), "assistant"),
    **dict.fromkeys(("tool", "function", "ipython", "tool-response"), "tool"),
}
_CONTENT_KEYS = ("parts", "content", "contents", "blocks", "_content", "text", "refusal")

# A part says what it is by its `type`...
_CALL_TYPES = frozenset({"tool_call", "tool-call", "tool_use", "function_call", "custom_tool_call"})
_RESULT_TYPES = frozenset(
    {"tool_call_response", "tool-result", "tool_result", "function_call_output", "custom_tool_call_output"}
)
_OTHER_TYPES = frozenset(
    {"image", "image_url", "input_image", "input_audio", "audio", "file", "input_file", "document", "thinking"}
)
# ...or, for Bedrock, Gemini, Haystack and Genkit, by the key that holds it.
_CALL_KEYS = ("toolUse", "function_call", "functionCall", "tool_call", "toolRequest")
_RESULT_KEYS = ("toolResult", "function_response", "functionResponse", "tool_call_result", "toolResponse")
_ANSWERED_ID_KEYS = ("call_id", "tool_use_id", "toolUseId", "toolCallId", "tool_call_id", "id", "ref")
_OTHER_KEYS = ("json", "image", "document", "video", "reasoningContent", "cachePoint")


def read_messages(value: Any, role: str = "user") -> list[Message] | None:
    """Read a list of messages, or one. Those that state no role get `role`; each tool result becomes a message."""
    value = structure(value)
    if type(value) is str and value.startswith(("[", "{")):
        return None  # JSON that was cut off
    items = as_list(content(value))
    if items and type(items[0]) is list and not _is_pair(items[0]):
        items = items[0]  # LangChain sends a batch of conversations
    messages: list[Message] = []
    for item in items:
        if type(item) is dict:
            _read_message(item, role, messages)
        elif type(item) is str:
            _read_message({"role": role, "content": item}, role, messages)
        elif _is_pair(item):
            _read_message({"role": item[0], "content": item[1]}, role, messages)
    return messages or None


def read_listed_messages(value: Any, role: str = "user") -> list[Message] | None:
    """Read an attribute that lists messages. An SDK's arrays cannot hold objects, so each may be a JSON text."""
    if type(value) is list and value and type(value[0]) is str:
        value = [message if is_message(message := structure(item)) else item for item in value]
    return read_messages(value, role)


def read_replies(value: Any) -> list[Message] | None:
    """Read the messages that a model sent."""
    return read_messages(value, "assistant")


def is_message(value: Any) -> bool:
    """Whether a value is plainly a message, as opposed to an application's own data."""
    if type(value) is not dict:
        return _is_pair(value)
    if value.keys().isdisjoint(("role", "_role", "type", "parts", "lc")):
        return False
    value = _unserialised(value)
    if value.keys() == {"parts"}:  # Gemini needs no role
        return _are_parts(value["parts"])
    if word(value.get("type")) in ("function_call", "function_call_output"):
        return "call_id" in value
    return _role(value) is not None and ("tool_calls" in value or not value.keys().isdisjoint(_CONTENT_KEYS))


def holds_messages(value: Any) -> bool:
    """Whether a value is a message, a conversation or a batch of conversations."""
    if type(value) is not list or not value:
        return is_message(value)
    return any(map(is_message, value)) or (type(value[0]) is list and any(map(is_message, value[0])))


def last_user_text(messages: list[Message]) -> str | None:
    """The text of the last user message: empty if that message has none, and None if there is no such message."""
    for message in messages[::-1]:
        if message["role"] == "user":
            return message["content"]
    return None


def reply_text(replies: list[Message], *, prompt_recorded: bool) -> str | None:
    """The text of a model's first choice. A reply that is only tool calls has none, not an empty one."""
    for message in replies:
        if message["content"] and message["role"] == "assistant":
            return message["content"]
    return "" if replies and is_empty(replies[-1], prompt_recorded=prompt_recorded) and not calls_in(replies) else None


def answer_text(messages: list[Message], *, prompt_recorded: bool) -> str | None:
    """The text of the assistant's last reply, provided that no user message or tool result came after it."""
    reply: list[Message] = []  # some providers list one reply's text and calls as messages of their own
    for message in reversed(messages):
        if message["role"] in ("user", "tool"):
            break
        if message["role"] == "assistant":
            if not reply and is_empty(message, prompt_recorded=prompt_recorded):
                return ""
            reply.append(message)
    return next((message["content"] for message in reply if message["content"]), None)


def calls_in(messages: list[Message]) -> list[StoredToolCall] | None:
    """Every tool call that these messages make."""
    return [call for message in messages for call in message.get("tool_calls", ())] or None


def read_calls(value: Any) -> list[StoredToolCall] | None:
    """Read a list of tool calls."""
    return [call for item in as_list(value) if (call := _call(structure(item)))] or None


def parts_or_text(value: Any) -> Any:
    """The parts that a text holds as JSON, for conventions that store a multi-part message so. Else the value."""
    if type(value) is str and value.startswith("[") and _are_parts(parts := structure(value)):
        return parts
    return value


def unwrapped_result(value: Any) -> Any:
    """A tool's result without the wrapping that a provider or MCP puts around it. Any other value as it is."""
    if type(value) is dict:
        if "value" in value and value.get("type") in ("text", "json", "error-text", "error-json", "content"):
            value = value["value"]
        elif _are_parts(parts := first(value, ("content", "blocks"))):
            value = parts
    if _are_parts(value):
        return "\n".join(filter(None, (text(first(part, ("text", "json", "content"))) for part in value)))
    return value


def is_failure(result: Attributes) -> bool:
    """Whether a tool's result is marked as failed, as Anthropic, MCP, Bedrock, LangChain and Haystack mark it."""
    return result.get("status") == "error" or first(result, ("is_error", "isError", "error")) is True


def _is_failed_result(body: Attributes) -> bool:
    """Vercel AI, MCP and Gemini put the mark inside the result."""
    return body.get("type") in ("error-text", "error-json") or body.get("isError") is True or body.keys() == {"error"}


def _is_pair(value: Any) -> bool:
    return type(value) is list and len(value) == 2 and word(value[0]) in _ROLES


def _are_parts(value: Any) -> bool:
    return type(value) is list and bool(value) and all(map(_is_part, value))


def _is_part(value: Any) -> bool:
    """Stricter than reading a part is, since a tool's own records may have a `type` or a `text` too."""
    if type(value) is not dict:
        return False
    kind = word(value.get("type"))
    if not kind:
        return len(value) == 1 and (
            "text" in value or type(first(value, _CALL_KEYS + _RESULT_KEYS + _OTHER_KEYS)) is dict
        )
    if kind in _OTHER_TYPES:
        return any(key in value for key in (kind, "source", "data", "image_url", "file_id"))
    return (
        kind in _CALL_TYPES or kind in _RESULT_TYPES or (kind in TEXT_TYPES and ("text" in value or "content" in value))
    )


def _unserialised(item: Attributes) -> Attributes:
    """A message's own fields, out of LangChain's two serialised forms."""
    if "lc" in item and type(fields := item.get("kwargs")) is dict and (path := as_list(item.get("id"))):
        return {**fields, "type": word(path[-1])}
    if type(fields := item.get("data")) is dict and "content" in fields:
        return {"type": item.get("type"), **fields}
    return item


def _role(item: Attributes) -> str | None:
    name = word(item.get("role") or item.get("_role") or item.get("type"))
    return _ROLES.get(name) or (_role_in(name[-64:]) if name else None)


@lru_cache(maxsize=256)
def _role_in(name: str) -> str | None:
    """The role in a name such as "MessageRole.USER" or "AIMessageChunk"."""
    return _ROLES.get(name.lower().rpartition(".")[2].removesuffix("chunk").removesuffix("message"))


def _read_message(item: Attributes, role: str, messages: list[Message]) -> None:
    stated = item.get("role")
    if len(item) == 2 and type(stated) is str and stated in _ROLES and (lone := _lone_part(item, _ROLES[stated])):
        messages.append(lone)
        return
    outer = item
    if stated is None:
        if "message.role" in item:
            item = with_plain_keys(item)
        if type(inner := first(item, ("message", "delta"))) is dict:  # a choice or a generation
            item = inner
        item = _unserialised(item)
    body = first(item, _CONTENT_KEYS)
    if type(body) is dict and ("parts" in body or body.keys() == {"role"}):  # a Gemini candidate
        item, body = body, body.get("parts")
    named = _role(item)
    if named is None and item.get("role") is None and (kind := word(item.get("type"))):
        if kind in _CALL_TYPES or kind in _RESULT_TYPES:  # the Responses API lists these among the messages
            named, body = "assistant", [item]
        elif body is None or kind == "reasoning":
            return
    role = named or role
    if role == "user" and item.get("tool_call_id"):
        role = "tool"

    if type(body) is dict and _is_part(body):
        body = [body]
    if type(body) is list and (role != "tool" or "parts" in item or any(map(_is_result, body))):
        _read_parts(body, role, messages)
    else:
        messages.append({"role": role, "content": text(unwrapped_result(body) if role == "tool" else body) or ""})

    message = messages[-1]
    if message["role"] == "tool":
        if call_id := label(first(item, ("tool_call_id", "toolCallId", "id"))):
            message.setdefault("tool_call_id", call_id)
        if is_failure(item):
            message["error"] = True
    elif role == "assistant" and (calls := _listed_calls(item)):
        message["tool_calls"] = calls  # any calls among the parts are the same ones again
    if (name := label(item.get("name"))) and (role != "assistant" or "arguments" not in item):
        message.setdefault("name", name)
    if not message["content"] and message["role"] == "assistant" and not ("tool_calls" in message or item.get("audio")):
        messages[-1] = marked(message, body, finish_reason(outer))


def _lone_part(item: Attributes, role: str) -> Message | None:
    """A shortcut for nearly all of a history: a message that is one text, one tool call or one plain result."""
    body = item.get("content") or item.get("parts")
    if type(body) is list and len(body) == 1 and type(part := body[0]) is dict:
        kind = part.get("type")
        if kind == "tool_call" and role == "assistant":
            return {"role": role, "content": "", "tool_calls": [call]} if (call := _call(part)) else None
        if kind == "tool_call_response" and len(part) == 3 and type(said := part.get("response")) is str:
            call_id = label(part.get("id"))
            return {"role": "tool", "content": text(said) or "", "tool_call_id": call_id} if call_id else None
        if len(part) == (2 if kind == "text" else 1):
            body = part.get("content") or part.get("text")
    return {"role": role, "content": body} if type(body) is str and body not in NO_CONTENT else None


def _listed_calls(item: Attributes) -> list[StoredToolCall] | None:
    """The calls that a message lists beside its content."""
    if calls := item.get("tool_calls") or item.get("toolCalls") or item.get("function_call"):
        return read_calls(calls)
    if type(extra := item.get("additional_kwargs")) is dict:
        return read_calls(extra.get("tool_calls") or extra.get("function_call"))
    return flat_call(item)


def flat_call(item: Attributes) -> list[StoredToolCall] | None:
    """The one call of OpenAI's old `function_call` field, as indexed attributes spell it."""
    name = item.get("function_call.name") or item.get("function_call_name")
    if name is None:
        return None
    return read_calls(
        {"name": name, "arguments": first(item, ("function_call.arguments", "function_call_arguments_json"))}
    )


def _read_parts(parts: list[Any], role: str, messages: list[Message]) -> None:
    """Append at least one message. Images, files and reasoning are left out, and stay in the span's attributes."""
    texts: list[str] = []
    calls: list[StoredToolCall] = []
    has_results = False

    for part in parts:
        if type(part) is not dict:
            part = {"text": part}
        kind = word(part.get("type") or part.get("block_type"))
        if kind in TEXT_TYPES and (body := first(part, ("text", "content", "refusal"))) is not None:
            if not part.get("thought") and (body := text(body)):
                texts.append(body)
        elif _is_result(part):
            if calls:  # an agent's whole run in one message: the calls come before their results
                messages.append(_message(role, texts, calls))
                texts, calls = [], []
            messages.append(_result(part))
            has_results = True
        elif call := _call(part if kind in _CALL_TYPES else first(part, _CALL_KEYS)):
            calls.append(call)
    if texts or calls or not has_results:
        messages.append(_message(role, texts, calls))


def _message(role: str, texts: list[str], calls: list[StoredToolCall]) -> Message:
    message: Message = {"role": role, "content": "\n".join(texts)}
    if calls:
        message["tool_calls"] = calls
    return message


def _call(item: Any) -> StoredToolCall | None:
    if type(item) is not dict:
        return None
    function = inner if type(inner := item.get("function") or item.get("custom")) is dict else item
    name = label(first(function, ("name", "toolName", "tool_name")))
    if name is None:
        return None
    arguments = structure(first(function, ("arguments", "args", "input", "tool_kwargs", "parameters")))
    call_id = label(first(item, ("call_id", "id", "toolCallId", "toolUseId", "tool_call_id", "ref")))
    return {"name": name, "arguments": arguments, "id": call_id}


def _is_result(part: Any) -> bool:
    return type(part) is dict and (word(part.get("type")) in _RESULT_TYPES or type(first(part, _RESULT_KEYS)) is dict)


def _result(part: Attributes) -> Message:
    if type(inner := first(part, _RESULT_KEYS)) is dict:
        part = inner
    body = first(part, ("response", "result", "output", "content"))
    message: Message = {"role": "tool", "content": text(unwrapped_result(body)) or ""}
    if call_id := label(first(part, _ANSWERED_ID_KEYS)):
        message["tool_call_id"] = call_id
    if name := label(first(part, ("name", "toolName"))):
        message["name"] = name
    if is_failure(part) or (type(body) is dict and _is_failed_result(body)):
        message["error"] = True
    return message
