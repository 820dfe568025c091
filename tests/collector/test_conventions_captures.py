"""What real instrumentation libraries sent, imported into a store and read back through its views."""

import json
from pathlib import Path

import pytest

from spanjudge.store import Store

CAPTURES = Path(__file__).parents[1] / "fixtures" / "captures"
CASES = sorted(path.parent.name for path in CAPTURES.glob("*/expected.json"))
FRAMEWORKS = ["google-adk", "haystack", "llama-index", "openai-agents", "openlit", "openllmetry-langchain"]
QUESTION, ANSWER = "Where are orders A-1 and B-2?", "Both orders have shipped."


def imported(folder, files):
    store = Store(folder)
    assert not store.workspace.lifecycle.import_files(
        sorted(file for file in files if file.name != "expected.json")
    ).errors
    return store


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    return imported(tmp_path_factory.mktemp("data"), (file for case in CASES for file in (CAPTURES / case).iterdir()))


@pytest.fixture(scope="module")
def spans(store):
    return {(row["trace_id"], row["span_id"]): row for row in store.rows("FROM spans")}


def expected_spans(case):
    return json.loads((CAPTURES / case / "expected.json").read_text(encoding="utf-8"))["spans"]


def listed(value):
    return json.loads(value) if isinstance(value, str) else value or []


def comparable(row):
    return row | {
        "input_roles": [message["role"] for message in listed(row["input_messages"])],
        "tool_calls": [{"name": call["name"], "arguments": call["arguments"]} for call in listed(row["tool_calls"])],
        "documents": [document["content"] for document in listed(row["documents"])],
        "output": row["output"] and row["output"].strip(),
    }


@pytest.mark.parametrize("case", CASES)
def test_every_known_value_is_read(spans, case):
    for expected in expected_spans(case):
        row = comparable(spans[expected["trace_id"], expected["span_id"]])
        assert row["model"] in expected.pop("model", [row["model"]])
        expected.pop("notes", None)
        assert {field: row[field] for field in expected} == expected
        assert row["warning"] is None


@pytest.mark.parametrize("case", CASES)
def test_a_trace_has_the_question_and_answer_of_its_model_calls(store, case):
    traces = {row["trace_id"]: row for row in store.rows("FROM traces")}
    for call in expected_spans(case):
        for field in {"input", "output"} & call.keys() if call["kind"] == "LLM" else ():
            assert traces[call["trace_id"]][field].strip() == call[field]


def test_every_model_call_that_counted_tokens_has_a_cost(spans):
    calls = [row for row in spans.values() if row["kind"] in ("LLM", "EMBEDDING") and row["prompt_tokens"]]
    assert len(calls) > 100
    assert [row["name"] for row in calls if not row["cost_usd"]] == []


@pytest.mark.parametrize("framework", FRAMEWORKS)
def test_a_frameworks_agent_run_has_all_that_a_judge_needs(tmp_path, framework):
    store = imported(tmp_path, (CAPTURES / "frameworks" / framework).iterdir())
    tools = store.rows("FROM spans WHERE tool_name = 'order_status' ORDER BY input")
    (trace,) = store.rows("FROM traces WHERE trace_id = ?", [tools[0]["trace_id"]])
    (call,) = store.rows("FROM spans WHERE kind = 'LLM' AND tool_calls IS NOT NULL")

    assert trace["input"] == "Where are orders A-1 and B-2?"
    assert trace["output"].endswith("Both orders have shipped.")
    assert (trace["prompt_tokens"], trace["completion_tokens"]) == (100, 20)
    assert [made["arguments"] for made in listed(call["tool_calls"])] == [{"order_id": "A-1"}, {"order_id": "B-2"}]
    assert [tool["name"] for tool in listed(call["available_tools"])] == ["order_status"]
    for tool, order in zip(tools, ("A-1", "B-2"), strict=True):
        assert order in tool["input"]
        assert f"{order} is in transit" in tool["output"]


@pytest.mark.parametrize("framework", ["genkit", "haystack", "llama-index", "openlit", "openllmetry-langchain"])
def test_a_frameworks_retrieval_has_its_query_and_documents(tmp_path, framework):
    store = imported(tmp_path, (CAPTURES / "frameworks" / framework).iterdir())
    (row,) = store.rows("FROM spans WHERE documents IS NOT NULL")

    assert (row["kind"], row["input"]) == ("RETRIEVER", "Where are orders A-1 and B-2?")
    assert sorted(comparable(row)["documents"]) == ["Orders can be tracked online.", "Orders ship in two days."]


def test_every_framework_gives_its_question_answer_usage_and_tool_calls(tmp_path):
    names = ["autogen", "crewai", "genkit", "livekit", "livekit-1.3", "mastra", "pipecat", "semantic-kernel"]
    names += ["smolagents"]
    store = imported(tmp_path, (file for name in names for file in (CAPTURES / "frameworks" / name).iterdir()))
    traces = store.rows("FROM traces WHERE span_count > 1")

    assert [
        (t["input"], t["output"], t["prompt_tokens"], t["completion_tokens"], t["cost_usd"] > 0) for t in traces
    ] == [(QUESTION, ANSWER, 100, 20, True)] * len(names)
    assert store.rows("SELECT count(*) AS calls FROM spans WHERE kind = 'LLM'") == [{"calls": 2 * len(names)}]
    calls = [
        [
            (call["arguments"], call["result"].strip('"'), call["error"])
            for call in record["tool_calls"]
            if call["name"] != "final_answer"
        ]
        for record in store.records(scope="trace", where="trace.span_count > 1")
    ]
    assert calls == [[({"order_id": id}, f"{id} is in transit", False) for id in ("A-1", "B-2")]] * len(names)


def test_dspys_printed_model_call_and_an_mcp_servers_tools_are_read(tmp_path):
    store = imported(tmp_path, (CAPTURES / "frameworks" / name / "traces-1.pb" for name in ("dspy", "mcp")))
    (call,) = store.rows("FROM spans WHERE kind = 'LLM'")
    (served,) = store.records(scope="trace", where="kind = 'TOOL'")

    assert call["input"].startswith(f"<question>\n{QUESTION}\n")
    assert (call["output"], call["prompt_tokens"]) == (f"<answer>\n{ANSWER}\n</answer>", 50)
    assert [(made["name"], made["error"]) for made in served["tool_calls"]] == [
        ("order_status", False),
        ("order_status", True),
    ]
