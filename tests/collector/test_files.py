import gzip
import json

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


FAULTS = {
    "empty": (b"", "the file is empty"),
    "a line of something else": (LINE + b'\n\n{"name": "chat"}\n', "line 3: not OTLP traces or logs"),
    "a line cut short": (LINE + b"\n" + LINE[:19] + b"\n" + LINE, "line 2: not JSON"),
    "a slip in a pretty file": (
        PRETTY.replace('"resource": {', '"resource" {').encode(),
        "line 4, column 18: not JSON",
    ),
    "a field of the wrong type": (b'\n{\n"resourceSpans": 3}', "line 2: .*resourceSpans"),
    "spans in an unknown wrapper": (b'{"found": [' + LINE + b"]}", "line 1: its spans are not where OTLP has them"),
    "metrics": (b'{"resourceMetrics": []}', "line 1: not OTLP traces or logs"),
    "csv": (b"name,input\nchat,Hi\n", "line 1, column 1: not JSON"),
    "a picture": (b"\x89PNG\r\n\x1a\n\xff", "neither OTLP protobuf nor JSON"),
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


def test_a_missing_file_is_named(tmp_path):
    with pytest.raises(SpanjudgeError, match="absent: No such file"):
        list(read_file(tmp_path / "absent"))
