"""The shortcuts behind the overview's totals give what the plain views do."""

import random

from spanjudge.analysis.trends import split_traffic
from spanjudge.storage import compaction
from spanjudge.storage.browse import totals
from spanjudge.storage.browse.paging import Paging, Wanted, find_page
from spanjudge.storage.filters import Filter
from spanjudge.storage.sampling import ALL_TIME, Window
from tests.otlp import span
from tests.storage.test_retention import expire

SECOND = 10**9


def call(trace, number, parent, tokens, kind="LLM", **more):
    usage = {"llm.token_count.prompt": tokens} if tokens else {}
    return span(kind=kind, trace_id=trace, span_id=number, parent_id=parent, attributes=usage, **more)


def tokens_by_trace(reader, cursor=None):
    page = find_page(reader, Wanted("trace"), Paging("tokens", limit=100, cursor=cursor and str(cursor)))
    return {row["id"]: row["rank"] for row in page.rows}, page.start


def test_repeated_usage_counts_once_while_spans_arrive_late_and_files_are_merged_and_erased(project):
    rng, reader, earlier = random.Random(0), project.store.reader, []
    spans = [
        call(trace, n, rng.randrange(n) or None, rng.choice([0, 10**n]), rng.choice(["LLM", "LLM", "TOOL", "AGENT"]))
        for trace in range(1, 13)
        for n in range(1, 6)
    ]
    rng.shuffle(spans)

    def check():
        expected = dict(project.sql("SELECT trace_id, prompt_tokens FROM traces"))
        ranks, cursor = tokens_by_trace(reader)
        assert ranks == expected
        total = sum(filter(None, expected.values()))
        assert sum(row["tokens"] for row in totals.usage(reader, Filter(), 10**9)) == total
        return expected, cursor

    for start in range(0, len(spans), 10):
        project.send(*spans[start : start + 10])
        earlier.append(check())
    for expected, cursor in (earlier[3], earlier[1], earlier[4]):
        assert tokens_by_trace(reader, cursor)[0] == expected
    for trace in range(20, 26):
        project.send(call(trace, 1, None, 5), call(trace, 2, 1, 5))
    compaction.compact(project.store.folder.tables["spans"])
    assert len(project.store.folder.tables["spans"].files()) == 1
    check()
    project.cli("delete", "--where", f"trace_id = '{3:032x}'", "--yes")
    assert f"{3:032x}" not in check()[0]


def test_a_parent_counts_again_once_the_child_that_it_repeated_has_expired(project):
    def tokens():
        return sum(row["tokens"] for row in totals.usage(project.store.reader, Filter(), 10**9))

    project.send(call(1, 2, 1, 7))
    project.skew_s += 5 * 86_400
    project.send(call(1, 1, None, 100, "AGENT"))
    assert tokens() == 7
    expire(project, after_days=3, spans="7d")
    project.send(call(2, 1, None, 1))  # as many spans as before
    assert tokens() == 101


def test_the_extent_is_found_in_whichever_file_it_lies(project, monkeypatch):
    monkeypatch.setattr(totals, "END_FILES", 1)
    reader, base_s = project.store.reader, 10**9
    for name, starts in (("a", (50, 60)), ("a", (10, 55)), ("b", (5, 58)), ("a", (90,)), ("a", (52,))):
        project.send(*(span(start_ns=(base_s + at) * SECOND) for at in starts), span(start_ns=0), project=name)

    def extent(name, since=None, until=None):
        found = totals.extent_s(reader, name, Window(*(at and (base_s + at) * 10**6 for at in (since, until))))
        return found and (found[0] - base_s, found[1] - base_s)

    assert [extent(name) for name in ("a", "b", None, "c")] == [(10, 90), (5, 58), (5, 90), None]
    assert [extent("a", 11, 90), extent("a", 90), extent("a", None, 10)] == [(50, 60), (90, 90), None]


def test_a_call_with_no_release_has_that_of_its_trace(project):
    project.send(call(1, 1, None, 0, "AGENT"), resource={"service.version": "root"})
    project.send(call(1, 2, 1, 10), resource={"release": "own"})
    project.send(call(1, 3, 1, 200), call(2, 1, None, 3_000))
    points = split_traffic(project.store.reader, "release", project=None, window=ALL_TIME, width_s=10**9)
    assert {point.value: (point.traces, point.tokens) for point in points} == {
        "root": (1, 200),
        "own": (None, 10),
        None: (1, 3_000),
    }
