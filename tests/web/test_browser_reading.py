"""Lists, traces and labelling in Chromium."""

import json
import time

import pytest

from tests.otlp import new_trace_id, span
from tests.web.browser import (
    PHONE,
    check_accessible,
    check_fits_a_phone,
    click,
    failing,
    log_in,
    see,
    serve_with_tokens,
    watched_page,
)
from tests.web.site import unique
from tests.web.test_reading import PNG

pytestmark = pytest.mark.slow


def is_on(page, name):
    page.locator("#span h2").get_by_text(name, exact=True).wait_for()


def type_with_tabs(page, keys):
    for key in keys:
        page.keyboard.press("Tab" if key == "\t" else key)


def test_a_list_keeps_its_order_range_and_selection_through_next_a_filter_and_back(site, page):
    project, start_ns = unique("list"), time.time_ns() - 7_200 * 10**9
    ids = [{"trace_id": new_trace_id(), "span_id": 1} for _ in range(3)]
    sent = [span(input=f"ask {n}", session_id=f"{project}{n}", start_ns=start_ns + n, **ids[n]) for n in range(3)]
    site.send(*sent, span("child", trace_id=ids[0]["trace_id"], parent_id=1, start_ns=start_ns), project=project)
    site.post("/v1/annotations", {"data": [{"name": project, "score": 0.5, "trace_id": ids[0]["trace_id"]}]})

    page.goto(f"/sessions?project={project}&order=asc&limit=2&score={project}")
    page.keyboard.type("/ask\n")
    page.wait_for_url("**q=ask**")
    page.keyboard.type("jxjj\n")  # past the last row is Next
    see(page, "ask 2")
    page.keyboard.type("jx")
    see(page, "2 sessions selected, 1 on this page")
    click(page, "Previous", "link")
    see(page, "ask 0")
    page.get_by_text("Examples").click()
    check_fits_a_phone(page)
    check_accessible(page)
    page.keyboard.press("Escape")  # where the toolbar wraps, the menu lies over the next button
    page.get_by_text("Export", exact=True).click()
    with page.expect_download() as download:
        click(page, "JSON Lines", "link")
    rows = map(json.loads, download.value.path().read_text().splitlines())
    assert [row["input"] for row in rows] == ["ask 0", "ask 2", None]

    page.get_by_label("Time range").select_option("1h")
    see(page, "No sessions match")
    page.go_back()
    see(page, "ask 0")
    assert page.get_by_label("Time range").input_value() == ""
    page.get_by_text("Dates").click()
    page.get_by_label("To (UTC)").fill("2020-01-31T09:00")
    page.keyboard.press("Enter")
    see(page, "No sessions match")
    assert "until=2020-01-31T09" in page.url


def test_a_long_deep_trace_is_stepped_through_searched_and_collapsed_by_keyboard(site, page):
    trace_id, start_ns = new_trace_id(), time.time_ns()
    site.send(
        *(
            span(
                f"step {n}",
                trace_id=trace_id,
                span_id=n,
                parent_id=min(n - 1, 14),
                start_ns=start_ns + n,
                status="ERROR" if n in (301, 330) else "OK",
                input="needle" if n == 20 else None,
            )
            for n in range(1, 332)
        ),
        project=unique("long"),
    )

    page.set_viewport_size({"width": 1000, "height": 800})
    page.goto(f"/traces/{trace_id}")
    is_on(page, "step 301")
    starts = page.locator(".lane").evaluate_all("all => all.map((lane) => lane.getBoundingClientRect().x)")
    assert max(starts) - min(starts) < 1
    page.set_viewport_size(PHONE)
    assert page.locator("[aria-current] .line").evaluate("name => name.scrollWidth <= name.clientWidth")
    check_fits_a_phone(page)
    with failing(page, "**go=next-error*"):
        page.keyboard.press("e")
        see(page, "The store is busy", "#toast")
    for keys, name in (("k", "step 300"), ("j", "step 301"), ("e", "step 330"), ("/needle\n", "step 20")):
        page.keyboard.type(keys)
        is_on(page, name)
    page.keyboard.press("Escape")
    with failing(page, "**/parts/span?*", status=None):
        page.keyboard.type("kkkkkk")
        see(page, "The server cannot be reached")
    page.keyboard.press("ArrowLeft")
    see(page, "+317, 2 errors")
    page.reload()
    is_on(page, "step 14")
    assert page.locator(".waterfall a").count() == 14
    check_accessible(page)


def test_markdown_json_images_and_arabic_read_right_and_nothing_outside_is_loaded(site, page):
    outside = f"{site.judge.url}/pixel.png"  # a request for it would fail the test
    arabic = "طلبي رقم A-123؟ لقد دفعت 50 USD"
    answer = f"**Sorry.** ![map]({outside})\n\n| a |\n|:-:|\n| b |\n\n" + "word " * 5_000 + "The end."
    attributes = {"image.url": f"data:image/png;base64,{PNG}", "asked": json.dumps({"order": {"text": "注文"}})}
    site.send(sent := span(input=arabic, output=answer, attributes=attributes), project=unique("read"))

    page.goto(f"/traces/{sent.trace_id.hex()}")
    first_word_x, last_word_x = page.locator(".message.user .text").evaluate(
        """({firstChild: text}) => [0, text.length - 1].map((at) => {
            const range = new Range();
            range.setStart(text, at), range.setEnd(text, at + 1);
            return range.getBoundingClientRect().x;
        })"""
    )
    assert first_word_x > last_word_x
    page.get_by_role("button", name="Read on").first.dblclick()
    see(page, "The end.")
    assert page.locator(".message strong").all_inner_texts() == ["Sorry."]
    page.locator(".message").get_by_role("button", name="Raw").press("Enter")
    see(page, "**Sorry.**")
    page.get_by_text("Attributes").click()
    see(page, "注文")
    page.get_by_alt_text("Image 1").scroll_into_view_if_needed()
    page.wait_for_function("() => document.querySelector('.images img').naturalWidth === 1")
    check_accessible(page)
    check_fits_a_phone(page)


def test_a_label_is_added_changed_found_and_removed_and_a_reader_can_only_read_it(browser, project):
    project.send(sent := span(input="Hi", output="What?", session_id="chat"), span(input="Other"))
    trace = f"/traces/{sent.trace_id.hex()}"

    def stored():
        return project.sql("SELECT scope, name, label, score, explanation, identifier FROM annotations ORDER BY 1")

    with watched_page(browser, serve_with_tokens(project).url) as page:
        log_in(page, "annotate")
        page.goto(trace)
        type_with_tabs(page, "ltone\tAnn\n")
        see(page, "Give a label, a score or a note")
        type_with_tabs(page, "\tcurt\t0.2\tNo greeting")
        with failing(page, "**/v1/annotations"):
            click(page, "Save")
            see(page, "The store is busy")
        check_accessible(page)
        page.get_by_role("button", name="Save").dblclick()
        see(page, "No greeting", "#span")
        click(page, "Change")
        page.keyboard.press("Control+a")
        page.keyboard.type("rude\n")
        see(page, "rude", "#span")
        type_with_tabs(page, "Lsolved\t\tno\n")
        see(page, "solved", "#scores")
        page.goto("/sessions/chat")
        type_with_tabs(page, "lmood\t\t\t1\n")
        see(page, "mood", "#scores")
        assert stored() == [
            ("session", "mood", None, 1, None, "picked:ann"),
            ("span", "tone", "rude", 0.2, "No greeting", "picked:ann"),
            ("trace", "solved", "no", None, None, "picked:ann"),
        ]
        check_accessible(page)
        check_fits_a_phone(page)
        click(page, "Remove")
        click(page, "Remove it")
        page.locator("#scores .annotation").wait_for(state="detached")
        assert [row[0] for row in stored()] == ["span", "trace"]

        log_in(page, "read")
        page.goto("/traces?q=greeting")
        page.locator(".row-link").click()
        see(page, "No greeting", "#span")
        assert page.locator("main :is(button, .button):visible").all_inner_texts() == ["Open session", "↑", "↓", "JSON"]
