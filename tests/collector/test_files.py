import gzip
import io
import json
import zipfile
from pathlib import Path

import pytest

from spanjudge.collector.files import read_file
from spanjudge.errors import SpanjudgeError
from tests.otlp import as_json, log_record, logs_request, request, span

SPANS = request(span(input="Grüße"), span())
LOGS = logs_request(log_record(body={"content": "Hi"}, trace_id=1, span_id=1))
LINE, LOGS_LINE = as_json(SPANS), as_json(LOGS, logs=True)
PRETTY = json.dumps(json.loads(LINE), indent=2, ensure_ascii=False)
TWO_SPANS, ONE_LOG = {"spans_received": 2}, {"logs_received": 1}

FORMS = {
    "protobuf": (SPANS, [TWO_SPANS]),
    "protobuf logs": (LOGS, [ONE_LOG]),
    "protobuf, joined": (SPANS + SPANS, [{"spans_received": 4}]),
    "protobuf, each after its length": (b"".join(len(b).to_bytes(4) + b for b in (SPANS, LOGS)), [TWO_SPANS, ONE_LOG]),
    "protobuf, all rejected": (request(span(trace_id=0)), [{"spans_rejected": 1}]),
    "protobuf logs, all ignored": (logs_request(log_record("", "started")), [{"logs_ignored": 1}]),
    "json": (LINE, [TWO_SPANS]),
    "lines of both signals": (b"\n" + LINE + b"\r\n\r\n" + LOGS_LINE + b"\n", [TWO_SPANS, ONE_LOG]),
    "pretty": (PRETTY.encode(), [TWO_SPANS]),
    "pretty, twice": (f"{PRETTY}\n{PRETTY}".encode(), [TWO_SPANS] * 2),
    "array": (b"[" + LINE + b"," + LOGS_LINE + b"]", [TWO_SPANS, ONE_LOG]),
    "byte order mark": (PRETTY.encode("utf-8-sig"), [TWO_SPANS]),
    "utf-16": (PRETTY.encode("utf-16"), [TWO_SPANS]),
    "a reply of Tempo's API": (b'{"trace": ' + LINE + b', "metrics": {}}', [TWO_SPANS]),
    "old key names": (LINE.replace(b"resourceSpans", b"batches"), [TWO_SPANS]),
}


@pytest.mark.parametrize("pack", [bytes, gzip.compress])
@pytest.mark.parametrize("form", FORMS)
def test_a_file_is_told_by_its_content(tmp_path, form, pack):
    content, counts = FORMS[form]
    (tmp_path / "export.txt").write_bytes(pack(content))
    checked = list(read_file(tmp_path / "export.txt"))

    assert [each.counts for each in checked] == counts
    assert all(each.entry.imported for each in checked)


def test_lines_are_yielded_before_the_rest_is_read(tmp_path):
    (tmp_path / "cut.jsonl").write_bytes(LINE + b"\n" + LINE[:100])
    requests = read_file(tmp_path / "cut.jsonl")

    assert next(requests).counts == TWO_SPANS
    with pytest.raises(SpanjudgeError, match=r"cut\.jsonl, line 2"):
        next(requests)


def zipped(name):
    with zipfile.ZipFile(held := io.BytesIO(), "w") as archive:
        archive.writestr(name, LINE)
    return held.getvalue()


FIXTURES = Path(__file__).parents[1] / "fixtures"
FAULTS = {
    "empty": (b"", "the file is empty"),
    "a line of something else": (
        LINE + b'\n\n{"name": "chat"}\n',
        "line 3: this has the fields 'name', which no known export has",
    ),
    "a line cut short": (LINE + b"\n" + LINE[:19] + b"\n" + LINE, "line 2: not JSON"),
    "a slip in a pretty file": (
        PRETTY.replace('"resource": {', '"resource" {').encode(),
        "line 4, column 18: not JSON",
    ),
    "a field of the wrong type": (b'\n{\n"resourceSpans": 3}', "line 2: .*resourceSpans"),
    "spans in an unknown wrapper": (b'{"found": [' + LINE + b"]}", "line 1: its spans are not where OTLP has them"),
    "metrics": (b'{"resourceMetrics": []}', "line 1: this looks like OTLP metrics"),
    "a dataset": (b"name,input\nchat,Hi\n", "looks like a dataset"),
    "a dataset in lines": (b'{"question": "Hi", "answer": "Hello"}\n', "line 1: this looks like a dataset"),
    "scores": (b"span_id;score\n01;1\n", "looks like a file of evaluations"),
    "saved evaluations": (next(FIXTURES.glob("phoenix/*.parquet")).read_bytes(), "looks like a file of evaluations"),
    "Zipkin": (b'[[{"traceId": "a", "id": "b", "timestamp": 1, "duration": 1}]]', "looks like Zipkin"),
    "a zip": (zipped("traces.json"), "looks like a zip archive"),
    "a workbook": (zipped("xl/workbook.xml"), "looks like a spreadsheet"),
    "a login page": (b"<!doctype html>", "looks like a web page"),
    "a log": (b"started\nstopped\n", "looks like plain text"),
    "a picture": (b"\x89PNG\r\n\x1a\n\xff", "looks like a picture"),
    "other bytes": (b"\x80\x81\xff", "neither OTLP protobuf, Parquet nor text"),
    "Parquet cut short": (b"PAR1" + bytes(40), "damaged or cut short"),
    "protobuf cut short": (SPANS[:-5], "not OTLP protobuf"),
    "gzip cut short": (gzip.compress(LINE)[:-12], "ended before"),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_an_error_names_the_file_the_line_and_the_cause(tmp_path, fault):
    content, message = FAULTS[fault]
    (tmp_path / "export").write_bytes(content)

    with pytest.raises(SpanjudgeError, match=f"export[,:] .*{message}"):
        list(read_file(tmp_path / "export"))


def test_an_import_fails_if_every_span_of_a_file_is_rejected(project):
    (project.path / "bad.pb").write_bytes(request(span(trace_id=0)))

    assert "nothing was imported" in project.cli("import", "bad.pb", code=1).err


def test_evaluation_events_in_a_file_are_stored_and_counted(project):
    stated = {"gen_ai.evaluation.name": "tone", "gen_ai.evaluation.score.value": 0.5}
    (project.path / "spans.pb").write_bytes(request(span(events=[("gen_ai.evaluation.result", stated)])))
    record = log_record("gen_ai.evaluation.result", trace_id=1, span_id=1, attributes=stated)
    (project.path / "logs.pb").write_bytes(logs_request(record))

    assert "1 spans, 0 log records and 2 evaluations" in project.cli("import", "spans.pb", "logs.pb").out
    assert project.sql("SELECT name, score FROM results") == [("tone", 0.5)] * 2


def test_a_missing_file_is_named(tmp_path):
    with pytest.raises(SpanjudgeError, match="absent: No such file"):
        list(read_file(tmp_path / "absent"))
