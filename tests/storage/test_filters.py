import pytest

from spanjudge import Store, UsageError
from spanjudge.collector.checking import check
from spanjudge.storage.annotations import Annotation
from tests.otlp import request, span


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    store = Store(tmp_path_factory.mktemp("data"))
    attributes = {"app.tier": "gold", "retries": 3, "cached": True, "metadata": '{"user": {"plan": "pro"}}', 'q"x': 1}
    attributes |= {"tags": ["beta", "eu"]}
    spans = [
        span("a", trace_id=1, span_id=1, input="Where is it?", output="It's a\0b", attributes=attributes),
        span("b", trace_id=2, span_id=2, kind="TOOL", attributes={"retries": "many", "big": 9007199254740993}),
        span("c", trace_id=3, span_id=3, kind="AGENT", status="ERROR", start_ns=1_600_000_000 * 10**9),
    ]
    store.write([check(request(*spans), "spans", "protobuf").entry])
    store.annotate(
        [Annotation(name="it's", scope="trace", trace_id=f"{2:032x}", label="bad", score=0, annotator="llm")]
    )
    return store


@pytest.mark.parametrize(
    ("where", "names"),
    [
        ("", "abc"),
        ("kind = 'LLM' OR Status == 'ERROR'", "ac"),
        ("kind IN ('TOOL', 'AGENT') AND NOT status = 'ERROR' -- a comment", "b"),
        ("(kind = 'LLM' OR kind = 'TOOL') AND (name = 'b' OR name = 'c')", "b"),
        ("output ILIKE '%it''s%' AND length(output) = 8", "a"),
        ("regexp_matches(input, '^Wh') AND contains(lower(input), 'where') AND starts_with(input, 'W')", "a"),
        ("output = 'It''s a\0b'", "a"),
        ("parent_id IS NULL AND duration_ms BETWEEN 99 AND 101", "abc"),
        ("start_time > now() - INTERVAL 1 HOUR", "ab"),
        ("start_time < '2021-01-01' AND start_time::DATE = DATE '2020-09-13'", "c"),
        ("attributes->>'app.tier' = 'gold' AND kind = 'LLM'", "a"),
        ("attributes['app.tier'] = 'gold'", "a"),
        ("attributes.app.tier = 'gold'", "a"),
        ("json_extract_string(attributes, '$.\"app.tier\"') = 'gold'", "a"),
        ("attributes['metadata']['user'].plan = 'pro'", "a"),
        ("attributes['q\"x'] = 1", "a"),
        ("attributes['retries'] > 2", "a"),
        ("(attributes->>'retries')::INT > 2 OR name = 'b'", "ab"),
        ("attributes['big'] = 9007199254740993 AND attributes['big'] <> 9007199254740992", "b"),
        ("attributes['cached']", "a"),
        ("attributes['cached'] = true", "a"),
        ("resource['service.name'] = 'tests' AND attributes['app.tier'] IS NULL", "bc"),
        ("input_messages[-1].role = 'user' AND json_array_length(input_messages) = 1", "a"),
        ("annotations['it''s'].label = 'bad' AND annotations['it''s'].score < 0.5", "b"),
        ("annotations['it''s'].label IS NULL", "ac"),
        ("len(input_messages) = 1 AND length(attributes['app.tier']) = 4", "a"),
        ("'beta' IN attributes['tags'] AND list_contains(attributes.tags, 'eu')", "a"),
        ("'eta' IN attributes['tags']", ""),
        ("'ol' IN attributes['app.tier']", "a"),
        ("attributes['retries']::INT > attributes['q\"x']::INT", "a"),
        ("attributes['cached'] OR NOT contains(name, 'b')", "ac"),
        ("CASE name WHEN 'a' THEN true ELSE CASE WHEN kind = 'TOOL' THEN true END END", "ab"),
        ("trace.output IS NULL AND trace.status <> 'ERROR'", "b"),
        ("trace.attributes['metadata'].user.plan = 'pro' AND trace.attributes['retries'] > 2", "a"),
        ("seq * seq * seq <> 1", ""),
    ],
)
def test_a_filter_picks_the_matching_spans(store, where, names):
    assert "".join(store.spans(where).get_spans_dataframe()["name"]) == names


@pytest.mark.parametrize(
    ("where", "message"),
    [
        ("knid = 'LLM'", "did you mean kind"),
        ('kind = "LLM"', "single quotes"),
        ("kind = 'llm'", "write 'LLM'"),
        ("trace_id IN ('00AB')", "write '00ab'"),
        ("parent_id = NULL", "IS NULL"),
        ("attributes['used'] > (attributes->>'limit')", "cast both"),
        ("kind = ", "cannot read"),
        ("kind = 'LLM", "quote"),
        ("kind = 'LLM' status", "AND"),
        ("user_id = 1842 OR 1843", "1843 is not a condition"),
        ("kind = 'LLM' AND NOT (name = 'a' OR 'true')", "not a condition"),
        ("CASE WHEN duration_ms THEN true END", "not a condition"),
        ("any_span(duration_ms)", "true or false"),
        ("trace.knid = 'LLM'", "trace.COLUMN"),
        ("trace.status = 'error'", "write 'ERROR'"),
        ("duration_ms", "true or false"),
        ("start_time > 'yesterday'", "timestamp"),
        ("regexp_matches(input, '(')", "cannot run"),
        ("annotations['x'] = 'bad'", "FIELD"),
        ("true; DROP TABLE spans", "one condition"),
        ("true FROM read_text('notes.txt')", "one condition"),
        ("true) OR (true", "cannot read"),
        ("name IN (SELECT content FROM read_text('notes.txt'))", "may not use"),
        ("getenv('HOME') = ''", "may not use"),
        ("name.repeat(1000000000) = ''", "may not use"),
        ("(" * 5_000 + "true" + ")" * 5_000, "cannot read|nested"),
        (" OR ".join(["true"] * 2_000), "IN"),
        ("x" * 100_001, "at most"),
    ],
    ids=lambda value: value[:30],
)
def test_a_bad_filter_says_what_is_wrong(store, where, message):
    with pytest.raises(UsageError, match=message):
        store.spans(where)


def test_a_filter_reads_a_spans_trace_and_its_other_spans(project):
    def trace(id, model, tool_status):
        call = {"llm.model_name": model, "llm.token_count.prompt": 10}
        return (
            span("root", kind="AGENT", trace_id=id, span_id=1, attributes={"tier": "gold"}),
            span("call", trace_id=id, span_id=2, parent_id=1, attributes=call),
            span("tool", kind="TOOL", trace_id=id, span_id=3, parent_id=1, status=tool_status),
        )

    project.send(*trace(1, "small", "ERROR"), *trace(2, "large", "ERROR"), resource={"service.version": "1.0"})
    project.send(*trace(3, "small", "OK"))

    def found(where):
        spans = project.store.spans(where).get_spans_dataframe()
        return [(int(id, 16), name) for id, name in zip(spans["trace_id"], spans["name"], strict=True)]

    assert found("kind = 'TOOL' AND trace.model = 'small' AND trace.prompt_tokens = 10") == [(1, "tool"), (3, "tool")]
    assert found("kind = 'LLM' AND trace.release IS NULL AND trace.attributes['tier'] = 'gold'") == [(3, "call")]
    assert found("model = 'small' AND any_span(kind = 'TOOL' AND status = 'ERROR')") == [(1, "call")]
    assert found("name = 'root' AND NOT any_span(status = 'ERROR')") == [(3, "root")]
