import math

import pandas as pd
import pytest

from spanjudge import DocumentEvaluations, SessionEvaluations, SpanEvaluations, TraceEvaluations, UsageError
from spanjudge.storage.annotations import Annotation
from tests.otlp import log_record, span

TRACE, SPAN = f"{1:032x}", f"{1:016x}"


def used(span_id, parent_id, kind, tokens=None):
    usage = {"llm.token_count.prompt": tokens} if tokens else {}
    return span(kind=kind, trace_id=1, span_id=span_id, parent_id=parent_id, attributes=usage)


def result(**fields):
    return Annotation(**{"name": "q", "scope": "span", "trace_id": TRACE, "span_id": SPAN, "annotator": "llm"} | fields)


def joined(project):
    return project.store.spans().get_spans_dataframe().set_index("name")


def test_an_empty_store_has_every_view(project):
    for view in ("spans", "traces", "annotations", "retrievals"):
        assert project.store.sql(f"SELECT * FROM {view}").empty
        assert (view,) in project.sql("SHOW TABLES")
    assert project.store.spans().get_spans_dataframe().empty


def test_tokens_repeated_on_a_parent_count_once(project):
    for each in (used(1, None, "AGENT", 30), used(2, 1, "CHAIN"), used(3, 2, "LLM", 10), used(4, 2, "LLM", 20)):
        project.send(each)

    assert project.sql("SELECT prompt_tokens, span_count FROM traces") == [(30, 4)]


def test_a_model_call_that_reaches_another_through_a_tool_counts_too(project):
    project.send(used(1, None, "LLM", 5), used(2, 1, "TOOL"), used(3, 2, "LLM", 7))

    assert project.sql("SELECT prompt_tokens FROM traces") == [(12,)]


def test_orphans_cycles_and_absurd_clocks_hide_no_trace(project):
    project.send(span("orphan", trace_id=2, parent_id=99, input="asked", output="answered"))
    project.send(used(1, 2, "CHAIN"), used(2, 1, "CHAIN"), used(3, 1, "LLM", 4))
    project.send(span(trace_id=3, span_id=1), span(trace_id=3, parent_id=1, start_ns=0, end_ns=2**64 - 1))

    assert project.sql("SELECT span_count, prompt_tokens, input, output FROM traces ORDER BY trace_id") == [
        (3, 4, None, None),
        (1, None, "asked", "answered"),
        (2, None, None, None),
    ]
    assert project.sql("SELECT duration_ms FROM traces WHERE span_count = 2") == [(100,)]


def test_a_late_root_gives_its_trace_the_name_and_the_answer(project):
    project.send(span("call", trace_id=1, parent_id=1, input="prompt", output="draft", session_id="s"))
    project.send(span("agent", kind="AGENT", trace_id=1, span_id=1, input="question", output="answer"))

    assert project.sql("SELECT name, input, output, session_id FROM traces") == [("agent", "question", "answer", "s")]


@pytest.mark.parametrize("logs_first", [True, False])
def test_content_sent_as_logs_joins_its_span_in_either_order(project, logs_first):
    ids = {"trace_id": 1, "span_id": 1}
    call = span(kind=None, attributes={"gen_ai.operation.name": "chat"}, **ids)
    said = [("system", "Be brief"), ("user", "Hi"), ("assistant", "Hello"), ("user", "Bye")]
    logs = [
        log_record(f"gen_ai.{role}.message", {"content": text}, **ids, time_ns=n + 1)
        for n, (role, text) in enumerate(said)
    ]
    logs.append(log_record("gen_ai.choice", {"index": 0, "message": {"content": "Goodbye"}}, **ids, time_ns=9))
    steps = [lambda: project.send(call), lambda: project.send_logs(*logs[2:]), lambda: project.send_logs(*logs[:3])]
    for step in steps[::-1] if logs_first else steps:
        step()

    (row,) = project.store.rows("SELECT input, output, input_messages FROM spans")
    assert (row["input"], row["output"]) == ("Bye", "Goodbye")
    assert [(message["role"], message["content"]) for message in row["input_messages"]] == said


def test_the_current_annotation_is_the_newest_but_an_error_never_hides_a_score(project):
    for row in (result(score=0), result(score=1), result(status="error"), result(version="2", status="error")):
        project.store.annotate([row])

    assert project.sql("SELECT version, status, score FROM annotations ORDER BY version") == [
        ("2", "error", None),
        (None, "ok", 1),
    ]


def test_one_value_per_span_is_a_persons_or_else_the_newest_versions(project):
    project.send(span("a", trace_id=1, span_id=1))
    project.store.annotate([result(version="1", label="old"), result(version="2", label="new")])
    assert joined(project).loc["a", "eval.q.label"] == "new"

    project.store.annotate([result(annotator="human", label="person"), result(version="3", label="newer")])
    assert joined(project).loc["a", "eval.q.label"] == "person"


def test_the_join_keeps_one_row_per_span_in_every_scope(project):
    project.send(
        span("root", trace_id=1, span_id=1, session_id="chat"),
        span("search", kind="RETRIEVER", trace_id=1, span_id=2, parent_id=1, documents=["x", "y"]),
        span("other", trace_id=2, span_id=3),
    )
    ids = [SPAN, SPAN, "f" * 16]
    project.store.log_evaluations(
        SpanEvaluations("span", pd.DataFrame({"span_id": ids, "score": [0.1, 0.2, 0.9]})),
        DocumentEvaluations("doc", pd.DataFrame({"span_id": f"{2:016x}", "position": [0, 1], "score": [1, 0]})),
        TraceEvaluations("trace", pd.DataFrame({"trace_id": [TRACE], "score": [0.3]})),
        SessionEvaluations("session", pd.DataFrame({"session_id": ["chat"], "score": [0.4]})),
    )

    scores = joined(project)[[f"eval.{name}.score" for name in ("span", "doc", "trace", "session")]].fillna(-1)
    assert scores.to_numpy().tolist() == [[0.2, -1, 0.3, 0.4], [-1, 0.5, 0.3, 0.4], [-1, -1, -1, -1]]


def test_a_result_logged_before_its_span_arrives_finds_its_trace(project):
    project.store.log_evaluations(SpanEvaluations("q", pd.DataFrame({"span_id": [SPAN], "label": ["early"]})))
    project.send(span(trace_id=1, span_id=1))

    assert project.sql("SELECT label FROM annotations JOIN spans USING (trace_id, span_id)") == [("early",)]


def test_retrievals_has_ranking_measures_once_every_document_is_scored(project):
    project.send(span(kind="RETRIEVER", trace_id=1, span_id=1, documents=["x", "y", "z"]))
    project.store.annotate([result(scope="document", position=at, score=score) for at, score in enumerate([0, 1])])
    assert project.sql("SELECT scored, precision, hit_rate, mrr, ndcg FROM retrievals") == [(2, None, None, None, None)]

    project.store.annotate([result(scope="document", position=2, score=1)])
    ndcg = (1 / math.log2(3) + 1 / 2) / (1 + 1 / math.log2(3))
    assert project.sql("SELECT precision, hit_rate, mrr, ndcg FROM retrievals") == [
        pytest.approx((2 / 3, 1, 1 / 2, ndcg))
    ]


def test_odd_text_and_metadata_in_a_result_are_stored(project):
    project.store.annotate([result(explanation="a\0b\ud83d", metadata={"set": {1}, "nan": math.nan, "type": int})])

    assert project.sql("SELECT explanation, metadata FROM annotations") == [
        ("a\0b\ufffd", {"set": [1], "nan": None, "type": "<class 'int'>"})
    ]


@pytest.mark.parametrize(
    "query",
    [
        "DELETE FROM spans",
        "SELECT 1; SELECT 2",
        "COPY spans TO '{table}/out.csv'",
        "WITH a AS (COPY (SELECT 1) TO '{table}/out.csv') SELECT 1",
        "FROM read_text('{table}/../format')",
    ],
)
def test_free_sql_can_only_read_the_tables(project, query):
    table = project.store.folder.tables["spans"].path
    with pytest.raises(UsageError):
        project.store.sql(query.format(table=table))

    assert not (table / "out.csv").exists()
