import base64
import json
import random

import pytest
from pydantic import BaseModel

from spanjudge import DocumentRelevanceEvaluator, EvaluationError, Failed, Scored
from spanjudge.evaluators.runner import run_sync
from tests.judge_server import Reply, completion, error, long_verdict, verdict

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
        ('So:\n{"label":"irrelevant","explanation":"it says </think>"}', "it says </think>"),
        ('<thought>maybe {"label":"relevant"}</thought>\nirrelevant', None),
        ('<Reasoning>Label: relevant</Reasoning><think>{"label":"relevant"}</think>irrelevant', None),
        ('{"label":"irrelevant"}<reflection>or {"label":"relevant"}</reflection>', None),
        ('[THINK]{"label":"relevant"}[/THINK]irrelevant', None),
        ('<|channel|>analysis<|message|>{"label":"relevant"}<|end|><|channel|>final<|message|>irrelevant', None),
        (completion([{"type": "reasoning", "text": '{"label":"relevant"}'}, {"text": "irrelevant"}]), None),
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
        '<reasoning>so far {"label":"relevant"}</reasoning>',
        'Well. <thinking>so far {"label":"relevant"}',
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
        (verdict("relevant", finish_reason="content_filter: PROHIBITED_CONTENT"), "content filter"),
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


ENGLISH, CHINESE = (
    "Approved refunds are usually issued within thirty business days. ",
    "退款将在三十天内原路退回您的账户，",
)


@pytest.mark.parametrize(
    ("text", "prompt_tokens", "kind"),
    [
        (ENGLISH * 430, 2_050, Failed),
        (ENGLISH * 430, 4_096, Failed),
        (CHINESE * 2_800, 4_096, Failed),
        (CHINESE * 2_800, 9_000, Failed),
        (ENGLISH * 430, 4_400, Scored),
        (ENGLISH * 380, 4_096, Scored),
        (CHINESE * 2_800, 25_000, Scored),
        (("-" * 79 + " " * 40 + "\n") * 500, 1_500, Scored),
    ],
    ids=lambda value: value[:8] if isinstance(value, str) else None,
)
def test_a_prompt_that_the_server_cut_silently_is_no_score(server, text, prompt_tokens, kind):
    record = {"query": "q", "document": text}

    assert isinstance(outcome(server, verdict("relevant", prompt_tokens=prompt_tokens), record), kind)


def test_files_in_base64_are_left_out_of_the_prompt(server):
    file, gene = random.Random(1).randbytes(60_000), "ACGT" * 2_000
    flat, wrapped = base64.b64encode(file).decode(), base64.encodebytes(file).decode()
    arguments = json.dumps({"a": f"data:image/png;base64,{flat}", "b": f"data:application/pdf;base64,{wrapped}"})
    document = {"arguments": arguments.replace("/", "\\/"), "source": {"data": flat}, "gene": gene}

    outcome(server, None, {"query": f"What is in data:image/png;base64,{flat}\nand why?", "document": document})

    prompt = server.requests[0].prompt
    assert "What is in [image/png data left out, 80,022 characters]\nand why?" in prompt
    assert all(part in prompt for part in ("[application/pdf data left out", "[binary data left out", gene))
    assert len(prompt) < len(gene) + 3_000


def bounds(server):
    return [each.body.get("max_tokens") or each.body.get("max_completion_tokens") for each in server.requests]


def test_a_reply_that_the_default_bound_cut_is_asked_again_and_later_ones_get_room(server):
    server.respond = long_verdict("relevant", 5_000)
    evaluator = DocumentRelevanceEvaluator(server.judge())

    first, second = (evaluator.evaluate(RECORD | {"query": query}) for query in "ab")

    assert (first.metadata["completion_tokens"], second.metadata["completion_tokens"]) == (6_024, 5_000)
    assert bounds(server) == [1_024, 65_536, 10_000]


@pytest.mark.parametrize(
    ("refusal", "most", "needed", "kind"),
    [
        (error(400, "`max_tokens` must be less than or equal to `8192`"), 8_192, 5_000, Scored),
        (error(400, "Bad request"), 8_192, 5_000, Scored),
        (error(400, "The maximum context length is 2048, and you requested 1024 for the reply."), 600, 50, Scored),
        (error(400, "`max_tokens` must be less than or equal to `1500`"), 1_500, 5_000, Failed),
        (None, 10**6, 10**6, Failed),
    ],
)
def test_the_bound_stays_within_what_the_model_allows(server, refusal, most, needed, kind):
    result = outcome(server, lambda r: refusal if r.body["max_tokens"] > most else long_verdict("relevant", needed)(r))

    assert isinstance(result, kind)
    assert kind is Scored or (result.error.startswith("truncated"), result.retryable) == (True, False)


def test_the_bound_leaves_room_for_a_thinking_budget_and_can_be_turned_off(server):
    outcome(server, None, params={"thinking": {"type": "enabled", "budget_tokens": 2_000}})
    outcome(server, None, params={"max_tokens": None})

    assert bounds(server) == [3_024, None]


def test_a_bound_that_is_refused_without_being_named_goes_by_its_other_name(server):
    result = outcome(server, lambda request: error(400, "Bad request") if "max_tokens" in request.body else None)

    assert isinstance(result, Scored)
    assert (server.requests[-1].mode, server.requests[-1].body["max_completion_tokens"]) == ("json_schema", 1_024)


@pytest.mark.parametrize("message", ["`temperature` is deprecated for this model.", "Temperature must be 1, not seed."])
def test_any_setting_that_a_400_names_is_dropped(server, message):
    def respond(request):
        return error(400, message) if "temperature" in request.body else None

    assert isinstance(outcome(server, respond, temperature=0, params={"seed": 1}), Scored)
    assert server.requests[-1].body["seed"] == 1


def test_an_error_that_quotes_a_prompt_about_a_setting_does_not_cost_other_records_that_setting(server):
    server.respond = lambda request: error(400, "Blocked: the temperature") if "hot" in request.prompt else None
    evaluator = DocumentRelevanceEvaluator(server.judge(temperature=0))

    evaluator.evaluate_many([RECORD | {"query": "hot"}, RECORD], concurrency=1)

    assert server.requests[-1].body["temperature"] == 0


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


def test_only_a_bound_is_added_to_what_the_user_set_and_what_the_model_rejects_is_dropped(server):
    def reasoning_model(request):
        for name in ("temperature", "max_tokens"):
            if name in request.body:
                return error(400, "No.", param=name, code="unsupported_parameter")
        return None

    assert isinstance(outcome(server, reasoning_model), Scored)
    assert server.requests[0].body.keys() == {"model", "messages", "response_format", "max_tokens"}

    evaluator = DocumentRelevanceEvaluator(server.judge(temperature=0, max_tokens=900, params={"seed": 1}))
    evaluator.evaluate(RECORD)
    evaluator.evaluate(RECORD)
    last = server.requests[-1].body
    assert (server.calls, last["max_completion_tokens"], last["seed"], "temperature" in last) == (6, 900, 1, False)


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


@pytest.mark.parametrize(
    ("usage", "usd_per_million"),
    [
        ({"total_tokens": 1_100}, 1_000 * 3 + 100 * 15),
        ({"prompt_tokens_details": {"cached_tokens": 600, "cache_write_tokens": 400}}, 600 * 0.3 + 400 * 3.75),
        (
            {"cache_creation_input_tokens": 2_000, "cache_creation": {"ephemeral_1h_input_tokens": 2_000}},
            3_000 + 12_000,
        ),
    ],
)
def test_thinking_and_cache_writes_are_in_the_cost(server, usage, usd_per_million):
    reply = verdict("relevant", prompt_tokens=1_000, completion_tokens=0)
    reply.body["usage"] |= usage

    cost_usd = outcome(server, reply, provider="anthropic", model="claude-sonnet-4-5").result.metadata["cost_usd"]

    assert cost_usd == pytest.approx(usd_per_million / 1e6)


def test_a_schema_that_stops_working_fails_no_record(server):
    evaluator = DocumentRelevanceEvaluator(server.judge())
    evaluator.evaluate(RECORD)
    server.respond = lambda request: verdict("relevant") if request.mode == "text" else error(400, "Bad request")

    assert evaluator.evaluate(RECORD).score == 1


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
