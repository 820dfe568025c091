import json

import pytest
from pydantic import BaseModel

from spanjudge import DocumentRelevanceEvaluator, EvaluationError, Failed, Scored
from spanjudge.evaluators.runner import run_sync
from tests.judge_server import Reply, completion, error, verdict

RECORD = {"query": "q", "document": "d"}
QUESTION = [{"role": "user", "content": "Is it fine?"}]


def outcome(server, reply, record=RECORD, **options):
    server.respond = reply
    return DocumentRelevanceEvaluator(server.judge(**options)).evaluate_many([record])[0]


@pytest.mark.parametrize(
    ("reply", "explanation"),
    [
        ("Irrelevant.", None),
        ("Off topic.\n**Label:** irrelevant", "Off topic."),
        ('{"explanation":"a relevant one would…","label":"irrelevant"}', "a relevant one would…"),
        ('<think>maybe {"label":"relevant"}</think>{"label":"irrelevant"}', None),
        ('maybe {"label":"relevant"}</think>{"label":"irrelevant"}', None),
        ('{"label":"irrelevant","explanation":"it says </think>"}', "it says </think>"),
        ('{"label":"irrelevant","explanation":"saw [1, ] here"}', "saw [1, ] here"),
        ('{"label":"irrelevant","explanation":"saw [1, ] here",}', "saw [1, ] here"),
        ('Here you are:\n```json\n{"label": "IRRELEVANT"}\n```', None),
        ('{"label":"irrelevant","explanation":"two\nlines"}', "two\nlines"),
        (r'{"label":"irrelevant","explanation":"\d and \\d"}', r"\d and \d"),
        (r'{"label":"irrelevant","explanation":"a\ud83d\u0000"}', "a\ufffd\x00"),
        *[(verdict("irrelevant", finish_reason=reason), "Because.") for reason in ("eos", "end_turn", None)],
    ],
)
def test_a_verdict_is_read_however_it_is_wrapped(server, reply, explanation):
    result = outcome(server, reply).result

    assert (result.score, result.label, result.explanation, server.calls) == (0, "irrelevant", explanation, 1)


@pytest.mark.parametrize(
    "reply",
    [
        "not relevant",
        "Score: 5",
        '{"label":"relevant"} or rather {"label":"irrelevant"}',
        '{"label":"quite relevant"}',
        '{"explanation":"relevant"}',
        '<think>so far {"label":"relevant"}',
        "[" * 5_000,
    ],
    ids=lambda reply: reply[:20],
)
def test_an_unclear_reply_is_an_error_that_keeps_the_reply_and_its_cost(server, reply):
    failed = outcome(server, reply, price={"input": 1e6, "output": 0})

    assert failed.error.startswith("invalid reply")
    assert (failed.retryable, failed.metadata["reply"], failed.metadata["cost_usd"]) == (
        False,
        reply,
        100 * server.calls,
    )


@pytest.mark.parametrize(
    ("reply", "begins"),
    [
        (completion("", finish_reason="length"), "truncated: the reply hit the token limit: raise max_tokens from 64"),
        (completion('{"label":"rel', finish_reason="length"), "truncated"),
        (error(400, "Blocked.", code="content_filter"), "content filter: HTTP 400"),
        (completion(None, finish_reason="content_filter"), "content filter: the provider withheld"),
        (completion(None, refusal="I will not."), "refusal: the model declined: I will not."),
        (error(400, "Too much.", code="context_length_exceeded"), "prompt too long"),
        (error(500, "Too much.", type="exceed_context_size_error"), "prompt too long"),
        (Reply(b"<html>Too large</html>", 413), "prompt too long"),
    ],
)
def test_refusals_filters_truncation_and_overflow_are_distinct_and_not_retried(server, reply, begins):
    failed = outcome(server, reply, max_tokens=64)

    assert failed.error.startswith(begins)
    assert (failed.retryable, server.calls) == (False, 1)
    assert failed.metadata["reply"] is not None


@pytest.mark.parametrize(("prompt_tokens", "kind"), [(2_050, Failed), (8_000, Scored)])
def test_a_prompt_that_the_server_cut_silently_is_no_score(server, prompt_tokens, kind):
    record = {"query": "q", "document": "Refunds are issued within thirty days. " * 1_050}

    assert isinstance(outcome(server, verdict("relevant", prompt_tokens=prompt_tokens), record), kind)


@pytest.mark.parametrize(
    ("refusal", "working"),
    [
        (error(400, "response_format is not supported"), "json_object"),
        (Reply([{"error": {"code": 400, "message": "Bad request"}}], 400), "text"),
        (error(500, "json_schema is not supported"), "json_object"),
        ("Score: 5", "text"),
    ],
)
def test_the_judge_steps_down_to_a_mode_that_works_and_remembers_it(server, refusal, working):
    server.respond = lambda request: verdict("relevant") if request.mode == working else refusal
    evaluator = DocumentRelevanceEvaluator(server.judge())

    assert evaluator.evaluate(RECORD).score == 1
    calls = server.calls
    assert evaluator.evaluate(RECORD).score == 1
    assert server.calls == calls + 1
    assert '["relevant", "irrelevant"]' in server.requests[-1].prompt


def test_one_bad_reply_does_not_cost_a_working_judge_its_schema(server):
    server.script(None, "garbled")

    outcomes = DocumentRelevanceEvaluator(server.judge()).evaluate_many([RECORD] * 3, concurrency=1)

    assert [type(each) for each in outcomes] == [Scored, Failed, Scored]
    assert [request.mode for request in server.requests] == ["json_schema"] * 3


def test_only_what_the_user_set_is_sent_and_what_the_model_rejects_is_dropped(server):
    def reasoning_model(request):
        for name in ("temperature", "max_tokens"):
            if name in request.body:
                return error(400, "No.", param=name, code="unsupported_parameter")
        return None

    assert isinstance(outcome(server, reasoning_model), Scored)
    assert server.requests[0].body.keys() == {"model", "messages", "response_format"}

    evaluator = DocumentRelevanceEvaluator(server.judge(temperature=0, max_tokens=900, params={"seed": 1}))
    evaluator.evaluate(RECORD)
    evaluator.evaluate(RECORD)
    last = server.requests[-1].body
    assert (server.calls, last["max_completion_tokens"], last["seed"], "temperature" in last) == (5, 900, 1, False)


def test_a_result_says_what_it_used_and_the_prompt_is_the_one_previewed(server):
    server.respond = verdict("relevant", prompt_tokens=1_000, completion_tokens=100)
    evaluator = DocumentRelevanceEvaluator(server.judge(price={"input": 2, "output": 10}))
    record = {"query": "half an emoji \ud83d", "document": {"text": "d"}}

    metadata = evaluator.evaluate(record).metadata

    assert server.requests[0].body["messages"] == evaluator.prompt(evaluator.bind(record))
    assert "half an emoji \ufffd" in server.requests[0].prompt
    assert metadata.pop("latency_ms") > 0
    assert json.loads(metadata.pop("reply"))["label"] == "relevant"
    assert metadata == {"model": "test-judge", "prompt_tokens": 1_000, "completion_tokens": 100, "cost_usd": 0.003}


def test_a_price_is_stated_or_known_or_else_the_cost_is_unknown(server):
    known, unknown = server.judge("gpt-4o-mini"), server.judge()

    assert (known.priced, unknown.priced, server.judge(provider="ollama").priced) == (True, False, True)
    assert known.estimate(QUESTION)[2] > 0
    assert unknown.estimate(QUESTION)[2] is None
    assert server.calls == 0


def test_any_schema_can_be_asked_for_and_is_validated(server):
    class Ruling(BaseModel):
        passed: bool
        reason: str

    judge, schema = server.judge(), {"type": "object", "properties": {"n": {"type": "integer", "maximum": 5}}}

    assert run_sync(judge.ask(QUESTION, Ruling)).value.passed is True
    assert run_sync(judge.ask(QUESTION, schema)).value == {"n": 1}
    server.respond = '{"n": 6}'
    for form in (Ruling, schema):
        with pytest.raises(EvaluationError, match="invalid reply"):
            run_sync(judge.ask(QUESTION, form))
