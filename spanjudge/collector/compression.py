"""Inflates a request's body as it arrives, in steps small enough to stop at a limit."""

import sys
import zlib
from collections.abc import Callable, Iterator
from typing import Protocol

from spanjudge.collector.limits import BadRequest

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

STEP_BYTES = 1 << 20
FEED_BYTES = 16 << 10  # both libraries copy the input that they have not used yet, once for each member


class _Member(Protocol):
    """One gzip member or zstd frame. It keeps the input that `max_length` left unread."""

    @property
    def eof(self) -> bool: ...
    @property
    def unused_data(self) -> bytes: ...
    def decompress(self, data: bytes, max_length: int) -> bytes: ...


class _ZlibMember:
    def __init__(self) -> None:
        self._stream = zlib.decompressobj(zlib.MAX_WBITS | 32)  # 32: a gzip or a zlib header
        self.eof, self.unused_data = False, b""

    def decompress(self, data: bytes, max_length: int) -> bytes:
        piece = self._stream.decompress(self._stream.unconsumed_tail + data, max_length)
        self.eof, self.unused_data = self._stream.eof, self._stream.unused_data
        return piece


CONTENT_ENCODINGS: dict[bytes, Callable[[], _Member]] = {
    **dict.fromkeys((b"gzip", b"x-gzip", b"deflate"), _ZlibMember),
    b"zstd": zstd.ZstdDecompressor,
}


class Inflater:
    """Inflates a body of one member or several."""

    def __init__(self, content_encoding: bytes) -> None:
        self._new_member = CONTENT_ENCODINGS[content_encoding]
        self._member: _Member | None = None

    @property
    def unfinished(self) -> bool:
        return self._member is not None

    def inflate(self, chunk: bytes) -> Iterator[bytes]:
        for start in range(0, len(chunk), FEED_BYTES):
            data, piece = chunk[start : start + FEED_BYTES], b""
            while data or (self._member and len(piece) == STEP_BYTES):
                member = self._member or self._new_member()
                try:
                    piece = member.decompress(data, STEP_BYTES)
                except (zlib.error, zstd.ZstdError) as error:
                    raise BadRequest(f"the body does not match its Content-Encoding: {error}") from error
                self._member, data = (None, member.unused_data) if member.eof else (member, b"")
                yield piece
