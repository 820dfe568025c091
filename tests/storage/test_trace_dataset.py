import pandas as pd
import pytest

from spanjudge.errors import UsageError
from spanjudge.storage.frames.evaluations import (
    DocumentEvaluations,
    SessionEvaluations,
    SpanEvaluations,
    TraceEvaluations,
)
from spanjudge.storage.frames.trace_dataset import TraceDataset

A, B, C = "0000000000000123", "12345678901234e5", "00000000000000cc"


def spans(**more):
    return pd.DataFrame({"trace_id": ["t1", "t1", "t2"], "span_id": [A, B, C], "session_id": ["s", "s", None]} | more)


def column(dataset, name):
    return [None if pd.isna(value) else value for value in dataset.get_spans_dataframe()[f"eval.{name}"]]


def test_unknown_and_repeated_ids_add_no_rows():
    dataset = TraceDataset(pd.concat([spans(), spans()]))
    dataset.append_evaluations(SpanEvaluations("tone", pd.DataFrame({"span_id": [A, "x", A], "score": [0, 0, 1]})))

    assert column(dataset, "tone.score") == [1, None, None]
    assert column(dataset, "tone.label") == column(dataset, "tone.explanation") == [None] * 3


def test_wider_results_apply_to_each_span_and_documents_are_averaged():
    dataset = TraceDataset(
        spans(),
        [
            TraceEvaluations("done", pd.DataFrame({"trace_id": ["t1"], "label": ["yes"]})),
            SessionEvaluations("happy", pd.DataFrame({"session_id": ["s"], "score": [0.5]})),
            DocumentEvaluations("fit", pd.DataFrame({"span_id": C, "position": [0, 1, 2], "score": [1, 1, None]})),
            DocumentEvaluations("fit", pd.DataFrame({"span_id": [C], "position": [1], "score": [0]})),
        ],
    )

    assert column(dataset, "done.label") == ["yes", "yes", None]
    assert column(dataset, "happy.score") == [0.5, 0.5, None]
    assert column(dataset, "fit.score") == [None, None, 0.5]


def test_a_later_result_replaces_the_whole_earlier_one_for_the_spans_it_covers():
    dataset = TraceDataset(spans(**{"eval.tone.score": [0.1, 0.2, 0.3], "eval.tone.label": ["old"] * 3}))
    dataset.append_evaluations(SpanEvaluations("tone", pd.DataFrame({"span_id": [A, B], "score": [0.5, 0.5]})))
    dataset.append_evaluations(SpanEvaluations("tone", pd.DataFrame({"span_id": [B], "score": [1]})))

    assert column(dataset, "tone.score") == [0.5, 1, 0.3]
    assert column(dataset, "tone.label") == [None, None, "old"]
    assert list(dataset.get_spans_dataframe(include_evaluations=False)) == list(spans())


def test_a_phoenix_frame_joins(tmp_path):
    frame = spans().rename(columns={"span_id": "context.span_id"}).set_index("context.span_id", drop=False)
    dataset = TraceDataset(frame, [SpanEvaluations("tone", pd.DataFrame({"span_id": [B], "score": [1]}))])
    loaded = TraceDataset.load(dataset.save(tmp_path), tmp_path)
    assert loaded.get_spans_dataframe().loc[B, "eval.tone.score"] == 1


@pytest.mark.parametrize("rows", [3, 0])
def test_load_equals_save(rows, tmp_path):
    frame = spans(
        name=["a\0b", None, "東京"],
        start_time=pd.to_datetime([0, 1, None], utc=True),
        attributes=[{}, {"k": 2**64 + 1}, {"k\0": [1]}],
        documents=[None, [], [{"content": "x"}]],
    )
    saved = TraceDataset(frame[:rows], [SpanEvaluations("tone", pd.DataFrame({"span_id": [B], "score": [1]}))])
    loaded = TraceDataset.load(saved.save(tmp_path), tmp_path)
    pd.testing.assert_frame_equal(loaded.get_spans_dataframe(), saved.get_spans_dataframe())


def test_what_cannot_be_joined_is_refused():
    with pytest.raises(UsageError, match="no 'span_id'"):
        TraceDataset(pd.DataFrame({"id": [A]}))
    with pytest.raises(UsageError, match="no 'trace_id' column"):
        TraceDataset(pd.DataFrame({"span_id": [A]}), [TraceEvaluations("done", pd.DataFrame())])
