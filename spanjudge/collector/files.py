"""The files for `spanjudge import`. What a file holds is told by its content, never by its name."""

import gzip
import io
import json
import re
import zlib
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import IO, Any

from spanjudge.collector import formats
from spanjudge.collector.checking import Checked, check
from spanjudge.collector.formats import lookalikes, phoenix, tables
from spanjudge.collector.formats.batch import Batch, ImportedResults
from spanjudge.collector.limits import BadRequest, TooLarge
from spanjudge.collector.otlp import messages as otlp
from spanjudge.errors import SpanjudgeError

MAX_REQUEST_BYTES = 256 << 20  # a file of JSON Lines may be of any size
HEAD_BYTES = 4096

_GZIP = b"\x1f\x8b"
_SIGNAL_KEY = re.compile(r'"(?:resource_?(spans|logs)|batches)"\s*:', re.IGNORECASE)
_STARTS_AS_OTLP = re.compile(r"\{\s*" + _SIGNAL_KEY.pattern, re.IGNORECASE)
_SPAN_ID_KEY = re.compile(r'"span_?id"\s*:', re.IGNORECASE)
_BETWEEN_REQUESTS = re.compile(r"[\s\ufeff,\[\]]*")


def read_file(path: Path, project: str | None = None) -> Iterator[Checked | ImportedResults]:
    """What the file holds, as export requests that are marked as imported, and results.

    Raises `SpanjudgeError`, naming the file and line, at the first record that it cannot read.
    """
    batch = Batch(project)
    with _located(str(path)):
        try:
            yield from _read(path, batch)
        except SpanjudgeError:
            yield from batch.finish()
            raise
        yield from batch.finish()


def _read(path: Path, batch: Batch) -> Iterator[Checked | ImportedResults]:
    try:
        with path.open("rb") as raw, gzip.open(raw) if raw.peek(2)[:2] == _GZIP else raw as file:
            head = file.peek(HEAD_BYTES)[:HEAD_BYTES]
            if not head:
                raise BadRequest("the file is empty")
            # 0x12 starts every attribute's value and every list of spans in protobuf, and cannot stand in JSON.
            if b"\x12" in head and head[0] <= ord("\n"):
                yield from map(_check_protobuf, _frames(file) if head[0] < ord("\n") else [_rest(file)])
            elif head.startswith(b"PAR1"):
                yield from _read_all(tables.parquet_rows(file), _read_record, path, batch)
            elif refusal := lookalikes.by_start(head):
                raise BadRequest(refusal)
            else:
                with io.TextIOWrapper(file, json.detect_encoding(head), newline="") as text:
                    if head.decode(text.encoding, "ignore").lstrip()[:1] in "{[":
                        yield from _read_all(_json_values(text, path), _read_json, path, batch)
                    else:
                        yield from _read_all(tables.csv_rows(text, MAX_REQUEST_BYTES), _read_record, path, batch)
    except UnicodeError as error:
        raise BadRequest(f"neither OTLP protobuf, Parquet nor text in UTF-8 ({error})") from error
    except (OSError, EOFError, zlib.error) as error:
        raise BadRequest(str(getattr(error, "strerror", None) or error)) from error


def _read_all(
    values: Iterator[tuple[str, Any]],
    read: Callable[[Any, Batch], Iterator[Checked | ImportedResults]],
    path: Path,
    batch: Batch,
) -> Iterator[Checked | ImportedResults]:
    for place, value in values:
        with _located(f"{path}, {place}"):
            yield from read(value, batch)


@contextmanager
def _located(place: str, kind: type[Exception] = SpanjudgeError) -> Iterator[None]:
    try:
        yield
    except BadRequest as error:
        raise kind(f"{place}: {error}") from error


def _check_size(size: int) -> None:
    if size > MAX_REQUEST_BYTES:
        limit = f"{MAX_REQUEST_BYTES >> 20} MiB"
        raise TooLarge(f"one request, or JSON that is not in lines, is larger than {limit}; split it into JSON Lines")


def _rest(file: io.BufferedIOBase) -> bytes:
    body = file.read(MAX_REQUEST_BYTES + 1)
    _check_size(len(body))
    return body


def _frames(file: io.BufferedIOBase) -> Iterator[bytes]:
    """The Collector's file exporter writes each request after its length."""
    while prefix := file.read(4):
        size = int.from_bytes(prefix)
        _check_size(size)
        body = file.read(size)
        if len(prefix) + len(body) < 4 + size:
            raise BadRequest("the file is cut short, or is not OTLP")
        yield body


def _check_protobuf(body: bytes) -> Checked:
    """Either signal may parse as the other, but neither has a field that reads as the other's ids or times."""
    spans = check(body, "spans", "protobuf", imported=True)
    if spans.received:
        return spans
    records = otlp.log_records(otlp.decode_untrusted(body, "logs", "protobuf", Counter())[1])
    is_logs = any(record.time_unix_nano or record.observed_time_unix_nano or record.span_id for record in records)
    return check(body, "logs", "protobuf", imported=True) if is_logs else spans


def _json_values(file: IO[str], path: Path) -> Iterator[tuple[str, str]]:
    """Each value's place and text: JSON Lines a line at a time, and any other layout as one text."""
    number, in_lines = 0, False
    while line := file.readline(MAX_REQUEST_BYTES + 1):
        number += 1
        value = line.strip().removeprefix("\ufeff")
        if value.startswith("{") and (value.endswith("}") or (in_lines and value != "{")):
            in_lines = True
            with _located(f"{path}, line {number}"):
                _check_size(len(line))
            yield f"line {number}", value
        elif value:
            yield from _spread_values(line + file.read(MAX_REQUEST_BYTES + 1 - len(line)), path, number)


def _spread_values(text: str, path: Path, number: int) -> Iterator[tuple[str, str]]:
    """Values laid out in any way, one after another or in an array. The text starts on line `number`."""
    start = end = 0
    while (gap := _BETWEEN_REQUESTS.match(text, end)) and gap.end() < len(text):
        number += text.count("\n", start, gap.end())
        start = gap.end()
        with _located(f"{path}, line {number}"):
            _check_size(len(text))
            try:
                end = json.JSONDecoder().raw_decode(text, start)[1]
            except json.JSONDecodeError as error:
                line = number + text.count("\n", start, error.pos)
                raise SpanjudgeError(f"{path}, line {line}, column {error.colno}: not JSON: {error.msg}") from error
            except (ValueError, RecursionError) as error:
                raise BadRequest(f"not JSON: {error}") from error
        yield f"line {number}", text[start:end]


def _read_json(text: str, batch: Batch) -> Iterator[Checked | ImportedResults]:
    if _STARTS_AS_OTLP.match(text) or text == "{}":
        yield from _read_otlp(text, batch)
        return
    try:
        records = formats.records_in(json.loads(text))
    except (ValueError, RecursionError) as error:
        raise BadRequest(f"not JSON: {getattr(error, 'msg', error)}") from error
    if not (records and formats.reader_of(records[0])) and _SIGNAL_KEY.search(text):
        yield from _read_otlp(text, batch)
        return
    for number, record in enumerate(records, 1):
        with _located(f"record {number}", BadRequest) if len(records) > 1 else nullcontext():
            yield from _read_record(record, batch)


def _read_record(record: Any, batch: Batch) -> Iterator[Checked | ImportedResults]:
    formats.read(record, batch)
    yield from batch.take_if_full()


def _read_otlp(request: str, batch: Batch) -> Iterator[Checked | ImportedResults]:
    key = _SIGNAL_KEY.search(request)
    signal: otlp.Signal = "logs" if key and (key[1] or "").lower() == "logs" else "spans"
    checked = check(request.encode(), signal, "json", imported=True)
    if not checked.counts and _SPAN_ID_KEY.search(request):
        raise BadRequest("its spans are not where OTLP has them: under resourceSpans, scopeSpans and spans")
    if signal == "spans" and phoenix.ANNOTATION_MARK in request:
        phoenix.read_attached(otlp.decode(checked.entry.body, "spans", "json"), batch)
    yield checked
    yield from batch.take_if_full()
