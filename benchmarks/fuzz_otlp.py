"""Fuzzes OTLP decoding: a body is refused with a reason, or the writer makes sound rows of all that was acknowledged.

    pip install atheris
    python benchmarks/fuzz_otlp.py CORPUS_DIR -max_total_time=180

Start the corpus with a few small requests. Each input is tried as both signals, in both encodings, and as a file.
"""

import json
import sys
import tempfile
from pathlib import Path

import atheris

with atheris.instrument_imports(include=["spanjudge.collector"]):
    from spanjudge.collector.checking import Checked, check
    from spanjudge.collector.files import read_file
    from spanjudge.collector.limits import BadRequest
    from spanjudge.collector.rows import log_rows, span_rows
    from spanjudge.errors import SpanjudgeError
    from spanjudge.storage.inbox import Queued

JSON_COLUMNS = {"attributes", "resource", "events", "links", "otel", "body"}
JSON_COLUMNS |= {"input_messages", "output_messages", "tool_calls", "available_tools", "documents"}


def refuse_constant(name: str) -> None:
    raise AssertionError(f"{name} is not JSON")


def store(checked: Checked) -> None:
    if not checked.received:
        return
    make_rows = span_rows if checked.entry.table == "spans" else log_rows
    rows = make_rows([Queued(checked.entry, last_seq=10**9, received_us=10**15)]).to_pylist()
    assert len(rows) == checked.received <= checked.entry.count
    for row in rows:
        assert "could not be normalised" not in (row.get("warning") or ""), row["warning"]
        for column in JSON_COLUMNS & row.keys():
            json.loads(row[column] or "null", parse_constant=refuse_constant)


def try_body(body: bytes, file: Path) -> None:
    for signal in ("spans", "logs"):
        for encoding in ("protobuf", "json"):
            try:
                checked = check(body, signal, encoding)
            except BadRequest as error:
                str(error).encode()  # it has to fit into a reply
                continue
            checked.message.encode()
            store(checked)
    file.write_bytes(body)
    try:
        list(read_file(file))
    except SpanjudgeError as error:
        str(error).encode()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        atheris.Setup(sys.argv, lambda body: try_body(body, Path(folder) / "export"))
        atheris.Fuzz()
