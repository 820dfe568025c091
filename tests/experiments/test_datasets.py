import json
from collections import namedtuple
from dataclasses import make_dataclass
from types import SimpleNamespace

import pandas as pd
import pytest
from pydantic import BaseModel

from spanjudge import (
    Example,
    UsageError,
    add_examples,
    add_traces,
    create_dataset,
    get_dataset,
    read_examples,
    run_experiment,
)
from spanjudge.experiments.benchmark.measure import read_labelled

ROWS = [
    {"id": "007", "input": "Refunds, please?", "expected": "1,234", "topic": "café"},
    {"id": "b", "input": 'Is it "open"?\nToday?', "expected": None, "topic": "hours"},
]
EXAMPLES = [Example(id=r["id"], input=r["input"], expected=r["expected"], metadata={"topic": r["topic"]}) for r in ROWS]
BODY = '007,"Refunds, please?","1,234",café\nb,"Is it ""open""?\nToday?",,hours\n'
CSV = "id,input,expected,topic\n" + BODY
JSONL = "\n".join(map(json.dumps, ROWS))

SAVED = {
    "plain.csv": CSV,
    "excel.CSV": "\ufeffsep=,\r\n" + CSV.replace("\n", "\r\n") + ",,,\r\n",
    "fenced.csv": "Here they are:\n```csv\nid,input,expected,topic\n" + BODY + "```\nAnything else?\n",
    "titled.csv": "Support cases, March\n\n ID , Input,Expected Output,Topic\n\n" + BODY,
    "semicolons.csv": pd.DataFrame(ROWS).to_csv(sep=";", index=False),
    "indexed.tsv": pd.DataFrame(ROWS).to_csv(sep="\t"),
    "decomposed.csv": CSV.replace("é", "e\u0301"),
    "lines.jsonl": "\ufeff" + JSONL + "\n  \n",
    "array.jsonl": json.dumps(ROWS, indent=2),
    "total.csv": CSV + "Total,,,5\n",
    "counted.csv": CSV + ",Grand total:,2,\n,,,\n",
    "fenced.json": f"```json\n{json.dumps(ROWS)}\n```\n",
    "reply.json": json.dumps({"data": ROWS, "next_offset": None}),
    "pages.json": "".join(
        json.dumps({"data": [row], "next_offset": n}) for row, n in zip(ROWS, (1, None), strict=True)
    ),
    "wrapped.json": json.dumps({"name": "faq", "data": {"tests": ROWS}}),
    "pandas.json": pd.DataFrame(ROWS).to_json(),
    "split.json": pd.DataFrame(ROWS).to_json(orient="split"),
}


@pytest.mark.parametrize("name", SAVED)
def test_a_file_reads_the_same_however_it_was_saved(name, tmp_path):
    (tmp_path / name).write_bytes(SAVED[name].encode())
    assert read_examples(tmp_path / name) == EXAMPLES


def test_lists_frames_and_parquet_give_the_same_examples(tmp_path):
    frame = pd.DataFrame(ROWS)
    frame.set_axis([5, 2]).to_parquet(tmp_path / "cases.parquet")
    for source in (ROWS, EXAMPLES, frame, frame.set_index("id"), tmp_path / "cases.parquet"):
        assert read_examples(source) == EXAMPLES


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", b"input,expected\nHi, there,Hello\n", "line 2 has more cells"),
        ("a.csv", b'input,expected\n\n"Hi,Hello\nBye,Bye\n', "line 3: a quote"),
        ("a.csv", b"input,expected\nHi,Hello\n,Total\n", "line 3: the input is missing"),
        ("a.csv", b"id,input\n1,Hi\n1,Bye\n", "line 3: an earlier row also has the id '1'"),
        ("a.csv", b"input,Input\nHi,Bye\n", "more than one column"),
        ("a.csv", b"question,answer\nHi,Hello\n", "no header names.*--input"),
        ("a.csv", "input\ncafé\n".encode("cp1252"), "not UTF-8"),
        ("a.csv", b"", "is empty"),
        ("a.jsonl", b'{"input": "Hi"}\n\n{"input": }\n', "line 3, column 11: not JSON"),
        ("a.jsonl", b'{"input": "Hi"}\n\n{"inptu": "Bye"}\n', "line 3: the input is missing"),
        ("a.jsonl", b"[" * 100_000, "nested too deeply"),
        ("a.json", b'{"data": [{"input": "Hi"}], "next_offset": 1}', "only some .* offset=1"),
        ("a.parquet", b"PAR1", "cannot be read as Parquet"),
        ("a.xlsx", b"PK", "save examples as"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_an_ambiguous_file_is_refused_with_the_row_and_the_cause(name, content, message, tmp_path):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(UsageError, match=message):
        read_examples(tmp_path / name)


@pytest.mark.parametrize(
    ("name", "content", "inputs"),
    [
        ("a.csv", "input,expected\nSum,Summe\nTotal,Gesamt\n", ["Sum", "Total"]),
        ("a.csv", "input,expected\nPrice,2\nTax,1\nTotal,7\n", ["Price", "Tax", "Total"]),
        ("a.csv", "input,weight\nPrice,2\nTax,1\nTotal,3\n", ["Price", "Tax"]),
        ("a.json", '{"input": "Hi", "examples": [{"input": "Ho"}]}', ["Hi"]),
        ("a.json", '{"messages": [{"role": "user"}]}', [{"messages": [{"role": "user"}]}]),
    ],
)
def test_an_example_that_only_looks_like_a_total_or_a_wrapping_is_kept(name, content, inputs, tmp_path):
    (tmp_path / name).write_text(content)
    assert [example.input for example in read_examples(tmp_path / name)] == inputs


def test_other_columns_can_be_named():
    rows = [{"Question": "Hi", "Context": "c", "Answer": "Hello"}]
    (one,) = read_examples(rows, input_keys="question", expected_keys="answer")
    (two,) = read_examples(rows, input_keys=["question", "context"])

    assert (one.input, one.expected, one.metadata) == ("Hi", "Hello", {"Context": "c"})
    assert two.input == {"question": "Hi", "context": "c"}
    with pytest.raises(UsageError, match="no column 'reply'"):
        read_examples(rows, expected_keys="reply")


def test_derived_ids_follow_the_input_and_not_its_place():
    first = read_examples([{"input": {"a": 1, "b": 2}}, "same", "same"])
    second = read_examples(["new", "same", {"input": {"b": 2, "a": 1}}])

    assert (first[0].id, first[1].id) == (second[2].id, second[1].id)
    assert first[1].id != first[2].id


def test_versions_never_change(tmp_path):
    assert create_dataset("faq", ROWS, store=tmp_path).version == create_dataset("faq", ROWS, store=tmp_path).version
    added = add_examples("faq", [ROWS[0], ROWS[1] | {"expected": "Yes"}, {"id": "c", "input": "New"}], store=tmp_path)
    create_dataset("faq", ["Only this"], store=tmp_path)

    assert (added.version, added.added, added.changed, added.unchanged) == (2, 1, 1, 1)
    assert list(get_dataset("faq", 1, store=tmp_path)) == EXAMPLES
    assert list(get_dataset("faq", 2, store=tmp_path).to_dataframe()["id"]) == ["007", "b", "c"]
    assert [example.input for example in get_dataset("faq", store=tmp_path)] == ["Only this"]
    with pytest.raises(UsageError, match="no version 4"):
        get_dataset("faq", 4, store=tmp_path)
    with pytest.raises(UsageError, match=r"no dataset 'fag'.*faq"):
        get_dataset("fag", store=tmp_path)


def test_awkward_values_are_stored_exactly(tmp_path):
    inputs = ["a\0b", "whole 🙂", {"z": 2**64 + 1, "a": {}}, 0, False]
    create_dataset("odd", [{"input": each} for each in inputs], store=tmp_path)
    assert repr([example.input for example in get_dataset("odd", store=tmp_path)]) == repr(inputs)


class Model(BaseModel):
    id: str
    input: str
    expected: str | None
    topic: str


@pytest.mark.parametrize(
    "kind", [Model, SimpleNamespace, make_dataclass("Case", list(ROWS[0])), namedtuple("Case", list(ROWS[0]))]
)
def test_examples_can_be_objects(kind):
    assert read_examples([kind(**row) for row in ROWS]) == EXAMPLES


def test_the_nan_that_pandas_leaves_for_an_empty_cell_is_missing():
    rows = [ROWS[0] | {"trace_id": float("nan")}, ROWS[1] | {"expected": float("nan")}]
    assert read_examples(rows) == EXAMPLES


def test_an_example_reads_like_a_dict():
    assert [EXAMPLES[0].get(key, "none") for key in ("id", "topic", "other")] == ["007", "café", "none"]


def test_a_file_read_without_options_for_its_columns_is_not_told_of_any(tmp_path):
    (path := tmp_path / "labelled.csv").write_text("question,answer\nHi,Hello\n")
    with pytest.raises(UsageError, match=r"no header names.*Rename a column$"):
        read_labelled(path)


def test_half_an_emoji_is_mended_when_it_is_stored(project):
    project.write("a.jsonl", '{"input": "hi \\ud83d"}')
    project.cli("dataset", "add", "d", "a.jsonl")
    quoting = {"quote": lambda output: {"score": 1, "explanation": output["said"]}}
    experiment = run_experiment(get_dataset("d"), lambda: {"said": "b\ud83d"}, quoting, print_summary=False)

    assert project.cli("dataset", "show", "d", "--json").json[0]["input"] == "hi \ufffd"
    (run,) = project.cli("experiment", "show", experiment.id, "--json").json
    assert (run["output"], run["eval.quote.explanation"]) == ({"said": "b\ufffd"}, "b\ufffd")
    assert list(experiment.to_dataframe()["eval.quote.explanation"]) == ["b\ufffd"]


def test_a_new_description_is_kept_without_a_new_version(project):
    create_dataset("d", ["a"], description="old")
    create_dataset("d", ["a"], description="new")

    for dataset in (create_dataset("d", ["a"]), get_dataset("d")):
        assert (dataset.version, dataset.description) == (1, "new")


def test_an_experiments_trace_is_added_only_when_it_is_picked_or_its_project_named(project):
    (run,) = run_experiment(["a"], lambda input: "b", print_summary=False).runs.values()

    assert add_traces("all", "true").added == 0
    assert add_traces("named", "project = 'spanjudge-experiments'").added == 1
    assert project.store.workspace.datasets.add_trace_ids("picked", [run.trace_id]).added == 1
