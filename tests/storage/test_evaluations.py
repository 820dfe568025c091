from pathlib import Path
from uuid import uuid4

import pandas as pd
import pyarrow.parquet as pq
import pytest

from spanjudge.errors import SpanjudgeError, UsageError
from spanjudge.storage.frames.evaluations import (
    DocumentEvaluations,
    Evaluations,
    SessionEvaluations,
    SpanEvaluations,
    TraceEvaluations,
)

PHOENIX = Path(__file__).parents[1] / "fixtures" / "phoenix"

AWKWARD = {
    "mixed metadata": {"span_id": ["a", "b", "c"], "score": [1, 0, 1], "metadata": [{}, {"k": 1}, {"k": [1]}]},
    "no scores": {"span_id": ["a", "b"], "score": [None, None], "label": ["x", "y"]},
    "no rows": {},
    "ids like numbers": {"span_id": ["0000000000000123", "12345678901234e5"], "score": [True, False]},
    "a NUL": {"span_id": ["a"], "explanation": ["a\0b"]},
}


@pytest.mark.parametrize("columns", AWKWARD.values(), ids=AWKWARD)
def test_load_equals_save_in_one_fixed_schema(columns, tmp_path):
    saved = SpanEvaluations(eval_name="tone", dataframe=pd.DataFrame(columns))
    id = saved.save(directory=tmp_path / "new")
    loaded = SpanEvaluations.load(id=str(id), directory=tmp_path / "new")

    pd.testing.assert_frame_equal(loaded.dataframe, saved.dataframe)
    assert (loaded.id, loaded.eval_name) == (id, "tone")
    for name, values in columns.items():
        assert [row[name] for row in loaded.annotation_rows()] == values
    (file,) = (tmp_path / "new").iterdir()
    assert [str(type) for type in pq.read_schema(file).types] == ["double", "string", "string", "string", "string"]


@pytest.mark.parametrize("names", [["span_id", "position"], ["context.span_id", "document_position"]])
@pytest.mark.parametrize("indexed", [0, 1, 2])
def test_ids_may_be_columns_or_the_index_under_either_name(names, indexed):
    frame = pd.DataFrame([["00000000000000AB", 1, 0.5, "dropped"]], columns=[*names, "score", "other"])
    frame = frame.set_index(names[:indexed]) if indexed else frame

    assert DocumentEvaluations("relevance", frame).annotation_rows() == [
        {"name": "relevance", "scope": "document", "span_id": "00000000000000ab", "position": 1, "score": 0.5}
        | dict.fromkeys(["trace_id", "session_id", "label", "explanation", "metadata"])
    ]


def test_the_last_result_for_an_id_counts_and_an_empty_row_is_no_result():
    frame = pd.DataFrame({"session_id": ["s", "s", "t"], "score": [0, 1, None]})
    rows = SessionEvaluations("resolved", frame).annotation_rows()
    assert [(row["session_id"], row["score"]) for row in rows] == [("s", 1)]


def test_files_that_phoenix_wrote_load():
    spans = SpanEvaluations.load("b4f58ac4-1d8e-46be-b605-0a69b118ad96", PHOENIX)
    documents = Evaluations.load("be491c0c-3e39-448a-a0f9-fecfad5e5592", PHOENIX)
    traces = Evaluations.load("10682d15-ae23-4707-855a-1c239473e387", PHOENIX)

    assert [row["score"] for row in spans.annotation_rows()] == [0, None, 1]
    assert spans.get_dataframe().loc["00000000000000a3", "eval.hallucination.label"] == "hallucination"
    assert [(row["position"], row["score"]) for row in documents.annotation_rows()] == [(0, 1), (1, 0), (0, 1)]
    assert (type(traces), traces.eval_name, len(traces)) == (TraceEvaluations, "resolved", 2)


@pytest.mark.parametrize(
    ("columns", "message"),
    [
        ({"id": ["a"], "score": [1]}, "named 'span_id'"),
        ({"span_id": ["a"], "grade": [1]}, "no score, label or explanation"),
        ({"span_id": [123], "score": [1]}, "dtype=str"),
        ({"span_id": ["a", None], "score": [1, 1]}, "row 1: span_id .* is missing"),
        ({"span_id": ["a"], "score": ["high"]}, "row 0: score 'high' is not a finite number"),
        ({"span_id": ["a"], "score": [float("inf")]}, "not a finite number"),
    ],
)
def test_a_bad_frame_is_refused_with_the_cause(columns, message):
    with pytest.raises(UsageError, match=message):
        SpanEvaluations("tone", pd.DataFrame(columns))


def test_a_missing_renamed_or_damaged_file_is_named(tmp_path):
    id, other = SpanEvaluations("tone", pd.DataFrame()).save(tmp_path), uuid4()
    with pytest.raises(UsageError, match="not an id"):
        Evaluations.load("../x", tmp_path)
    with pytest.raises(UsageError, match=f"no evaluations-{other}"):
        Evaluations.load(other, tmp_path)
    renamed = (tmp_path / f"evaluations-{id}.parquet").rename(tmp_path / f"evaluations-{other}.parquet")
    with pytest.raises(SpanjudgeError, match="old name"):
        Evaluations.load(other, tmp_path)
    renamed.write_bytes(b"not Parquet")
    with pytest.raises(SpanjudgeError, match="damaged"):
        Evaluations.load(other, tmp_path)


def test_headers_ids_and_labels_are_read_as_people_write_them():
    ids = [" 00000000000000A1 ", "0x00000000000000a2"]
    frame = pd.DataFrame({"Span ID": ids, "Score ": [1, 0], "label": [5, 1]})

    rows = SpanEvaluations("tone", frame).annotation_rows()

    assert [(row["span_id"], row["score"], row["label"]) for row in rows] == [
        ("00000000000000a1", 1, "5"),
        ("00000000000000a2", 0, "1"),
    ]


def test_a_directory_may_start_with_a_tilde(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    id = SpanEvaluations("e", pd.DataFrame({"span_id": ["a"], "score": [1]})).save("~/saved")

    assert len(Evaluations.load(id, "~/saved")) == len(Evaluations.load(id, tmp_path / "saved")) == 1
