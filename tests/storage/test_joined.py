"""The `eval.<name>.*` columns of exports and frames."""

import pandas as pd

from spanjudge import SpanEvaluations
from tests.otlp import span


def test_each_of_many_names_gets_its_own_columns_with_gaps_where_a_span_has_no_result(project, monkeypatch):
    monkeypatch.setattr("spanjudge.storage.joined._PART_ROWS", 2)
    project.send(*(span(f"s{n}", trace_id=n, span_id=n) for n in range(1, 6)))
    project.store.log_evaluations(
        *(
            SpanEvaluations(eval_name=f"e{n}", dataframe=pd.DataFrame({"span_id": [f"{n % 4 + 1:016x}"], "score": [n]}))
            for n in range(50)
        )
    )

    frame = project.store.spans().get_spans_dataframe().set_index("name")

    assert list(frame.index) == ["s1", "s2", "s3", "s4", "s5"]
    for n in range(50):
        assert frame[f"eval.e{n}.score"].dropna().to_dict() == {f"s{n % 4 + 1}": n}
    assert "eval.e49.label" in project.store.spans("name = 'none'").get_spans_dataframe()
