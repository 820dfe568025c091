"""Charts that are split, release marks, Explain and Topics."""

import re
import time
from concurrent.futures import ThreadPoolExecutor
from contextvars import copy_context
from types import SimpleNamespace

import pytest

from spanjudge.analysis.grouping import MAX_VALUES, OTHERS
from spanjudge.progress import listener
from tests.otlp import new_trace_id, request, span
from tests.web.browser import check_accessible, check_fits_a_phone, click, failing, see, settle
from tests.web.site import MARKUP, unique
from tests.web.test_pages import words

ASKED = ("Where is my parcel number {}?", "Please cancel subscription {} today", "Reset the password of account {}")
TENANTS = ("acme", "globex", "initech", MARKUP)
EACH = 240  # traces of a release


@pytest.fixture(scope="module")
def shop(site):
    """From release 2.0 on, every answer to one tenant in four gets a thumb down."""
    project, thumbs, start_s, said = unique("shop"), unique("thumbs"), int(time.time()) - 36_000, []
    for later, release in enumerate(("1.0", "2.0")):
        spans = []
        for n in range(EACH):
            trace_id, start_ns = new_trace_id(), (start_s + (later * EACH + n) * 60) * 10**9
            shared = {"trace_id": trace_id, "start_ns": start_ns, "input": ASKED[n % 3].format(n), "output": "Yes."}
            about = {"tenant": TENANTS[n % 4], "user.id": f"user-{n % 41}"}
            spans.append(root := span("answer", kind="CHAIN", attributes=about, **shared))
            for model, tokens in (("small", 1), ("large", 10)):
                call = {"llm.model_name": model, "llm.token_count.prompt": tokens}
                spans.append(span(parent_id=root.span_id.hex(), attributes=call, **shared))
            said.append({"trace_id": trace_id, "name": thumbs, "label": "down" if later and n % 4 == 0 else "up"})
        site.server.export(request(*spans, project=project, resource={"service.version": release}))
    site.project.store.writer.catch_up()
    site.post("/v1/annotations", {"data": said})
    site.project.store.writer.catch_up()
    return SimpleNamespace(project=project, thumbs=thumbs, released_s=start_s + EACH * 60)


def test_a_split_loses_no_trace_and_gives_each_call_its_own_model(site, shop):
    trends = site.project.store.workspace.trends

    def totals(by, field):
        points = trends.traffic(by, width_s=10**9, project=shop.project)
        return {point.value: getattr(point, field) for point in points}

    assert totals("release", "traces") == {"1.0": EACH, "2.0": EACH}
    assert totals("model", "tokens") == {"small": 2 * EACH, "large": 20 * EACH}
    assert totals("tenant", "tokens") == dict.fromkeys(TENANTS, 11 * EACH // 2)
    users = totals("user_id", "traces")
    assert (len(users), OTHERS in users, sum(users.values())) == (MAX_VALUES + 1, True, 2 * EACH)
    means = {row.group[1]: row.mean for row in trends.scores(shop.thumbs, width_s=10**9, by="tenant")}
    assert means == dict.fromkeys(TENANTS, 1) | {"acme": 0.5}
    assert [(each.name, each.began_s) for each in trends.releases(shop.project)] == [("2.0", shop.released_s)]


def test_too_few_results_to_explain_is_not_taken_for_a_busy_server(site, shop):
    assert "Too few results" in site.page("/parts/findings", monitor=shop.thumbs, project=unique("empty"))
    site.post("/v1/workspace/causes/explain", {"monitor": shop.thumbs, "where": "name = 'none'"}, status=422)


def test_a_split_that_cannot_be_drawn_says_why(site, shop):
    assert "No trace here has a column" in site.page("/parts/split", project=shop.project, by="tennant")
    assert "cannot be split by hour" in words(site.page("/parts/split", project=shop.project, by="hour", status=400))


@pytest.mark.slow
def test_a_fall_in_feedback_is_explained_and_its_failures_become_a_dataset(site, shop, page):
    page.goto(f"/overview?project={shop.project}")
    settle(page)
    assert set(page.locator("text.release").all_text_contents()) == {"2.0"}
    click(page, "Other…")
    page.keyboard.type("tenant\n")
    see(page, "Median latency by tenant")
    check_accessible(page)
    check_fits_a_phone(page)
    assert page.locator(".scores .legend bdi").all_inner_texts() == sorted(tenant[:60] for tenant in TENANTS)

    page.route("**/parts/findings*", lambda route: None)
    page.route("**/parts/stage*", lambda route: route.fulfill(body="Step 3 of 4"))
    page.get_by_role("link", name=f"Explain {shop.thumbs}").press("Enter")
    see(page, "Step 3 of 4")
    click(page, "Cancel")
    see(page, "The search was cancelled")
    page.unroute("**/parts/findings*")
    with failing(page, "**/parts/findings*"):
        page.keyboard.press("Enter")
        see(page, "The store is busy")
    click(page, "Try again")
    see(page, "Each is an association")
    assert re.search("fell from .*acme", page.inner_text("#findings"), re.DOTALL)
    check_accessible(page)
    check_fits_a_phone(page)

    click(page, "Make a dataset")
    page.keyboard.type(shop.project)
    page.get_by_role("button", name="Add", exact=True).dblclick()
    see(page, f"Added {EACH // 4} examples", within="#toast")
    examples = site.get(f"/v1/datasets/{shop.project}/examples")["data"]
    assert {each["metadata"]["original_results"][0]["label"] for each in examples} == {"down"}
    click(page, "Those that failed", "link")
    page.locator(".rows").wait_for()
    assert ("down" in page.inner_text(".rows"), page.evaluate("window.hit")) == (True, None)


@pytest.mark.slow
def test_a_search_says_which_stage_it_is_at_until_it_ends(site, shop):
    def stage():
        return site.server.request("GET", "/parts/stage?run=mine")[1].decode()

    seen = []
    with ThreadPoolExecutor() as pool:
        search = pool.submit(site.server.request, "GET", f"/parts/findings?monitor={shop.thumbs}&run=mine")
        while not search.done():
            seen.append(stage())

    stages, here = [], copy_context()
    here.run(listener.set, stages.append)
    here.run(site.project.store.workspace.causes.explain, shop.thumbs)

    assert (search.result()[0], stage()) == (200, "")
    assert [words[:11] for words in stages] == [f"Step {n} of 4" for n in range(1, 5)]
    assert set() < set(filter(None, seen)) <= set(stages)


@pytest.mark.slow
def test_topics_are_found_from_their_page_and_lead_to_their_traces(shop, page):
    page.goto(f"/topics?project={shop.project}")
    click(page, "Find topics")
    page.fill("[name=name]:visible", unique("asked"))
    page.select_option("[name=embed]", "tfidf")
    click(page, "Find")
    see(page, f"of {2 * EACH} traces")
    check_accessible(page)
    check_fits_a_phone(page)
    assert shop.thumbs in page.inner_text("thead")

    page.locator(".row-link", has_text="parcel").first.press("Enter")
    see(page, "Where is my parcel")
    assert "password" not in page.inner_text(".rows")
