"""Reading OTLP messages, the same whether they came as protobuf or as JSON."""

import base64
import json
import math
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from types import ModuleType
from typing import Any, Literal

from opentelemetry.proto.collector.logs.v1.logs_service_pb2 import ExportLogsServiceRequest
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

from spanjudge.collector.limits import BadRequest
from spanjudge.collector.otlp import from_json, from_protobuf
from spanjudge.storage.inbox import Encoding

Signal = Literal["spans", "logs"]  # named for the table that it fills
Message = Any  # a protobuf message, or its twin from `from_json`

_CODECS: dict[Encoding, tuple[ModuleType, dict[Signal, Message]]] = {
    "protobuf": (from_protobuf, {"spans": ExportTraceServiceRequest, "logs": ExportLogsServiceRequest}),
    "json": (from_json, {"spans": from_json.TraceRequest, "logs": from_json.LogsRequest}),
}

TRACE_ID_BYTES, SPAN_ID_BYTES = 16, 8
NO_TRACE, NO_SPAN = "00" * TRACE_ID_BYTES, "00" * SPAN_ID_BYTES


def decode(body: bytes, signal: Signal, encoding: Encoding) -> Message:
    """The export request in a body that `decode_untrusted` has returned. Raises `BadRequest` for others."""
    codec, messages = _CODECS[encoding]
    return codec.decode(body, messages[signal])


def decode_untrusted(body: bytes, signal: Signal, encoding: Encoding, reasons: Counter[str]) -> tuple[bytes, Message]:
    """The body, mended if need be, and the request in it. Records that had to be left out are counted in `reasons`."""
    codec, messages = _CODECS[encoding]
    codec.check_parts(body, messages[signal])
    try:
        return body, decode(body, signal, encoding)
    except BadRequest:
        body = codec.repair(body, messages[signal], reasons)
        return body, decode(body, signal, encoding)


def spans(request: Message) -> Iterator[Message]:
    for resource in request.resource_spans:
        for scope in resource.scope_spans:
            yield from scope.spans


def log_records(request: Message) -> Iterator[Message]:
    for resource in request.resource_logs:
        for scope in resource.scope_logs:
            yield from scope.log_records


def event_name(record: Message, attributes: dict[str, Any]) -> str:
    """A log record's event name, which older SDKs send as an attribute."""
    return str(record.event_name or attributes.get("event.name") or "")


def span_ids(span: Message) -> tuple[str, str, str | None]:
    """Trace, span and parent id in lower-case hex. Raises `ValueError`, naming the one that is invalid."""
    trace_id, span_id = record_ids(span)
    if not (sent := span.parent_span_id):
        return trace_id, span_id, None
    parent_id = hex_id(sent, SPAN_ID_BYTES)
    if parent_id is None:
        raise ValueError("the parent span id is not 8 bytes (16 hex digits)")
    return trace_id, span_id, None if parent_id == NO_SPAN else parent_id


def record_ids(record: Message) -> tuple[str, str]:
    """Trace and span id in lower-case hex. Raises `ValueError`, naming the one that is invalid."""
    trace_id, span_id = hex_id(record.trace_id, TRACE_ID_BYTES), hex_id(record.span_id, SPAN_ID_BYTES)
    if trace_id is None or trace_id == NO_TRACE:
        raise ValueError("the trace id is all zero or not 16 bytes (32 hex digits)")
    if span_id is None or span_id == NO_SPAN:
        raise ValueError("the span id is all zero or not 8 bytes (16 hex digits)")
    return trace_id, span_id


def hex_id(sent: bytes | str, size: int) -> str | None:
    """An id of `size` bytes in lower-case hex, or None. JSON should have hex; stock protobuf printers write base64."""
    if isinstance(sent, str):
        try:
            sent = bytes.fromhex(sent) if len(sent) == 2 * size else base64.b64decode(sent, b"-_", validate=True)
        except ValueError:
            return None
    return sent.hex() if len(sent) == size else None


def attributes(pairs: Sequence[Message]) -> dict[str, Any]:
    """Key-value pairs as plain data. Of a key sent twice, the last value counts."""
    return {pair.key: (value := pair.value).string_value or plain(value) for pair in pairs[:]}  # a list is faster


def plain(value: Message) -> Any:
    """An `AnyValue` as data that JSON can hold: bytes become base64, and NaN and the infinities their names."""
    which = value.WhichOneof("value")
    return _READERS[which](getattr(value, which)) if which in _READERS else None


def _integer(sent: int | float | str) -> int | float | str:
    if isinstance(sent, int):
        return sent
    if isinstance(sent, str):
        try:
            return int(sent)
        except ValueError:
            pass
    number = _double(sent)
    return int(number) if isinstance(number, float) and number.is_integer() and abs(number) <= 2**53 else number


def _double(sent: float | str) -> float | str:
    try:
        number = float(sent)
    except ValueError:
        return sent
    if math.isfinite(number):
        return number
    return sent if isinstance(sent, str) else json.dumps(number)


_READERS: dict[str, Callable[[Any], Any]] = {
    "string_value": str,
    "bool_value": bool,
    "int_value": _integer,
    "double_value": _double,
    "bytes_value": lambda sent: sent if isinstance(sent, str) else base64.b64encode(sent).decode(),
    "array_value": lambda sent: [plain(item) for item in sent.values],
    "kvlist_value": lambda sent: attributes(sent.values),
}
