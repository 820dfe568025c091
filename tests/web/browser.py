"""What the browser tests share. Their fixtures are in conftest.py."""

import importlib.util
import os
import shutil
from contextlib import contextmanager

import pytest

FLAGS = ["--disable-gpu", "--disable-quic", "--no-first-run", "--disable-background-networking"]
FLAGS += ["--disable-component-update", "--disable-sync"]
HARMLESS = ("Failed to load resource", "[DOM] Password forms")
PHONE = {"width": 390, "height": 800}
TOKENS = {right: f"the-{right}-token-of-this-test" for right in ("read", "annotate", "admin")}


@contextmanager
def chromium():
    program = shutil.which("chromium")
    if not program or not all(map(importlib.util.find_spec, ("playwright", "axe_playwright_python"))):
        hint = "the browser tests need `apt-get install chromium` and the `dev` extra"
        (pytest.fail if os.environ.get("CI") else pytest.skip)(hint)
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright, playwright.chromium.launch(executable_path=program, args=FLAGS) as browser:
        yield browser


@contextmanager
def watched_page(browser, url):
    """In any of its tabs, an error in the console, a refusal by the CSP or a request elsewhere fails the test.

    A failed request does only if the page does not handle it, which is then an error of its own.
    """
    problems = []
    with browser.new_context(base_url=url, viewport={"width": 1400, "height": 900}) as context:
        context.set_default_timeout(60_000)
        context.on("console", lambda said: said.text.startswith(HARMLESS) or problems.append(said.text))
        context.on("weberror", lambda failure: problems.append(failure.error))
        context.on("request", lambda sent: url in sent.url or sent.url[:5] == "data:" or problems.append(sent.url))
        context.on("response", lambda got: "/static/" in got.url and got.status >= 400 and problems.append(got.url))
        yield context.new_page()
    assert not problems, problems


def serve_with_tokens(project, config=""):
    project.configure(config + "\nserver: {tokens: {read: READ, annotate: ANNOTATE, admin: ADMIN}}")
    return project.serve(env={right.upper(): token for right, token in TOKENS.items()})


def log_in(page, right):
    if "/login" not in page.url:
        page.goto("/login")
    page.fill("[name=token]", TOKENS[right])
    page.keyboard.press("Enter")
    page.wait_for_url(lambda address: "/login" not in address)


def see(page, text, within="main"):
    page.locator(within).get_by_text(text).locator("visible=true").first.wait_for()


def click(page, name, role="button"):
    page.get_by_role(role, name=name, exact=True).click()


def settle(page):
    page.wait_for_load_state()
    page.wait_for_function("() => ![...document.querySelectorAll('[aria-busy=true]')].some((e) => e.checkVisibility())")


@contextmanager
def failing(page, pattern, status=503, detail="the store is busy"):
    """Requests that match get this answer, or with no status none."""
    page.route(
        pattern, lambda route: route.fulfill(status=status, json={"detail": detail}) if status else route.abort()
    )
    yield
    page.unroute(pattern)


def check_accessible(page):
    """axe-core finds nothing serious on the page as it is now, in either theme. Only colours differ between them."""
    from axe_playwright_python.sync_playwright import Axe

    settle(page)
    found = []
    for theme, only in (("dark", {"runOnly": ["color-contrast", "link-in-text-block"]}), ("light", {})):
        page.emulate_media(color_scheme=theme, reduced_motion="reduce")
        for violation in Axe().run(page, options={"resultTypes": ["violations"], **only}).response["violations"]:
            if violation["impact"] in ("serious", "critical"):
                found += [(theme, violation["id"], node["html"], node["failureSummary"]) for node in violation["nodes"]]
    assert not found, f"{page.url}: {found[:5]}"


def check_fits_a_phone(page):
    """At 390 px nothing that shows is off the screen, unless it is in a box that scrolls or cuts it."""
    before = page.viewport_size
    page.set_viewport_size(PHONE)
    settle(page)
    outside = page.evaluate("""() => {
        const boxed = ({parentElement: up}) => up && (getComputedStyle(up).overflowX !== "visible" || boxed(up));
        return [...document.querySelectorAll("body *")].filter((each) => {
            const {left, right, width} = each.getBoundingClientRect();
            return width && each.checkVisibility() && (left < -1 || right > innerWidth + 1) && !boxed(each);
        }).map((each) => each.outerHTML.slice(0, 120));
    }""")
    page.set_viewport_size(before)
    assert not outside, f"{page.url}: {outside[:5]}"
