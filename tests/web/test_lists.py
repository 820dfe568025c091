"""Lists of spans, traces and sessions: their order, cursors, search and scores."""

import json
import random
import time
from dataclasses import replace

import pytest

from spanjudge.storage.annotations import Annotation
from spanjudge.storage.browse import paging
from spanjudge.storage.browse.paging import Paging, Wanted, find_page
from spanjudge.storage.browse.search import read_box
from spanjudge.storage.filters import parse_filter
from tests.otlp import new_span_id, new_trace_id, request, span
from tests.web.site import unique
from tests.web.test_pages import links, words

SECOND = 10**9


def turn(said, start_ns, *, session_id=None, child_after_s=1, **child):
    """A trace of two spans, of which only the root names the session."""
    ids = {"trace_id": new_trace_id(), "span_id": new_span_id()}
    root = span("agent", kind="AGENT", input=said, session_id=session_id, start_ns=start_ns, **ids)
    below = {"trace_id": ids["trace_id"], "parent_id": ids["span_id"], "start_ns": start_ns + child_after_s * SECOND}
    return [root, span(**below, **child)]


@pytest.mark.parametrize("typed", ["where is my order", "can't sign in", "either in or not", '"a = b"', "item(s)"])
def test_the_filter_box_takes_plain_words_as_a_search(typed):
    assert read_box(typed) == (None, typed.strip('"'))


@pytest.mark.parametrize("typed", ["kind='LLM'", "output IS NULL", "contains(inpt, 'a')", "json_valid(output)"])
def test_the_filter_box_takes_a_filter_as_it_is(typed):
    assert read_box(typed) == (typed, None)


def test_a_mistake_in_the_filter_is_explained_beside_what_was_typed_and_can_be_searched_for(site):
    page = site.page("/traces", q="knd = 'LLM'")

    assert "did you mean kind? Search for these words instead" in words(page)
    assert 'value="knd = &#39;LLM&#39;"' in page
    assert "No traces match" in words(site.page(links(page, "/traces?q=%22")[0]))


@pytest.mark.parametrize("path", ["/v1/traces", "/v1/sessions"])
def test_a_cursor_neither_repeats_nor_loses_a_row_while_traffic_arrives(site, path):
    project, start = unique("busy"), time.time_ns() - 1_000 * SECOND
    # The earlier a trace starts, the later its last span does.
    turns = [turn(f"{n}", start + n * SECOND, session_id=f"{project}{n}", child_after_s=99 - 2 * n) for n in range(5)]
    site.send(*(each for own in turns for each in own), project=project)

    first = site.get(path, project=project, limit=2)
    earlier = span(trace_id=turns[4][0].trace_id.hex(), parent_id=turns[4][0].span_id.hex(), start_ns=start - SECOND)
    site.send(earlier, *turn("new", time.time_ns(), session_id=f"{project}0"), project=project)
    second = site.get(path, project=project, limit=2, cursor=first["next_cursor"])
    last = site.get(path, project=project, limit=2, cursor=second["next_cursor"])

    assert [row["input"] for page in (first, second, last) for row in page["data"]] == list("43210")
    assert (second["next_offset"], last["next_cursor"]) == (4, None)
    for wrong in ({"cursor": "nonsense"}, {"cursor": first["next_cursor"], "order": "asc"}):
        assert "not one of this list" in site.get(path, status=400, **wrong)["detail"]


def test_every_order_pages_forwards_and_back_as_a_plain_sort_would(project, monkeypatch):
    monkeypatch.setattr(paging, "NEAREST_SPANS", 1)
    rng, units = random.Random(0), {"span": {}, "trace": {}, "session": {}}
    for part in range(3):
        sent = []
        for trace in range(1 + 15 * part, 16 + 15 * part):
            start, session = 10**18 + rng.randrange(12) * SECOND + 9 * part * SECOND, f"s{rng.randrange(16)}"
            late = start + rng.randrange(20) * SECOND
            sent += [span(trace_id=trace, span_id=2 * trace, session_id=session, start_ns=start)]
            sent += [span("tool", trace_id=trace, span_id=2 * trace + 1, parent_id=2 * trace, start_ns=late)]
            units["trace"][f"{trace:032x}"], units["session"][session] = (
                start,
                max(start, units["session"].get(session, 0)),
            )
        project.send(*sent)
    units["span"] = dict(project.sql("SELECT seq, start_ns FROM spans WHERE name = 'tool'"))
    scores = {id: rng.choice([None, 0.1, 0.7]) for id in units["trace"]}
    scored = [
        Annotation(name="a", scope="trace", trace_id=id, score=score, annotator="code") for id, score in scores.items()
    ]
    project.store.annotate([each for each in scored if each.score])

    means = "SELECT t.session_id, round(avg(score), 9) FROM traces t LEFT JOIN results USING (trace_id) GROUP BY 1"

    cases = [(unit, "time", ranks) for unit, ranks in units.items()]
    cases += [("trace", "score", scores), ("session", "score", dict(project.sql(means)))]
    for n, (unit, sort, ranks) in enumerate(cases * 2):
        descending, wanted = n < len(cases), Wanted(unit, parse_filter("name = 'tool'"))
        expected = sorted(ranks, key=lambda id: (ranks[id] or 0, id), reverse=descending)
        expected.sort(key=lambda id: ranks[id] is None)

        order = Paging(sort, descending, len(ranks) // 7, score="a")

        def read(cursor, wanted=wanted, order=order):
            return find_page(project.store.reader, wanted, replace(order, cursor=cursor and str(cursor)))

        pages = [read(None)]
        while pages[-1].next:
            pages.append(read(pages[-1].next))
        assert [row["id"] for page in pages for row in page.rows] == expected, (unit, sort, descending)
        for place in (1, -1):
            back, before = read(pages[place].previous), pages[place - 1]
            assert (back.rows, back.place, back.has_earlier) == (before.rows, before.place, before.has_earlier)


def test_a_bar_opens_as_many_traces_as_it_counts(site):
    project, start = unique("bars"), 1_700_000_000 * SECOND
    site.send(
        *(each for n in range(4) for each in turn("Hi", start + n * 70 * SECOND, child_after_s=100)), project=project
    )

    chart = site.page("/parts/traffic", project=project, since="2023-11-14T22:13:30")
    bars = [link for link in links(chart, "/traces?") if "sort=" not in link and "q=" not in link]

    assert "Traces 3 " in words(chart)
    assert [site.page(link).count('class="row-link"') for link in bars] == [1, 1, 1]


def test_a_session_named_on_its_roots_alone_is_found_and_exported_whole(site):
    project = unique("roots")
    site.send(*turn("Hi", time.time_ns(), session_id=project, status="ERROR", output="Parcel lost"), project=project)

    for typed in ("status = 'ERROR'", "parcel", project):
        page = site.page("/sessions", project=project, q=typed)
        assert links(page, "/sessions/") == [f"/sessions/{project}"]
    assert len(site.page(links(page, "/v1/export?format=jsonl")[0]).splitlines()) == 2


def test_search_finds_ids_errors_releases_labels_and_escaped_words(site):
    project = unique("search")
    failed = span("Timed out", status="ERROR")
    failed.status.message = "upstream said no"
    sent = {
        "USER-7 ": span(attributes={"user.id": "USER-7 "}),
        "Upstream said": failed,
        "4111222233334444": span(input="Order 4111222233334444 is late"),
        "注文 É😀": span(input=json.dumps({"text": "私の注文 é😀"})),
        'a "b"': span(input=json.dumps({"text": 'a "b"'})),
        "far too curt": (noted := span()),
        "rude": (labelled := span()),
    }
    site.server.export(request(span("released"), project=project, resource={"service.version": "2.4.1"}))
    site.send(*sent.values(), project=project)
    by_ann = {"name": "tone", "annotator": "human"}
    said = [
        by_ann | {"trace_id": noted.trace_id.hex(), "label": "rude"},
        by_ann | {"trace_id": noted.trace_id.hex(), "explanation": "Far too curt."},
        by_ann | {"span_id": labelled.span_id.hex(), "label": "rude"},
    ]
    site.post("/v1/annotations", {"data": said})

    def found(typed, column):
        return [row[column] for row in site.get("/v1/traces", project=project, search=typed)["data"]]

    for typed, wanted in sent.items():
        assert found(typed, "trace_id") == [wanted.trace_id.hex()], typed
    assert (found("2.4.1", "name"), found("2.4", "name")) == (["released"], [])


def test_the_score_that_was_asked_for_has_a_column_and_sorts_at_every_level(site):
    project, name = unique("scored"), unique("z")
    turns = [turn(f"turn {n}", time.time_ns() + n, session_id=f"{project}{n}") for n in range(3)]
    site.send(*(each for own in turns for each in own), project=project)
    given = [{"name": name, "session_id": f"{project}1", "score": 0.25}]
    given += [{"name": each, "trace_id": turns[0][0].trace_id.hex(), "score": 0.75} for each in (*"abcde", name)]
    site.post("/v1/annotations", {"data": given})

    for path, expected in {
        "traces": [0.25, 0.75, None],
        "sessions": [0.25, 0.75, None],
        "spans": [0.25, 0.25, 0.75],
    }.items():
        rows = site.get(f"/v1/{path}", project=project, sort="score", score=name, order="asc", limit=3)["data"]
        assert [row["score"] for row in rows] == expected
        page = site.page(f"/{path}", project=project, q=f"annotations['{name}'].score > 0")
        sorted_page = words(site.page(next(link for link in links(page, f"/{path}?") if "sort=score" in link)))
        assert sorted_page.index("0.75") < sorted_page.index("0.25")
    assert "give the result's name" in site.get("/v1/traces", sort="score", status=400)["detail"]
