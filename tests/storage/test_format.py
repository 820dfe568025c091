import json
import shutil
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from spanjudge import get_dataset, get_experiment
from tests.otlp import log_record, span

FORMAT_1 = Path(__file__).parents[1] / "fixtures" / "format-1"
WITH_JUDGES = FORMAT_1.with_name("format-1-judges")
FORMAT_2 = FORMAT_1.with_name("format-2")


def test_a_folder_of_format_1_is_read_whole_and_work_on_it_goes_on(project):
    shutil.copytree(FORMAT_1 / "data", ".spanjudge")
    shutil.copy(FORMAT_1 / "spanjudge.yaml", ".")
    project.send(span(trace_id=9, output="was erased"))

    assert project.sql("SELECT input, output FROM spans WHERE project = 'tests' ORDER BY trace_id") == [
        ("Can I return it?", "Yes, for a refund."),
        ("Where is it?", "It ships today."),  # the input came as a log record
        ("I am [REDACTED:email]", "No refund."),  # this waited in the inbox
    ]
    assert project.sql("SELECT name, label FROM annotations ORDER BY name, trace_id") == [
        ("mentions_refund", "true"),
        ("mentions_refund", "false"),
        ("tone", "kind"),
    ]
    assert [(each.input, each.expected) for each in get_dataset("sums").examples] == [("1+1", "2")]
    assert [run.output for run in get_experiment("baseline").runs.values()] == ["2"]
    project.monitor(after_s=10**9)  # whatever the clock said when the folder was made
    assert project.sql(f"SELECT label FROM annotations WHERE trace_id = '{3:032x}'") == [("true",)]


def test_empty_replies_that_format_1_stored_as_null_are_read_again(project):
    details = {"gen_ai.output.messages": '[{"role": "assistant", "content": ""}]'}
    project.send(
        *(span(trace_id=n, input="Hi", output=said) for n, said in enumerate(["", "__REDACTED__", "Hello"], 1)),
        span(kind=None, trace_id=4, span_id=1, attributes={"gen_ai.operation.name": "chat"}),
    )
    project.send_logs(
        log_record("gen_ai.client.inference.operation.details", trace_id=4, span_id=1, attributes=details)
    )
    folder = project.store.folder
    for table in (folder.tables["spans"], folder.tables["logs"]):
        (file,) = table.files()
        rows = [row | {"output": row["output"] or None} for row in pq.read_table(file.path).to_pylist()]
        table.replace([file], [pa.Table.from_pylist(rows, table.schema)], data_change=True)
    (folder.path / "format").write_text("1\n")

    outputs = project.cli("sql", "SELECT output FROM traces ORDER BY trace_id", "--json").json
    assert [row["output"] for row in outputs] == ["", None, "Hello", ""]


def figures(rows):
    kept = ("name", "current", "n", "mean", "low", "high", "failed", "skipped", "waiting", "labels")
    return [{name: row[name] for name in kept} for row in rows]


def test_paid_results_of_format_1_give_the_same_reports_and_are_not_paid_for_again(project, judge):
    shutil.copytree(WITH_JUDGES / "data", ".spanjudge")
    shutil.copy(WITH_JUDGES / "checks.py", ".")
    project.configure((WITH_JUDGES / "spanjudge.yaml").read_text().replace("JUDGE_URL", judge.url))
    stored = project.sql("FROM annotations ORDER BY ALL")

    for monitor, before in json.loads((WITH_JUDGES / "reports.json").read_text()).items():
        assert figures(project.cli("report", monitor, "--json").json) == figures(before)
        project.cli("backfill", monitor)
        assert figures(project.cli("report", monitor, "--json").json) == figures(before)

    assert judge.calls == 0
    assert project.sql("FROM annotations ORDER BY ALL") == stored


def test_the_history_of_format_1_is_recovered_without_running_users_code(project, judge):
    shutil.copytree(WITH_JUDGES / "data", ".spanjudge")
    weighted = "SELECT count(weight) AS n FROM results"
    assert "no weights" in project.cli("sql", weighted).err
    project.write("checks.py", "raise SystemExit")
    project.configure((WITH_JUDGES / "spanjudge.yaml").read_text().replace("JUDGE_URL", judge.url))
    assert project.cli("sql", weighted, "--json").json[0]["n"] > 0

    lines = project.cli("report", "answers", "--json").json

    assert figures(lines) == figures(json.loads((WITH_JUDGES / "reports.json").read_text())["answers"])
    current = [(line["name"], line["version"], line["n"]) for line in lines if line["current"] and line["n"]]
    assert project.sql(
        """SELECT name, max(version), count(*) FROM results
           WHERE weight > 0 AND monitor = 'answers' GROUP BY 1 ORDER BY 1"""
    ) == sorted(current)


def test_a_folder_of_format_2_is_read_whole_and_work_on_it_goes_on(project, judge):
    shutil.copytree(FORMAT_2 / "data", ".spanjudge")
    shutil.copy(FORMAT_2 / "checks.py", ".")
    project.configure((FORMAT_2 / "spanjudge.yaml").read_text().replace("JUDGE_URL", judge.url))
    expected = json.loads((FORMAT_2 / "expected.json").read_text())
    project.send(span(trace_id=12, output="was erased"))

    for query, rows in expected["rows"].items():
        assert project.sql(query) == list(map(tuple, rows))
    for monitor, before in expected["reports"].items():
        assert figures(project.cli("report", monitor, "--json").json) == figures(before)
    assert project.sql("SELECT input FROM spans WHERE kind = 'TOOL'") == [("[REDACTED:email]",)]  # from the inbox
    assert len(project.store.traces("user_id = 'user-1@example.org'")) == 7  # by the folder's key
    assert [run.output for run in get_experiment("baseline").runs.values()] == ["2"]

    project.monitor(after_s=10**9)  # whatever the clock said when the folder was made
    assert [line["waiting"] for line in expected["reports"]["unhappy"]] == [1]
    assert [(line["n"], line["waiting"]) for line in project.cli("report", "unhappy", "--json").json] == [(3, 0)]
    project.cli("backfill", "answers")
    judged = project.sql(f"SELECT name FROM results WHERE annotator = 'llm' AND trace_id = '{21:032x}'")
    assert judge.calls == len(judged) == 2  # only the trace that was still queued
