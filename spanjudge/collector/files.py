"""OTLP files, for `spanjudge import`. What a file holds is told by its content, never by its name."""

import gzip
import io
import json
import re
import zlib
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO

from spanjudge.collector.checking import Checked, check
from spanjudge.collector.limits import BadRequest, TooLarge
from spanjudge.collector.otlp import messages as otlp
from spanjudge.errors import SpanjudgeError

MAX_REQUEST_BYTES = 256 << 20  # a file of JSON Lines may be of any size
HEAD_BYTES = 4096

_GZIP = b"\x1f\x8b"
_SIGNAL_KEY = re.compile(r'"(?:resource_?(spans|logs)|batches)"\s*:', re.IGNORECASE)
_SPAN_ID_KEY = re.compile(r'"span_?id"\s*:', re.IGNORECASE)
_BETWEEN_REQUESTS = re.compile(r"[\s\ufeff,\[\]]*")


def read_file(path: Path) -> Iterator[Checked]:
    """Each export request in the file, marked as imported.

    Raises `SpanjudgeError`, naming the file and line, on reaching something that is not OTLP.
    """
    try:
        with path.open("rb") as raw, gzip.open(raw) if raw.peek(2)[:2] == _GZIP else raw as file:
            head = file.peek(HEAD_BYTES)[:HEAD_BYTES]
            if not head:
                raise SpanjudgeError(f"{path}: the file is empty")
            # 0x12 starts every attribute's value and every list of spans in protobuf, and cannot stand in JSON.
            if b"\x12" in head and head[0] <= ord("\n"):
                with _located(str(path)):
                    yield from map(_check_protobuf, _frames(file) if head[0] < ord("\n") else [_rest(file)])
            else:
                with io.TextIOWrapper(file, json.detect_encoding(head)) as text:
                    yield from _json_requests(text, path)
    except UnicodeError as error:
        raise SpanjudgeError(f"{path}: neither OTLP protobuf nor JSON in UTF-8 ({error})") from error
    except (OSError, EOFError, zlib.error) as error:
        raise SpanjudgeError(f"{path}: {getattr(error, 'strerror', None) or error}") from error


@contextmanager
def _located(place: str) -> Iterator[None]:
    try:
        yield
    except BadRequest as error:
        raise SpanjudgeError(f"{place}: {error}") from error


def _check_size(size: int) -> None:
    if size > MAX_REQUEST_BYTES:
        raise TooLarge(f"one request is larger than {MAX_REQUEST_BYTES >> 20} MiB; split it into JSON Lines")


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


def _json_requests(file: IO[str], path: Path) -> Iterator[Checked]:
    """JSON Lines a line at a time, and any other layout as one text."""
    number, in_lines = 0, False
    while line := file.readline(MAX_REQUEST_BYTES + 1):
        number += 1
        request = line.strip().removeprefix("\ufeff")
        if request.startswith("{") and (request.endswith("}") or (in_lines and request != "{")):
            in_lines = True
            with _located(f"{path}, line {number}"):
                _check_size(len(line))
                yield _check_json(request)
        elif request:
            yield from _spread_requests(line + file.read(MAX_REQUEST_BYTES + 1 - len(line)), path, number)


def _spread_requests(text: str, path: Path, number: int) -> Iterator[Checked]:
    """Requests laid out in any way, one after another or in an array. The text starts on line `number`."""
    start = end = 0
    while (gap := _BETWEEN_REQUESTS.match(text, end)) and gap.end() < len(text):
        number += text.count("\n", start, gap.end())
        start = gap.end()
        with _located(f"{path}, line {number}"):
            _check_size(len(text))
            try:
                _, end = json.JSONDecoder().raw_decode(text, start)
            except json.JSONDecodeError as error:
                line = number + text.count("\n", start, error.pos)
                raise SpanjudgeError(f"{path}, line {line}, column {error.colno}: not JSON: {error.msg}") from error
            except (ValueError, RecursionError) as error:
                raise BadRequest(f"not OTLP/JSON: {error}") from error
            yield _check_json(text[start:end])


def _check_json(request: str) -> Checked:
    key = _SIGNAL_KEY.search(request)
    if key is None and request != "{}":
        raise BadRequest("not OTLP traces or logs: expected an object with resourceSpans or resourceLogs")
    signal: otlp.Signal = "logs" if key and (key[1] or "").lower() == "logs" else "spans"
    checked = check(request.encode(), signal, "json", imported=True)
    if not checked.counts and _SPAN_ID_KEY.search(request):
        raise BadRequest("its spans are not where OTLP has them: under resourceSpans, scopeSpans and spans")
    return checked
