"""What is sent, in either encoding and with each sender's quirks, is what is stored."""

import base64
import json
import math
import time

import pyarrow as pa
import pytest
from google.protobuf import json_format
from hypothesis import given, settings
from hypothesis import strategies as st
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest
from opentelemetry.proto.trace.v1.trace_pb2 import Span

from spanjudge.collector.checking import check
from spanjudge.collector.limits import FREE_PARTS, MAX_NESTING, BadRequest, TooLarge
from spanjudge.collector.rows import log_rows, span_rows
from spanjudge.privacy.pseudonyms import StorageRedactor
from spanjudge.storage import schema
from spanjudge.storage.inbox import Queued
from tests.otlp import as_json, log_record, logs_request, pairs, request, span

NOW_NS = time.time_ns()
each_encoding = pytest.mark.parametrize("encoding", ["protobuf", "json"])


def queued(body, encoding="protobuf", signal="spans", last_seq=1_000):
    return Queued(check(body, signal, encoding).entry, last_seq, NOW_NS // 1000)


def rows(body, encoding="protobuf", **options):
    return span_rows([queued(body, encoding)], **options).to_pylist()


def encoded(body, encoding, logs=False):
    return as_json(body, logs=logs) if encoding == "json" else body


def stored(sent, encoding="protobuf", **options):
    (row,) = rows(encoded(request(sent, **options), encoding), encoding)
    return row


def stored_logs(*records, encoding="protobuf", **options):
    body = encoded(logs_request(*records), encoding, logs=True)
    return log_rows([queued(body, encoding, "logs")], **options).to_pylist()


def json_request(*spans):
    """Spans written by hand, each given ids unless it has them."""
    spans = [{"traceId": "ab" * 16, "spanId": "cd" * 8} | fields for fields in spans]
    return json.dumps({"resourceSpans": [{"scopeSpans": [{"spans": spans}]}]}).encode()


def strict_json(text):
    return json.loads(text, parse_constant=lambda name: pytest.fail(f"{name} is not JSON"))


def nested(levels):
    return {"k": nested(levels - 1)} if levels else "core"


def test_tables_have_the_schema_even_when_empty():
    assert span_rows([]).schema == span_rows([queued(request(span()))]).schema
    assert span_rows([]).schema == pa.schema([*schema.ARRIVAL, *schema.SPANS, *schema.SPAN_INDEX])
    assert log_rows([]).schema == pa.schema([*schema.ARRIVAL, *schema.LOGS])


def test_rows_are_numbered_within_their_entry():
    first, second = request(span(), span(span_id=0), span()), request(span())

    assert span_rows([queued(first, last_seq=10), queued(second, last_seq=20)])["seq"].to_pylist() == [9, 10, 20]


@each_encoding
def test_every_part_of_a_span_is_kept(encoding):
    link = Span.Link(trace_id=b"\xee" * 16, span_id=b"\x01", trace_state="a=1", attributes=pairs({"why": "retry"}))
    sent = span(
        "chat",
        trace_id="ab" * 16,
        span_id="cd" * 8,
        parent_id="ef" * 8,
        input="Hi",
        output="Hello",
        session_id="s1",
        attributes={"llm.model_name": "m", "llm.token_count.prompt": 7, "llm.token_count.completion": 2},
        events=[("retry", {"attempt": 2})],
        start_ns=NOW_NS,
        end_ns=NOW_NS + 1_500_000,
        status="ERROR",
        links=[link],
        trace_state="b=2",
        flags=257,
        dropped_attributes_count=19,
        dropped_events_count=3,
    )
    sent.kind, sent.status.message = Span.SPAN_KIND_CLIENT, "boom"
    row = stored(sent, encoding, project="shop", scope="library")

    expected = {
        "trace_id": "ab" * 16,
        "span_id": "cd" * 8,
        "parent_id": "ef" * 8,
        "project": "shop",
        "name": "chat",
        "kind": "LLM",
        "status": "ERROR",
        "status_message": "boom",
        "input": "Hi",
        "output": "Hello",
        "model": "m",
        "prompt_tokens": 7,
        "completion_tokens": 2,
        "session_id": "s1",
        "dropped_attributes": 19,
        "start_ns": NOW_NS,
        "end_ns": NOW_NS + 1_500_000,
        "duration_ms": 1.5,
        "warning": None,
        "imported": False,
    }
    assert {column: row[column] for column in expected} == expected
    assert row["start_time"].timestamp() == pytest.approx(NOW_NS / 1e9, abs=1e-5)
    assert json.loads(row["resource"]) == {"service.name": "shop"}
    assert json.loads(row["events"]) == [{"name": "retry", "time_ns": NOW_NS, "attributes": {"attempt": 2}}]
    assert json.loads(row["links"]) == [
        {"trace_id": "ee" * 16, "span_id": "01", "trace_state": "a=1", "attributes": {"why": "retry"}}
    ]
    assert json.loads(row["otel"]) == {
        "kind": "CLIENT",
        "flags": 257,
        "trace_state": "b=2",
        "dropped_events": 3,
        "scope": {"name": "library"},
    }


@pytest.mark.parametrize(
    ("resource", "attributes", "project"),
    [
        ({"service.name": "a", "openinference.project.name": "b"}, {"openinference.project.name": "c"}, "b"),
        ({"service.name": "a"}, {"openinference.project.name": "c"}, "c"),
        ({"service.name": "a", "openinference.project.name": ""}, {}, "a"),
        ({"service.name": ["a"]}, {}, "default"),
    ],
)
def test_the_project_is_the_first_name_given(resource, attributes, project):
    assert stored(span(attributes=attributes), project=None, resource=resource)["project"] == project


def test_an_all_zero_parent_makes_a_root():
    assert stored(span(parent_id="00" * 8))["parent_id"] is None


VALUES = st.recursive(
    st.none() | st.booleans() | st.integers(-(2**63), 2**63 - 1) | st.floats() | st.text() | st.binary(),
    lambda inner: st.lists(inner, max_size=4) | st.dictionaries(st.text(max_size=5), inner, max_size=4),
    max_leaves=8,
)


def as_stored(value):
    if isinstance(value, dict):
        return {key: as_stored(item) for key, item in value.items()}
    if isinstance(value, list):
        return [as_stored(item) for item in value]
    if isinstance(value, float) and not math.isfinite(value):
        return {"nan": "NaN", "inf": "Infinity", "-inf": "-Infinity"}[str(value)]
    return base64.b64encode(value).decode() if isinstance(value, bytes) else value


@settings(derandomize=True, deadline=None, database=None, max_examples=120)
@given(st.dictionaries(st.text(), VALUES, max_size=5))
def test_any_attribute_values_survive_both_encodings(attributes):
    sent = span(kind=None, attributes=attributes)
    row = stored(sent)

    assert row == stored(sent, "json")
    # Compared as text, since True == 1 == 1.0.
    assert json.dumps(strict_json(row["attributes"])) == json.dumps(as_stored(attributes))


@each_encoding
def test_nul_characters_survive(encoding):
    row = stored(span("a\0b", kind=None, attributes={"a\0b": "a\0b"}), encoding)

    assert (row["name"], json.loads(row["attributes"])) == ("a\0b", {"a\0b": "a\0b"})


@each_encoding
def test_of_a_key_sent_twice_the_last_counts_and_the_first_is_kept(encoding):
    twice = span(kind=None, attributes={"a": 1, "a.b": 2})
    twice.attributes.extend(pairs({"a": 3}))
    first, second = rows(encoded(request(twice, span()), encoding), encoding)

    assert json.loads(first["attributes"]) == {"a": 3, "a.b": 2}
    assert json.loads(first["otel"])["overwritten_attributes"] == [["a", 1]]
    assert "overwritten_attributes" not in second["otel"]


@each_encoding
@pytest.mark.parametrize(
    ("start_ns", "end_ns", "warning"),
    [
        (0, NOW_NS, "start time is missing"),
        (NOW_NS, 0, "end time is missing"),
        (2**64 - 1, 2**64 - 1, "after 2262"),
        (NOW_NS, NOW_NS - 10**9, "ends before it starts"),
        (NOW_NS // 10**9, NOW_NS // 10**9 + 1, "before 1973"),
    ],
    ids=["no start", "no end", "past int64", "backwards", "seconds"],
)
def test_an_absurd_clock_gives_a_warning_and_no_duration(encoding, start_ns, end_ns, warning):
    row = stored(span(start_ns=start_ns, end_ns=end_ns), encoding)

    assert warning in row["warning"]
    assert (row["duration_ms"], row["start_ns"]) == (None, min(start_ns, 2**63 - 1))
    assert (row["start_time"] is None) == (start_ns in (0, 2**64 - 1))


def test_a_start_far_ahead_gives_a_warning_and_keeps_its_duration():
    row = stored(span(start_ns=NOW_NS + 365 * 86_400 * 10**9))

    assert (row["duration_ms"], row["warning"]) == (100, "the span starts more than a day after it arrived")


@pytest.mark.parametrize("spell", [bytes.hex, lambda id: id.hex().upper(), lambda id: base64.b64encode(id).decode()])
def test_json_ids_are_hex_in_either_case_or_base64(spell):
    ids = {"traceId": spell(b"\xfb" * 16), "spanId": spell(b"\xcd" * 8)}
    (row,) = rows(json_request(ids | {"parentSpanId": spell(b"\xef" * 8), "links": [ids]}), "json")

    assert (row["trace_id"], row["span_id"], row["parent_id"]) == ("fb" * 16, "cd" * 8, "ef" * 8)
    assert json.loads(row["links"]) == [{"trace_id": "fb" * 16, "span_id": "cd" * 8, "attributes": {}}]


@pytest.mark.parametrize("trace_id", ["", "ab" * 11, "ab" * 12, "zz" * 16, "ab " * 10 + "ab", "é" * 24, 7, None])
def test_a_json_id_that_is_neither_is_rejected_not_mangled(trace_id):
    checked = check(json_request({"traceId": trace_id}, {}), "spans", "json")

    assert (checked.received, checked.rejected) == (1, 1)


@pytest.mark.parametrize(
    ("sent", "kept"),
    [
        ('{"intValue": "7"}', "7"),
        ('{"intValue": 7}', "7"),
        ('{"intValue": 7.0}', "7"),
        ('{"intValue": "9007199254740993"}', "9007199254740993"),
        ('{"intValue": 18446744073709551617}', "18446744073709551617"),
        ('{"intValue": 1e+21}', "1e21"),
        ('{"intValue": "seven"}', '"seven"'),
        ('{"doubleValue": 2}', "2.0"),
        ('{"doubleValue": "2.5"}', "2.5"),
        ('{"doubleValue": null}', "null"),
        ('{"doubleValue": "NaN"}', '"NaN"'),
        ('{"doubleValue": NaN}', '"NaN"'),
        ('{"doubleValue": -Infinity}', '"-Infinity"'),
        ('{"doubleValue": 1e999}', '"Infinity"'),
        (r'{"stringValue": "a\ud83d"}', '"a\ufffd"'),
        (r'{"stringValue": "\ud83d\ude00", "new": 1}', '"😀"'),
        ('{"string_value": "snake"}', '"snake"'),
        ('{"arrayValue": {}}', "[]"),
        ('{"kvlistValue": {"values": null}}', "{}"),
        ("null", "null"),
    ],
)
def test_json_values_are_read_as_senders_write_them(sent, kept):
    body = json_request({"attributes": [{"key": "k", "value": "SENT"}]}, {}).replace(b'"SENT"', sent.encode())

    assert [row["attributes"] for row in rows(body, "json")] == [f'{{"k":{kept}}}', "{}"]


@pytest.mark.parametrize("start", [1_700_000_000 * 10**9, "1700000000000000000", 1.7e18])
def test_json_times_are_strings_or_numbers(start):
    assert rows(json_request({"startTimeUnixNano": start}), "json")[0]["start_ns"] == 1_700_000_000 * 10**9


@pytest.mark.parametrize("value", [{"doubleValue": None}, {"doubleValue": "NaN"}, {"intValue": 1e21}])
def test_a_token_count_that_is_no_count_is_null(value):
    attributes = [
        {"key": "gen_ai.operation.name", "value": {"stringValue": "chat"}},
        {"key": "gen_ai.usage.input_tokens", "value": value},
        {"key": "gen_ai.usage.output_tokens", "value": {"intValue": "7"}},
    ]
    (row,) = rows(json_request({"attributes": attributes}), "json")

    assert (row["prompt_tokens"], row["completion_tokens"]) == (None, 7)


@pytest.mark.parametrize("snake_case", [False, True])
def test_json_from_a_stock_protobuf_printer_gives_the_same_row(snake_case):
    sent = span(input="Hi", status="ERROR", parent_id=9, events=[("retry", {"attempt": 2})])
    sent.kind = Span.SPAN_KIND_SERVER
    message = ExportTraceServiceRequest.FromString(request(sent))
    printed = json_format.MessageToJson(message, preserving_proto_field_name=snake_case)

    assert rows(printed.encode(), "json") == [stored(sent)]


def test_unknown_json_fields_and_nulls_are_passed_over():
    body = json_request({"name": "kept", "novel": {"a": [1]}, "status": None, "parentSpanId": None})

    assert [(row["name"], row["status"]) for row in rows(body, "json")] == [("kept", "UNSET")]


def test_a_json_span_with_a_field_of_the_wrong_type_is_rejected_alone():
    checked = check(json_request({"name": ["secret"]}, {}), "spans", "json")

    assert (checked.received, checked.rejected) == (1, 1)
    assert "$.name" in checked.message
    assert "secret" not in checked.message


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        (b"[]", "Expected `object`"),
        (b'{"resourceSpans": [', "not JSON"),
        (b'{"resourceSpans": {}}', "Expected `array`"),
        (b'{"resourceLogs": [{}]}', "holds resourceLogs"),
        (b'{"a":' * 100_000, "nested more than"),
    ],
    ids=["array", "cut short", "wrong type", "other signal", "bottomless"],
)
def test_json_that_is_no_trace_request_is_refused_with_the_cause(body, cause):
    with pytest.raises(BadRequest, match=cause):
        check(body, "spans", "json")


def test_invalid_utf8_in_protobuf_is_replaced_and_fails_nothing():
    body = request(span("cut##", kind=None, attributes={"k": ["##"]}), span("whole"), project="p##")
    first, second = rows(body.replace(b"##", b"\xf0\x9f"))

    assert (first["name"], first["project"], first["attributes"]) == ("cut\ufffd", "p\ufffd", '{"k":["\ufffd"]}')
    assert second["name"] == "whole"


@each_encoding
def test_values_nested_to_the_limit_are_kept(encoding):
    row = stored(span(events=[("deep", {"v": nested(MAX_NESTING)})]), encoding)

    assert json.loads(row["events"])[0]["attributes"] == {"v": nested(MAX_NESTING)}


def test_a_value_nested_past_the_limit_rejects_its_span_only():
    message = ExportTraceServiceRequest.FromString(request(span(), span()))
    value, printed = message.resource_spans[0].scope_spans[0].spans[0].attributes.add(key="v").value, {}
    for _ in range(MAX_NESTING + 1):
        value = value.kvlist_value.values.add(key="k").value
        printed = {"kvlistValue": {"values": [{"key": "k", "value": printed}]}}
    value.string_value = "core"
    json_body = json_request({"attributes": [{"key": "v", "value": printed}]}, {})

    for checked in check(message.SerializeToString(), "spans", "protobuf"), check(json_body, "spans", "json"):
        assert (checked.received, checked.rejected) == (1, 1)
        assert f"more than {MAX_NESTING} levels" in checked.message


@pytest.mark.parametrize(("encoding", "part"), [("protobuf", b"\n\0"), ("json", b"{},")])
def test_millions_of_empty_parts_are_refused_before_they_are_decoded(encoding, part):
    with pytest.raises(TooLarge, match="nearly empty parts"):
        check(part * 2 * FREE_PARTS, "spans", encoding)


def test_text_that_looks_like_millions_of_parts_is_kept():
    assert check(request(span(input="\n" * 2 * FREE_PARTS)), "spans", "protobuf").received == 1


@each_encoding
def test_a_huge_resource_on_many_spans_is_refused(encoding):
    body = request(*(span() for _ in range(300)), resource={"huge": "x" * 2**20})

    with pytest.raises(TooLarge, match="resource"):
        check(encoded(body, encoding), "spans", encoding)


def hide(text):
    return text.replace("secret", "***")


def test_redaction_reaches_every_string_value_before_it_is_normalised():
    sent = span("secret", input="a secret", attributes={"deep": {"list": ["secret", 1]}, "twice": "secret"})
    sent.attributes.extend(pairs({"twice": "again"}))
    sent.events.add(name="secret", attributes=pairs({"k": "secret"}))
    sent.links.add(attributes=pairs({"k": "secret"}))
    sent.status.message = "secret"
    (row,) = rows(request(sent, project="secret"), redact=StorageRedactor(hide, hide, b"key"))
    record = log_record(body={"content": "a secret"}, trace_id=1, span_id=1, attributes={"k": ["secret"]})
    (logged,) = stored_logs(record, redact=StorageRedactor(hide, hide, b"key"))

    assert row["input"] == logged["input"] == "a ***"
    assert "secret" not in str([row, logged])


@each_encoding
def test_a_log_record_is_stored_with_its_content(encoding):
    record = log_record("", {"content": "Hi"}, trace_id=1, span_id=2, attributes={"event.name": "gen_ai.user.message"})
    record.time_unix_nano, record.observed_time_unix_nano = 0, NOW_NS
    (row,) = stored_logs(record, encoding=encoding)

    assert (row["span_id"], row["time_ns"], row["event_name"]) == (f"{2:016x}", NOW_NS, "gen_ai.user.message")
    assert (row["input"], row["body"]) == ("Hi", '{"content":"Hi"}')


def test_equal_log_records_differ_within_a_request_and_repeat_across_requests():
    yes, no = (log_record(body={"content": text}, trace_id=1, span_id=1, time_ns=1) for text in ("yes", "no"))
    first = [row["record_id"] for row in stored_logs(yes, no, yes)]

    assert len(set(first)) == 3
    assert [row["record_id"] for row in stored_logs(yes, no, yes, encoding="json")] == first
