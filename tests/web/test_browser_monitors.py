"""Monitors in Chromium: editing them, their histories, their runs and their alerts."""

import json
import re
import threading
from urllib.parse import urlencode

import pytest

from tests.judge_server import error
from tests.otlp import span
from tests.scheduler.process import endpoint
from tests.server import eventually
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


def judge_of(prompt):
    return {"messages": [{"role": "user", "content": prompt}], "choices": {"yes": 1, "no": 0}}


def check_screen(page):
    check_accessible(page)
    check_fits_a_phone(page)


@pytest.fixture
def scripted(site):
    yield site.judge
    site.judge.respond = None


def test_an_edit_outlives_a_reload_overwrites_none_unseen_and_shows_what_it_flipped(site, page):
    name = unique("edited")
    path, prompt = f"/v1/monitors/{name}", "[name=prompt]"
    site.send(span(output="Hello"), span(output="WRONG already"), project=name)
    made = {"name": name, "evaluator": judge_of("Is it kind? {{output}}"), "where": f"project = '{name}'"}
    made = site.post("/v1/monitors", made, status=201)
    site.finished(site.post("/v1/backfills", {"monitor": name}, status=202))
    older_tab = page.context.new_page()
    older_tab.goto(f"/monitors/{name}")

    page.goto(f"/evaluators/new?edit={name}")
    page.fill(prompt, "Is it WRONG? {{output}}")
    site.call("PUT", path, made | {"evaluator": judge_of("Is it theirs? {{output}}")})
    page.reload()
    assert page.input_value(prompt) == "Is it WRONG? {{output}}"
    click(older_tab, "Run continuously")
    see(older_tab, "since you opened it", "#toast")
    click(page, "Save")
    see(page, "Saving again replaces their version")
    assert page.locator("#conflict :is(del, ins)").all_inner_texts()[:2] == [" theirs?", " WRONG?"]
    assert "theirs" in str(site.get(path)["saved"])
    check_screen(page)
    site.call("PUT", path, site.get(path)["saved"] | {"evaluator": made["evaluator"]})
    click(page, "Save")
    see(page, "kind?", "#conflict")

    page.get_by_role("radio", name="On history").check()
    with failing(page, "**/v1/backfills"):
        click(page, "Save and run")
        see(page, "was saved, but the run did not start. The store is busy")
    click(page, "Save and run")
    see(page, "See the results")
    click(page, "Open the monitor", "link")
    check_screen(page)
    page.get_by_role("row").filter(has_text="Prompt").get_by_role("link").first.click()
    see(page, "1 of the 2 spans that both versions have scored")
    page.get_by_text("What was judged").click()
    see(page, "Hello")
    assert page.locator("del, ins").all_inner_texts() == [" kind?", " WRONG?"]
    check_screen(page)
    click(page, "Open the trace", "link")
    see(page, "Hello")
    page.go_back()
    click(page, "Earlier", "link")
    see(page, "Is it kind? {{output}}")


def test_a_monitor_goes_back_to_an_earlier_version_with_its_results_but_not_over_an_unseen_edit(site, page):
    name = unique("reverted")
    path = f"/v1/monitors/{name}"
    site.send(span(output="Hello"), project=name)
    first = {"name": name, "evaluator": judge_of("Is it kind? {{output}}"), "where": f"project = '{name}'"}
    made = site.post("/v1/monitors", first, status=201)
    version = site.finished(site.post("/v1/backfills", {"monitor": name}, status=202))["evaluators"][0]["version"]
    page.goto(f"/monitors/{name}/history/1")
    assert not page.get_by_role("button", name="Revert to this").count()
    made = site.call("PUT", path, made | {"evaluator": judge_of("Is it rude? {{output}}"), "sample": 0.5})
    page.goto(f"/monitors/{name}")
    page.get_by_role("cell", name="50%", exact=True).wait_for()  # the sample, though it has never been live

    page.goto(f"/monitors/{name}/history/1")
    check_screen(page)
    site.call("PUT", path, made | {"alerts": [{"lag": "1h"}]})
    click(page, "Revert to this")
    see(page, re.compile("Someone has changed"), within="#toast")
    page.reload()
    click(page, "Revert to this")
    see(page, "Is it kind?")
    page.wait_for_url(f"**/monitors/{name}")

    (line,) = site.get(f"{path}/report")["data"]
    saved = site.get(path)["saved"]
    assert (line["version"], line["current"], line["n"]) == (version, True, 1)
    assert (saved["sample"], saved["alerts"], saved["live"]) == (1, [{"lag": "1h"}], False)


def test_the_form_names_each_mistake_and_a_hanging_judge_can_be_left(site, page, scripted):
    name, answered = unique("hanging"), threading.Event()
    site.send(picked := span(output=name), project=name)
    scripted.respond = lambda _: answered.wait(60) and None
    selection = {"selection": f"span_id IN ('{picked.span_id.hex()}')", "selected": 1, "scope": "span"}
    table = {
        "project": name,
        "where": "annotations['my_judge'].score < 1",
        "since": "2020-01-01",
        "until": "2099-01-01",
    }

    page.goto(f"/evaluators/new?{urlencode(selection | table)}")
    assert page.locator("[name=since] option:checked").inner_text() == "2020-01-01 to 2099-01-01"
    page.get_by_role("radio", name="Own prompt").check()
    page.fill("[name=choices]", "yes: 1\nYes: 0")
    see(page, "The label “Yes” is there twice")
    page.get_by_label("Name", exact=True).fill("1 judge")
    see(page, "Name: Letters, digits")
    page.get_by_label("Name", exact=True).fill("my_judge")
    page.fill("[name=choices]", "yes: 1\nno: 0")
    page.fill("[name=prompt]", "Is it kind? {{output}}")
    see(page, name, "#preview")

    for tries in range(1, 5):  # more than may wait for a judge at once
        click(page, "Try on these")
        see(page, "Waiting for the judge")
        eventually(lambda: sum(name in each.prompt for each in scripted.requests) >= tries)  # noqa: B023
        click(page, "Cancel")
    answered.set()
    click(page, "Try on these")
    page.locator("#preview .chip", has_text="yes").wait_for()


def test_a_run_that_a_refused_key_stopped_says_so_and_resumes(site, page, scripted):
    name = unique("refused")
    site.send(span(output=name), project=name)
    site.post(
        "/v1/monitors", {"name": name, "evaluator": {"use": "coherence"}, "where": f"project = '{name}'"}, status=201
    )
    scripted.respond = error(401, "Incorrect API key")
    run = site.finished(site.post("/v1/backfills", {"monitor": name, "since": "1d"}, status=202))

    page.goto(f"/monitors/{name}")
    see(page, "Run stopped")
    click(page, "Open the run", "link")
    check_screen(page)
    scripted.respond = None
    click(page, "Resume")
    see(page, re.compile("^Done$"))
    resumed = site.get(f"/v1/backfills/{page.url.rpartition('/')[2]}")
    assert (resumed["id"] != run["id"], resumed["since"], resumed["evaluators"][0]["scored"]) == (True, "1d", 1)


def test_a_stranded_monitor_is_mended_and_given_rules_and_an_alert_that_a_reader_cannot_change(browser, project, judge):
    stranded = {"name": "kind", "evaluator": {"use": "coherence", "judge": "gone"}}
    (project.store.folder.path / "monitors.json").write_text(json.dumps([stranded]))
    with endpoint() as hook:
        config = {
            "judges": {"new": {"model": "m", "base_url": judge.url}},
            "webhooks": {"team": {"url": f"{hook.url}/SECRET"}},
        }
        server = serve_with_tokens(project, "\n".join(f"{key}: {json.dumps(value)}" for key, value in config.items()))
        with watched_page(browser, server.url) as page:
            log_in(page, "admin")
            page.goto("/monitors")
            check_screen(page)
            click(page, "Delete it")
            click(page, "Keep it")
            click(page, "Edit it", "link")
            page.select_option("[name=judge]", "new")
            page.get_by_label("Sample, in %", exact=True).fill("20")
            for fold, button in (("Sample more where it matters", "Add a rule"), ("Alerts", "Add an alert")):
                page.get_by_text(fold, exact=True).press("Enter")
                page.get_by_role("button", name=button).press("Enter")
                page.keyboard.type("status = 'ERROR'" if "rule" in button else "Nothing")
            page.get_by_role("textbox", name="Limit").fill("0.001s")
            page.get_by_label("Adaptive").check()
            page.get_by_role("radio", name="Continuously").check()
            page.reload()
            check_screen(page)
            click(page, "Save and start")
            see(page, "No price")

            message = json.loads(eventually(lambda: hook.accepted)[0][2])
            assert (message["alert"], message["state"]) == ("kind/no_data", "firing")
            saved = (project.store.folder.path / "monitors.json").read_text()
            assert json.loads(saved)[0] | {"revision": None} == {
                "name": "kind",
                "evaluator": {"use": "coherence", "judge": "new"},
                "scope": "span",
                "where": None,
                "sample": 0.2,
                "oversample": [{"where": "status = 'ERROR'", "sample": 1}],
                "adaptive": True,
                "alerts": [{"no_data": "0.001s", "webhook": "team"}],
                "live": True,
                "revision": None,
            }
            assert "SECRET" not in saved + page.content()

            click(page, "Log out")
            log_in(page, "read")
            for address in ("/monitors", "/monitors/kind", "/evaluators/new?edit=kind", "/review"):
                page.goto(address)
                settle(page)
                assert page.locator("main :is(.button, input):visible").all_inner_texts() == [], address
