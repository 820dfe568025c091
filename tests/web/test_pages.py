import html
import json
import random
import re
import secrets
import time

import pytest

from spanjudge import create_dataset, run_experiment
from spanjudge.server.workspace import TimedReader
from spanjudge.storage.reader import QueryTimeout
from spanjudge.web.pages import formats
from spanjudge.web.pages.charts import MAX_PERIODS, Periods
from spanjudge.workspace.trials import Trial
from tests.otlp import new_span_id, new_trace_id, span
from tests.scheduler.configs import configure
from tests.scheduler.process import extend_config
from tests.web.site import Site, unique


def words(page):
    return " ".join(html.unescape(re.sub(r"<[^>]*>", " ", page)).split())


def links(page, start):
    return [html.unescape(link) for link in re.findall(rf'href="({re.escape(start)}[^"]*)"', page)]


def test_add_evaluator_starts_from_the_tables_filter(site):
    table = site.page("/spans", project="shop", q="model = 'a' OR model = 'b'")

    form = site.page(links(table, "/evaluators/new")[0])

    assert "project = 'shop' AND (model = 'a' OR model = 'b')" in html.unescape(form)


def test_adding_a_selection_to_a_dataset_is_offered_to_whoever_may_do_it(site):
    assert 'data-open="dataset" data-needs="experiment"' in site.page("/traces")


def test_an_unknown_address_is_a_page_that_says_so(site):
    assert "No stored trace has the id" in words(site.page("/traces/123", status=404))
    assert "no page at this address" in words(site.page("/nowhere", status=404))


def test_the_overview_counts_traces_and_repeated_usage_once_and_a_point_opens_its_traces(site):
    project, trace_id, root, hour_ago = unique("watched"), new_trace_id(), new_span_id(), time.time_ns() - 3_600 * 10**9
    usage = {"llm.token_count.prompt": 70}
    site.send(
        span(kind="AGENT", trace_id=trace_id, span_id=root, attributes=usage, start_ns=hour_ago, input="earlier"),
        early := span(trace_id=trace_id, parent_id=root, attributes=usage, start_ns=hour_ago, output="A refund."),
        late := span(input="later", output="No.", status="ERROR", attributes=usage),
        project=project,
    )
    for each in (early, late):
        site.annotations(1, span_id=each.span_id.hex())

    assert "Traces 2 With an error 50%" in words(site.page("/parts/traffic", project=project))
    assert "Tokens 140" in words(site.page("/parts/usage", project=project))
    chart = site.page("/parts/scores", project=project, monitor="refunds")
    assert "0.50" in words(site.page(html.unescape(re.search(r'data-load="(.*?)"', chart)[1])))
    opened = [words(site.page(link)) for link in links(chart, "/traces?")]
    assert [("earlier" in page, "later" in page) for page in opened] == [(True, False), (False, True)]


def test_a_huge_trace_and_a_huge_prompt_make_small_pages(site):
    trace_id = new_trace_id()
    chain = [
        span(f"step {n}", trace_id=trace_id, span_id=n, parent_id=n - 1, start_ns=10**18 + n) for n in range(1, 10_001)
    ]
    site.send(*chain, project=unique("huge"))
    site.send(prompt := span(input="word " * 1_000_000), project=unique("huge"))

    deep = site.page(f"/traces/{trace_id}", span=f"{9_999:016x}")
    long = site.page(f"/traces/{prompt.trace_id.hex()}")

    assert re.search(r'aria-current="true".*?step 9999<', deep, re.S)
    assert "9,900 earlier spans" in words(deep)
    assert "4,980,000 more characters" in words(long)
    assert max(len(deep), len(long)) < 200_000
    assert len(site.get(links(long, "/v1/traces/")[0])["input"]) == 5_000_000


def test_orphans_cycles_and_absurd_clocks_are_all_in_the_waterfall(site):
    trace_id, project = new_trace_id(), unique("odd")
    odd = {"one": (1, 2, None), "two": (2, 1, None), "orphan": (3, 9, None), "itself": (4, 4, 0), "late": (5, 3, 2**63)}
    spans = [span(name, trace_id=trace_id, span_id=a, parent_id=b, start_ns=at) for name, (a, b, at) in odd.items()]
    site.send(*spans, project=project)

    assert len(links(site.page(f"/traces/{trace_id}"), "?span=")) == len(odd)
    assert len(links(site.page("/spans", project=project), f"/traces/{trace_id}")) == len(odd)
    assert "Traces 1" in words(site.page("/parts/traffic", project=project))


def test_two_experiments_stand_side_by_side(site):
    name, store = unique("set"), site.project.store
    dataset = create_dataset(
        name, [{"input": "kept", "expected": "KEPT"}, {"input": "Lost", "expected": "LOST"}], store=store
    )

    def right(output, expected):
        return output == expected

    tasks = (lambda input: input.upper(), lambda input: input.swapcase())
    before, after = (run_experiment(dataset, task, evaluators=[right], store=store).id for task in tasks)

    flipped = words(site.page("/compare", before=before, after=after))
    assert "1.00 0.50 -0.50" in flipped
    assert ("lOST" in flipped, "KEPT" in flipped) == (True, False)
    assert "right 0.50" in words(site.page(f"/experiments/{after}"))
    assert "Input Lost Expected LOST" in words(site.page(f"/datasets/{name}"))
    assert site.get(f"/v1/experiments/{before}/compare/{after}")["differences"]["right"]["difference"] == -0.5
    assert len(site.get(f"/v1/datasets/{name}/examples")["data"]) == 2


def test_a_query_that_runs_too_long_is_stopped(project):
    with pytest.raises(QueryTimeout):
        TimedReader(project.store.folder, timeout_s=0.05).rows("SELECT max(hash(range)) FROM range(1000000000000)")


@pytest.mark.parametrize("length_s", [0, 59, 3_600, 86_399, 10**6, 10**8, 4 * 10**9])
def test_a_charts_periods_cover_its_data_and_are_few(length_s):
    periods = Periods.covering(first_s := 1_700_000_123, first_s + length_s)

    assert periods.start_s <= first_s <= first_s + length_s < periods.starts.stop
    assert periods.count <= MAX_PERIODS + 1
    assert 2 <= len(periods.ticks()) <= 8


def test_numbers_are_short_and_a_small_cost_is_not_shown_as_none():
    assert [formats.duration(ms) for ms in (0.25, 42.4, 999.9, 61_000)] == ["0.25 ms", "42 ms", "1 s", "1.02 min"]
    assert [formats.usd(cost) for cost in (0, 1e-9, 0.00123, 1234.5)] == ["$0.00", "<$0.00001", "$0.0012", "$1,234.50"]
    assert [formats.compact(number) for number in (12, 999_999, 47_812)] == ["12", "1M", "47.8k"]
    assert [formats.percent(share) for share in (0, 0.0125, 0.5, 0.999, 1)] == ["0%", "1.25%", "50%", "99.9%", "100%"]


def test_the_preview_shows_a_target_that_lacks_an_input(site):
    site.send(span(kind="LLM", output="Hello."), project=(name := unique("bare")))
    monitor = {"name": "overlap", "evaluator": {"use": "word_overlap"}, "where": f"project = '{name}'"}
    body, headers = json.dumps({"monitor": monitor}), {"Content-Type": "application/json"}
    status, page = site.server.request("POST", "/parts/preview", body, headers)

    assert (status, "input 'reference'" in words(page.decode())) == (200, True)


def test_the_previews_queries_have_the_time_limit(project):
    project.send(span(kind="LLM", output="".join(random.Random(0).choices("ab", k=200_000))))
    project.store.reader = TimedReader(project.store.folder, timeout_s=0.02)
    slow = "regexp_matches(output, '(a|b)*a(a|b){200}c')"
    trial = Trial.model_validate({"monitor": {"name": "slow", "evaluator": {"use": "json_parsable"}, "where": slow}})

    with pytest.raises(QueryTimeout):
        project.store.workspace.trials.try_out(trial)


def test_an_empty_answer_is_shown_as_one_and_no_earlier_text_in_its_place(site):
    trace_id, session_id, name = new_trace_id(), unique("session"), unique("empty")
    site.send(span(output="An earlier turn", session_id=session_id, start_ns=time.time_ns() - 10**10), project=name)
    site.send(span(trace_id=trace_id, input="And now?", output="", session_id=session_id), project=name)

    assert "The output was recorded, and is empty." in words(site.page(f"/traces/{trace_id}"))
    assert "And now? Empty reply" in words(site.page(f"/sessions/{session_id}"))
    listed = words(site.page("/sessions", project=name))
    assert "(empty)" in listed
    assert "An earlier turn" not in listed


def test_the_sidebar_marks_traces_on_a_trace_and_a_session(site):
    trace_id, session_id = new_trace_id(), unique("session")
    site.send(span(trace_id=trace_id, session_id=session_id), project=(name := unique("marked")))

    for page in (
        site.page(f"/traces/{trace_id}"),
        site.page(f"/sessions/{session_id}"),
        site.page("/traces", project=name),
    ):
        assert re.findall(r'title="(\w+)" aria-current', page) == ["Traces"]


@pytest.mark.parametrize("name", [{}, {"reviewer": " "}])
def test_labelling_with_no_name_asks_for_one(site, name):
    page = site.page("/review/label", monitor="answers", evaluator="relevant", **name)

    assert "Your name" in words(page)


def test_the_prompt_shown_is_the_redacted_one_that_the_judge_got(project, judge):
    configure(project, {"use": "coherence"}, judge=judge)
    extend_config(project, redact={"rules": ["email"], "before": "judge"})
    project.send(span(output="Write to ann@example.org"))
    project.cli("backfill", "m")
    (row,) = project.store.reader.rows("SELECT name, version, scope, digest, trace_id, span_id FROM annotation_rows")

    page = Site(project, project.serve(), judge).page("/parts/prompt", **row)
    assert "Write to [REDACTED:email]" in page
    assert "has changed" not in page


def test_an_id_as_the_sdk_prints_it_finds_its_trace_and_span(site):
    trace_id, span_id = secrets.token_hex(16), secrets.token_hex(8)
    site.send(span("wanted", trace_id=trace_id, span_id=span_id), project=unique("ids"))

    assert site.get(f"/v1/traces/0x{trace_id}/spans/0x{span_id}")["name"] == "wanted"
    assert [row["name"] for row in site.get("/v1/spans", search=f"0x{trace_id}")["data"]] == ["wanted"]
