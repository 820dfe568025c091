import pandas as pd

from spanjudge import SpanEvaluations, Store, TraceDataset
from spanjudge.collector.checking import check
from spanjudge.storage.browse.totals import projects
from tests.otlp import log_record, logs_request, request, span


def test_several_folders_read_as_one(tmp_path):
    for number, name in enumerate("ab", 1):
        store = Store(tmp_path / name)
        store.log_evaluations(SpanEvaluations(name, pd.DataFrame({"span_id": [f"{number:016x}"], "score": [number]})))
        store.folder.inbox.put([check(request(span(name, span_id=number)), "spans", "protobuf").entry])
    both = Store([tmp_path / "a", tmp_path / "b", tmp_path / "a"])

    joined = "SELECT s.name, score FROM spans s JOIN annotations USING (trace_id, span_id) ORDER BY 1"
    assert both.sql(joined).to_numpy().tolist() == [["a", 1], ["b", 2]]
    frame = both.spans().get_spans_dataframe()
    assert frame[["eval.a.score", "eval.b.score"]].fillna(0).to_numpy().tolist() == [[1, 0], [0, 2]]
    assert frame["attributes"][0]["openinference.span.kind"] == "LLM"
    assert len(both.traces("name = 'b'")) == 1


def test_a_span_in_two_folders_counts_once(tmp_path):
    call = span(
        kind=None, trace_id=1, span_id=1, attributes={"gen_ai.request.model": "m", "gen_ai.usage.input_tokens": 5}
    )
    asked = log_record(body={"content": "Hi"}, trace_id=1, span_id=1)
    for name in "ab":
        bodies = {"spans": request(call, span(name, trace_id=1, parent_id=1)), "logs": logs_request(asked)}
        Store(tmp_path / name).write([check(body, signal, "protobuf").entry for signal, body in bodies.items()])
    both = Store([tmp_path / "a", tmp_path / "b"])

    assert both.rows("SELECT span_count, prompt_tokens FROM traces") == [{"span_count": 3, "prompt_tokens": 5}]
    assert [len(messages or ()) for messages in both.spans().get_spans_dataframe()["input_messages"]] == [1, 0, 0]


def test_no_project_is_left_out_of_the_list(project):
    project.send(*(span(attributes={"openinference.project.name": str(number)}) for number in range(501)))

    assert len(projects(project.store.reader)) == 501


def test_stored_spans_and_results_survive_save_and_load(project, tmp_path):
    project.send(span("a\0b", span_id=1, input="Hi", attributes={"big": 2**53 + 1}), span(kind="TOOL"))
    project.store.log_evaluations(SpanEvaluations("q", pd.DataFrame({"span_id": [f"{1:016x}"], "label": ["good"]})))
    dataset = project.store.spans()

    loaded = TraceDataset.load(dataset.save(tmp_path / "saved"), tmp_path / "saved")
    pd.testing.assert_frame_equal(loaded.get_spans_dataframe(), dataset.get_spans_dataframe())


def test_columns_of_one_name_are_all_kept(project):
    assert project.store.rows("SELECT 1 AS a, ? AS a", [2]) == [{"a": 1, "a_1": 2}]
