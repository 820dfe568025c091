"""LiveKit Agents and Pipecat. Their speech spans name a model too, but are of kind `STT` or `TTS`, never `LLM`."""

from spanjudge.collector.conventions.fields import Events, Found
from spanjudge.collector.conventions.layout import Convention, Parser, Source
from spanjudge.collector.conventions.sources import as_reply, implies, kinds
from spanjudge.collector.conventions.values import Attributes, as_dict


def _private(*names: str, prepare: Parser | None = None) -> list[Source]:
    """LiveKit's keys for what a person said, which newer releases have under `lk.pii`."""
    return [Source(f"{prefix}.{name}", prepare) for name in names for prefix in ("lk.pii", "lk")]


LIVEKIT: Convention = {
    "kind": [
        implies("lk.function_tool.name", "TOOL"),
        *_private("user_input", prepare=lambda _: "AGENT"),
        *_private("user_transcript", prepare=lambda _: "STT"),
        *_private("input_text", prepare=lambda _: "TTS"),
        *_private("chat_ctx", prepare=lambda _: "CHAIN"),  # the model call is the span below
    ],
    "system": _private("instructions"),
    "input": _private("user_input", "input_text"),
    "output": _private("response.text", "user_transcript"),
    "input_messages": _private("chat_ctx", prepare=lambda context: as_dict(context).get("items")),
    "request": _private("function_tool.arguments"),
    "response": _private("function_tool.output"),
    "tool_calls": _private("response.function_calls"),
    "tool_name": ["lk.function_tool.name"],
    "available_tools": ["lk.function_tools"],
    "unanswered": ["lk.interrupted"],
    "failed": ["lk.function_tool.is_error"],
}
_LIVEKIT_KINDS = {
    "agent_turn": "AGENT",
    "assistant_turn": "AGENT",
    "llm_request": "LLM",
    "realtime_metrics": "CHAIN",  # the usage of a turn that has ended
    "user_turn": "STT",
    "tts_node": "TTS",
    "tts_request": "TTS",
}


def amend_livekit(found: Found, name: str, attributes: Attributes, events: Events) -> None:
    found.kind, found.convention = _LIVEKIT_KINDS.get(name) or found.kind or "CHAIN", "livekit"
    found.unanswered = found.unanswered or bool(found.tool_calls)


PIPECAT: Convention = {
    "kind": [
        kinds("gen_ai.operation.name", STT="stt", TTS="tts", LLM="llm_request llm_response", TOOL="llm_tool_call")
    ],
    "system": ["system", "system_instructions", "system_instruction"],
    "input": ["text"],
    "output": ["transcript"],
    "output_messages": [Source("output", as_reply), Source("text_output", as_reply)],
    "request": ["input", "tool.arguments"],
    "response": ["tool.result"],
    "tool_name": ["tool.function_name"],
    "available_tools": ["tools", "tools.definitions"],
    "prompt_tokens": ["tokens.prompt"],
    "completion_tokens": ["tokens.completion"],
    "session_id": ["conversation.id"],
    "failed": [implies("error.type", True), Source("tool.result_status", lambda status: status == "error")],
}


def amend_pipecat(found: Found, name: str, attributes: Attributes, events: Events) -> None:
    found.kind, found.convention = found.kind or "CHAIN", "pipecat"
    found.cache_apart = found.provider in ("anthropic", "aws.bedrock")  # it passes on each provider's own counts
    if found.kind == "LLM" and attributes.get("transcript.is_input") is True:
        found.input, found.output = found.output, None
