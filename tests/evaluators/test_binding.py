import json
import random
from dataclasses import dataclass

import numpy as np
import pandas as pd
import pytest
from pydantic import BaseModel

from spanjudge import (
    ContainsKeyword,
    NotApplicable,
    Skipped,
    UsageError,
    bind_evaluator,
    create_document_relevance_evaluator,
    create_evaluator,
    create_hallucination_evaluator,
)

LAST_USER_MESSAGE = "$.conversation.messages[?(@.role=='user')].content[-1]"
TURNS = [("user", "hello"), ("assistant", "hi"), ("user", "bye now")]
RECORD = {
    "answer": "yes",
    "user question": "why?",
    "conversation": {"messages": [{"role": role, "content": content} for role, content in TURNS]},
    "sources": {"none": [], "one": ["a"], "two": ["a", "b"]},
    "docs": [{"id": 1, "score": 0.9, "tags": ["x", "y"]}, {"id": 2, "score": 0.2, "tags": ["z"]}],
    "body": json.dumps({"items": [{"sku": "k1"}], "inner": json.dumps({"ok": False})}),
    "nothing": None,
    "attributes": {
        "llm.model_name": "m",
        "llm.input_messages.0.message.role": "system",
        "llm.input_messages.0.message.content": "be brief",
        "llm.input_messages.1.message.role": "user",
        "llm.input_messages.1.message.content": "hello",
        "input.value": '{"q": "refund"}',
    },
}


@create_evaluator
def takes(value):
    return True


def read(path, record=RECORD):
    return bind_evaluator(takes, {"value": path}).bind(record)["value"]


@pytest.mark.parametrize(
    ("path", "value"),
    [
        ("answer", "yes"),
        ("user question", "why?"),
        ("$.answer", "yes"),
        ("$", RECORD),
        ("conversation.messages.1.content", "hi"),
        ("conversation.messages[-1].content", "bye now"),
        (LAST_USER_MESSAGE, "bye now"),
        ("$.conversation.messages[?(@.role=='user')][0].content", "hello"),
        ("$.conversation.messages[?(@.role=='user')].content", ["hello", "bye now"]),
        ("$.conversation.messages[?(@.role!='user')].content", ["hi"]),
        ("$.conversation.messages[*].content[-1]", "bye now"),
        ("$.conversation.messages[-2:].role", ["assistant", "user"]),
        ("$.conversation.messages[?(@.role=='user')][-1:].content", ["bye now"]),
        ("$.conversation.messages[?(@.role=='user')].content[-2:]", ["hello", "bye now"]),
        ("$.conversation.messages[*].content[:2]", ["hello", "hi"]),
        ("$.docs[?(@.id > 0)].tags[:1]", ["x", "z"]),
        ("$.sources.none[*]", []),
        ("$.sources.one[*]", ["a"]),
        ("$.sources.two[*]", ["a", "b"]),
        ("$.sources.two", ["a", "b"]),
        ("$.docs[*].tags[*]", ["x", "y", "z"]),
        ("$.docs[*].tags[0]", ["x", "z"]),
        ("$.docs[*].tags", [["x", "y"], ["z"]]),
        ("$.docs[?(@.score > 0.5 && @.tags)].id", [1]),
        ("$.docs[?(@.id == 2 || @.absent)].id", [2]),
        ("$.sources.two[?(@ =~ '^b')]", ["b"]),
        ("$..score", [0.9, 0.2]),
        ("$.docs.`len`", 2),
        ("body.items[0].sku", "k1"),
        ("$.body.inner.ok", False),
        ("attributes.llm.model_name", "m"),
        ("$.attributes['llm.model_name']", "m"),
        ("$.attributes.llm.input_messages[0].message.content", "be brief"),
        ("$.attributes.llm.input_messages[-1].message", {"content": "hello", "role": "user"}),
        ("$.attributes.llm.input_messages[?(@.message.role=='user')].message.content[-1]", "hello"),
        ("attributes.input.value.q", "refund"),
        (lambda record: "+".join(record["sources"]["two"]), "a+b"),
    ],
)
def test_a_path_reads_a_value_or_a_list_by_its_form(path, value):
    assert read(path) == value


@pytest.mark.parametrize(
    "path",
    ["anwser", "nothing", "$.answer[0]", "answer.upper", "$.typo[*]", "$.docs[*].typo", "$.docs[?(@.id==9)].id[-1]"],
)
def test_a_missing_input_is_named_with_its_path(path):
    with pytest.raises(NotApplicable) as skipped:
        read(path)
    assert str(skipped.value) == f"missing input 'value': nothing at {path}"


def test_the_last_message_is_whole_even_when_its_content_is_a_list_of_parts():
    messages = [{"role": "user", "content": ["a", "b"]}, {"role": "user", "content": ["c", "d"]}]

    assert read(LAST_USER_MESSAGE, {"conversation": {"messages": messages}}) == ["c", "d"]


@pytest.mark.parametrize("seed", range(3))
def test_the_nested_view_of_flat_keys_loses_nothing_whatever_their_order(seed):
    flat = [("p.a", 1), ("p.a.b", 2), ("p.m.0.x", 3), ("p.m.2.x", 4), ("p.m.10.x", 5), ("p.m.name", 6)]
    random.Random(seed).shuffle(flat)
    record = {"attributes": dict(flat)}

    assert [read(f"attributes.{key}", record) for key, _ in flat] == [value for _, value in flat]
    assert read("$.attributes.p.m[*].x", record) == [3, 4, 5]
    assert read("$.attributes.p.m[-1].x", record) == 5
    nested = {"a": 1, "a.b": 2, "m": {"0": {"x": 3}, "2": {"x": 4}, "10": {"x": 5}, "name": 6}}
    assert json.dumps(read("attributes.p", record)) == json.dumps(nested)


def test_records_can_be_objects_but_private_attributes_stay_out_of_reach():
    class Turn(BaseModel):
        role: str

    @dataclass
    class Chat:
        turns: list

    chat = Chat([Turn(role="user"), Turn(role="tool")])

    assert read("$.turns[?(@.role=='tool')].role", chat) == ["tool"]
    assert read("name", pd.DataFrame({"name": ["a column"]}).iloc[0]) == "a column"
    with pytest.raises(NotApplicable):
        read("__class__.__name__", chat)


def test_binding_makes_a_new_evaluator_and_one_mapping_can_serve_several(server):
    plain = create_hallucination_evaluator(model=server.judge())
    mapping = {
        "input": "ask.text",
        "query": "ask.text",
        "reference": "$.notes[*]",
        "document": "notes",
        "output": "said",
    }
    record = {"ask": {"text": "Open when?"}, "notes": ["Nine to five."], "said": "At nine."}

    assert bind_evaluator(plain, mapping).evaluate(record).label == "factual"
    assert bind_evaluator(create_document_relevance_evaluator(server.judge()), mapping).evaluate(record).score == 1
    assert all(text in server.requests[0].prompt for text in ("Open when?", "Nine to five.", "At nine."))
    with pytest.raises(NotApplicable, match="'input'"):
        plain.evaluate(record)
    with pytest.raises(NotApplicable, match="an empty list at"):
        bind_evaluator(plain, mapping).evaluate(record | {"notes": []})
    assert server.calls == 2


def test_fields_name_what_binding_may_read():
    @create_evaluator
    def check(output, expected=None):
        return True

    @create_evaluator
    def everything(**record):
        return ",".join(record)

    assert check.fields == {"output", "expected"}
    assert bind_evaluator(check, {"output": LAST_USER_MESSAGE, "expected": "a.b"}).fields == {"conversation", "a"}
    assert bind_evaluator(check, {"output": "$..text"}).fields is None
    assert bind_evaluator(check, {"output": len}).fields is None
    assert everything.fields is None
    assert bind_evaluator(everything, {"b": "a"}).evaluate(a=1).label == "a,b"


@pytest.mark.parametrize(
    ("mapping", "message"),
    [
        ({"value": "$.a[?("}, "not a valid JSONPath"),
        ({"value": "$.a[?(@.b =~ '(')]"}, "regular expression"),
        ({"value": "$.réponse"}, "in brackets and quotes"),
        ({"input_mapping": {"value": "a"}}, "mapping itself"),
        ({"value": 3}, "maps to a field"),
        ({"valu": "a"}, "did you mean 'value'"),
    ],
)
def test_a_bad_mapping_is_refused_when_it_is_bound(mapping, message):
    with pytest.raises(UsageError, match=message):
        bind_evaluator(takes, mapping)


@pytest.mark.parametrize("gap", [float("nan"), np.float32("nan"), pd.NA, pd.NaT])
def test_a_gap_in_a_table_is_a_missing_input(gap):
    optional = create_evaluator(lambda output, expected="absent": expected)

    with pytest.raises(NotApplicable, match="missing input 'output'"):
        ContainsKeyword("N").evaluate(output=gap)
    assert optional.evaluate(output="a", expected=gap).label == "absent"


def test_an_empty_array_is_an_empty_list_to_a_judge(server):
    with pytest.raises(NotApplicable, match="an empty list"):
        create_hallucination_evaluator(server.judge()).evaluate(input="a", reference=np.array([]), output="b")


def test_a_frame_is_many_records_and_a_mapping_is_one():
    check, frame = ContainsKeyword("refund"), pd.DataFrame({"output": ["a refund", "no", None]})

    found, absent, missing = check.evaluate_many(frame)

    assert (found.result.score, absent.result.score, type(missing)) == (1, 0, Skipped)
    with pytest.raises(UsageError, match="evaluate_many"):
        check.evaluate(frame)
    with pytest.raises(UsageError, match="one record"):
        check.evaluate_many({"output": "a refund"})


def test_kwargs_get_the_whole_record_whatever_holds_it():
    class Model(BaseModel):
        output: str

    @dataclass
    class Data:
        output: str

    frame = pd.DataFrame({"output": ["a"]})
    everything = create_evaluator(lambda **record: record["output"])

    for record in (Model(output="a"), Data("a"), frame.iloc[0], next(frame.itertuples())):
        assert everything.evaluate(record).label == "a"


def test_calling_a_built_in_evaluates_the_record(server):
    assert ContainsKeyword("output")({"output": "no"}).score == 0
    assert bind_evaluator(ContainsKeyword("a"), {"output": "said"})({"said": "no"}).score == 0
    assert create_hallucination_evaluator(server.judge())(input="a", reference="b", output="c").label == "factual"
