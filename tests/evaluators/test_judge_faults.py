"""Whose fault a failed request is, and what follows for the record and for the judge."""

import time

import pytest

from spanjudge import CoherenceEvaluator, Failed, Scored, SemanticSimilarity
from spanjudge.evaluators.judge import health
from spanjudge.evaluators.judge.hooks import call_deadline
from tests.judge_server import JudgeServer, Reply, completion, error

ACCOUNT_FAULTS = [
    error(400, "You have reached your specified API usage limits."),
    error(400, "Budget has been exceeded! Current cost: 10.2, Max budget: 10.0"),
    error(403, "This account was suspended under our moderation policy."),
]


def records(count, text="text"):
    return [{"output": f"{text} {n}"} for n in range(count)]


def refusing(fault):
    return lambda request: fault if "BAD" in request.prompt else None


@pytest.fixture
def let_the_cool_down_pass(monkeypatch):
    real, skews = time.monotonic, []
    monkeypatch.setattr(time, "monotonic", lambda: real() + sum(skews))
    return lambda: skews.append(health.MAX_COOL_DOWN_S)


@pytest.mark.parametrize(
    "fault",
    [
        error(500, retry_after=0.01),
        Reply(b'{"choi'),
        Reply({"error": "busy"}),
        Reply({"choices": []}),
        Reply({"choices": [{"error": {"code": 502, "message": "Provider gone"}, "message": {"content": "coherent"}}]}),
        completion("incoherent", finish_reason="error"),
    ],
)
def test_a_transient_fault_is_retried(server, fault):
    server.script(None, fault)
    evaluator = CoherenceEvaluator(server.judge())

    assert [evaluator.evaluate(record).score for record in records(2)] == [1, 1]
    assert server.calls == 3


@pytest.mark.parametrize("status", [400, 401, 403, 404, 422])
@pytest.mark.parametrize(("bad", "good"), [(1, 0), (20, 10)])
def test_refused_records_fail_alone_even_if_they_are_the_first(server, status, bad, good):
    server.respond = refusing(error(status, "Blocked by a guardrail."))
    judge = server.judge()

    outcomes = CoherenceEvaluator(judge).evaluate_many(records(bad, "BAD") + records(good))

    assert {(each.error, each.retryable) for each in outcomes[:bad]} == {
        (f"request rejected: HTTP {status}: Blocked by a guardrail.", False)
    }
    assert ([type(each) for each in outcomes[bad:]], judge.paused) == ([Scored] * good, None)


def test_other_records_are_evidence_enough(server):
    server.respond = refusing(error(403))

    CoherenceEvaluator(server.judge(limits={"concurrency": 1})).evaluate_many(records(1, "BAD") + records(20))

    assert (server.calls, any(request.is_test for request in server.requests)) == (22, False)


def test_a_refused_text_to_embed_fails_alone(server):
    server.respond = lambda request: error(403) if "BAD" in request.body["input"] else None
    pairs = [{"output": output, "expected": "a"} for output in ("BAD", "a")]

    failed, scored = SemanticSimilarity(server.judge()).evaluate_many(pairs, concurrency=1)

    assert (failed.retryable, type(scored)) == (False, Scored)


def test_prompts_that_keep_crashing_the_server_fail_alone(server):
    server.respond = refusing(error(500, retry_after=0.001))
    judge = server.judge()

    *failed, scored = CoherenceEvaluator(judge).evaluate_many(records(6, "BAD") + records(1), concurrency=1)

    assert {(each.retryable, each.waiting) for each in failed} == {(True, False)}
    assert (type(scored), judge.paused) == (Scored, None)


@pytest.mark.parametrize(
    ("fault", "why"),
    [
        *[(fault, fault.body["error"]["message"]) for fault in ACCOUNT_FAULTS],
        (error(401, "Incorrect API key provided: sk-a-secret-key"), "key refused"),
        (error(429, code="insufficient_quota"), "no quota"),
        (error(404, code="model_not_found"), "not found"),
        (error(429, retry_after=0), "rate limited"),
        (error(429, retry_after=86_400), "rate limited"),
        (error(503, retry_after=0.01), "server error"),
    ],
)
def test_a_judge_that_cannot_work_pauses_says_why_and_all_its_work_waits(server, fault, why):
    server.respond = fault
    judge = server.judge(api_key="sk-a-secret-key", limits={"concurrency": 2})

    outcomes = CoherenceEvaluator(judge).evaluate_many(records(300))

    assert why in judge.paused
    assert all(outcome.waiting for outcome in outcomes)
    assert sum("text 299" in request.prompt for request in server.requests) == 0
    assert "secret" not in repr(outcomes)


@pytest.mark.parametrize("fault", [ACCOUNT_FAULTS[0], error(500, retry_after=0.001)])
def test_a_lone_record_waits_however_long_the_judge_is_broken(server, fault, let_the_cool_down_pass):
    evaluator = CoherenceEvaluator(server.judge())
    evaluator.evaluate(output="It worked once.")
    server.respond = fault

    for _ in range(5):
        assert evaluator.evaluate_many(records(1))[0].waiting
        let_the_cool_down_pass()
    server.respond = None

    assert evaluator.evaluate(records(1)[0]).score == 1


def test_a_record_that_met_the_end_of_an_outage_is_not_blamed(server):
    server.script(error(403))

    assert CoherenceEvaluator(server.judge()).evaluate(output="text").score == 1


def test_a_mended_judge_resumes_whichever_record_goes_first(server, let_the_cool_down_pass):
    server.respond = error(401)
    evaluator = CoherenceEvaluator(server.judge())
    evaluator.evaluate_many(records(1))
    server.respond = refusing(error(403))
    let_the_cool_down_pass()

    outcomes = evaluator.evaluate_many(records(8, "BAD") + records(2))

    assert [type(each) for each in outcomes] == [Failed] * 8 + [Scored] * 2
    assert not any(each.retryable for each in outcomes[:8])


def test_a_judge_that_was_unreachable_resumes(let_the_cool_down_pass):
    with JudgeServer() as first:
        judge = first.judge(timeout="100ms")
    evaluator = CoherenceEvaluator(judge)
    assert evaluator.evaluate_many(records(1))[0].waiting
    let_the_cool_down_pass()

    with JudgeServer(port=first.port) as second, call_deadline(60):
        assert [type(each) for each in evaluator.evaluate_many(records(5))] == [Scored] * 5
        assert (second.calls, judge.paused) == (5, None)


@pytest.mark.parametrize("status", [400, 402, 503])
def test_an_error_that_echoes_the_prompt_does_not_repeat_it(server, status):
    def echo(request):
        text = request.body["messages"][-1]["content"]
        return error(status, f"Cannot serve {text[text.find('my card') :]!r}", retry_after=0.001)

    server.respond = lambda request: echo(request) if "my card" in request.prompt else None
    judge = server.judge()

    [failed] = CoherenceEvaluator(judge).evaluate_many([{"output": "Hello,\nmy card is 4111 1111 1111 1111"}])

    assert f"HTTP {status}: Cannot serve" in failed.error
    assert "4111" not in f"{failed.error} {judge.paused}"
