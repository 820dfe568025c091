"""What `export` writes, `import` brings back."""

import json
from pathlib import Path

import pytest
from opentelemetry.proto.trace.v1.trace_pb2 import Span

from tests.otlp import log_record, pairs, span
from tests.project import Project
from tests.scheduler.configs import GROUNDED, answers, configure

pytestmark = pytest.mark.slow

FIXTURES = Path(__file__).parents[1] / "fixtures"
RELEASED = FIXTURES / "exports" / "spanjudge-0.1.0"
FORMATS = ["parquet", "jsonl", "csv"]
SPANS = "SELECT * EXCLUDE (seq, received_at, imported) FROM spans ORDER BY trace_id, span_id"
RESULTS = "SELECT * EXCLUDE (created_at) FROM results ORDER BY ALL"
COUNTS = "SELECT (SELECT count(*) FROM span_rows), (SELECT count(*) FROM log_rows), count(*) FROM annotation_rows"

CHECKS = """
    from spanjudge import NotApplicable, create_evaluator

    @create_evaluator(version="{version}")
    def kind(output: str) -> bool:
        if output == "skip":
            raise NotApplicable("nothing to judge")
        return 1 / len(output.replace("fail", "")) < {limit}
"""
CONFIG = """
    evaluators: {kind: {python: "checks_%s:kind"}}
    monitors: {m: {where: "%s", evaluators: [kind]}}
"""
ODD_VALUES = {
    "whole": 1,
    "float": 1.0,
    "big": 2**63 - 1,
    "flag": False,
    "none": None,
    "bytes": b"\xff",
    "nan": float("nan"),
    "nested": {"resourceSpans": [1, "a", {}], "empty": ""},
    "text": '\r\n"\x00,😀',
}


def everything(project, query):
    """As JSON, in which 1 is not 1.0, nor true."""
    return [json.dumps(row, default=str, indent=0) for row in project.sql(query)]


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    project = Project(tmp_path_factory.mktemp("source"))
    odd = span(
        "'=odd",
        trace_id=9,
        span_id=9,
        attributes=ODD_VALUES,
        events=[("seen", ODD_VALUES)],
        links=[Span.Link(trace_id=bytes(16), span_id=b"x", attributes=pairs({"n": 1}), trace_state="a=b")],
        start_ns=1_780_000_000_123_456_789,
        status="ERROR",
        flags=257,
        trace_state="c=d",
        dropped_attributes_count=2,
        dropped_events_count=3,
    )
    odd.status.message = "-1 is no id"
    odd.attributes.extend(pairs({"whole": 2}))
    answers = enumerate(["Yes.", "No", "skip", "fail"], 1)
    project.send(odd, span("", start_ns=0), resource={"service.version": 1.0})
    project.send(
        *(span(trace_id=n, span_id=n, output=text, documents=["a", "b"], session_id="=s") for n, text in answers)
    )
    project.send(span(kind=None, trace_id=1, span_id=7, parent_id=1, attributes={"gen_ai.operation.name": "chat"}))
    project.send_logs(*[log_record(body={"content": "yes"}, trace_id=1, span_id=7, time_ns=5)] * 2)

    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(project.path)
        for version, limit, where in ((1, 0.3, "output IS NOT NULL"), (2, 0.1, "output <> 'No'")):
            project.write(f"checks_{version}.py", CHECKS.format(version=version, limit=limit))
            project.configure(CONFIG % (version, where))
            project.cli("backfill", "m", code=[0, 1])
        first = {"trace_id": f"{1:032x}", "span_id": f"{1:016x}"}
        person, code = {"annotator": "human", "name": "kind"}, {"annotator": "code", "name": "other"}
        project.store.workspace.annotations.add(
            [
                person | first | {"scope": "span", "label": "false", "identifier": "b"},
                person | first | {"scope": "span", "label": "TRUE", "identifier": "a"},
                code | {"name": "kind", "scope": "span", "span_id": f"{3:016x}", "score": 0.5},
                code | first | {"scope": "document", "position": 1, "score": 0.1, "metadata": {"n": [1.0]}},
                code | {"name": "whole", "scope": "trace", "trace_id": f"{1:032x}", "explanation": "=1+1"},
                code | {"name": "happy", "scope": "session", "session_id": "=s", "label": "no"},
                code | {"name": "expired", "scope": "trace", "trace_id": f"{77:032x}", "score": 1},
                code | {"name": "expired", "scope": "span", "span_id": f"{77:016x}", "score": 1},
                code | {"name": "expired", "scope": "session", "session_id": "gone", "score": 1},
            ]
        )
        for file_format in FORMATS:
            project.cli("export", f"all.{file_format}")
    return project


@pytest.mark.parametrize("file_format", FORMATS)
def test_an_export_comes_back_equal_and_only_once(source, project, file_format):
    kinds = set(source.sql("SELECT scope, status, annotator, current FROM results WHERE name = 'kind'"))
    assert {("span", "error", "code", True), ("span", "ok", "code", False), ("span", "ok", "human", True)} < kinds

    project.cli("import", source.path / f"all.{file_format}")
    assert everything(project, SPANS) == everything(source, SPANS)
    assert everything(project, RESULTS) == everything(source, RESULTS)

    counts = project.sql(COUNTS)
    project.cli("import", source.path / f"all.{file_format}", source.path / "all.jsonl")
    assert project.sql(COUNTS) == counts


def test_an_export_of_what_was_imported_is_equal_too(source, project):
    project.cli("import", source.path / "all.parquet", "--data", "between")
    project.cli("export", "again.jsonl", "--data", "between")
    project.cli("import", "again.jsonl")

    assert everything(project, RESULTS) == everything(source, RESULTS)
    assert project.cli("sql", "FROM results").err == ""


SAMPLED = """
    evaluators: {e: {use: contains_keyword, keyword: %s}}
    monitors: {m: {scope: %s, sample: 0.3, oversample: [{where: "output = 'no'", sample: 0.9}], evaluators: [e]}}
"""
WEIGHTS = "SELECT trace_id, session_id, version, score, weight FROM results ORDER BY ALL"


def sampled(project, scope="trace", keyword="yes"):
    project.configure(SAMPLED % (keyword, scope))
    project.send(*(span(trace_id=n, span_id=n, output=["no", "yes"][n % 2], session_id=f"s{n}") for n in range(1, 41)))
    project.cli("backfill", "m")


def in_copy(project, *arguments):
    return project.cli(*arguments, "--json", "--data", "copy").json


@pytest.mark.parametrize("scope", ["span", "trace", "session"])
def test_weights_come_back_and_a_backfill_judges_nothing_again(project, scope):
    sampled(project, scope)
    project.cli("export", "all.jsonl")
    project.write("masked.yaml", "redact: {patterns: {number: '0[.][39]'}}")
    in_copy(project, "import", "all.jsonl", "--config", "masked.yaml")
    results = project.cli("sql", RESULTS, "--json").json
    assert {row["weight"] for row in results} == {1 / 0.3, 1 / 0.9}
    assert in_copy(project, "sql", RESULTS) == results

    counts = in_copy(project, "sql", COUNTS)
    in_copy(project, "backfill", "m")
    assert in_copy(project, "sql", COUNTS) == counts
    assert in_copy(project, "sql", RESULTS) == results
    (line,), (original,) = in_copy(project, "report", "m"), project.cli("report", "m", "--json").json
    assert all(line[key] == pytest.approx(original[key]) for key in ("n", "mean", "low", "high", "waiting"))


def test_an_imported_sample_and_a_later_one_add_up_as_two_made_here_do(project):
    sampled(project)
    project.cli("export", "all.jsonl")
    in_copy(project, "import", "all.jsonl")
    project.configure((SAMPLED % ("yes", "trace")).replace("0.9", "0.4"))
    project.cli("backfill", "m", "--sample", 0.6)
    in_copy(project, "backfill", "m", "--sample", 0.6)

    assert {row["weight"] for row in in_copy(project, "sql", WEIGHTS)} == {1 / 0.6, 1 / 0.9}
    assert in_copy(project, "sql", WEIGHTS) == project.cli("sql", WEIGHTS, "--json").json


def test_only_one_imported_version_has_weights(project):
    sampled(project)
    project.cli("export", "first.jsonl")
    project.configure((SAMPLED % ("no", "trace")).replace("0.9", "0.4"))
    project.cli("backfill", "m")
    project.cli("export", "second.jsonl")
    in_copy(project, "import", "second.jsonl", "first.jsonl")
    assert in_copy(project, "sql", WEIGHTS) == project.cli("sql", WEIGHTS, "--json").json

    project.configure(SAMPLED % ("maybe", "trace"))
    in_copy(project, "backfill", "m", "--sample", 0.1)
    assert {row["score"] for row in in_copy(project, "sql", WEIGHTS) if row["weight"]} == {0}


def test_an_imported_result_is_paid_for_again_only_if_its_inputs_differ(project, judge):
    configure(project, GROUNDED, judge=judge, scope="trace")
    project.send(*answers(3))
    project.cli("backfill", "m")
    project.cli("export", "all.jsonl")
    rows = Path("all.jsonl").read_text().splitlines()
    changed = json.loads(rows[0])
    Path("all.jsonl").write_text("\n".join([rows[0].replace(changed["output"], "Another answer."), *rows[1:]]))
    in_copy(project, "import", "all.jsonl")
    in_copy(project, "backfill", "m")

    assert judge.calls == 4
    assert in_copy(project, "status")[0]["scored"] == 3


def test_an_export_changes_nothing_in_its_own_folder_and_undoes_no_later_label(project):
    project.send(span(kind=None, trace_id=1, span_id=1, attributes={"gen_ai.operation.name": "chat"}))
    record = log_record(body={"content": "Hi"}, trace_id=1, span_id=1)
    record.observed_time_unix_nano = 7
    project.send_logs(record)
    label = {"name": "ok", "scope": "trace", "trace_id": f"{1:032x}", "annotator": "human"}
    project.store.workspace.annotations.add([label | {"label": "no"}])
    project.cli("export", "before.jsonl")
    project.store.workspace.annotations.add([label | {"label": "yes"}])
    spans = project.sql(SPANS)
    project.cli("import", "before.jsonl")

    assert project.sql(SPANS) == spans
    assert project.sql("SELECT label FROM results") == [("yes",)]


def test_a_filtered_export_has_the_results_of_its_spans_traces_and_sessions(source, project):
    project.cli("export", "some.csv", "--where", f"span_id = '{7:016x}'", "--data", source.store.folder.path)
    project.cli("import", "some.csv")

    assert project.sql("SELECT name, scope FROM results ORDER BY 1") == [("happy", "session"), ("whole", "trace")]


@pytest.mark.parametrize("file_format", FORMATS)
def test_an_export_of_the_first_release_is_read(project, file_format):
    project.cli("import", RELEASED / "sent.pb", RELEASED / "sent-logs.pb", "--data", "direct")
    ran = project.cli("import", RELEASED / f"export.{file_format}")

    query = SPANS.replace("(seq,", "(attributes, awaits_logs, seq,")
    assert project.cli("sql", query, "--json").json == project.cli("sql", query, "--json", "--data", "direct").json
    assert project.sql("SELECT name, scope, score FROM results") == [("refund", "span", 1)] * 2
    assert "2 results: stored for spans" in ran.err


def test_every_capture_comes_back_equal(project):
    captures = [path for path in (FIXTURES / "captures").rglob("*") if path.name.startswith(("traces", "logs"))]
    project.cli("import", *captures)
    project.cli("export", "all.csv")
    project.cli("import", "all.csv", "--data", "copy")

    assert len(captures) > 30
    assert project.cli("sql", SPANS, "--json").out == project.cli("sql", SPANS, "--json", "--data", "copy").out
