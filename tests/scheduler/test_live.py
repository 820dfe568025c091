"""Live monitors, stepped in this process on a clock that the test moves."""

import asyncio
import hashlib
import random
import time
from pathlib import Path

import pytest

from spanjudge.collector.checking import check
from spanjudge.config import load_config
from spanjudge.scheduler.live_monitors import LiveMonitors
from spanjudge.scheduler.pipeline import running
from tests.judge_server import error
from tests.otlp import log_record, request, span
from tests.project import Project
from tests.scheduler.configs import GROUNDED, answer, answers, configure

RESULTS = "SELECT status, label, metadata->>'partial' FROM annotations ORDER BY trace_id, span_id, position"


def start(project, *evaluator, **options):
    configure(project, *evaluator, **options)
    project.monitor()


def test_matching_spans_are_evaluated_and_every_other_is_accounted_for(project):
    project.send(span(output="from before the monitor"))
    start(project, where="kind = 'LLM'")
    project.send(
        span(trace_id=1, output="a refund"), span(trace_id=2, output="no"), span(trace_id=3), span(kind="TOOL")
    )
    project.monitor()

    assert project.sql(
        "SELECT name, scope, status, score, label, annotator, monitor FROM annotations ORDER BY trace_id"
    ) == [
        ("e", "span", "ok", 1, "true", "code", "m"),
        ("e", "span", "ok", 0, "false", "code", "m"),
        ("e", "span", "skipped", None, None, "code", "m"),
    ]
    ledger = project.ledger()
    assert [ledger[key] for key in ("seen", "filtered_out", "scored", "skipped", "not_seen")] == [4, 1, 2, 1, 1]
    assert "output" in ledger["evaluators"][0]["skip_reasons"][0]["reason"]


def test_sampling_is_a_fixed_hash_of_the_trace_id(project):
    start(project, sample=0.3)
    project.send(*(span(trace_id=trace, output="x") for trace in range(1, 201) for _ in range(2)))
    project.monitor()

    ids = [f"{trace:032x}" for trace in range(1, 201)]
    sampled = [id for id in ids if int.from_bytes(hashlib.md5(id.encode()).digest()[:8], "little") < 0.3 * 2**64]
    assert 40 < len(sampled) < 80
    assert project.sql("SELECT trace_id, count(*) FROM annotations GROUP BY 1 ORDER BY 1") == [
        (id, 2) for id in sampled
    ]
    assert project.ledger()["not_sampled"] == 400 - 2 * len(sampled)


def test_the_cursor_follows_arrival_whatever_the_spans_clocks_say(project):
    start(project)
    for hours in (-2, 24 * 365, 0):
        project.send(span(output="x", start_ns=time.time_ns() + hours * 3_600 * 10**9))
        project.monitor()

    assert project.sql("SELECT count(*) FROM annotation_rows") == [(3,)]


def test_imported_spans_and_our_own_experiments_are_left_alone(project):
    start(project)
    Path("old.pb").write_bytes(request(span(trace_id=1, output="x")))
    project.cli("import", "old.pb")
    in_experiment = span(trace_id=2, output="x", attributes={"openinference.project.name": "spanjudge-experiments"})
    project.send(in_experiment, resource={"openinference.project.name": "production"})
    project.monitor()
    assert project.sql(RESULTS) == []
    assert "imported" in project.cli("why", f"{1:032x}").out

    configure(project, where="project = 'spanjudge-experiments'")
    project.send(span(output="x"), project="spanjudge-experiments")
    project.monitor()
    assert project.ledger()["scored"] == 1


def test_a_missing_input_is_a_skip_with_no_judge_call(project, judge):
    start(project, GROUNDED, judge=judge)
    project.send(span(input="Hi", output="Hello"))
    project.monitor()

    ((status, reason),) = project.sql("SELECT status, explanation FROM annotations")
    assert (status, judge.calls) == ("skipped", 0)
    assert "reference" in reason


def test_a_span_is_judged_against_what_its_trace_had_retrieved(project, judge):
    start(project, GROUNDED, judge=judge, where="kind = 'LLM'")
    child = {"trace_id": 1, "parent_id": 1}
    project.send(span(input="When?", output="In a month.", start_ns=2 * 10**18, **child))
    project.monitor()
    project.send(span(kind="RETRIEVER", documents=["Before the call."], start_ns=10**18, **child))
    project.send(span(kind="TOOL", output="After the call.", start_ns=3 * 10**18, **child))
    project.monitor()

    (asked,) = judge.requests
    assert "Before the call." in asked.prompt
    assert "After the call." not in asked.prompt
    assert project.sql("SELECT status FROM annotations") == [("ok",)]


def test_a_trace_waits_for_its_root_and_for_quiet_and_is_judged_once(project, judge):
    start(project, GROUNDED, judge=judge, scope="trace", quiet="60s")
    project.send(span(kind="RETRIEVER", trace_id=1, parent_id=1, documents=["Source one."]))
    project.monitor(after_s=300)
    project.send(answer(1, documents=()))
    project.monitor(after_s=5)
    project.send(span(kind="TOOL", trace_id=1, parent_id=1, output="Source two."))
    project.monitor(after_s=20)
    assert (judge.calls, project.ledger()["waiting"]) == (0, 1)

    project.monitor(after_s=45)
    (asked,) = judge.requests
    assert all(text in asked.prompt for text in ("Question 1?", "Source one.", "Source two.", "Refunds take 30 days."))
    assert project.sql("SELECT scope, span_id, status, annotator FROM annotations") == [("trace", None, "ok", "llm")]


def test_a_trace_whose_root_never_comes_is_judged_as_partial_until_it_does(project):
    start(project, scope="trace")
    project.send(span(trace_id=1, parent_id=1, output="a refund"))
    project.monitor(after_s=600)
    assert project.sql(RESULTS) == []

    project.monitor(after_s=301)
    assert project.sql(RESULTS) == [("ok", "true", "true")]

    project.send(span(kind="CHAIN", trace_id=1, span_id=1))
    project.monitor(after_s=11)
    assert project.sql(RESULTS) == [("ok", "true", None)]


def test_a_trace_that_is_never_quiet_is_judged_at_max_wait(project):
    start(project, scope="trace", quiet="60s", max_wait="100s")
    project.send(answer(1, "a refund"))
    for _ in range(3):
        project.monitor(after_s=40)
        project.send(span(kind="CHAIN", trace_id=1, parent_id=1))
    assert project.sql(RESULTS) == [("ok", "true", "true")]

    project.monitor(after_s=61)
    assert project.sql(RESULTS) == [("ok", "true", None)]


def test_a_late_span_brings_a_new_judgement_only_if_it_changes_the_inputs(project, judge):
    start(project, GROUNDED, judge=judge, scope="trace", where="kind = 'AGENT'")
    project.send(answer(1))
    project.monitor(after_s=11)
    ((first,),) = project.sql("SELECT label FROM annotations")
    project.send(answer(1), span(kind="CHAIN", trace_id=1, parent_id=1))
    project.monitor(after_s=11)
    assert (judge.calls, project.sql("SELECT count(*) FROM annotation_rows")) == (1, [(1,)])

    project.skew_s += 86_400
    project.send(span(kind="TOOL", trace_id=1, parent_id=1, output="WRONG"))
    project.monitor(after_s=11)
    ((second,),) = project.sql("SELECT label FROM annotations")
    assert (judge.calls, {first, second}) == (2, {"factual", "hallucinated"})


def test_a_trace_is_not_quiet_while_more_of_it_may_be_in_the_inbox(project):
    async def step():
        async with running(project.store) as engine:
            live = LiveMonitors(engine, load_config(None).evaluators_of("m"))
            await live.step()
            await live.finish()

    start(project, scope="trace", quiet="60s")
    project.send(answer(1))
    project.store.folder.inbox.put([check(request(span(trace_id=1, parent_id=1)), "spans", "protobuf").entry])
    project.skew_s += 3_600
    asyncio.run(step())

    assert project.sql(RESULTS) == []


def test_each_retrieved_document_gets_a_result(project, judge):
    start(project, {"use": "document_relevance"}, judge=judge, scope="document")
    project.send(span(kind="RETRIEVER", input="Refunds?", documents=["WRONG one", "Right one"]), span(output="x"))
    project.monitor()

    assert project.sql("SELECT position, label FROM annotations ORDER BY 1") == [(0, "irrelevant"), (1, "relevant")]
    assert project.sql("SELECT precision, mrr FROM retrievals") == [(0.5, 0.5)]
    assert project.ledger()["seen"] == 2


def test_a_session_is_judged_as_one_conversation_once_it_is_quiet(project):
    last_question = {"output": "$.conversation[?(@.role=='user')].content[-1]"}
    start(project, {"use": "contains_keyword", "keyword": "2?", "input_mapping": last_question}, scope="session")
    project.send(answer(1, session_id="chat"), answer(9))
    project.monitor(after_s=1_000)
    project.send(answer(2, session_id="chat"))
    project.monitor(after_s=1_000)
    assert project.sql(RESULTS) == []

    project.monitor(after_s=801)
    assert project.sql("SELECT scope, session_id, trace_id, label FROM annotations") == [
        ("session", "chat", None, "true")
    ]
    assert "no session" in project.cli("why", f"{9:032x}").out


@pytest.mark.parametrize("scope", ["span", "trace"])
def test_a_span_waits_briefly_for_content_that_comes_as_logs(project, scope):
    def reply(trace_id):
        project.send_logs(
            log_record("gen_ai.choice", {"message": {"content": "a refund"}}, trace_id=trace_id, span_id=1)
        )

    start(project, scope=scope, quiet=0)
    project.send(
        *(span(kind=None, trace_id=n, span_id=1, attributes={"gen_ai.operation.name": "chat"}) for n in (1, 2))
    )
    project.monitor()
    reply(1)
    project.monitor()
    assert project.sql(RESULTS) == [("ok", "true", None)]

    project.monitor(after_s=11)
    assert "content capture" in project.sql("SELECT explanation FROM annotations WHERE status = 'skipped'")[0][0]

    reply(2)
    project.monitor()
    assert project.sql(RESULTS) == [("ok", "true", None)] * 2


@pytest.mark.parametrize("scope", ["span", "trace"])
def test_a_call_whose_attributes_were_cut_is_not_judged_on_an_older_turn(project, judge, scope):
    start(project, {"use": "relevance"}, judge=judge, scope=scope, quiet=0)
    project.send(span(input="An older question", output="An answer", dropped_attributes_count=19))
    project.monitor()

    ((status, reason),) = project.sql("SELECT status, explanation FROM annotations")
    assert (status, judge.calls) == ("skipped", 0)
    assert "dropped 19 attributes" in reason


def test_prompts_that_crash_a_judge_give_error_rows_and_then_scores(project, judge):
    start(project, GROUNDED, judge=judge)
    judge.respond = lambda request: None if request.is_test else error(500, retry_after=0.01)
    project.send(*answers(2))
    project.monitor()
    project.monitor(after_s=6)
    assert project.sql("SELECT status, score FROM annotations") == [("error", None)] * 2
    assert "500" in project.ledger()["last_error"]

    judge.respond = None
    project.monitor(after_s=600)
    assert (project.ledger()["scored"], project.ledger()["failed"]) == (2, 0)


def test_with_a_wrong_key_the_work_waits_and_status_says_why(project, judge):
    start(project, GROUNDED, judge=judge)
    judge.respond = error(401, "Incorrect API key provided")
    project.send(*answers(3))
    project.monitor()
    ledger = project.ledger()
    assert (ledger["waiting"], ledger["failed"]) == (3, 0)
    assert "key" in ledger["last_error"]

    judge.respond = None
    project.monitor(after_s=1)
    assert (project.ledger()["scored"], project.ledger()["last_error"]) == (3, None)


@pytest.mark.parametrize("scope", ["span", "trace"])
def test_a_judge_call_that_a_proxy_traced_is_never_judged(project, judge, scope):
    start(project, {"use": "relevance"}, judge=judge, scope=scope, quiet=0)
    project.send(span(input="You are a spanjudge evaluator. Skip me.", output="No."))
    project.monitor()
    messages = enumerate(judge.requests[0].body["messages"])
    traced = {f"llm.input_messages.{n}.message.{key}": text for n, message in messages for key, text in message.items()}
    project.send(span(output="relevant", attributes=traced))
    project.monitor()

    assert (judge.calls, project.ledger()["scored"]) == (1, 1)
    assert "own judges" in project.sql("SELECT explanation FROM annotations WHERE status = 'skipped'")[0][0]


def test_two_monitors_with_one_evaluator_share_its_results(project, judge):
    project.configure(f"""
        judges: {{default: {{model: test-judge, base_url: "{judge.url}"}}}}
        evaluators: {{e: {{use: hallucination}}}}
        monitors: {{all: {{evaluators: [e]}}, some: {{sample: 0.5, evaluators: [e]}}}}
    """)
    project.monitor()
    project.send(*answers(20))
    project.monitor()

    everything, some = project.cli("status", "--json").json
    assert (judge.calls, project.sql("SELECT count(*) FROM annotations")) == (20, [(20,)])
    assert (everything["scored"], some["scored"] + some["not_sampled"]) == (20, 20)
    assert 0 < some["scored"] < 20


def test_any_order_split_and_repetition_ends_in_the_same_rows_and_annotations(tmp_path, monkeypatch, judge):
    def at(second, **options):
        return span(trace_id=1, start_ns=(1_700_000_000 + second) * 10**9, **options)

    ids = {"trace_id": 1, "span_id": 4}
    pieces = [
        at(0, kind="AGENT", span_id=1, session_id="chat"),
        at(1, kind="RETRIEVER", span_id=2, parent_id=1, documents=["One.", "Two."]),
        at(2, kind="TOOL", span_id=3, parent_id=1, output="Three."),
        at(3, kind=None, span_id=4, parent_id=1, attributes={"gen_ai.operation.name": "chat"}),
        log_record("gen_ai.system.message", {"content": "Be brief."}, **ids, time_ns=1),
        log_record("gen_ai.user.message", {"content": "Why?"}, **ids, time_ns=2),
        log_record("gen_ai.choice", {"message": {"content": "Because."}}, **ids, time_ns=3),
    ]
    endings = []
    for seed in range(5):
        rng, project = random.Random(seed), Project(tmp_path / str(seed))
        project.path.mkdir()
        project.configure(f"""
            judges: {{default: {{model: test-judge, base_url: "{judge.url}"}}}}
            evaluators: {{e: {{use: hallucination}}}}
            monitors:
              spans: {{where: "kind = 'LLM'", evaluators: [e]}}
              traces: {{scope: trace, evaluators: [e]}}
              sessions: {{scope: session, quiet: 20s, evaluators: [e]}}
        """)
        project.monitor()
        left = rng.sample(pieces * 2, 2 * len(pieces))
        while left:
            size = rng.randint(1, 4)
            sent, left = list({id(piece): piece for piece in left[:size]}.values()), left[size:]
            project.send(*(piece for piece in sent if hasattr(piece, "parent_span_id")))
            project.send_logs(*(piece for piece in sent if hasattr(piece, "event_name")))
            project.monitor(after_s=rng.choice([0, 30, 1_000]))
        project.monitor(after_s=1_000)
        endings.append(
            (
                project.sql("SELECT * EXCLUDE (seq, received_at) FROM spans ORDER BY span_id"),
                project.sql(
                    "SELECT scope, status, label, digest, metadata->>'partial' FROM current_annotations ORDER BY 1"
                ),
            )
        )

    assert [row[:2] for row in endings[0][1]] == [("session", "ok"), ("span", "ok"), ("trace", "ok")]
    assert all(ending == endings[0] for ending in endings)


def test_a_skip_is_not_taken_for_an_empty_reply_by_its_wording(project):
    project.write(
        "checks.py",
        """
        from spanjudge import NotApplicable

        def picky(output):
            raise NotApplicable("I like nothing at output")
        """,
    )
    start(project, {"python": "checks:picky"})
    project.send(span(output="Hello."))
    project.monitor()

    assert project.sql("SELECT status, explanation FROM annotations") == [("skipped", "I like nothing at output")]


def test_an_empty_reply_is_scored_and_the_skip_of_a_missing_one_says_why(project):
    start(project)
    project.send(span(trace_id=1, input="Hello?", output=""), span(trace_id=2, input="Hello?"))
    project.monitor()

    empty, missing = project.sql("SELECT status, explanation FROM annotations ORDER BY trace_id")
    assert (empty[0], missing[0]) == ("ok", "skipped")
    assert missing[1].endswith("the reply was only tool calls, or was not recorded")


def test_an_evaluator_whose_output_is_optional_scores_a_missing_reply(project):
    project.write("checks.py", "def answered(output=None, tool_calls=None):\n    return bool(output or tool_calls)\n")
    start(project, {"python": "checks:answered"})
    project.send(span(trace_id=1, input="Hello?"), span(trace_id=2, input="Hello?", output="Hi"))
    project.monitor()

    assert project.sql("SELECT status, score FROM annotations ORDER BY trace_id") == [("ok", 0), ("ok", 1)]
