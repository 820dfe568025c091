"""`import` on the exports of Phoenix, Langfuse and Jaeger. The fixtures' README says how each was made."""

import csv
import hashlib
import io
import json
import shutil
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from spanjudge import Store
from spanjudge.collector.files import read_file
from spanjudge.collector.formats.batch import ImportedResults
from tests.project import Project

EXPORTS = Path(__file__).parents[1] / "fixtures" / "exports"
PHOENIX, LANGFUSE = EXPORTS / "phoenix", EXPORTS / "langfuse"

SPANS = """SELECT project, trace_id, span_id, parent_id, name, kind, status, start_ns, end_ns, model, provider, input,
                  output, input_messages, output_messages, tool_calls, tool_name, documents, prompt_tokens,
                  completion_tokens, cost_usd, session_id, user_id, events, attributes['metadata'].tier,
                  attributes->'app.retries', attributes->'app.ok', attributes->'tag.tags'
           FROM spans ORDER BY span_id"""
RESULTS = "SELECT name, scope, score, label, explanation, annotator FROM results ORDER BY name"

CORRECT = ("correct", "span", 1, "yes", 'It says "30 days",\nas the policy does.', "llm")
THUMBS, SOLVED = ("thumbs", "span", None, "down", None, "human"), ("solved", "trace", 0.5, None, None, "code")


@pytest.fixture(scope="module")
def sent(tmp_path_factory):
    """The spans as they are when they come directly."""
    project = Project(tmp_path_factory.mktemp("sent"))
    project.store.workspace.lifecycle.import_files([PHOENIX / "sent.pb"])
    return project.sql(SPANS)


@pytest.mark.parametrize("file", ["frame.parquet", "frame.csv", "frame.jsonl", "rest-spans.json"])
def test_phoenix_spans_are_as_if_they_had_come_directly(project, sent, file):
    project.cli("import", PHOENIX / file, "--project", "desk")

    assert project.sql(SPANS) == sent


@pytest.mark.parametrize(
    ("files", "results"),
    [
        ("download.jsonl", [CORRECT, SOLVED, THUMBS]),
        ("download-otlp.json", [CORRECT, SOLVED, THUMBS]),
        ("annotations.*", [CORRECT, THUMBS]),
        ("rest-*-annotations.json", [CORRECT, ("happy", "session", None, "no", None, "human"), SOLVED, THUMBS]),
    ],
)
def test_phoenix_annotations_keep_their_scope_and_annotator(project, files, results):
    project.cli("import", *PHOENIX.glob(files))

    assert project.sql(RESULTS) == results
    assert project.sql("SELECT metadata FROM results WHERE name = 'correct'") == [({"judge": "small"},)]
    assert project.sql("SELECT count(*) FROM annotation_rows") == [(len(results),)]


def test_a_trace_from_the_phoenix_cli_is_read(project, sent):
    spans = [
        each for each in json.loads((PHOENIX / "rest-spans.json").read_bytes())["data"] if each["name"] != "refund"
    ]
    project.write("px.json", json.dumps([{"traceId": "a1" * 16, "status": "OK", "spans": spans}], indent=2))
    project.cli("import", "px.json", "--project", "desk")

    assert project.sql(SPANS) == sent[:3]


TRACE_ID = "6b1c8f0e52d44c579a3e0f7d2c9b1a44"
TRACE = """SELECT trace_id, input, output, user_id, session_id, release, prompt_tokens, completion_tokens, cost_usd,
                  model FROM traces"""


@pytest.mark.parametrize(
    "files",
    [
        ["api-trace.json"],
        ["bucket-observations.jsonl", "bucket-traces.jsonl"],
        ["ui-traces.csv", "ui-observations.json"],
    ],
)
def test_a_langfuse_trace_is_put_together_from_its_files(project, files):
    project.cli("import", *(LANGFUSE / file for file in files))

    texts = ("Grüße, can I return it?", "Yes, within 30 days.")
    assert project.sql(TRACE) == [(TRACE_ID, *texts, "u-1", "007", "1.4", 120, 8, 0.002, "gpt-4o-mini")]
    below = "SELECT s.name, s.kind, s.duration_ms FROM spans s JOIN traces ON parent_id = top_span_id ORDER BY 1"
    assert project.sql(below) == [("chat", "LLM", 790), ("search", "CHAIN", 90)]


def test_langfuse_observations_with_their_traces_fields_need_no_other_file(project):
    project.cli("import", LANGFUSE / "bucket-observations-v2.csv")

    rows = project.sql("SELECT span_id, user_id, session_id, prompt_tokens, cost_usd FROM spans WHERE name = 'search'")
    assert rows == [(hashlib.sha256(b"search-1").hexdigest()[:16], "u-1", "007", None, None)]


def test_langfuse_parquet_has_maps_and_times(project):
    row = json.loads((LANGFUSE / "bucket-observations.jsonl").read_bytes().splitlines()[1])
    table = pa.Table.from_pylist([row]).drop_columns("metadata")
    typed = {
        "start_time": table["start_time"].cast(pa.timestamp("us")),
        "usage_details": pa.array([row["usage_details"]], pa.map_(pa.string(), pa.uint64())),
    }
    pq.write_table(pa.table({name: table[name] for name in table.column_names} | typed), "observations.parquet")
    project.cli("import", "observations.parquet")

    assert project.sql("SELECT duration_ms, prompt_tokens FROM spans") == [(790, 120)]


@pytest.mark.parametrize("file", ["api-scores.json", "api-scores-v3.json", "bucket-scores.csv"])
def test_langfuse_scores_reach_their_targets_and_the_newest_counts(project, file):
    ran = project.cli("import", LANGFUSE / file, LANGFUSE / "bucket-observations.jsonl", LANGFUSE / file)

    assert project.sql(RESULTS) == [
        ("correct", "span", 1, "true", None, "code"),
        ("quality", "trace", 0.75, None, "Clear, and right.", "llm"),
        ("summary", "session", None, None, "Asked about returns.", "code"),
        ("tone", "span", None, "polite", None, "human"),
    ]
    joined = "SELECT s.name FROM results r JOIN spans s USING (trace_id, span_id) WHERE r.name = 'tone'"
    assert project.sql(joined) == [("chat",)]
    assert project.sql("SELECT count(*) FROM annotation_rows") == [(5,)]
    assert "1 score: left out" in ran.err


def test_a_file_of_which_nothing_can_be_stored_fails(project):
    project.write("runs.json", json.dumps(json.loads((LANGFUSE / "api-scores.json").read_bytes())["data"][-1:]))

    assert "nothing was imported" in project.cli("import", "runs.json", code=1).err


def test_the_averages_in_a_langfuse_table_are_not_taken_for_scores(project):
    assert "import an export of the scores table" in project.cli("import", LANGFUSE / "ui-traces.csv").err
    assert project.sql("FROM results") == []


def test_jaeger_tags_logs_and_references_become_what_was_sent(project):
    project.cli("import", EXPORTS / "jaeger" / "traces.json")
    root, chat, lookup = Store(".spanjudge").rows("FROM spans ORDER BY start_ns")

    assert (root["project"], root["session_id"], root["otel"]["kind"]) == ("shop", "s-1", "SERVER")
    assert (root["attributes"]["retry"], root["attributes"]["load"]) == (False, 0.5)
    assert (chat["kind"], chat["status"], chat["prompt_tokens"]) == ("LLM", "OK", 12)
    assert (chat["input"], chat["output"]) == ("Grüße, where is my order?", "It ships today.")
    assert chat["attributes"]["big"] == 2**62 + 1
    assert chat["otel"]["scope"] == {"name": "desk.bot", "version": "2.0"}
    assert (lookup["status"], lookup["status_message"]) == ("ERROR", "KeyError: 'order'")
    assert (lookup["parent_id"], lookup["links"][0]["span_id"]) == (root["span_id"], chat["span_id"])


@pytest.mark.parametrize(
    ("file", "old", "new", "message"),
    [
        (
            "phoenix/frame.csv",
            "2026-05-28 20:26:40.123456+00:00",
            "5/28/2026 20:26",
            "line 6: '5/28/2026 20:26' is not",
        ),
        ("phoenix/frame.csv", "['a', 'b']", "['a' 'b']", "line 6: tag.tags is not a list"),
        ("langfuse/bucket-scores.csv", "0.25", '"0,25"', "line 3: a numeric score is not a finite number"),
        (
            "langfuse/bucket-observations.jsonl",
            '"search-1"',
            '"1.23457E+15"',
            "line 1: the id 1.23457E+15 is a rounded",
        ),
        ("phoenix/frame.jsonl", '"ERROR"', '"FAILED"', "line 1: the status 'FAILED' is not"),
        ("jaeger/traces.json", '"duration"', '"length"', "line 1: 'duration' is missing"),
    ],
)
def test_a_changed_value_is_named_with_its_line(project, file, old, new, message):
    project.write("changed", (EXPORTS / file).read_text().replace(old, new))

    assert message in " ".join(project.cli("import", "changed", code=1).err.split())


def test_redaction_and_erasure_apply_to_what_is_imported(project):
    project.configure("redact: {patterns: {days: '30 days'}}")
    project.cli("import", PHOENIX / "download.jsonl")
    assert "30 days" not in str(project.sql("FROM spans") + project.sql("FROM annotations"))

    project.cli("delete", "--where", "name = 'chat'", "--yes")
    project.cli("import", PHOENIX / "download.jsonl")
    assert project.sql("FROM spans") == project.sql("FROM annotation_rows") == []


def read(path):
    return [each.results if isinstance(each, ImportedResults) else each.entry.body for each in read_file(path)]


@pytest.mark.parametrize("file", sorted(EXPORTS.glob("*/*.csv")), ids=lambda file: file.name)
@pytest.mark.parametrize(("case", "gap"), [(str.upper, ""), (str.lower, ""), (str.title, ""), (str, " ")])
def test_the_headers_case_and_spaces_after_separators_change_nothing(tmp_path, file, case, gap):
    header, *rows = csv.reader(io.StringIO(file.read_text()))
    quoted = [[cell and '"{}"'.format(cell.replace('"', '""')) for cell in row] for row in [map(case, header), *rows]]
    (tmp_path / "saved").write_text("".join(f",{gap}".join(row) + "\n" for row in quoted))

    assert read(tmp_path / "saved") == read(file) != []


def test_a_row_of_totals_is_no_langfuse_trace(project):
    project.write("totals.csv", (LANGFUSE / "ui-traces.csv").read_text() + "Total" + "," * 15)

    assert "a trace has no timestamp" in " ".join(project.cli("import", "totals.csv", code=1).err.split())


def test_a_folder_stands_for_its_files_unless_it_is_a_data_folder(project, sent):
    for name, file in (("scores/2026", "annotations.csv"), ("spans", "frame.csv")):
        Path("bucket", name).mkdir(parents=True)
        shutil.copy(PHOENIX / file, Path("bucket", name))
    Path("bucket/.DS_Store").write_text("?")
    Path("bucket/loop").symlink_to(".")
    project.cli("import", "bucket", "--project", sent[0][0])

    assert (project.sql(SPANS), project.sql(RESULTS)) == (sent, [CORRECT, THUMBS])
    assert "is a data folder" in " ".join(project.cli("import", project.store.folder.path, code=1).err.split())
