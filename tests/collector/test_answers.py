"""What counts as an answer: an empty one does, and tool calls, missing content and an earlier call's text do not."""

import json

import pytest

from spanjudge.collector.conventions import normalise_span
from tests.otlp import log_record, span

ASKED = {"openinference.span.kind": "LLM", "input.value": "Is it open?"}
AGENT = ASKED | {"openinference.span.kind": "AGENT"}
CALL = {"id": "1", "function": {"name": "hours", "arguments": "{}"}}
REPLY = "llm.output_messages.0.message"


def raw(response, base=ASKED):
    return base | {"output.value": json.dumps(response)}


def parts(*listed, **more):
    return ASKED | {"gen_ai.output.messages": [{"role": "assistant", "parts": list(listed), **more}]}


def choice(finish="stop", **message):
    return raw({"choices": [{"message": {"role": "assistant", **message}, "finish_reason": finish}]})


def run(*last):
    first = {"role": "assistant", "content": "Let me check.", "tool_calls": [CALL]}
    return raw({"messages": [first, {"role": "tool", "content": "9 to 5"}, *last]}, AGENT)


EMPTY = {
    "openinference": ASKED | {f"{REPLY}.role": "assistant", f"{REPLY}.content": ""},
    "a bare payload": ASKED | {"output.value": ""},
    "genai": parts({"type": "text", "content": ""}),
    "only reasoning": parts({"type": "reasoning", "content": "Hm."}, finish_reason="length"),
    "openllmetry": ASKED | {"gen_ai.completion.0.role": "assistant", "gen_ai.completion.0.finish_reason": "stop"},
    "vercel": {"ai.operationId": "ai.generateText.doGenerate", "ai.response.text": ""},
    "mlflow": {"mlflow.spanType": '"LLM"', "mlflow.spanOutputs": '""'},
    "openai, filtered": choice("content_filter", content=None),
    "responses": raw({"status": "incomplete", "output": [{"type": "reasoning"}], "usage": {}}),
    "anthropic": raw({"role": "assistant", "content": [], "stop_reason": "end_turn"}),
    "gemini": raw({"candidates": [{"content": {"role": "model"}, "finishReason": "MAX_TOKENS"}]}),
    "gemini, blocked": raw({"candidates": [{"finishReason": "SAFETY"}]}),
    "bedrock": raw({"output": {"message": {"role": "assistant", "content": [{"text": ""}]}}}),
    "ollama": raw({"response": "", "done": True}),
    "a stream": raw([{"choices": [{"delta": {"content": ""}}]}]),
    "an agent's payload": raw({"answer": "", "sources": ["a", "b"]}, AGENT),
    "an agent's last message": run({"role": "assistant", "content": ""}),
}
NO_ANSWER = {
    "nothing": ASKED,
    "only a role": ASKED | {f"{REPLY}.role": "assistant"},
    "hidden": ASKED | {f"{REPLY}.role": "assistant", f"{REPLY}.content": "__REDACTED__"},
    "a part without its text": parts({"type": "text"}, finish_reason="stop"),
    "capture off": parts(finish_reason="stop") | {"input.value": None},
    "an image": parts({"type": "blob", "modality": "image"}, finish_reason="stop"),
    "speech": choice(content=None, audio={"id": "a"}),
    "tool calls": choice(content="", tool_calls=[CALL]),
    "tool calls that were not recorded": choice("tool_calls", content=""),
    "tool calls in a stream": raw([{"choices": [{"delta": {"tool_calls": [CALL]}}]}]),
    "tool calls beside the text": ASKED | {"ai.response.text": "", "ai.response.toolCalls": json.dumps([CALL])},
    "an agent that stopped after a tool's result": run(),
    "an agent that ends on tool calls": run({"role": "assistant", "content": "", "tool_calls": [CALL]}),
}


@pytest.mark.parametrize("form", EMPTY)
def test_a_reply_recorded_as_empty_is_an_empty_text_unless_the_call_failed(form):
    assert normalise_span("chat", EMPTY[form], [], "").output == ""
    assert normalise_span("chat", EMPTY[form], [], "", failed=True).output is None


@pytest.mark.parametrize("form", NO_ANSWER)
def test_tool_calls_and_missing_content_are_not_empty_answers(form):
    assert normalise_span("chat", NO_ANSWER[form], [], "").output is None


def test_log_records_tell_an_empty_reply_from_a_missing_one(project):
    cases = [
        ("Hi", {"content": ""}, "stop", "OK", ""),
        ("Hi", {"role": "assistant"}, "length", "OK", ""),
        (None, {"role": "assistant"}, "stop", "OK", None),
        ("Hi", {"content": "", "tool_calls": [CALL]}, "tool_calls", "OK", None),
        ("Hi", {"content": ""}, "stop", "ERROR", None),
    ]
    spans, logs = [], []
    for number, (asked, message, finish, status, _) in enumerate(cases, 1):
        ids = {"trace_id": number, "span_id": 1}
        spans.append(span(kind=None, attributes={"gen_ai.operation.name": "chat"}, status=status, **ids))
        logs.append(log_record("gen_ai.user.message", asked and {"content": asked}, **ids))
        logs.append(log_record("gen_ai.choice", {"message": message, "finish_reason": finish}, **ids))
    project.send(*spans)
    project.send_logs(*logs)

    assert project.sql("SELECT output FROM traces ORDER BY trace_id") == [case[-1:] for case in cases]


def step(start, end, **options):
    return {"start_ns": 10**18 + start, "end_ns": 10**18 + end, "parent_id": 1} | options


ROOT, REWRITE = step(0, 99, kind="CHAIN", span_id=1, parent_id=None), step(1, 10, output="rewritten")
TOOL_CALL = {f"{REPLY}.tool_calls.0.tool_call.function.name": "hours"}
TRACES = [
    ([ROOT, REWRITE, step(20, 30, output="answer")], "answer", False),
    ([ROOT, REWRITE, step(20, 30, output="")], "", False),
    ([ROOT, REWRITE, step(20, 30, status="ERROR")], None, True),
    ([ROOT, REWRITE, step(20, 30)], None, False),
    ([ROOT, REWRITE, step(20, 30, attributes=TOOL_CALL)], None, False),
    ([ROOT | {"status": "ERROR"}, REWRITE], None, True),
    ([ROOT | {"output": ""}, REWRITE], "", False),
    ([ROOT | {"output": "Sorry"}, REWRITE, step(20, 30, status="ERROR")], "Sorry", False),
    ([ROOT, step(1, 10, status="ERROR"), step(20, 30, output="retried")], "retried", False),
    ([ROOT, step(1, 10, status="ERROR"), step(20, 30)], None, False),  # a retry that worked, with content off
    ([ROOT, step(20, 30, status="ERROR"), step(21, 31)], None, True),  # one call, as two libraries saw it
    ([ROOT, step(1, 98, kind="AGENT"), step(20, 30, output="seen twice"), step(21, 31)], "seen twice", False),
]


def test_a_traces_output_is_its_final_answer_or_none(project):
    project.send(*(span(trace_id=number, **each) for number, case in enumerate(TRACES, 1) for each in case[0]))

    assert project.sql("SELECT output, failed FROM traces ORDER BY trace_id") == [case[1:] for case in TRACES]
