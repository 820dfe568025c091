import json
import shutil
import tracemalloc
from pathlib import Path

import pytest

from spanjudge import Store
from spanjudge.collector.attribute_index import LONG_BYTES, index_of, with_index
from spanjudge.storage import compaction, query_views
from spanjudge.storage.filters import parse_filter
from tests.otlp import span

LONG = "x" * (LONG_BYTES + 1)


@pytest.fixture
def indexed(monkeypatch):
    """For each query, in how many reads of files the short attributes stood in."""
    counts, selected = [], query_views._selected

    def counting(*arguments):
        counts.append((sql := selected(*arguments)).count(query_views.STAND_IN))
        return sql

    monkeypatch.setattr(query_views, "_selected", counting)
    return counts


@pytest.fixture
def sent(project):
    """Two files. In the second, `note` is too long for the index."""
    shared = {"metadata": json.dumps({"tenant": "acme"}), "tags.0": "first", "it's": 1, "$.n": LONG}
    project.send(span("a", input="Hello", attributes={"user.id": "ann", "note": "short", "n": 3, **shared}))
    project.send(span("b", input="Bye", attributes={"user.id": "bob", "note": LONG, "n": 4}), span("c", kind=None))
    return project


@pytest.mark.parametrize(
    ("where", "names", "is_indexed"),
    [
        ("attributes['user.id'] = 'ann'", "a", True),
        ("attributes['user.id'] IS NULL", "c", True),
        ("attributes['n'] > 3 OR attributes['metadata'].tenant = 'acme'", "ab", True),
        ("attributes['tags.0'] = 'first'", "a", True),
        ("trace.attributes['n'] = 4", "b", True),
        ("attributes['note'] LIKE '%x%' OR attributes['note'] = 'short'", "ab", True),
        ("attributes['input.value'] = 'Bye'", "b", False),
        ("attributes['n'] = 3 AND attributes LIKE '%Hello%'", "a", False),
        ("attributes['it''s'] = 1", "a", False),
    ],
)
def test_a_filter_gives_the_same_spans_with_the_index_as_without(sent, indexed, where, names, is_indexed):
    found = parse_filter(where)

    rows = sent.store.reader.rows(f"SELECT name FROM {found.source} WHERE {found.sql} ORDER BY seq")

    assert ("".join(row["name"] for row in rows), bool(indexed[-1])) == (names, is_indexed)


def test_whoever_asks_for_the_attributes_gets_all_of_them(sent):
    where = "attributes['user.id'] = 'ann'"
    starred = sent.store.reader.rows(f"FROM spans WHERE {parse_filter(where).sql}")

    for attributes in (starred[0]["attributes"], sent.store.spans(where).dataframe["attributes"].iloc[0]):
        assert attributes["input.value"] == "Hello"
    assert "short_attributes" not in starred[0]


@pytest.mark.parametrize(
    ("selected", "source", "is_indexed"),
    [
        ("count(*)", "spans", True),
        ("attributes['n'], s.attributes ->> '$.n', json_extract(attributes, '$.metadata')", "spans s", True),
        ("attributes ->> 'input.value'", "spans", False),
        ("attributes ->> '$.*'", "spans", False),
        ("attributes ->> '/input.value'", "spans", False),
        ("attributes ->> ('input.' || 'value')", "spans", False),
        ("length(ATTRIBUTES)", "spans", False),
        ("attributes.length()", "spans", False),
        ("s.attributes.json_extract_string('input.value')", "spans s", False),
        ("s.to_json()", "spans s", False),
        ("attributes['$.n']", "spans", True),
        ("*", "spans", False),
        ("max(COLUMNS('attr'))", "spans", False),
        ("s::TEXT", "spans s", False),
        ("spans::TEXT", "spans", False),
        ("#25", "spans", False),
        ("count(*)", "spans JOIN traces USING (attributes)", False),
        ("count(*)", "(SELECT json_merge_patch(attributes, '{}') AS attributes FROM spans)", False),
    ],
)
def test_free_sql_uses_the_index_only_where_it_cannot_tell(sent, indexed, monkeypatch, selected, source, is_indexed):
    sql = f"SELECT {selected} FROM {source} WHERE (attributes ->> 'user.id') = 'ann'"

    rows = sent.sql(sql)

    assert bool(indexed[-1]) == is_indexed
    monkeypatch.setattr(query_views, "_left_out", lambda file: None)
    assert rows == sent.sql(sql) != []


def test_an_erased_span_takes_its_keys_out_of_the_footer(project):
    project.send(span(trace_id=1, attributes={"secret-key": LONG}), span(trace_id=2))
    table = project.store.folder.tables["spans"]
    assert b"secret-key" in table.files()[0].path.read_bytes()

    project.cli("delete", "--where", "attributes['secret-key'] IS NOT NULL", "--yes")

    assert [b"secret-key" in file.path.read_bytes() for file in table.files()] == [False]


def test_spans_of_format_1_are_read_beside_new_ones_and_gain_the_index(tmp_path, indexed, monkeypatch):
    store = Store(shutil.copytree(Path(__file__).parents[1] / "fixtures/format-1/data", tmp_path / "data"))
    sql = "SELECT span_id, attributes ->> 'spanjudge.run_id' AS run FROM spans ORDER BY seq"
    before, whole = store.rows(sql), store.rows("FROM spans ORDER BY seq")
    table = store.folder.tables["spans"]
    assert {query_views._left_out(file) is None for file in table.files()} == {True, False}
    monkeypatch.setattr(compaction, "TIGHTENED_FROM_BYTES", 1)

    assert compaction.tighten(table, with_index)

    assert store.sql(sql)["run"].dropna().tolist() == [row["run"] for row in before if row["run"]] != []
    assert indexed[-1] == len(table.files()) == 1
    assert store.rows("FROM spans ORDER BY seq") == whole


def test_long_keys_and_scopes_are_not_kept_in_memory():
    tracemalloc.start()
    try:
        for number in range(50):
            long = f"{number}{'x' * 100_000}"
            assert json.loads(index_of({long: 1, "short": 2}, long + "y")[0])["short"] == 2
        held, _ = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()

    assert held < 1_000_000
