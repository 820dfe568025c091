"""OTLP protobuf. Its parser takes all of a request or nothing, so the rare one that it refuses is mended by hand."""

import functools
from collections import Counter
from collections.abc import Iterator
from typing import Any

from google.protobuf.message import DecodeError

from spanjudge.collector.limits import FREE_PARTS, TOO_DEEP, TOO_MANY_PARTS, BadRequest, TooLarge

Descriptor = Any

BYTES_PER_PART = 8  # the densest real data, an embedding, takes 11
PARSER_DEPTH = 100  # messages within messages

_VARINT, _SIZED, _FIXED_BYTES = 0, 2, {1: 8, 5: 4}  # wire types
_LIST_TAGS = bytes(number << 3 | _SIZED for number in (1, 2, 3, 4, 6, 9, 11, 13))  # of every repeated field in OTLP
_RECORDS = ("Span", "LogRecord")
_MALFORMED = "a field is malformed or cut short"


def decode(body: bytes, message: Any) -> Any:
    """Raises `BadRequest` unless all of the request is sound."""
    try:
        return message.FromString(body)
    except DecodeError as error:
        raise BadRequest(f"not OTLP protobuf: {error}") from error


def check_parts(body: bytes, message: Any) -> None:
    """Raises `TooLarge` for a request that would take far more memory decoded than a real one of its size."""
    if len(body) <= 2 * FREE_PARTS:
        return
    if len(body) - len(body.translate(None, _LIST_TAGS)) <= FREE_PARTS + len(body) // BYTES_PER_PART:
        return  # there are too few tags, even counting text that looks like them
    parts = 0
    walks = [(_fields(body, 0, len(body)), _layout(message.DESCRIPTOR))]
    while walks:
        fields, layout = walks[-1]
        try:
            tag, _, start, end = next(fields)
        except (StopIteration, ValueError):  # a fault is for `decode` to find
            walks.pop()
            continue
        if field := layout.get(tag):
            parts += field.is_repeated
            if parts > FREE_PARTS + start // BYTES_PER_PART:
                raise TooLarge(TOO_MANY_PARTS)
            if field.message_type and start < end and len(walks) <= PARSER_DEPTH:
                walks.append((_fields(body, start, end), _layout(field.message_type)))


def repair(body: bytes, message: Any, reasons: Counter[str]) -> bytes:
    """The request with U+FFFD for invalid UTF-8, and without the spans or log records that are counted in `reasons`."""
    try:
        return bytes(_mended(body, 0, len(body), message.DESCRIPTOR, 0, reasons))
    except ValueError as error:
        raise BadRequest(f"not OTLP protobuf: {error}") from error


def _mended(body: bytes, start: int, end: int, message: Descriptor, depth: int, reasons: Counter[str]) -> bytearray:
    if depth > PARSER_DEPTH:
        raise ValueError(TOO_DEEP)
    mended, layout = bytearray(), _layout(message)
    for tag, first, inner, last in _fields(body, start, end):
        content: bytes | bytearray
        if (field := layout.get(tag)) is None:
            mended += body[first:last]
            continue
        if field.message_type is None:
            content = body[inner:last].decode(errors="replace").encode()
        else:
            try:
                content = _mended(body, inner, last, field.message_type, depth + 1, reasons)
            except ValueError as error:
                if field.message_type.name not in _RECORDS:
                    raise
                reasons[str(error)] += 1
                continue
        mended += _varint(tag) + _varint(len(content)) + content
    return mended


@functools.cache
def _layout(message: Descriptor) -> dict[int, Any]:
    """The fields that hold text or other messages, by tag."""
    sized = (field for field in message.fields if field.type in (field.TYPE_STRING, field.TYPE_MESSAGE))
    return {field.number << 3 | _SIZED: field for field in sized}


def _fields(body: bytes, at: int, end: int) -> Iterator[tuple[int, int, int, int]]:
    """Each field's tag, and where the field starts, its content starts, and both end. Raises `ValueError`."""
    while (first := at) < end:
        tag, at = _read_varint(body, at, end)
        wire_type = tag & 7
        if wire_type == _SIZED:
            size, at = _read_varint(body, at, end)
        elif wire_type == _VARINT:
            size = _read_varint(body, at, end)[1] - at
        else:
            size = _FIXED_BYTES.get(wire_type, end)
        if tag < 8 or at + size > end:
            raise ValueError(_MALFORMED)
        yield tag, first, at, at + size
        at += size


def _read_varint(body: bytes, at: int, end: int) -> tuple[int, int]:
    value = shift = 0
    while at < end and shift < 64:
        byte = body[at]
        value, at, shift = value | (byte & 0x7F) << shift, at + 1, shift + 7
        if byte < 0x80:
            return value, at
    raise ValueError(_MALFORMED)


def _varint(value: int) -> bytes:
    return bytes([value]) if value < 0x80 else bytes([value & 0x7F | 0x80]) + _varint(value >> 7)
