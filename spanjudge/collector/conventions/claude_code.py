"""Claude Code and the Claude Agent SDK: an `interaction` span for each prompt, over `llm_request` and `tool` spans."""

import re
from typing import Any

from spanjudge.collector.conventions.fields import Events, Found, Message
from spanjudge.collector.conventions.layout import Convention, Source
from spanjudge.collector.conventions.sources import as_reply, implies, only_if_empty
from spanjudge.collector.conventions.values import Attributes, first, recorded, word

_KINDS = {"interaction": "AGENT", "llm_request": "LLM", "tool": "TOOL"}
# `new_context` lists what is new to the model, each part under a heading such as "[TOOL RESULT: toolu_1]".
_HEADING = re.compile(r"(?:\A|\n\n---\n\n)\[(USER|USER PROMPT|TOOL INPUT|TOOL RESULT)(?:: ([^\]\n]*))?\]\n")


def _without_heading(value: Any) -> Any:
    return value[heading.end() :] if (heading := _HEADING.match(word(value))) else value


def _argument(key: str, name: str) -> Source:
    return Source(key, lambda value: {name: value})


def _new_messages(value: Any) -> list[Message]:
    pieces = _HEADING.split(word(value))
    return [
        {"role": "tool", "content": said, "tool_call_id": call_id} if call_id else {"role": "user", "content": said}
        for call_id, said in zip(pieces[2::3], pieces[3::3], strict=True)
    ]


KEYS: Convention = {
    "model": ["model"],
    "system": ["user_system_prompt", "system_prompt_preview"],
    "input": [Source("user_prompt", lambda prompt: None if prompt == "<REDACTED>" else prompt)],
    "input_messages": [Source("new_context", _new_messages)],
    "output_messages": [Source("response.model_output", as_reply)],
    "request": [
        Source("tool_input", _without_heading),
        # Without detailed tracing, a few tools record their main argument.
        *(_argument("full_command", "command"), _argument("file_path", "file_path")),
        *(_argument("skill_name", "skill"), _argument("subagent_type", "subagent_type")),
    ],
    "response": [Source("response.model_output", only_if_empty)],
    "unanswered": ["response.has_tool_call"],
    "tool_name": ["tool_name"],
    "available_tools": ["tools"],
    "prompt_tokens": ["input_tokens"],
    "completion_tokens": ["output_tokens"],
    "cached_tokens": ["cache_read_tokens"],
    "cache_write_tokens": ["cache_creation_tokens"],
    "cache_apart": [implies("input_tokens", True)],
    "failed": [Source("success", lambda success: success in (False, "false"))],
}


def amend(found: Found, name: str, attributes: Attributes, events: Events) -> None:
    # A tool's wait for permission, its execution and its hooks are steps of one call, and may name the tool too.
    found.kind, found.convention = _KINDS.get(name.removeprefix("claude_code."), "CHAIN"), "claude-code"
    if found.kind == "TOOL":
        shown: Attributes = next((event["attributes"] for event in events if event["name"] == "tool.output"), {})
        # For Write, `content` is what it was given.
        result = first(shown, ("output", "diff") if found.tool_name == "Write" else ("output", "content", "diff"))
        found.response = recorded(_without_heading(attributes.get("new_context")) if result is None else result)
        found.input_messages = None
