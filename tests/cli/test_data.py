import csv
import gzip
import json
import shlex
from pathlib import Path

import pandas as pd
import pytest

from spanjudge import SpanEvaluations
from tests.otlp import as_json, request, span
from tests.scheduler.configs import configure


def test_import_reads_each_form_and_sql_prints_nested_values_as_json(project):
    body = request(span("one", input="Hi", attributes={"big": 2**53 + 1}))
    Path("a.pb").write_bytes(body)
    Path("b.jsonl.gz").write_bytes(gzip.compress(as_json(body) + b"\n" + as_json(request(span("two")))))
    project.cli("import", "a.pb", "b.jsonl.gz")

    one, two = project.cli("sql", "SELECT *, sum(1) OVER () AS n, 'nan'::DOUBLE AS nan FROM spans;", "--json").json
    assert one["input_messages"] == [{"role": "user", "content": "Hi"}]
    assert (one["attributes"]["big"], one["n"], one["nan"], two["name"]) == (2**53 + 1, 2, None, "two")


def test_a_bad_file_is_named_and_the_others_are_imported(project):
    Path("good.pb").write_bytes(request(span()))
    project.write("bad.json", "{not json")

    ran = project.cli("import", "bad.json", "missing.pb", "good.pb", code=1)
    assert "bad.json" in ran.err
    assert "missing.pb" in ran.err
    assert project.sql("SELECT count(*) FROM spans") == [(1,)]


def test_half_an_emoji_nan_and_huge_integers_reach_the_judge_and_spoil_no_other_span(project, judge):
    counts = [{"doubleValue": None}, {"doubleValue": "NaN"}, {"intValue": "7"}]
    outputs = ["half \ud83d", '{"id":18446744073709551617}', "a\0b"]
    body = json.loads(as_json(request(*(span(input="Hi", trace_id=1, span_id=n) for n in (1, 2, 3)))))
    for each, count, output in zip(body["resourceSpans"][0]["scopeSpans"][0]["spans"], counts, outputs, strict=True):
        each["attributes"] += [
            {"key": "gen_ai.usage.input_tokens", "value": count},
            {"key": "output.value", "value": {"stringValue": output}},
        ]
    project.write("odd.json", json.dumps(body))
    project.configure(f"""
        judges: {{default: {{model: m, base_url: "{judge.url}"}}}}
        evaluators: {{clear: {{use: coherence}}}}
        monitors: {{all: {{evaluators: [clear]}}}}
    """)

    project.cli("import", "odd.json")
    project.cli("backfill", "all")

    assert project.cli("sql", "SELECT prompt_tokens FROM traces", "--json").json == [{"prompt_tokens": 7}]
    assert project.sql("SELECT status FROM annotations") == [("ok",)] * 3
    prompts = "".join(sent.prompt for sent in judge.requests)
    assert all(text in prompts for text in ("half \ufffd", "18446744073709551617", "a\0b"))


@pytest.mark.parametrize(
    ("command", "code"),
    [
        *((command, 0) for command in ("sql 'FROM spans'", "export out.csv", "status", "report m", "preview m")),
        *((command, 0) for command in ("backfill m --dry-run", "dataset list", "experiment list", "init --force")),
        ("backfill m", 0),
        ("why abc", 1),
        *((command, 2) for command in ("dataset show d", "experiment show e", "experiment compare a b", "diff m")),
    ],
)
def test_a_command_that_only_reads_makes_no_folder_and_names_a_mistyped_one(project, command, code):
    configure(project)
    project.cli(*shlex.split(command), code=code)

    assert "no data folder at typo" in project.cli(*shlex.split(command), "--data", "typo", code=code).err
    assert not any(path.is_dir() for path in project.path.iterdir())


def test_one_missing_folder_among_several_is_an_error(project):
    project.send(span())

    for first, second in ((".spanjudge", "typo"), ("typo", ".spanjudge")):
        assert "typo" in project.cli("sql", "FROM spans", "--data", first, "--data", second, code=2).err
    assert not Path("typo").exists()


def test_a_command_for_one_folder_refuses_several(project):
    project.send(span())

    for second in (["--data", ".spanjudge"], ["--data=.spanjudge"]):
        assert "only `sql`" in project.cli("status", "--data", "other", *second, code=2).err


def test_sql_prints_intervals_and_nanosecond_times(project):
    query = "SELECT INTERVAL 1500 MILLISECONDS AS took, [{a: took}] AS within, make_timestamp_ns(1001) AS began"
    out, err = project.spawn("sql", query, "--json").communicate()  # a process of its own runs without pandas

    assert json.loads(out) == [
        {"took": "PT1.5S", "within": [{"a": "PT1.5S"}], "began": "1970-01-01T00:00:00.000001"}
    ], err
    assert project.store.sql(query)["took"][0] == pd.Timedelta(seconds=1.5)


@pytest.mark.parametrize("value", ["'infinity'::TIMESTAMP", "DATE '12000-01-01'", "to_json('nan'::DOUBLE)"])
def test_a_value_that_python_cannot_hold_is_an_error_that_names_its_column(project, value):
    assert "'odd'" in project.cli("sql", f"SELECT {value} AS odd", code=2).err


def test_wrong_sql_is_bad_usage(project):
    assert "nmae" in project.cli("sql", "SELECT nmae FROM spans", code=2).err


def test_span_text_cannot_drive_the_terminal(project):
    project.send(span("\x1b[2J[red]x"))

    assert "\ufffd[2J[red]x" in project.cli("sql", "SELECT name FROM spans").out


@pytest.fixture
def scored(project):
    project.send(span("=1+1", span_id=1, output='a,"b"\nc'), span("tool", kind="TOOL", span_id=2))
    project.store.log_evaluations(SpanEvaluations("q", pd.DataFrame({"span_id": [f"{1:016x}"], "score": [-0.5]})))
    return project


def test_export_to_parquet_and_json_lines(scored):
    scored.cli("export", "out/all.parquet")
    scored.cli("export", "some.jsonl", "--where", "annotations['q'].score < 0")

    assert pd.read_parquet("out/all.parquet")["eval.q.score"].fillna(9).tolist() == [-0.5, 9]
    (row,) = map(json.loads, Path("some.jsonl").read_text().splitlines())
    assert (row["name"], row["eval.q.score"], row["resource"]) == ("=1+1", -0.5, {"service.name": "tests"})


def test_export_to_csv_keeps_formulas_as_text(scored):
    scored.cli("export", "out.csv")

    with Path("out.csv").open(newline="") as file:
        first, _ = csv.DictReader(file)
    assert (first["name"], first["output"], first["eval.q.score"]) == ("'=1+1", 'a,"b"\nc', "-0.5")


def test_export_of_nothing_has_the_columns_and_an_unknown_format_is_refused(scored):
    scored.cli("export", "none.parquet", "--where", "false")

    assert "eval.q.label" in pd.read_parquet("none.parquet").columns
    assert ".jsonl" in scored.cli("export", "out.xlsx", code=2).err


def test_sql_reads_several_folders_as_one(project):
    for name in "ab":
        Path("one.pb").write_bytes(request(span(name)))
        project.cli("import", "one.pb", "--data", name)

    ran = project.cli("sql", "SELECT name FROM spans ORDER BY 1", "--data", "a", "--data", "b", "--json")
    assert ran.json == [{"name": "a"}, {"name": "b"}]
