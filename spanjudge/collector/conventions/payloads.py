"""Find the text in a raw payload: a provider's request or response, or a traced function's arguments or result."""

import re
from typing import Any

from spanjudge.collector.conventions.empty import FINISH_KEYS, empty_reply, is_reasoning
from spanjudge.collector.conventions.fields import Message
from spanjudge.collector.conventions.messages import (
    holds_messages,
    is_failure,
    is_message,
    read_messages,
    read_replies,
    unwrapped_result,
)
from spanjudge.collector.conventions.values import Attributes, as_dict, first, is_repr, structure, text, word

# What a payload holds: plain text, a conversation, or nothing that can be told for sure.
Content = str | list[Message] | None

_MAX_DEPTH = 6
_CALL_WRAPPER = frozenset({"args", "kwargs", "sanitize_inputs_outputs"})  # the last is smolagents' own
_QUESTION_KEYS = (
    *("question", "query", "query_str", "str_or_query_bundle", "query_bundle", "user_input", "user_query", "user_msg"),
    *("user_message", "user_prompt", "input", "new_message", "message", "messages", "contents", "prompt", "inputs"),
    *("task", "text", "request", "start_event"),
)
_ANSWER_KEYS = (
    *("answer", "final_answer", "final_output", "output", "output_text", "response", "result", "reply", "replies"),
    *("generation", "completion", "message", "messages", "outputs", "raw", "content", "text", "update"),
)
_REQUEST_KEYS = ("messages", "contents", "input", "prompt", "prompts", "inputs", "inputText", "message")
_SYSTEM_KEYS = ("system", "instructions", "system_instruction", "systemInstruction", "system_prompt")
_RESPONSE_KEYS = (
    *("choices", "candidates", "generations", "replies", "messages", "message", "output", "outputs", "content"),
    *("completion", "generation", "response", "results", "outputText", "text"),
)
_ENVELOPE_MARKS = (
    *("usage", "usageMetadata", "usage_metadata", "stop_reason", "finish_reason", "completionReason", "done"),
    *("additional_kwargs", "generations", "messages", "system_fingerprint", "created"),
)
# JSON that did not parse but has a provider's words in it was cut by a limit on the length of attributes.
_CUT_OFF = re.compile(r'\s*[\[{].{0,400}?"(?:model|messages|role|choices|candidates|generations|contents)"\s*:', re.S)
_EMPTY = re.compile(r'\[\]|\{(?: ?"(?:args|kwargs|inputs?|outputs?)": ?(?:\[\]|\{\}|null|""),?)*\}')
_SPEAKER = re.compile(r"^(system|developer|user|assistant|tool): ", re.M)


def question_in(payload: Any) -> Content:
    """What an agent, a chain or a retriever was asked."""
    return _search(structure(payload), _QUESTION_KEYS, "user", _MAX_DEPTH)


def answer_in(payload: Any) -> Content:
    """What an agent or a chain answered."""
    value = structure(payload)
    found = _search(value, _ANSWER_KEYS, "assistant", _MAX_DEPTH)
    return "" if found is None and _names_an_empty_text(value, _ANSWER_KEYS) else found


def _names_an_empty_text(value: Any, keys: tuple[str, ...]) -> bool:
    """Whether the first of these keys that an object has holds "", itself or one wrapper down."""
    held = first(value, keys) if type(value) is dict and not first(value, ("tool_calls", "toolCalls")) else None
    return bool((first(held, keys) if type(held) is dict else held) == "")


def telling(said: str | None) -> str | None:
    """None for a printed object or an empty wrapper, so that a trace takes its text from its model calls instead."""
    return None if said is None or is_repr(said) or _EMPTY.fullmatch(said) else said


def _search(value: Any, keys: tuple[str, ...], role: str, depth: int) -> Content:
    if type(value) is str:
        return text(value)
    if not value or not depth:
        return None
    if holds_messages(value):
        return read_messages(value, role)
    if type(value) is list:
        return _search(value[0], keys, role, depth - 1) if len(value) == 1 else None
    if type(value) is not dict:
        return None
    if _are_choices(first(value, ("choices", "candidates", "generations"))):
        return _replies(value, depth)
    call = _call_arguments(value)
    positional, named = call or ([], value)
    if len(named) > 1 and not call and all(type(item) is dict for item in named.values()):
        # A pipeline's payload has an entry for each of its components.
        named = {key: item[key] for item in named.values() for key in keys if key in item} | named
    for key in keys:
        if key in named and (found := _search(named[key], keys, role, depth - 1)):
            return found
    # With no telling name, only a lone candidate will do. Among several, any choice would be a guess.
    for candidates in (positional, named.values() if call or len(named) == 1 else ()):
        held = [found for item in candidates if (found := _search(item, keys, role, depth - 1))]
        if held:
            return held[0] if len(held) == 1 else None
    return None


def _call_arguments(value: Attributes) -> tuple[list[Any], Attributes] | None:
    """The positional and named arguments in the wrapper that tracing decorators write."""
    positional, named = value.get("args", []), value.get("kwargs", {})
    if value.keys() <= _CALL_WRAPPER and type(positional) is list and type(named) is dict:
        return positional, named
    return None


def request_of(payload: Any) -> Any:
    """A model call's request, parsed and out of any decorator's wrapper."""
    request = structure(payload)
    if type(request) is dict and (call := _call_arguments(request)):
        positional, named = call
        return {"messages": positional[0], **named} if positional else named
    return request


def request_messages(request: Any) -> list[Message] | None:
    """The messages of a model call's request, its system prompt first."""
    if type(request) is str:
        return None if _CUT_OFF.match(request) else _transcript(request)
    if type(request) is not dict or is_message(request):
        return read_messages(request)
    body = first(request, _REQUEST_KEYS)
    if body is None:
        body = question_in(request)
    elif type(body) is dict and not is_message(body):
        body = first(body, _REQUEST_KEYS)
    if not body or is_repr(body):
        return None
    messages = read_messages(body if holds_messages(body) else {"role": "user", "content": body})
    system = first(request, _SYSTEM_KEYS) or first(as_dict(request.get("config")), _SYSTEM_KEYS)
    return with_system(system, messages)


def with_system(system: Any, messages: list[Message] | None) -> list[Message] | None:
    """Put a system prompt that was sent apart, as text or as parts, before the messages."""
    if not system or not messages:
        return messages
    prompts = read_messages(system if holds_messages(system) else {"content": system}, "system") or []
    texts = (prompt["content"] for prompt in prompts if prompt["content"] not in ("", messages[0]["content"]))
    return [*(Message(role="system", content=said) for said in texts), *messages]


def _transcript(prompt: str) -> list[Message]:
    """A prompt as one user message, unless it is a chat written out with a "role: " before each turn."""
    if not _SPEAKER.match(prompt):
        return [{"role": "user", "content": prompt}]
    pieces = _SPEAKER.split(prompt)
    return read_messages([[role, said.strip()] for role, said in zip(pieces[1::2], pieces[2::2], strict=True)]) or []


def response_messages(payload: Any, response: Any) -> list[Message] | None:
    """The replies in a model call's response, given as sent and as parsed."""
    if type(response) is str:
        return None if _CUT_OFF.match(response) else read_replies([response])
    if replies := _replies(response, _MAX_DEPTH):
        return replies
    if type(response) is dict and _is_envelope(response):
        return [empty_reply()] if _names_an_empty_text(response, _RESPONSE_KEYS) or _only_reasoned(response) else None
    if not response:
        return None
    return read_replies([text(payload)])  # a structured reply: the JSON is what the model wrote


def _only_reasoned(response: Attributes) -> bool:
    """The Responses API lists no message at all when reasoning has used up the tokens."""
    output = response.get("output")
    is_over = response.get("status") in ("completed", "incomplete")
    return is_over and type(output) is list and all(map(is_reasoning, output))


def _replies(value: Any, depth: int) -> list[Message] | None:
    if not value or not depth:
        return None
    if type(value) is str:
        return read_replies([value])
    if type(value) is dict:
        if is_message(value):
            return read_replies(value)
        key = next((key for key in _RESPONSE_KEYS if value.get(key)), None)
        if key in ("choices", "candidates", "generations") and _are_choices(value[key]):
            return read_replies(value[key])
        if key is None or (type(value[key]) is str and not _is_envelope(value)):
            return None
        return _replies(value[key], depth - 1)
    if type(value) is not list:
        return None
    if holds_messages(value):
        return _merged(read_replies(value))
    if all(type(chunk) is dict and "choices" in chunk for chunk in value):  # a stream that nobody put together
        pieces = [replies[0] for chunk in value if (replies := read_replies(chunk["choices"]))]
        said = "".join(piece["content"] for piece in pieces)
        has_calls = any("tool_calls" in piece for piece in pieces)
        return read_replies([said]) if said or not has_calls else [{"role": "assistant", "content": ""}]
    return _replies(value[0], depth - 1) if len(value) == 1 else None


def _are_choices(value: Any) -> bool:
    """Whether a list holds a model's alternative replies, and not, say, the choices of a quiz."""
    for _ in range(2):  # LangChain has a list for each prompt of a batch
        value = value[0] if type(value) is list and value else value
    return type(value) is dict and any(key in value for key in ("message", "delta", "content", "text", *FINISH_KEYS))


def _is_envelope(value: Attributes) -> bool:
    """Whether an object comes from a provider, and is not a model's own structured reply."""
    return value.keys() <= {"output", "outputs", "completion", "content"} or any(
        mark in value for mark in _ENVELOPE_MARKS
    )


def _merged(replies: list[Message] | None) -> list[Message] | None:
    """One message for one reply: the Responses API lists its text and each of its calls apart."""
    if not replies or len(replies) == 1 or any(reply["role"] != "assistant" for reply in replies):
        return replies
    merged: Message = {"role": "assistant", "content": "\n".join(filter(None, (reply["content"] for reply in replies)))}
    if calls := [call for reply in replies for call in reply.get("tool_calls", ())]:
        merged["tool_calls"] = calls
    return [merged]


def tool_input(payload: Any) -> str | None:
    """A tool's arguments, out of any decorator's wrapper."""
    if type(payload) is str and '"kwargs"' not in payload and '"args"' not in payload:
        return text(payload)
    value = as_dict(payload)
    if "input_str" in value:  # OpenLLMetry's record of a LangChain tool
        return text(value.get("inputs") or value["input_str"])
    positional, named = _call_arguments(value) or ([], {})
    if positional and not named:
        return text(positional[0] if len(positional) == 1 else positional)
    return text(named if named and not positional else payload)


def tool_output(payload: Any) -> tuple[str | None, bool]:
    """A tool's result, out of the message or wrapper that a framework put it in, and whether that marks a failure."""
    value = structure(payload)
    if type(value) is str:
        return text(value), False
    if type(value) is dict and "output" in value and value.keys() <= {"output", "kwargs"}:
        payload = value = value["output"]
    if is_message(value) and (messages := read_messages(value)) and messages[0]["role"] == "tool":
        return messages[0]["content"] or None, "error" in messages[0]
    if (result := unwrapped_result(value)) is value:
        return text(payload), False
    return text(result), type(value) is dict and is_failure(value)


def embedded_text(payload: Any) -> str | None:
    """The texts that were embedded, one to a line."""
    value = request_of(payload)
    if type(value) is dict:
        value = first(value, ("input", "texts", "text", "query", "contents", "messages", "inputText"))
    if type(value) is list:
        items = (first(item, ("text", "content")) if type(item) is dict else item for item in value)
        return "\n".join(filter(None, map(word, items))) or None
    return text(value)
