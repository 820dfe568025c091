"""Where each convention keeps each field. To support another library, add its keys here.

The fields are those of `fields.Found` and `prices.SHARES`. `request` and `response` are raw payloads, looked into only
for what the more exact fields leave open. A library whose keys depend on each other has a module of its own.
"""

from collections.abc import Iterable, Iterator
from itertools import product
from typing import Any, NamedTuple

from spanjudge.collector.conventions import claude_code, crewai, dspy, genkit, voice
from spanjudge.collector.conventions.empty import NOT_AN_ANSWER, finish_reason
from spanjudge.collector.conventions.fields import Amend
from spanjudge.collector.conventions.layout import Convention, Source
from spanjudge.collector.conventions.messages import flat_call, parts_or_text, read_calls
from spanjudge.collector.conventions.payloads import embedded_text
from spanjudge.collector.conventions.sources import (
    as_reply,
    implies,
    indexed,
    inside,
    json_value,
    kind_by_ending,
    kinds,
    only_if_empty,
)
from spanjudge.collector.conventions.tools import tools_of_request
from spanjudge.collector.conventions.values import Attributes, as_dict, as_list, decoded, word


def _with_parts(messages: list[Attributes]) -> list[Attributes]:
    for message in messages:  # built from the indexed keys for this one use, so they are ours to change
        said = message["content"] = message.get("content", message.get("user"))
        if type(said) is str and said.startswith("["):
            message |= _calls_in_text(message) or {"content": parts_or_text(said)}
    return messages


def _calls_in_text(message: Attributes) -> Attributes | None:
    """Koog writes a message's tool calls as its content. A reply that ended as text only looks like that."""
    if message.get("role") not in (None, "assistant", "tool") or finish_reason(message) not in ("", *NOT_AN_ANSWER):
        return None
    calls = as_list(message["content"]) if '"function"' in message["content"] else []
    are_calls = all(type(call) is dict and call.keys() >= {"id", "function"} for call in calls) and read_calls(calls)
    return {"role": "assistant", "content": None, "tool_calls": calls} if are_calls else None


def _flat_calls(choices: list[Attributes]) -> list[Any]:
    return [call for choice in choices for call in flat_call(choice) or ()]


def _unless_empty(value: Any) -> Any:
    return None if value in ("{}", "N/A") else value


def _haystack_meta(step: str, name: str) -> Source:
    """Haystack keeps the facts of a model call on its first reply."""

    def read(output: Any) -> Any:
        replies = as_list(as_dict(output).get("replies"))
        return as_dict(as_dict(replies[0]).get("meta")).get(name) if replies else None

    return Source(f"haystack.{step}.output", read)


_OPENINFERENCE: Convention = {
    "kind": ["openinference.span.kind"],
    "model": [
        *("llm.model_name", "llm.response.model_name", "llm.request.model_name"),
        *("embedding.model_name", "reranker.model_name"),
        inside("llm.invocation_parameters", "model", "model_name"),
    ],
    "provider": ["llm.provider", "llm.system"],
    "input_messages": [indexed("llm.input_messages"), "llm.input_messages", indexed("llm.prompts")],
    "output_messages": [indexed("llm.output_messages"), "llm.output_messages", indexed("llm.choices")],
    "request": [
        indexed("embedding.embeddings", embedded_text),
        "reranker.query",
        "input.value",
        Source("llm.prompts", lambda prompts: {"prompts": prompts}),
    ],
    "response": ["output.value"],
    "tool_calls": ["llm.function_call"],
    "tool_name": ["tool.name"],
    "available_tools": [indexed("llm.tools"), Source("llm.invocation_parameters", tools_of_request)],
    "documents": [indexed("retrieval.documents"), "retrieval.documents", indexed("reranker.output_documents")],
    "prompt_tokens": ["llm.token_count.prompt"],
    "completion_tokens": ["llm.token_count.completion"],
    "cached_tokens": ["llm.token_count.prompt_details.cache_read"],
    "cache_write_tokens": ["llm.token_count.prompt_details.cache_write"],
    "total_tokens": ["llm.token_count.total"],
    "reasoning_tokens": ["llm.token_count.completion_details.reasoning"],
    "input_audio": ["llm.token_count.prompt_details.audio"],
    "output_audio": ["llm.token_count.completion_details.audio"],
    "cost_usd": ["llm.cost.total"],
}

# LangSmith also writes GenAI keys, but calls a retriever "embeddings" and a prompt template "chat" there.
_LANGSMITH: Convention = {
    "kind": ["langsmith.span.kind"],
    "provider": ["langsmith.metadata.ls_provider"],
    "usage": ["langsmith.metadata.usage_metadata"],
    "session_id": [f"langsmith.metadata.{name}" for name in ("session_id", "thread_id", "conversation_id")],
    "user_id": ["langsmith.metadata.user_id"],
}

_LANGFUSE: Convention = {
    "kind": [kinds("langfuse.observation.type", LLM="generation", CHAIN="span"), "langfuse.observation.type"],
    "model": ["langfuse.observation.model.name", "langfuse.observation.model"],
    "request": ["langfuse.observation.input", "langfuse.trace.input"],
    "response": ["langfuse.observation.output", "langfuse.trace.output"],
    "usage": ["langfuse.observation.usage_details"],
    "cost_usd": [inside("langfuse.observation.cost_details", "total", "total_cost")],
    "failed": [Source("langfuse.observation.level", lambda level: level == "ERROR")],
}

_MLFLOW: Convention = {
    "kind": [kinds("mlflow.spanType", LLM="chat_model", CHAIN="workflow task"), json_value("mlflow.spanType")],
    "model": [json_value("mlflow.llm.model")],
    "provider": [json_value("mlflow.llm.provider")],
    "request": [json_value("mlflow.spanInputs")],
    "response": [json_value("mlflow.spanOutputs")],
    "available_tools": ["mlflow.chat.tools"],
    "usage": ["mlflow.chat.tokenUsage"],
    "cost_usd": [inside("mlflow.llm.cost", "total_cost")],
    "session_id": [json_value("mlflow.trace.session")],
    "user_id": [json_value("mlflow.trace.user")],
}

_VERCEL: Convention = {
    "kind": [
        kind_by_ending(
            "ai.operationId",
            {
                **dict.fromkeys(("doGenerate", "doStream"), "LLM"),
                **dict.fromkeys(("doEmbed", "embed", "embedMany"), "EMBEDDING"),
                **dict.fromkeys(("doRerank", "rerank"), "RERANKER"),
                "toolCall": "TOOL",
            },
            otherwise="AGENT",
        )
    ],
    "model": ["ai.response.model", "ai.model.id"],
    "provider": [Source("ai.model.provider", lambda name: word(name).partition(".")[0])],  # as in "openai.chat"
    "input_messages": ["ai.prompt.messages"],
    "output_messages": [
        Source(key, as_reply)
        for key in ("ai.response.text", "ai.response.object", "ai.result.text", "ai.result.object")
    ],
    "request": [
        *("ai.prompt", "ai.toolCall.args", "ai.toolCall.input"),
        json_value("ai.value"),
        Source("ai.values", lambda values: [decoded(value) for value in as_list(values)]),
    ],
    "response": [
        *(json_value("ai.toolCall.result"), json_value("ai.toolCall.output")),
        *(Source("ai.response.text", only_if_empty), Source("ai.result.text", only_if_empty)),
    ],
    "tool_calls": ["ai.response.toolCalls", "ai.result.toolCalls"],
    "tool_name": ["ai.toolCall.name"],
    "available_tools": ["ai.prompt.tools"],
    "prompt_tokens": ["ai.usage.inputTokens", "ai.usage.promptTokens", "ai.usage.tokens"],
    "completion_tokens": ["ai.usage.outputTokens", "ai.usage.completionTokens"],
    "cached_tokens": ["ai.usage.inputTokenDetails.cacheReadTokens", "ai.usage.cachedInputTokens"],
    "cache_write_tokens": ["ai.usage.inputTokenDetails.cacheWriteTokens"],
    "total_tokens": ["ai.usage.totalTokens"],
    "reasoning_tokens": ["ai.usage.outputTokenDetails.reasoningTokens", "ai.usage.reasoningTokens"],
    "session_id": [
        f"ai.telemetry.metadata.{name}{ending}"
        for name in ("session", "conversation", "thread", "chat")
        for ending in ("Id", "_id", ".id")
    ],
    "user_id": [f"ai.telemetry.metadata.user{ending}" for ending in ("Id", "_id", ".id")],
}

_GENAI: Convention = {
    "kind": [
        kinds(
            "gen_ai.operation.name",
            LLM="chat text_completion generate_content completion responses chat.completions text.completions "
            "chat.streaming_completions text.streaming_completions",
            EMBEDDING="embeddings embedding",
            RETRIEVER="retrieval retrieve vector_db_retrieve",
            RERANKER="rerank",
            TOOL="execute_tool",
            AGENT="invoke_agent create_agent",
            CHAIN="invoke_workflow workflow chain execute_task agent_step execute_event_loop_cycle framework",
        )
    ],
    "model": ["gen_ai.response.model", "gen_ai.request.model"],
    "provider": ["gen_ai.provider.name", "gen_ai.system"],
    "system": ["gen_ai.system_instructions"],
    "input_messages": ["gen_ai.input.messages"],
    "output_messages": ["gen_ai.output.messages"],
    "request": ["gen_ai.tool.call.arguments", "gen_ai.retrieval.query.text", "gen_ai.prompt"],
    "response": [json_value("gen_ai.tool.call.result"), "gen_ai.completion"],
    "tool_name": ["gen_ai.tool.name"],
    "available_tools": ["gen_ai.tool.definitions", "gen_ai.agent.tools"],
    "documents": ["gen_ai.retrieval.documents"],
    "prompt_tokens": ["gen_ai.usage.input_tokens", "gen_ai.usage.prompt_tokens", "gen_ai.response.prompt_tokens"],
    "completion_tokens": [
        *("gen_ai.usage.output_tokens", "gen_ai.usage.completion_tokens", "gen_ai.response.completion_tokens")
    ],
    "cached_tokens": [
        *("gen_ai.usage.cache_read.input_tokens", "gen_ai.usage.cache_read_input_tokens"),
        *("gen_ai.usage.details.cache_read_tokens", "gen_ai.usage.input_cached_tokens"),
    ],
    "cache_write_tokens": [
        *("gen_ai.usage.cache_write.input_tokens", "gen_ai.usage.cache_creation.input_tokens"),
        *("gen_ai.usage.cache_creation_input_tokens", "gen_ai.usage.cache_write_input_tokens"),
        "gen_ai.usage.details.cache_write_tokens",
    ],
    "total_tokens": ["gen_ai.usage.total_tokens"],
    "reasoning_tokens": ["gen_ai.usage.reasoning.output_tokens", "gen_ai.usage.reasoning_tokens"],
    # The convention's own key, LiveKit's and pydantic-ai's.
    **{
        f"{side}_{medium}": [
            f"gen_ai.usage.{medium}.{side}_tokens",
            f"gen_ai.usage.{side}_{medium}_tokens",
            f"gen_ai.usage.details.{side}_{medium}_tokens",
        ]
        for side in ("input", "output")
        for medium in ("audio", "image")
    },
    "cache_audio_read": ["gen_ai.usage.audio.cache_read.input_tokens", "gen_ai.usage.details.cache_audio_read_tokens"],
    "cache_image_read": ["gen_ai.usage.image.cache_read.input_tokens"],
    # LiteLLM's key, and OpenLIT's, which is 0 for a model that it has no price for.
    "cost_usd": ["gen_ai.cost.total_cost", Source("gen_ai.usage.cost", lambda cost: cost or None)],
    "user_id": ["gen_ai.user.id", "gen_ai.request.user"],
}

_OPENLLMETRY: Convention = {
    "kind": [
        kinds("traceloop.span.kind", CHAIN="workflow task", AGENT="agent", TOOL="tool"),
        kinds(
            "llm.request.type",
            LLM="chat completion acompletion",
            EMBEDDING="embedding aembedding",
            RERANKER="rerank arerank",
        ),
    ],
    "model": ["llm.response.model", "llm.request.model"],
    "input_messages": [indexed("gen_ai.prompt", _with_parts)],
    "output_messages": [indexed("gen_ai.completion", _with_parts), indexed("llm.completions")],
    "request": [json_value("traceloop.entity.input")],
    "response": [json_value("traceloop.entity.output")],
    "tool_calls": [indexed("gen_ai.completion", _flat_calls)],  # LiteLLM has its calls only here
    "entity_name": ["traceloop.entity.name"],
    "available_tools": [indexed("llm.request.functions")],
    "prompt_tokens": ["llm.usage.prompt_tokens"],
    "completion_tokens": ["llm.usage.completion_tokens"],
    "total_tokens": ["llm.usage.total_tokens"],
    "session_id": [
        f"traceloop.association.properties.{name}_id" for name in ("session", "conversation", "thread", "chat")
    ],
    "user_id": ["traceloop.association.properties.user_id", "llm.user"],
}

_PYDANTIC_AI: Convention = {
    "kind": [implies(key, "AGENT") for key in ("pydantic_ai.all_messages", "all_messages_events")],
    "history": ["pydantic_ai.all_messages", "all_messages_events"],
    "prompt_tokens": ["gen_ai.aggregated_usage.input_tokens"],
    "completion_tokens": ["gen_ai.aggregated_usage.output_tokens"],
    "cost_usd": ["operation.cost"],
}

_ADK: Convention = {
    "request": [Source(f"gcp.vertex.agent.{name}", _unless_empty) for name in ("llm_request", "tool_call_args")],
    "response": [Source(f"gcp.vertex.agent.{name}", _unless_empty) for name in ("llm_response", "tool_response")],
    "session_id": ["gcp.vertex.agent.session_id"],
}

_HAYSTACK_STEPS = ("component", "agent", "agent.step.llm", "agent.step.tool")
_HAYSTACK: Convention = {
    "kind": [
        kind_by_ending(
            "haystack.component.type",
            {"Generator": "LLM", "Retriever": "RETRIEVER", "Embedder": "EMBEDDING", "Ranker": "RERANKER"},
            otherwise="CHAIN",
        ),
        implies("haystack.pipeline.input_data", "CHAIN"),
        implies("haystack.agent.max_steps", "AGENT"),
        implies("haystack.agent.step.llm.input", "LLM"),
    ],
    "model": [_haystack_meta(step, "model") for step in ("component", "agent.step.llm")],
    "request": ["haystack.pipeline.input_data", *(f"haystack.{step}.input" for step in _HAYSTACK_STEPS)],
    "response": ["haystack.pipeline.output_data", *(f"haystack.{step}.output" for step in _HAYSTACK_STEPS)],
    "tool_name": ["haystack.tool.name"],
    "usage": [_haystack_meta(step, "usage") for step in ("component", "agent.step.llm")],
}

# Spring AI gives all but its model calls the GenAI operation "framework".
_SPRING_AI: Convention = {
    "kind": [kinds("spring.ai.kind", TOOL="tool_call", AGENT="chat_client", RETRIEVER="vector_store", CHAIN="advisor")],
    "request": ["spring.ai.tool.call.arguments", "db.vector.query.content", "spring.ai.chat.client.user.text"],
    "response": [json_value("spring.ai.tool.call.result")],
    "tool_name": ["spring.ai.tool.definition.name"],
    "documents": ["db.vector.query.response.documents"],
    "session_id": ["spring.ai.chat.client.conversation.id"],
}

# Mastra's model calls and tools have GenAI's keys.
_MASTRA_STEPS = ("agent_run", "workflow_run", "workflow_step", "model_generation", "model_step", "generic")
_MASTRA: Convention = {
    "kind": [implies("mastra.span.type", "CHAIN")],
    "request": [f"mastra.{step}.input" for step in _MASTRA_STEPS],
    "response": [f"mastra.{step}.output" for step in _MASTRA_STEPS],
}

# Koog's model calls and tools have GenAI's, OpenLLMetry's or OpenInference's keys.
_KOOG: Convention = {
    "kind": [implies(f"koog.{key}", "CHAIN") for key in ("node.id", "node.name", "subgraph.id", "strategy.name")],
    "request": [json_value("koog.node.input"), json_value("koog.subgraph.input")],
    "response": [json_value("koog.node.output"), json_value("koog.subgraph.output")],
}

# Keys that any span may carry, so they tell nothing of its convention.
_IDENTITY: Convention = {
    "session_id": [json_value("session.id"), "langfuse.session.id", "gen_ai.conversation.id"],
    "user_id": [json_value("user.id"), "langfuse.user.id", "enduser.id"],
}

# Best first. A library that writes GenAI keys beside its own comes before GenAI if its own say more.
CONVENTIONS: list[tuple[str | None, Convention]] = [
    (None, _IDENTITY),
    ("openinference", _OPENINFERENCE),
    ("langsmith", _LANGSMITH),
    ("langfuse", _LANGFUSE),
    ("mlflow", _MLFLOW),
    ("vercel", _VERCEL),
    ("spring-ai", _SPRING_AI),
    ("genai", _GENAI),
    ("openllmetry", _OPENLLMETRY),
    ("pydantic-ai", _PYDANTIC_AI),
    ("adk", _ADK),
    ("haystack", _HAYSTACK),
    ("genkit", genkit.KEYS),
    ("livekit", voice.LIVEKIT),
    ("mastra", _MASTRA),
    ("koog", _KOOG),
]

# What is put right once the keys are read, on the spans whose main convention this is.
AMENDMENTS: dict[str | None, Amend] = {"genkit": genkit.amend}

_LOGFIRE: Convention = {
    "model": ["model_name"],
    "request": ["tool_arguments", "request_data"],
    "response": ["tool_response", "final_result", "response_data"],
    "listed_events": ["events"],
}


class Scoped(NamedTuple):
    """What holds only for a library's own spans, such as keys that are plain words and may mean anything elsewhere."""

    name: str
    keys: Convention
    amend: Amend | None = None


# By how the name of the instrumentation scope starts.
SCOPED = {
    **dict.fromkeys(("logfire.", "pydantic-ai", "pydantic_ai"), Scoped("logfire", _LOGFIRE)),
    "com.anthropic.claude_code": Scoped("claude-code", claude_code.KEYS, claude_code.amend),
    "pipecat": Scoped("pipecat", voice.PIPECAT, voice.amend_pipecat),
    "livekit-agents": Scoped("livekit", {}, voice.amend_livekit),
    "openinference.instrumentation.crewai": Scoped("openinference", {}, crewai.amend),
    "openinference.instrumentation.dspy": Scoped("openinference", {}, dspy.amend),
}
EVERY_TABLE = [*(keys for _, keys in CONVENTIONS), *(library.keys for library in SCOPED.values())]


def scoped(scope_name: str) -> Scoped | None:
    return next((library for start, library in SCOPED.items() if scope_name.startswith(start)), None)


def sources_of(conventions: Iterable[Convention], fields: Iterable[str]) -> Iterator[tuple[str, Source]]:
    """Each of these fields with each place where it is kept."""
    for convention, field in product(conventions, fields):
        for source in convention.get(field, ()):
            yield field, Source(source) if isinstance(source, str) else source
