import pytest

from spanjudge.scheduler.records import ALL_FIELDS, MAX_SPAN_SOURCES
from spanjudge.scheduler.targets import load
from spanjudge.storage.annotations import Annotation
from spanjudge.storage.filters import Filter
from tests.otlp import span

CALL = "llm.output_messages.0.message.tool_calls.0.tool_call.function"


def records(project, scope, unit, keys, fields=ALL_FIELDS):
    units = load(project.store.reader, keys, unit=unit, scope=scope, where=Filter(), fields=fields)
    return [target.record for each in units for target in each.targets]


@pytest.fixture
def chat(project):
    for turn in (1, 2):

        def at(second, **options):
            return span(trace_id=turn, start_ns=(1_700_000_000 + 100 * turn + second) * 10**9, **options)  # noqa: B023

        usage = {"llm.model_name": "small", "llm.token_count.prompt": 10}
        project.send(
            at(1, kind="RETRIEVER", parent_id=1, input=f"search {turn}", documents=[f"doc {turn}", "shared doc"]),
            at(
                2,
                parent_id=1,
                input=f"prompt {turn}",
                attributes=usage | {f"{CALL}.name": "look", f"{CALL}.arguments": "{}"},
            ),
            at(3, kind="TOOL", name="look", parent_id=1, output=f"result {turn}"),
            at(
                0,
                kind="AGENT",
                span_id=1,
                input=f"question {turn}",
                output=f"answer {turn}",
                session_id="s",
                attributes={"tier": "gold"},
            ),
        )
    return project


def test_a_trace_record_has_the_roots_text_and_what_its_spans_gathered(chat):
    (record,) = records(chat, "trace", "trace", [f"{1:032x}"])

    assert record.keys() == ALL_FIELDS
    assert (record["input"], record["query"], record["output"]) == ("question 1", "question 1", "answer 1")
    assert record["reference"] == ["doc 1", "shared doc", "result 1"]
    assert [call["name"] for call in record["tool_calls"]] == ["look"]
    assert (record["model"], record["prompt_tokens"], record["attributes"]["tier"]) == ("small", 10, "gold")
    assert [each["kind"] for each in record["spans"]] == ["AGENT", "RETRIEVER", "LLM", "TOOL"]
    assert record["start_time"] == "2023-11-14T22:15:00.000000Z"


def test_a_session_record_has_the_conversation_and_its_traces(chat):
    (record,) = records(chat, "session", "session", ["s"])

    assert [turn["content"] for turn in record["conversation"]] == ["question 1", "answer 1", "question 2", "answer 2"]
    assert (record["input"], record["prompt_tokens"], record["span_count"]) == ("question 2", 20, 8)
    assert record["reference"] == ["doc 1", "shared doc", "result 1", "doc 2", "result 2"]
    assert [trace["reference"][0] for trace in record["traces"]] == ["doc 1", "doc 2"]


@pytest.mark.parametrize("scope", ["span", "document", "trace", "session"])
def test_a_field_is_the_same_whichever_others_are_loaded(chat, scope):
    unit, keys = {
        "session": ("session", ["s"]),
        "document": ("span", [chat.sql("SELECT min(seq) FROM spans")[0][0]]),
    }.get(scope, ("trace", [f"{1:032x}"]))
    whole = records(chat, scope, unit, keys)

    for field in ALL_FIELDS:
        alone = [record[field] for record in records(chat, scope, unit, keys, {field})]
        assert sorted(alone, key=repr) == sorted((record[field] for record in whole), key=repr), field


def test_a_span_in_a_huge_trace_sees_only_the_latest_sources(project):
    tools = [span(kind="TOOL", trace_id=1, parent_id=1, output=f"result {n}", start_ns=10**18 + n) for n in range(500)]
    project.send(*tools)

    last = records(project, "span", "trace", [f"{1:032x}"], {"reference"})[-1]
    assert last["reference"] == [f"result {n}" for n in range(500 - MAX_SPAN_SOURCES, 500)]


def test_a_filter_on_a_sessions_result_gives_the_records_of_spans_that_do_not_name_the_session(project):
    project.send(
        span(trace_id=1, span_id=1, kind="CHAIN", attributes={"session.id": "chat"}),
        span(trace_id=1, span_id=2, parent_id=1, output="No."),
    )
    project.store.annotate([Annotation(name="thumbs", scope="session", session_id="chat", annotator="human", score=0)])

    found = project.store.records("span", "kind = 'LLM' AND annotations['thumbs'].score = 0", fields=["output"])

    assert found == [{"output": "No."}]
