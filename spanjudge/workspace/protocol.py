"""What a client and a server agree on: paths, headers, Arrow streams, and how an error travels."""

import io
import json
from collections.abc import Iterable, Iterator
from typing import IO

import pyarrow as pa

from spanjudge import errors
from spanjudge.errors import SpanjudgeError

VERSION = "1"  # raise it for a change that an older client or server would misread
VERSION_HEADER = "Spanjudge-Protocol"  # on the reply to /healthz, which needs no token
KEY_HEADER = "Idempotency-Key"
PREFIX = "/v1/workspace"
ARROW = "application/vnd.apache.arrow.stream"

# A stream that fails has a line of JSON in place of this end, so no Arrow reader takes it for a whole one.
_END_OF_STREAM = b"\xff\xff\xff\xff\0\0\0\0"
_PROBLEM_START = b'\n{"detail": '
_MAX_DETAIL_CHARS = 4_000
_TAIL_BYTES = 64 << 10
# An allocator reuses buffers of this size, where it would map fresh pages for each larger one.
_BATCH_BYTES = 8 << 20


def problem(error: SpanjudgeError) -> bytes:
    """`type` is the nearest class in `errors`, which the client raises again."""
    kind = next(each for each in type(error).__mro__ if each.__module__ == errors.__name__)
    return b"\n" + json.dumps({"detail": str(error)[:_MAX_DETAIL_CHARS], "type": kind.__name__}).encode()


def error_of(body: bytes) -> SpanjudgeError | None:
    """The error in what `problem` wrote. None for any other body."""
    try:
        found = json.loads(body)
        kind = vars(errors)[found["type"]]
        return kind(found["detail"]) if issubclass(kind, SpanjudgeError) else None
    except (ValueError, KeyError, TypeError):
        return None


def arrow_chunks(parts: Iterable[pa.Table]) -> Iterator[bytes]:
    """One Arrow stream of tables that share a schema, of which there is at least one."""
    sink, stream = io.BytesIO(), None
    for part in parts:
        stream = stream or pa.ipc.new_stream(sink, part.schema, options=pa.ipc.IpcWriteOptions(compression="lz4"))
        for batch in part.to_batches(max(part.num_rows * _BATCH_BYTES // max(part.nbytes, _BATCH_BYTES), 1)):
            stream.write_batch(batch)
            yield _taken(sink)
    assert stream is not None
    stream.close()
    yield _taken(sink)


def stream_error(file: IO[bytes]) -> SpanjudgeError | None:
    """The error that ended this stream. Raises `EOFError` if it was cut short."""
    file.seek(max(file.seek(0, io.SEEK_END) - _TAIL_BYTES, 0))
    if (tail := file.read()).endswith(_END_OF_STREAM):
        return None
    if error := error_of(tail[tail.rfind(_PROBLEM_START) :]):
        return error
    raise EOFError("the reply was cut short")


def arrow_parts(file: IO[bytes]) -> Iterator[pa.Table]:
    """The tables of a whole stream, of which there is at least one. This closes the file."""
    with file:
        file.seek(0)
        stream, is_empty = pa.ipc.open_stream(file), True
        for batch in stream:
            is_empty = False
            yield pa.Table.from_batches([batch])
        if is_empty:
            yield stream.schema.empty_table()


def _taken(sink: io.BytesIO) -> bytes:
    written = sink.getvalue()
    sink.seek(0)
    sink.truncate()
    return written
