"""Spans that hold images. benchmarks/large_content.py measures the memory."""

import json
from contextlib import closing

import pandas as pd
import pytest

from spanjudge import TraceEvaluations, explain
from spanjudge.collector.importing import import_files
from spanjudge.storage.parts import in_parts
from tests.otlp import log_record, new_trace_id, span
from tests.project import Project
from tests.web.site import Site, unique

IMAGE = "data:image/png;base64," + "QUJD" * 750_000


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    """A server of its own, since large spans make each preview start a process."""
    with closing(Project(tmp_path_factory.mktemp("large"))) as project:
        yield Site(project, project.serve("--data", ".spanjudge"), None)


def test_lists_cut_large_content_and_say_so_and_one_span_or_an_export_is_whole(site):
    project, trace_id = unique("images"), new_trace_id()
    sent = [span(trace_id=trace_id, input=IMAGE, output=f"Cat {n}", session_id=project) for n in range(2)]
    site.send(*sent, span(input="x" * 100_000), project=project)

    small, *large = site.get("/v1/spans", project=project)["data"]
    trace = site.get(f"/v1/traces/{trace_id}")
    assert (small["input"], "cut" in small) == ("x" * 100_000, False)
    assert [row["output"] for row in large] == ["Cat 1", "Cat 0"]
    assert large[0]["cut"] == ["input", "input_messages", "attributes"]
    assert large[0]["attributes"]["output.value"] == "Cat 1"
    assert trace["spans"] == large[::-1]
    for row in (large[0], trace["trace"], site.get(f"/v1/sessions/{project}")["data"][0]):
        assert (row["input"], row["cut"][0]) == (f"{IMAGE[:2_000]}… [cut]", "input")

    assert site.get(f"/v1/traces/{trace_id}/spans/{large[0]['span_id']}")["input"] == IMAGE
    exported = site.server.request("GET", f"/v1/export?project={project}")[1].splitlines()
    assert [len(json.loads(line)["input"]) for line in exported] == [len(IMAGE), len(IMAGE), 100_000]

    assert site.post(f"/v1/datasets/{project}/traces", {"trace_ids": [trace_id]})["added"] == 1  # in another process
    assert site.get(f"/v1/datasets/{project}/examples")["data"][0]["input"] == IMAGE


def test_a_page_of_spans_that_is_full_ends_early_and_the_next_goes_on_from_there(site):
    project = unique("long")
    site.send(*(span(f"{n}", input="x" * 99_000, output="y" * 99_000) for n in range(50)), project=project)

    first = site.get("/v1/spans", project=project, order="asc")
    second = site.get("/v1/spans", project=project, order="asc", offset=first["next_offset"])

    assert [row["name"] for row in first["data"] + second["data"]] == [f"{n}" for n in range(50)]
    assert second["next_offset"] is None


def test_content_that_came_as_log_records_counts_towards_a_part(project):
    project.send(*(span(trace_id=n, span_id=n) for n in (1, 2, 3)))
    project.send_logs(*(log_record(body={"content": IMAGE}, trace_id=n, span_id=n) for n in (1, 3)))
    seqs = [seq for (seq,) in project.sql("SELECT seq FROM spans ORDER BY seq")]

    assert list(in_parts(project.store.reader, seqs)) == [slice(0, 2), slice(2, 3)]


@pytest.mark.slow
def test_explain_finds_a_cause_among_spans_that_it_reads_in_several_parts(project, monkeypatch):
    monkeypatch.setattr("spanjudge.storage.parts.PART_BYTES", 1 << 20)
    project.send(
        *(
            span(input=IMAGE[:100_000] + str(n), attributes={"llm.model_name": "old" if n % 3 else "new"})
            for n in range(1, 91)
        )
    )
    rows = project.sql("SELECT trace_id, (model = 'old')::INT, seq FROM spans ORDER BY seq")
    scores = pd.DataFrame(rows, columns=["trace_id", "score", "seq"])[["trace_id", "score"]]
    project.store.log_evaluations(TraceEvaluations(eval_name="good", dataframe=scores))
    assert len(list(in_parts(project.store.reader, [row[2] for row in rows]))) > 3

    finding = explain("good", data=project.store.folder.path)["findings"][0]

    assert (finding["n"], finding["mean"]) == (30, 0)
    assert "'new'" in finding["where"]


def test_an_import_of_large_spans_stores_their_results_together_and_last(project, tmp_path):
    project.send(*(span(trace_id=n, span_id=n, input=IMAGE) for n in (1, 2, 3)))
    scores = pd.DataFrame(project.sql("SELECT trace_id, 1 FROM spans"), columns=["trace_id", "score"])
    project.store.log_evaluations(TraceEvaluations(eval_name="good", dataframe=scores))
    project.cli("export", str(tmp_path / "large.parquet"))
    steps = []

    imported = import_files(steps.extend, lambda results: steps.append(len(results)), [tmp_path / "large.parquet"])

    assert (imported.spans, imported.errors) == (3, [])
    assert [step for step in steps if isinstance(step, int)] == steps[-1:] == [3]
