"""What every page does in Chromium: failing requests, double clicks, logins and themes."""

import pytest

from tests.otlp import span
from tests.web.browser import (
    check_accessible,
    check_fits_a_phone,
    click,
    failing,
    log_in,
    see,
    serve_with_tokens,
    settle,
    watched_page,
)
from tests.web.site import unique

pytestmark = pytest.mark.slow


def test_a_part_that_failed_is_tried_again_and_a_double_click_acts_once(site, page):
    name, sent = unique("twice"), []
    site.post("/v1/monitors", {"name": name, "evaluator": {"use": "word_overlap"}, "where": "false"}, status=201)
    with failing(page, "**/parts/ledger*"):
        page.goto(f"/monitors/{name}")
        see(page, "The store is busy")
    click(page, "Try again")
    settle(page)
    assert "The store is busy" not in page.inner_text("main")

    page.on("request", lambda request: request.method == "POST" and sent.append(request.url))
    click(page, "Run on history")
    page.get_by_role("button", name="Run", exact=True).dblclick()
    see(page, "See the results")
    assert len(sent) == 1


def test_the_theme_follows_the_system_until_it_is_switched(page):
    def is_dark():
        return page.evaluate("Number(getComputedStyle(document.body).backgroundColor.match(/\\d+/)[0]) < 100")

    page.emulate_media(color_scheme="dark")
    page.goto("/monitors")
    see(page, "silence")
    assert is_dark()
    settle(page)
    click(page, "Theme")
    page.goto("/datasets")
    assert not is_dark()


def test_a_reader_waits_out_a_failure_and_an_ended_login_and_sees_no_write_buttons(browser, project):
    with watched_page(browser, serve_with_tokens(project).url) as page:
        log_in(page, "read")
        check_accessible(page)
        check_fits_a_phone(page)
        with failing(page, "**/v1/projects", status=None):
            see(page, "This page is not up to date, and keeps trying. The server cannot be reached.")
            assert not page.get_by_text("Listening").is_visible()
            page.context.clear_cookies()
        with page.expect_popup() as second_tab:
            click(page, "Log in", "link")
        log_in(second_tab.value, "read")
        project.send(span(input="Where is my parcel?"))
        see(page, "All projects")

        page.goto("/traces")
        see(page, "Where is my parcel?")
        assert not page.get_by_text("Add Evaluator").is_visible()
        click(page, "Log out")
        page.wait_for_url("**/login")
        page.go_back()
        assert ("/login?next=" in page.url, "parcel" in page.content()) == (True, False)
