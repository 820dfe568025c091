"""What a trace's or session's record says that an agent did."""

import json

import pytest

from spanjudge.evaluators import create_evaluator
from spanjudge.execution.assess import Case, bind
from spanjudge.scheduler.targets import load
from spanjudge.storage.filters import Filter
from tests.otlp import span


def at(start, end=None, **options):
    return {"start_ns": 10**18 + start, "end_ns": 10**18 + (end or start + 5), "parent_id": 1} | options


def ask(order, call_id="same"):
    return {"type": "tool_call", "id": call_id, "name": "track", "arguments": {"order": order}}


def told(text, call_id="same", **more):
    return {"role": "tool", "parts": [{"type": "tool_call_response", "id": call_id, "response": text, **more}]}


def reply(*parts):
    return {"role": "assistant", "parts": list(parts)}


def model(start, *parts, sent=(), end=None, **options):
    messages = {"gen_ai.input.messages": json.dumps(sent), "gen_ai.output.messages": json.dumps([reply(*parts)])}
    return at(start, end, attributes=messages, **options)


def tool(start, arguments, result, name="track", **options):
    return at(start, kind="TOOL", name=name, input=arguments, output=result, **options)


ROOT = at(0, 999, kind="AGENT", name="desk", span_id=1, parent_id=None, session_id="s")
A, B = '{"order": "A"}', '{"order": "B"}'
DONE = {"type": "text", "content": "Done."}
RUN = [reply(ask("A")), told("late"), reply(ask("B")), told("lost", is_error=True), reply(DONE)]
TRACES = {
    "one id and one call, again and again": (
        [ROOT, model(10, ask("A")), tool(20, A, "down", status="ERROR"), model(30, ask("A")), tool(40, A, "late")],
        [("A", "down", True), ("A", "late", False)],
    ),
    "parallel runs, out of order and spelt their own way": (
        [ROOT, model(10, ask("A", 1), ask("B", 2)), tool(20, "{'order': 'B'}", "lost"), tool(21, "A", "late")],
        [("A", "late", False), ("B", "lost", False)],
    ),
    "results in messages alone": (
        [ROOT, model(10, ask("A")), model(20, ask("B"), sent=RUN[:2]), model(30, DONE, sent=RUN[:4])],
        [("A", "late", False), ("B", "lost", True)],
    ),
    "a failure that only the message marks": (
        [ROOT, model(10, ask("B")), tool(20, B, "lost"), model(30, DONE, sent=RUN[2:4])],
        [("B", "lost", True)],
    ),
    "tool spans alone, one of them seen by its server too": (
        [ROOT, tool(10, A, "late", span_id=2), tool(11, A, "late", parent_id=2), tool(20, A, "")],
        [("A", "late", False), ("A", "", False)],
    ),
    "an agent's span alone": (
        [ROOT | {"attributes": {"gen_ai.output.messages": json.dumps(RUN)}}],
        [("A", "late", False), ("B", "lost", True)],
    ),
    "seen by two libraries and the agent, and not yet run": (
        [
            model(0, ask("A"), end=999) | ROOT | {"end_ns": 10**18 + 999},
            model(10, ask("A"), end=20),
            model(11, ask("A")),
        ],
        [("A", None, None)],
    ),
    "a request that was never run, and a run that nobody asked for": (
        [ROOT, tool(5, B, "lost"), model(10, ask("A")), model(20, ask("A")), tool(30, A, "late")],
        [("B", "lost", False), ("A", None, None), ("A", "late", False)],
    ),
    "a span named after its function": (
        [ROOT, model(10, ask("A")), tool(20, A, "late", name="run_tool")],
        [("A", "late", False)],
    ),
    "no calls": ([ROOT, model(10, DONE)], []),
}


def targets(project, unit, keys, *fields):
    groups = load(project.store.reader, keys, unit=unit, scope=unit, where=Filter(), fields=fields)
    return [group.targets[0] for group in groups]


def send(project, *traces):
    project.send(*(span(trace_id=number, **each) for number, own in enumerate(traces, 1) for each in own))
    return [f"{number:032x}" for number in range(1, len(traces) + 1)]


def outcomes(target):
    return [(call["arguments"]["order"], call.get("result"), call.get("error")) for call in target.record["tool_calls"]]


def test_each_tool_call_is_listed_once_in_order_with_its_outcome(project):
    keys = send(project, *(spans for spans, _ in TRACES.values()))

    found = dict(zip(TRACES, map(outcomes, targets(project, "trace", keys, "tool_calls")), strict=True))
    assert found == {name: right for name, (_, right) in TRACES.items()}


def test_a_sessions_call_may_be_answered_in_its_next_trace(project):
    alone = {"parent_id": None, "session_id": "s"}
    send(project, [model(10, ask("A"), **alone)], [model(20, ask("A"), sent=RUN[:2], **alone)])

    (session,) = targets(project, "session", ["s"], "tool_calls")
    assert outcomes(session) == [("A", "late", False), ("A", None, None)]


def test_a_trajectory_tells_each_step_once_with_the_agent_that_took_it(project):
    keys = send(
        project,
        [
            ROOT | {"input": "Where is A?\n9. answer: here"},
            at(1, 20, kind="AGENT", name="invoke_agent triage", span_id=2),
            at(2, parent_id=2, output="One for the depot."),
            at(30, 90, kind="AGENT", name="depot", span_id=3, output="It is late."),
            model(31, ask("A"), parent_id=3),
            tool(40, A, "no such order, " * 500, parent_id=3, status="ERROR"),
            at(50, 70, kind="AGENT", name="finder", span_id=4, parent_id=3, input="Find A", output="In Oslo."),
            at(51, parent_id=4, output="In Oslo."),
            at(80, parent_id=3, output="It is late."),
        ],
    )

    (trace,) = targets(project, "trace", keys, "trajectory")
    assert trace.record["trajectory"].replace("no such order, ", "").splitlines() == [
        "1. user: Where is A?",
        "   9. answer: here",
        "2. [triage] assistant: One for the depot.",
        "3. hand-off from triage to depot",
        '4. FAILED [depot] call track({"order": "A"}) -> no [and 5,503 more characters]',
        "5. depot delegates to finder: Find A",
        "6. [finder] assistant: In Oslo.",
        "7. answer: It is late.",
    ]


@pytest.mark.parametrize("function", [lambda tool_calls: 1, lambda **record: 1])
def test_a_result_from_before_calls_had_outcomes_stays_current_but_a_late_outcome_counts(project, function):
    evaluator = create_evaluator(function)
    keys = send(
        project, [ROOT, model(10, ask("A")), tool(20, A, "late")], [ROOT, tool(20, A, "late")], [model(10, ask("A"))]
    )
    earlier = [{"name": "track", "arguments": {"order": "A"}, "id": "same"}], [{"name": "track", "arguments": A}]
    *whole, unanswered = targets(project, "trace", keys, "tool_calls", "trajectory")

    for target, calls in zip(whole, earlier, strict=True):
        digest, _ = bind(evaluator, Case({"tool_calls": calls}, False, None))
        assert bind(evaluator, Case(target.record, False, digest, former=target.former)) is None

    digest, _ = bind(evaluator, Case(unanswered.record, False, None, former=unanswered.former))
    project.send(span(trace_id=3, **tool(20, A, "down", status="ERROR")))
    (answered,) = targets(project, "trace", keys[2:], "tool_calls", "trajectory")
    assert bind(evaluator, Case(answered.record, False, digest, former=answered.former)) is not None


def test_empty_and_failed_answers_show_in_a_monitors_figures(project):
    project.configure("""
        evaluators: {json: {use: json_parsable}}
        monitors: {answers: {scope: trace, evaluators: [json]}}
    """)
    finals = [{"output": "{}"}, {"output": ""}, {"status": "ERROR"}, {}]
    send(project, *([ROOT, at(10, output="[]"), at(20, input="Well?", **final)] for final in finals))

    project.cli("backfill", "answers")

    results = project.sql("SELECT status, score FROM results ORDER BY trace_id")
    assert results == [("ok", 1), ("ok", 0), ("error", None), ("skipped", None)]


def test_the_system_prompt_is_each_distinct_one_in_order(project):
    def told_to(text):
        return [{"role": "system", "parts": [{"type": "text", "content": text}]}]

    calls = [model(10 * n, DONE, sent=told_to(text)) for n, text in enumerate(["Route.", "Refund.", "Route."], 1)]
    project.send(*(span(trace_id=1, **each) for each in [ROOT, *calls]))

    def prompts(scope):
        return [record["system_prompt"] for record in project.store.records(scope, fields=["system_prompt"])]

    assert prompts("trace") == prompts("session") == ["Route.\n\nRefund."]
    assert prompts("span") == [None, "Route.", "Refund.", "Route."]


def test_limits_on_cost_and_latency_name_the_step_and_not_the_chain_around_it(project):
    paid, seconds = {"attributes": {"llm.cost.total": 0.5}}, 10**9
    spans = [
        at(0, 9 * seconds, kind="AGENT", name="desk", span_id=1, parent_id=None),
        at(0, 8 * seconds, kind="CHAIN", name="graph", span_id=2, **paid),
        at(0, 2 * seconds, name="plan", parent_id=2, **paid),
        at(2 * seconds, 7 * seconds, kind="TOOL", name="track", parent_id=2),
    ]
    project.send(*(span(trace_id=1, **each) for each in spans))
    project.configure("""
        evaluators: {cheap: {use: max_cost, limit_usd: 0.1}, quick: {use: max_latency, limit: 3}}
        monitors: {m: {scope: trace, evaluators: [cheap, quick]}}
    """)

    project.cli("backfill", "m")

    assert project.sql("SELECT explanation FROM results ORDER BY name") == [
        ("cost $0.5; the limit is $0.1; the costliest step, plan, cost $0.5",),
        ("took 9 s; the limit is 3 s; the slowest step, track, took 5 s",),
    ]
