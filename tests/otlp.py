"""Builds OTLP requests for tests: `request(span(input="Hi", output="Hello"))`."""

import base64
import json
import secrets
import time

from google.protobuf import json_format
from opentelemetry.proto.collector.logs.v1.logs_service_pb2 import ExportLogsServiceRequest
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest
from opentelemetry.proto.common.v1.common_pb2 import AnyValue, ArrayValue, KeyValue, KeyValueList
from opentelemetry.proto.logs.v1.logs_pb2 import LogRecord
from opentelemetry.proto.trace.v1.trace_pb2 import Span, Status


def new_trace_id():
    return secrets.token_hex(16)


def new_span_id():
    return secrets.token_hex(8)


def span(
    name="chat",
    *,
    kind="LLM",
    trace_id=None,
    span_id=None,
    parent_id=None,
    input=None,
    output=None,
    documents=(),
    session_id=None,
    attributes=None,
    events=(),
    status="OK",
    start_ns=None,
    end_ns=None,
    **fields,
):
    """An OpenInference span, or with `kind=None` a plain one.

    Ids are hex or small numbers, and new unless given. `documents` are texts, and `events` (name, attributes) pairs.
    Other keywords are fields of the protobuf message.
    """
    sent = {"openinference.span.kind": kind, "input.value": input, "output.value": output, "session.id": session_id}
    for side, role, text in (("input", "user", input), ("output", "assistant", output)):
        if kind == "LLM" and text is not None:
            sent |= {f"llm.{side}_messages.0.message.role": role, f"llm.{side}_messages.0.message.content": text}
    for position, content in enumerate(documents):
        prefix = f"retrieval.documents.{position}.document"
        sent |= {f"{prefix}.id": f"doc-{position}", f"{prefix}.content": content}
    start_ns = time.time_ns() - 10**9 if start_ns is None else start_ns
    return Span(
        name=name,
        trace_id=_id(new_trace_id() if trace_id is None else trace_id, 16),
        span_id=_id(new_span_id() if span_id is None else span_id, 8),
        parent_span_id=_id(parent_id or "", 8),
        start_time_unix_nano=start_ns,
        end_time_unix_nano=start_ns + 10**8 if end_ns is None else end_ns,
        attributes=pairs({key: value for key, value in sent.items() if value is not None} | (attributes or {})),
        events=[Span.Event(name=event, time_unix_nano=start_ns, attributes=pairs(held)) for event, held in events],
        status=Status(code=f"STATUS_CODE_{status}"),
        **fields,
    )


def request(*spans, project="tests", resource=None, scope="tests"):
    """The protobuf body that exports the spans."""
    attributes = pairs(({"service.name": project} if project else {}) | (resource or {}))
    scope_spans = [{"scope": {"name": scope}, "spans": spans}]
    resource_spans = [{"resource": {"attributes": attributes}, "scope_spans": scope_spans}]
    return ExportTraceServiceRequest(resource_spans=resource_spans).SerializeToString()


def log_record(event_name="gen_ai.user.message", body=None, *, trace_id="", span_id="", attributes=None, time_ns=None):
    """A log record, such as `log_record("gen_ai.user.message", {"content": "Hi"}, trace_id=1, span_id=1)`."""
    return LogRecord(
        event_name=event_name,
        body=any_value(body),
        trace_id=_id(trace_id, 16),
        span_id=_id(span_id, 8),
        attributes=pairs(attributes or {}),
        time_unix_nano=time.time_ns() if time_ns is None else time_ns,
    )


def logs_request(*records):
    """The protobuf body that exports the log records."""
    return ExportLogsServiceRequest(resource_logs=[{"scope_logs": [{"log_records": records}]}]).SerializeToString()


def as_json(body, *, logs=False):
    """A protobuf body as OTLP/JSON, with hex ids and enums as numbers."""
    message = (ExportLogsServiceRequest if logs else ExportTraceServiceRequest).FromString(body)
    printed = json_format.MessageToJson(message, use_integers_for_enums=True, indent=None)
    return json.dumps(json.loads(printed, object_hook=_hex_ids)).encode()


def pairs(attributes):
    return [KeyValue(key=key, value=any_value(value)) for key, value in attributes.items()]


def any_value(value):
    if value is None:
        return AnyValue()
    if isinstance(value, dict):
        return AnyValue(kvlist_value=KeyValueList(values=pairs(value)))
    if isinstance(value, list | tuple):
        return AnyValue(array_value=ArrayValue(values=map(any_value, value)))
    field = {str: "string", bool: "bool", int: "int", float: "double", bytes: "bytes"}[type(value)]
    return AnyValue(**{f"{field}_value": value})


def _id(value, size):
    return value.to_bytes(size) if isinstance(value, int) else bytes.fromhex(value)


def _hex_ids(message):
    ids = message.keys() & {"traceId", "spanId", "parentSpanId"}
    return message | {key: base64.b64decode(message[key]).hex() for key in ids}
