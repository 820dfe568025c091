"""Spans and log records in the forms that the conventions allow, written out by hand."""

import json

import pytest

from spanjudge.collector.conventions import SpanFields, normalise_log, normalise_span
from spanjudge.prices import cost_usd

QUESTION, ANSWER, SYSTEM = "Where are A and B?", "Both have shipped.", "Be brief."
CHAT = [{"role": "system", "content": SYSTEM}, {"role": "user", "content": QUESTION}]
CALLS = [{"name": "track", "arguments": {"order": order}, "id": order} for order in "AB"]
SCHEMA = {"type": "object", "properties": {"order": {"type": "string"}}}
LLM = {"openinference.span.kind": "LLM"}
GENAI = {"gen_ai.operation.name": "chat"}


def span(attributes, *events, name="work", scope=""):
    listed = [{"name": event, "time_ns": 1, "attributes": fields} for event, fields in events]
    return normalise_span(name, attributes, listed, scope)


def raw(kind, request=None, response=None):
    """A span that has nothing but its payloads."""
    payloads = {"input.value": request, "output.value": response}
    texts = {key: value if isinstance(value, str) else json.dumps(value) for key, value in payloads.items() if value}
    return span({"openinference.span.kind": kind} | texts)


def indexed(prefix, items):
    return {f"{prefix}.{index}.{key}": value for index, item in items for key, value in item.items()}


def openinference(messages):
    items = [(index, {f"message.{key}": value for key, value in message.items()}) for index, message in messages]
    return LLM | indexed("llm.input_messages", items)


def parts(role, text):
    return {"role": role, "parts": [{"type": "text", "content": text}]}


DETAILS = {
    "gen_ai.input.messages": [parts("system", SYSTEM), parts("user", QUESTION)],
    "gen_ai.output.messages": [parts("assistant", ANSWER)],
}
REPLY = {"role": "assistant", "content": ANSWER}
EVENTS = [
    ("gen_ai.system.message", {"content": SYSTEM}),
    ("gen_ai.user.message", {"content": QUESTION}),
    ("gen_ai.choice", {"index": 0, "message": REPLY}),
]
FORMS = {
    "openinference": (openinference(enumerate(CHAT)) | {"llm.output_messages.0.message.content": ANSWER},),
    "structured": (GENAI | DETAILS,),
    "json text": (GENAI | {key: json.dumps(value) for key, value in DETAILS.items()},),
    "no operation": (DETAILS,),
    "system apart": (
        DETAILS
        | {
            "gen_ai.system_instructions": json.dumps([{"type": "text", "content": SYSTEM}]),
            "gen_ai.input.messages": [parts("user", QUESTION)],
        },
    ),
    "system twice": (DETAILS | {"gen_ai.system_instructions": SYSTEM},),
    "legacy": (indexed("gen_ai.prompt", enumerate(CHAT)) | indexed("gen_ai.completion", [(0, REPLY)]),),
    "span events": (GENAI, *EVENTS),
    "azure events": (GENAI, *((name, {"gen_ai.event.content": json.dumps(body)}) for name, body in EVENTS)),
    "details event": (GENAI, ("gen_ai.client.inference.operation.details", DETAILS)),
    "content events": (
        GENAI,
        ("gen_ai.content.prompt", {"gen_ai.prompt": json.dumps(CHAT)}),
        ("gen_ai.content.completion", {"gen_ai.completion": json.dumps([REPLY])}),
    ),
    "transcript": (GENAI | {"gen_ai.prompt": f"system: {SYSTEM}\nuser: {QUESTION}", "gen_ai.completion": ANSWER},),
    "mixed": (openinference(enumerate(CHAT)) | {"ai.response.text": ANSWER},),
    "adk": (
        {
            "gen_ai.request.model": "gemini-2.5-flash",
            "gcp.vertex.agent.llm_request": json.dumps(
                {
                    "config": {"system_instruction": SYSTEM},
                    "contents": [{"role": "user", "parts": [{"text": QUESTION}]}],
                }
            ),
            "gcp.vertex.agent.llm_response": json.dumps({"content": {"role": "model", "parts": [{"text": ANSWER}]}}),
        },
    ),
}


@pytest.mark.parametrize("form", FORMS)
def test_one_chat_reads_the_same_in_every_form(form):
    read = span(*FORMS[form])
    assert (read.kind, read.input, read.output, read.awaits_logs) == ("LLM", QUESTION, ANSWER, False)
    assert (read.input_messages, read.output_messages) == (CHAT, [REPLY])


def test_plain_words_are_read_only_from_the_libraries_that_use_them():
    attributes = GENAI | {"events": json.dumps([{"event.name": name, **body} for name, body in EVENTS])}
    assert span(attributes, scope="pydantic-ai").input_messages == CHAT
    assert span(attributes, scope="shop").input_messages is None


def openai_call(call):
    return {"id": call["id"], "function": {"name": call["name"], "arguments": json.dumps(call["arguments"])}}


def langchain(kind, **fields):
    return {"lc": 1, "type": "constructor", "id": ["langchain", "schema", "messages", kind], "kwargs": fields}


def each(shape):
    return [shape(call) for call in CALLS]


def arguments(call):
    return call["arguments"]


# For each provider: a request after two parallel tool calls, a response that makes those calls, and one that answers.
OPENAI_CALLS = {"role": "assistant", "content": None, "tool_calls": each(openai_call)}
RESPONSES_CALLS = each(
    lambda c: {"type": "function_call", "id": "fc", "call_id": c["id"], **openai_call(c)["function"]},
)
ANTHROPIC_CALLS = {
    "role": "assistant",
    "content": each(lambda c: {"type": "tool_use", "id": c["id"], "name": "track", "input": arguments(c)}),
}
GEMINI_CALLS = {
    "role": "model",
    "parts": each(lambda c: {"text": None, "function_call": {"id": c["id"], "name": "track", "args": arguments(c)}}),
}
BEDROCK_CALLS = {
    "role": "assistant",
    "content": each(lambda c: {"toolUse": {"toolUseId": c["id"], "name": "track", "input": arguments(c)}}),
}
VERCEL_CALLS = {
    "role": "assistant",
    "content": each(lambda c: {"type": "tool-call", "toolCallId": c["id"], "toolName": "track", "input": arguments(c)}),
}
LANGCHAIN_CALLS = langchain(
    "AIMessage",
    content=ANTHROPIC_CALLS["content"],
    tool_calls=each(lambda c: {"id": c["id"], "name": "track", "args": arguments(c)}),
)
TOOL = {"name": "track", "description": "Find an order."}
PROVIDERS = {
    "openai chat": (
        {
            "messages": [
                {"role": "developer", "content": SYSTEM},
                {
                    "role": "user",
                    "content": [{"type": "text", "text": QUESTION}, {"type": "image_url", "image_url": {}}],
                },
                OPENAI_CALLS,
                *each(lambda c: {"role": "tool", "tool_call_id": c["id"], "content": "sent"}),
            ],
            "tools": [{"type": "function", "function": TOOL | {"parameters": SCHEMA}}],
        },
        {"choices": [{"message": OPENAI_CALLS}]},
        {
            "choices": [{"message": REPLY}, {"message": {"role": "assistant", "content": "Another choice."}}],
            "usage": {"prompt_tokens": 30, "completion_tokens": 7},
        },
    ),
    "openai responses": (
        {
            "instructions": SYSTEM,
            "input": [
                {"type": "message", "role": "user", "content": [{"type": "input_text", "text": QUESTION}]},
                {"type": "reasoning", "summary": []},
                *RESPONSES_CALLS,
                *each(lambda c: {"type": "function_call_output", "call_id": c["id"], "output": "sent"}),
            ],
            "tools": [TOOL | {"type": "function", "parameters": SCHEMA}],
        },
        {"output": RESPONSES_CALLS},
        {
            "output": [
                {"type": "reasoning", "content": [{"type": "reasoning_text", "text": "Hm."}]},
                {"type": "web_search_call", "status": "completed"},
                {"type": "message", "role": "assistant", "content": [{"type": "output_text", "text": ANSWER}]},
            ],
            "text": {"format": {"type": "text"}},
            "usage": {"input_tokens": 30, "output_tokens": 7},
        },
    ),
    "anthropic": (
        {
            "system": [{"type": "text", "text": SYSTEM}],
            "messages": [
                {"role": "user", "content": [{"type": "image", "source": {}}, {"type": "text", "text": QUESTION}]},
                ANTHROPIC_CALLS,
                {
                    "role": "user",
                    "content": each(lambda c: {"type": "tool_result", "tool_use_id": c["id"], "content": "sent"}),
                },
            ],
            "tools": [TOOL | {"input_schema": SCHEMA}],
        },
        ANTHROPIC_CALLS,
        {
            "type": "message",
            "role": "assistant",
            "content": [{"type": "thinking", "thinking": "Hm."}, {"type": "text", "text": ANSWER}],
            "usage": {
                "input_tokens": 10,
                "cache_read_input_tokens": 15,
                "cache_creation_input_tokens": 5,
                "output_tokens": 7,
            },
        },
    ),
    "gemini": (
        {
            "systemInstruction": {"parts": [{"text": SYSTEM}]},
            "contents": [
                {"parts": [{"text": QUESTION}]},
                GEMINI_CALLS,
                {"role": "user", "parts": each(lambda c: {"functionResponse": {"id": c["id"], "response": "sent"}})},
            ],
            "tools": [{"functionDeclarations": [TOOL | {"parameters": SCHEMA}]}],
        },
        {"candidates": [{"content": GEMINI_CALLS}]},
        {
            "candidates": [
                {"content": {"role": "model", "parts": [{"text": "Hm.", "thought": True}, {"text": ANSWER}]}}
            ],
            "usageMetadata": {"promptTokenCount": 30, "candidatesTokenCount": 5, "thoughtsTokenCount": 2},
        },
    ),
    "bedrock": (
        {
            "system": [{"text": SYSTEM}],
            "messages": [
                {"role": "user", "content": [{"text": QUESTION}]},
                BEDROCK_CALLS,
                {
                    "role": "user",
                    "content": each(lambda c: {"toolResult": {"toolUseId": c["id"], "content": [{"text": "sent"}]}}),
                },
            ],
            "toolConfig": {"tools": [{"toolSpec": TOOL | {"inputSchema": {"json": SCHEMA}}}]},
        },
        {"output": {"message": BEDROCK_CALLS}},
        {
            "output": {"message": {"role": "assistant", "content": [{"text": ANSWER}]}},
            "usage": {"inputTokens": 30, "outputTokens": 7},
        },
    ),
    "vercel": (
        {
            "system": SYSTEM,
            "messages": [
                CHAT[1],
                VERCEL_CALLS,
                {
                    "role": "tool",
                    "content": each(
                        lambda c: {
                            "type": "tool-result",
                            "toolCallId": c["id"],
                            "output": {"type": "text", "value": "sent"},
                        }
                    ),
                },
            ],
            "tools": [TOOL | {"inputSchema": SCHEMA}],
        },
        {"messages": [VERCEL_CALLS]},
        {"text": ANSWER, "usage": {"promptTokens": 30, "completionTokens": 7}},
    ),
    "langchain": (
        {
            "messages": [
                [
                    langchain("SystemMessage", content=SYSTEM),
                    {"type": "human", "data": {"content": QUESTION}},
                    LANGCHAIN_CALLS,
                    *each(lambda c: langchain("ToolMessage", content="sent", tool_call_id=c["id"])),
                ]
            ],
            "functions": [TOOL | {"parameters": SCHEMA}],
        },
        {"generations": [[{"text": "", "message": LANGCHAIN_CALLS}]]},
        langchain("AIMessageChunk", content=ANSWER) | {"usage_metadata": {"input_tokens": 30, "output_tokens": 7}},
    ),
}


@pytest.mark.parametrize("provider", PROVIDERS)
def test_each_providers_payloads_read_the_same(provider):
    request, calling, answering = PROVIDERS[provider]
    first, last = raw("LLM", request, calling), raw("LLM", request, answering)

    assert (first.output, first.tool_calls) == (None, CALLS)
    assert (last.input, last.output, last.tool_calls) == (QUESTION, ANSWER, None)
    assert (last.prompt_tokens, last.completion_tokens) == (30, 7)
    assert last.available_tools == [TOOL | {"parameters": SCHEMA}]
    assert last.input_messages[:2] == CHAT
    assert [call for message in last.input_messages for call in message.get("tool_calls", [])] == CALLS
    assert last.input_messages[-2:] == each(lambda c: {"role": "tool", "content": "sent", "tool_call_id": c["id"]})


@pytest.mark.parametrize(
    ("request_", "response"),
    [
        (QUESTION, ANSWER),
        ({"model": "m", "prompt": QUESTION}, {"choices": [{"text": ANSWER}]}),
        ({"prompts": [QUESTION]}, {"generations": [[{"text": ANSWER, "type": "Generation"}]]}),
        ({"model": "m", "input": QUESTION}, {"output": ANSWER}),
        ({"contents": [QUESTION, {"inline_data": {}}]}, {"candidates": [{"content": {"parts": [{"text": ANSWER}]}}]}),
        ({"inputText": QUESTION}, {"results": [{"outputText": ANSWER, "completionReason": "FINISH"}]}),
        ({"args": [CHAT], "kwargs": {}}, {"message": REPLY, "done": True}),
        (CHAT, [{"choices": [{"delta": {"content": piece}}]} for piece in (ANSWER[:6], None, ANSWER[6:])]),
    ],
)
def test_completions_and_streams_give_text(request_, response):
    read = raw("LLM", request_, response)
    assert (read.input, read.output) == (QUESTION, ANSWER)


@pytest.mark.parametrize(
    "reply", ['{"answer": "yes", "text": "why"}', '{"choices": ["a", "b"]}', "[1, 2]", "42", "[1] says"]
)
def test_a_reply_that_is_json_stays_as_the_model_wrote_it(reply):
    assert raw("LLM", QUESTION, reply).output == reply
    assert span({"gen_ai.completion.0.content": reply}).output == reply


def test_a_model_call_never_shows_a_payload_that_was_cut_off_or_is_unknown():
    request, response = json.dumps({"model": "m", "messages": CHAT}), json.dumps({"choices": [{"message": REPLY}]})
    for read in (
        raw("LLM", request[:-9], response[:-9]),
        raw("LLM", {"model": "m", "seed": 1}, {"usage": {}, "id": "x"}),
        span(GENAI | {key: json.dumps(value)[:-9] for key, value in DETAILS.items()}),
    ):
        assert (read.input, read.output) == (None, None)


def test_reasoning_listed_as_a_message_is_not_taken_for_the_reply():
    listed = indexed("llm.output_messages", enumerate([{"message.content": "Hm."}, {"message.content": ANSWER}]))
    assert span(LLM | listed | {"output.value": json.dumps(PROVIDERS["openai responses"][2])}).output == ANSWER


def test_indices_sort_as_numbers_whatever_their_order_and_gaps():
    attributes = openinference((index, {"role": "user", "content": str(index)}) for index in (10, 0, 2))
    read = span(attributes | {"llm.input_messages.name": "stray"})
    assert [message["content"] for message in read.input_messages] == ["0", "2", "10"]


def test_parallel_calls_are_all_read_from_indexed_attributes():
    flat = [
        {
            "tool_call.id": c["id"],
            "tool_call.function.name": "track",
            "tool_call.function.arguments": json.dumps(arguments(c)),
        }
        for c in CALLS
    ]
    assert span(LLM | indexed("llm.output_messages.0.message.tool_calls", enumerate(flat))).tool_calls == CALLS
    litellm = each(lambda c: {"function_call.name": "track", "function_call.arguments": json.dumps(arguments(c))})
    empty = {"gen_ai.output.messages": [{"role": "assistant", "parts": []}]}
    read = span(GENAI | empty | indexed("gen_ai.completion", enumerate(litellm)))
    assert read.tool_calls == read.output_messages[0]["tool_calls"] == each(lambda c: c | {"id": None})


HISTORY = [{"role": "user", "content": "An older turn."}, REPLY]


@pytest.mark.parametrize(
    "attributes",
    [
        openinference(enumerate([*HISTORY, {"role": "user"}])),
        openinference(enumerate([*HISTORY, {"role": "user", "content": "__REDACTED__"}])),
        GENAI | {"gen_ai.input.messages": [*HISTORY, {"role": "user", "parts": []}]},
        indexed("gen_ai.prompt", enumerate([*HISTORY, {"role": "user"}])),
        {"openinference.span.kind": "AGENT", "input.value": json.dumps([*HISTORY, {"role": "user", "content": None}])},
    ],
)
def test_an_older_turn_never_stands_in_for_a_last_message_that_lost_its_content(attributes):
    read = span(attributes)
    assert read.input is None
    assert read.input_messages[-1] == {"role": "user", "content": ""}


@pytest.mark.parametrize("kept", [126, 127, 128])
def test_messages_dropped_by_the_sdks_attribute_limit_are_recovered_from_the_raw_request(kept):
    chat = [*HISTORY * 40, CHAT[1]]
    sent = {"input.value": json.dumps({"messages": chat})} | openinference(enumerate(chat))
    read = span(dict(list(sent.items())[:kept]) | {f"other.{name}": 1 for name in "ab"[: 128 - kept]})
    assert (read.input, read.input_messages) == (QUESTION, chat)


@pytest.mark.parametrize(
    ("request_", "response"),
    [
        (QUESTION, ANSWER),
        ({"args": [QUESTION, 3], "kwargs": {"user_id": "u1"}}, {"output": ANSWER}),
        ({"args": ["u1"], "kwargs": {"query": QUESTION}}, {"answer": ANSWER, "sources": ["a"]}),
        ({"args": [], "kwargs": {"anything": QUESTION}}, {"anything": ANSWER}),
        ({"input": QUESTION, "chat_history": HISTORY}, {"input": QUESTION, "output": ANSWER}),
        ({"inputs": {"messages": [["user", QUESTION]]}, "tags": []}, {"messages": [*HISTORY, CHAT[1], REPLY]}),
        ([*HISTORY, CHAT[1]], {"choices": [{"message": REPLY}]}),
        ({"search": {"query": QUESTION}, "model": {"seed": 1}}, {"model": {"replies": [ANSWER]}}),
        ({"inputs": {"topic": QUESTION}}, {"raw": ANSWER, "tasks_output": []}),
    ],
)
def test_an_agents_question_and_answer_are_found_in_its_payloads(request_, response):
    read = raw("AGENT", request_, response)
    assert (read.input, read.output) == (QUESTION, ANSWER)


@pytest.mark.parametrize(
    "payload", ['{"args": ["u1", "two"], "kwargs": {}}', '{"a": "x", "b": "y"}', '["x", "y"]', "{oops"]
)
def test_a_payload_with_no_plain_text_in_it_is_kept_as_sent(payload):
    read = raw("CHAIN", payload, payload)
    assert (read.input, read.output) == (payload, payload)


@pytest.mark.parametrize(
    "payload", ["{}", '{"args": [], "kwargs": {}}', "StopEvent(result=1)", "<shop.Bot object at 0x1>"]
)
def test_an_empty_wrapper_or_a_printed_object_is_no_text(payload):
    read = raw("CHAIN", payload, payload)
    assert (read.input, read.output) == (None, None)


def test_an_agent_that_did_not_answer_is_not_given_an_older_answer():
    assert raw("AGENT", QUESTION, {"messages": [*HISTORY, CHAT[1]]}).output is None
    read = span({"pydantic_ai.all_messages": json.dumps([*HISTORY, CHAT[1]])})
    assert (read.kind, read.input, read.output) == ("AGENT", QUESTION, None)


@pytest.mark.parametrize(
    ("sent", "result"),
    [
        ("sent", "sent"),
        ('{"status": "sent"}', '{"status": "sent"}'),
        ('{"type": "celsius", "value": 20}', '{"type": "celsius", "value": 20}'),
        ('[{"type": "audio", "title": "Song"}]', '[{"type": "audio", "title": "Song"}]'),
        ('{"role": "user", "content": "a record", "id": 1}', '{"role": "user", "content": "a record", "id": 1}'),
        ({"content": [{"type": "text", "text": "sent"}], "isError": False}, "sent"),
        ({"output": langchain("ToolMessage", content="sent")}, "sent"),
    ],
)
def test_a_tools_result_loses_its_wrapping_and_nothing_else(sent, result):
    read = raw("TOOL", {"args": [], "kwargs": {"order": "A"}}, sent)
    assert (read.tool_name, read.input, read.output) == ("work", '{"order":"A"}', result)


@pytest.mark.parametrize(
    "found",
    [
        [{"content": "Text.", "id": 7, "score": 0.5}],
        {"documents": [{"page_content": "Text.", "id": "7", "score": "0.5"}]},
        [[langchain("Document", page_content="Text.", id="7"), 0.5]],
        [{"node": {"id_": "7", "text": "Text."}, "score": 0.5}],
        {"points": [{"id": 7, "score": 0.5, "payload": {"text": "Text."}}]},
    ],
)
def test_documents_are_read_in_each_frameworks_shape(found):
    expected = [{"content": "Text.", "id": "7", "score": 0.5}]
    assert raw("RETRIEVER", QUESTION, found).documents == expected
    assert span({"gen_ai.operation.name": "retrieval", "gen_ai.retrieval.documents": found}).documents == expected


def test_a_document_without_text_keeps_its_rank():
    read = span(indexed("retrieval.documents", [(0, {"document.id": "a"}), (1, {"document.content": "Text."})]))
    assert (read.kind, read.documents) == ("RETRIEVER", [{"content": "", "id": "a"}, {"content": "Text."}])


def test_a_vector_databases_matches_are_documents():
    match = ("db.query.result", {"db.query.result.id": "7", "db.query.result.document": "Text."})
    assert span({"db.system": "chroma"}, match).documents == [{"content": "Text.", "id": "7"}]


def test_a_reranker_gives_the_documents_that_it_kept():
    read = span(
        {"openinference.span.kind": "RERANKER", "reranker.query": QUESTION}
        | indexed("reranker.input_documents", enumerate([{"document.content": "Off."}, {"document.content": "On."}]))
        | indexed("reranker.output_documents", [(0, {"document.content": "On."})])
    )
    assert (read.input, read.documents) == (QUESTION, [{"content": "On."}])


def test_an_embedding_shows_its_texts_and_not_its_vectors():
    read = raw("EMBEDDING", {"input": ["one", "two"]}, {"data": [{"embedding": [0.1]}], "usage": {"prompt_tokens": 2}})
    assert (read.input, read.output, read.prompt_tokens) == ("one\ntwo", None, 2)


def test_a_spring_ai_tool_call_is_a_tool_though_its_operation_is_framework():
    read = span(
        {
            "gen_ai.operation.name": "framework",
            "spring.ai.kind": "tool_call",
            "spring.ai.tool.definition.name": "track",
            "spring.ai.tool.call.result": '"sent"',
        }
    )
    assert (read.kind, read.tool_name, read.output) == ("TOOL", "track", "sent")


def test_a_span_of_no_known_convention_has_only_its_identity():
    assert span({"http.route": "/", "session.id": 7, "model": "x"}) == SpanFields(session_id="7")


@pytest.mark.parametrize(
    ("sent", "tokens"),
    [(7, 7), ("7", 7), (7.0, 7), (0, 0), (2**63 - 1, 2**63 - 1)]
    + [(junk, None) for junk in (None, float("nan"), float("inf"), "NaN", 1e21, 2**63, -1, 7.5, True, "many", [7])],
)
def test_a_token_count_is_a_whole_number_or_absent(sent, tokens):
    assert span(GENAI | {"gen_ai.usage.input_tokens": sent}).prompt_tokens == tokens


def test_cost_follows_the_price_list_unless_the_span_states_it():
    call = GENAI | {"gen_ai.request.model": "gpt-4o", "gen_ai.usage.input_tokens": 100, "gen_ai.usage.output_tokens": 9}
    cached = span(call | {"gen_ai.usage.cache_read.input_tokens": 80}).cost_usd
    assert cached == cost_usd("gpt-4o", None, 100, 9, cached_tokens=80) < span(call).cost_usd
    assert span(call | {"llm.cost.total": 0.25}).cost_usd == 0.25
    assert span(call | {"gen_ai.request.model": "our-own", "gen_ai.usage.cost": 0}).cost_usd is None


def test_langfuses_shares_of_usage_add_up():
    usage = {"input": 20, "input_cached_tokens": 80, "output": 5, "output_reasoning_tokens": 4, "total": 109}
    read = span({"langfuse.observation.type": "generation", "langfuse.observation.usage_details": json.dumps(usage)})
    assert (read.prompt_tokens, read.completion_tokens) == (100, 9)


def test_half_an_emoji_nan_and_huge_integers_survive_decoding():
    call = r'{"name": "f", "arguments": "{\"id\": 18446744073709551617, \"x\": NaN, \"s\": \"\\udc00\"}"}'
    read = raw("LLM", r'{"prompt": "a\ud83d \ud83d\ude4f"}', f'{{"role": "assistant", "tool_calls": [{call}]}}')
    assert read.input == "a\ufffd 🙏"
    assert read.tool_calls[0]["arguments"] == {"id": 18446744073709551617, "x": None, "s": "\ufffd"}


def test_json_too_deep_to_decode_stays_text():
    deep = "[" * 100_000 + "]" * 100_000
    assert raw("CHAIN", deep).input == deep


def test_only_langsmith_fails_a_span_for_an_exception_event():
    assert span({"langsmith.span.kind": "llm"}, ("exception", {})).failed
    assert not span(LLM, ("exception", {})).failed


def test_only_a_genai_model_call_without_content_awaits_logs():
    assert span(GENAI).awaits_logs
    assert not any(span(attributes).awaits_logs for attributes in (LLM, {"gen_ai.operation.name": "embeddings"}))


@pytest.mark.parametrize(
    "records",
    [
        [(name, body, {}) for name, body in EVENTS],
        [(name, json.dumps(body), {}) for name, body in EVENTS],
        [(name, None, body) for name, body in EVENTS],
        [("gen_ai.client.inference.operation.details", None, DETAILS)],
        [("gen_ai.client.inference.operation.details", DETAILS, {})],
    ],
)
def test_log_records_hold_their_share_of_the_chat(records):
    shares = [normalise_log(*record) for record in records]
    assert [message for share in shares for message in share.input_messages or []] == CHAT
    assert [share.input for share in shares if share.input is not None] == [QUESTION]
    assert [share.output for share in shares if share.output is not None] == [ANSWER]


def test_a_logged_user_message_without_text_has_empty_input_so_that_it_hides_older_turns():
    assert normalise_log("gen_ai.user.message", None, {}).input == ""
    result = {"content": [{"toolResult": {"toolUseId": "A", "content": [{"text": "sent"}]}}]}
    assert normalise_log("gen_ai.user.message", result, {}).input is None


def test_a_logged_choice_may_have_its_calls_beside_its_message():
    assert normalise_log("gen_ai.choice", {"message": {}, "tool_calls": each(openai_call)}, {}).tool_calls == CALLS


@pytest.mark.parametrize("name", ["", "app.started", "gen_ai.evaluation.result"])
def test_other_log_records_are_not_content(name):
    assert normalise_log(name, "Hello.", {"gen_ai.evaluation.name": "tone"}) is None


def test_a_whole_list_in_one_attribute_may_keep_the_indexed_forms_key_names():
    messages = [{"message.role": each["role"], "message.content": each["content"]} for each in CHAT]
    documents = [{"document.content": "A page", "document.id": "kb-1"}]

    read = span(LLM | {"llm.input_messages": json.dumps(messages), "retrieval.documents": json.dumps(documents)})

    assert (read.input, read.input_messages) == (QUESTION, CHAT)
    assert read.documents == [{"content": "A page", "id": "kb-1"}]


def test_an_array_attribute_may_hold_each_message_as_json():
    read = span(GENAI | {"gen_ai.input.messages": [json.dumps(message) for message in CHAT]})

    assert (read.input, read.input_messages) == (QUESTION, CHAT)
