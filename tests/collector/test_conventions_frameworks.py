"""What the recorded exports do not show of the frameworks that have keys of their own, written out by hand."""

import json

import pytest

from spanjudge.collector.conventions.content_keys import holds_content
from spanjudge.prices import cost_usd
from tests import otlp
from tests.collector.test_conventions import ANSWER, CALLS, GENAI, QUESTION, indexed, span

CLAUDE_CODE = "com.anthropic.claude_code.tracing"
CREWAI = "openinference.instrumentation.crewai"


def claude_code(step, attributes, *events):
    return span(attributes, *events, name=f"claude_code.{step}", scope=CLAUDE_CODE)


def genkit(subtype, name, given, result):
    payloads = {"genkit:input": json.dumps(given), "genkit:output": json.dumps(result)}
    return span({"genkit:type": "action", "genkit:metadata:subtype": subtype, "genkit:name": name} | payloads)


def plain(name, number, parent, attributes, **options):
    times = {"start_ns": 18 * 10**17 + number * 10**9}
    return otlp.span(
        name, kind=None, trace_id=1, span_id=number, parent_id=parent, attributes=attributes, **times, **options
    )


def test_claude_code_counts_its_cache_apart_even_when_that_is_small():
    usage = {"input_tokens": 900, "output_tokens": 20, "cache_read_tokens": 70, "cache_creation_tokens": 30}
    call = claude_code("llm_request", {"model": "claude-haiku-4-5", **usage})

    assert (call.kind, call.prompt_tokens, call.awaits_logs) == ("LLM", 1000, False)
    assert call.cost_usd == cost_usd("claude-haiku-4-5", None, 1000, 20, cached_tokens=70, cache_write_tokens=30)
    assert span({"model": "claude-haiku-4-5", **usage}).prompt_tokens is None


def test_claude_code_tells_an_empty_reply_from_a_hidden_prompt_and_a_tool_call():
    assert claude_code("interaction", {"user_prompt": "<REDACTED>"}).input is None
    assert claude_code("llm_request", {"response.model_output": "", "response.has_tool_call": False}).output == ""
    assert claude_code("llm_request", {"response.model_output": "", "response.has_tool_call": True}).output is None
    assert claude_code("llm_request", {"response.has_tool_call": False}).output is None


def test_claude_codes_new_context_is_split_into_messages():
    call = claude_code("llm_request", {"new_context": f"[TOOL RESULT: t1]\na\n\n---\n\nb\n\n---\n\n[USER]\n{QUESTION}"})

    assert call.input_messages == [
        {"role": "tool", "content": "a\n\n---\n\nb", "tool_call_id": "t1"},
        {"role": "user", "content": QUESTION},
    ]


def test_claude_codes_tools_have_their_arguments_results_and_errors(project):
    detailed = {"tool_input": '[TOOL INPUT: Glob]\n{"pattern":"*.py"}', "new_context": "[TOOL RESULT: Glob]\na.py"}
    failure = plain("claude_code.tool.execution", 5, 4, {"success": False, "error": "ShellError"}, status="ERROR")
    failure.status.message = "exit 1"
    project.send(
        plain("claude_code.interaction", 1, None, {"user_prompt": QUESTION}),
        plain("claude_code.tool", 2, 1, {"tool_name": "Glob", **detailed}),
        plain(
            "claude_code.tool",
            3,
            1,
            {"tool_name": "Read", "file_path": "a.py"},
            events=[("tool.output", {"content": ""})],
        ),
        plain("claude_code.tool", 4, 1, {"tool_name": "Bash", "full_command": "make"}),
        failure,
        scope=CLAUDE_CODE,
    )

    (record,) = project.store.records(scope="trace")
    assert [(call["name"], call["arguments"], call["result"], call["error"]) for call in record["tool_calls"]] == [
        ("Glob", {"pattern": "*.py"}, "a.py", False),
        ("Read", {"file_path": "a.py"}, "", False),
        ("Bash", {"command": "make"}, "exit 1", True),
    ]


def test_genkit_counts_thoughts_and_cached_tokens_and_reads_an_empty_reply():
    asked = {"messages": [{"role": "user", "content": [{"text": QUESTION}]}]}
    usage = {"inputTokens": 100, "outputTokens": 0, "thoughtsTokens": 40, "cachedContentTokens": 80, "totalTokens": 140}
    reply = {"message": {"role": "model", "content": [{"reasoning": "Hm."}]}, "finishReason": "length", "usage": usage}
    call = genkit("model", "googleai/gemini-2.5-flash", asked, reply)

    assert (call.provider, call.model, call.input, call.output) == ("googleai", "gemini-2.5-flash", QUESTION, "")
    assert call.cost_usd == cost_usd("gemini-2.5-flash", "google", 100, 40, cached_tokens=80)


def test_genkits_documents_are_the_text_of_their_parts():
    document = {"content": [{"text": "a"}, {"media": {"url": "x"}}, {"text": "b"}], "metadata": {"score": 0.5}}
    ranked = genkit("reranker", "rank", {"query": document, "documents": []}, {"documents": [document]})

    assert (ranked.input, ranked.documents) == ("a\nb", [{"content": "a\nb", "score": 0.5, "metadata": {"score": 0.5}}])
    assert genkit("embedder", "googleai/text-embedding-004", {"input": [document]}, {}).input == "a\nb"


def test_a_livekit_realtime_turn_has_the_transcript_as_its_question(project):
    usage = {"gen_ai.request.model": "gpt-realtime", "gen_ai.usage.input_tokens": 80, "gen_ai.usage.output_tokens": 6}
    project.send(
        plain("agent_session", 1, None, {}),
        plain("user_turn", 2, 1, {"lk.user_transcript": QUESTION, "gen_ai.request.model": "nova-3"}),
        plain("agent_turn", 3, 1, {"lk.response.text": ANSWER, "lk.response.function_calls": "[]"}),
        plain("realtime_metrics", 4, 3, usage),
        plain("tts_node", 5, 3, {"gen_ai.request.model": "sonic-2"}),
        plain("agent_turn", 6, 1, {"lk.response.text": "", "lk.interrupted": True}),
        scope="livekit-agents",
    )

    assert project.sql("SELECT input, output, prompt_tokens FROM traces") == [(QUESTION, ANSWER, 80)]
    assert project.sql("FROM spans WHERE kind = 'LLM'") == []


def test_a_livekit_tool_that_is_marked_as_an_error_has_failed():
    assert span({"lk.function_tool.name": "track", "lk.function_tool.is_error": True}).failed


@pytest.mark.parametrize(("provider", "prompt_tokens"), [("anthropic", 1070), ("openai", 1000)])
def test_pipecat_passes_on_each_providers_way_to_count_the_cache(provider, prompt_tokens):
    usage = {"gen_ai.usage.input_tokens": 1000, "gen_ai.usage.cache_read.input_tokens": 70}
    assert span(GENAI | usage | {"gen_ai.provider.name": provider}, scope="pipecat").prompt_tokens == prompt_tokens


def test_pipecats_speech_spans_are_not_model_calls():
    heard = span(
        {"gen_ai.operation.name": "stt", "gen_ai.request.model": "nova-3", "transcript": QUESTION}, scope="pipecat"
    )
    said = span({"gen_ai.operation.name": "tts", "gen_ai.request.model": "sonic-2", "text": ANSWER}, scope="pipecat")

    assert (heard.kind, heard.output, said.kind, said.input) == ("STT", QUESTION, "TTS", ANSWER)


def test_a_crew_that_failed_has_its_tasks_as_its_input_and_never_its_agent():
    tasks = {"crew_tasks": json.dumps([{"description": "Find {order}."}]), "crew_inputs": '{"order": "A"}'}
    task = {"input.value": json.dumps({"agent": "id=UUID('1') role='Support'", "context": "", "tools": []})}

    assert span({"openinference.span.kind": "CHAIN"} | tasks, scope=CREWAI).input == "Find A."
    assert span({"openinference.span.kind": "AGENT"} | task, scope=CREWAI).input is None


def test_koogs_tool_calls_are_read_out_of_the_content_unless_the_reply_ended_as_text():
    def said(call, **fields):
        function = {"name": call["name"], "arguments": json.dumps(call["arguments"])}
        return {"role": "assistant", "content": json.dumps([{"function": function, "id": call["id"]}]), **fields}

    replies = indexed("gen_ai.completion", enumerate(said(call, finish_reason="tool_calls") for call in CALLS))
    call = span(GENAI | indexed("gen_ai.prompt", [(0, said(CALLS[0]))]) | replies)
    quoting = said(CALLS[0], finish_reason="stop")

    assert (call.tool_calls, call.output, call.input_messages[0]["tool_calls"]) == (CALLS, None, CALLS[:1])
    assert span(GENAI | indexed("gen_ai.completion", [(0, quoting)])).output == quoting["content"]
    assert span(GENAI | {"gen_ai.completion.0.content": "HIDDEN:non-empty"}).output is None


def test_content_attributes_are_told_from_settings():
    content = ["genkit:input", "lk.pii.chat_ctx", "llm.input_messages.0.message.content", "gen_ai.prompt.1.content"]
    settings = ["llm.invocation_parameters", "gen_ai.prompt.name", "gen_ai.request.temperature", "system", "text"]

    assert [key for key in content + settings if holds_content(key, "app")] == content
    assert holds_content("text", "pipecat")
