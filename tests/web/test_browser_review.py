"""Review in Chromium."""

import re

import pytest

from tests.otlp import span
from tests.web.browser import check_accessible, check_fits_a_phone, click, failing, see, settle
from tests.web.site import unique

pytestmark = pytest.mark.slow


def scored(site, spans, evaluator):
    name = unique("review")
    site.send(*spans, project=name)
    site.post("/v1/monitors", {"name": name, "evaluator": evaluator, "where": f"project = '{name}'"}, status=201)
    return name, f"monitor={name}&evaluator={name}"


def run(site, name):
    site.finished(site.post("/v1/backfills", {"monitor": name}, status=202))


def check_screen(page):
    check_accessible(page)
    check_fits_a_phone(page)


def test_no_label_is_lost_or_given_unseen_and_each_can_be_corrected(site, page):
    answers = [span(input="Hi", output=f"answer {n} " + "word " * 8_000 * (n == 0) + "the end") for n in range(4)]
    name, query = scored(site, answers, {"use": "contains_keyword", "keyword": "answer"})

    def stored():
        rows = site.get("/v1/annotations", name=name, annotator="human")["data"]
        return sorted((row["identifier"], row["label"], row["explanation"] or "") for row in rows)

    page.goto(f"/review/label?{query}")
    page.get_by_label("Your name").fill("Ann")
    page.keyboard.press("Enter")
    see(page, "Nothing has been scored yet")
    run(site, name)
    page.reload()
    see(page, "1 of 4")
    assert re.search(r"Keyword\s+answer", page.inner_text("main"))
    assert page.content().count("the end") == 4
    skipped = page.locator("article:visible").get_attribute("data-target")
    page.keyboard.press("ArrowRight")
    with failing(page, "**/v1/annotations"):
        page.keyboard.type("nToo curt\n")
        page.get_by_role("button", name="false").dblclick()
        see(page, "3 of 4")
        page.keyboard.press("1")
        click(page, "See agreement", "link")
        see(page, "2 labels not stored yet. The store is busy")
        check_screen(page)
        assert ("/review/label" in page.url, stored()) == (True, [])
    click(page, "See agreement", "link")
    see(page, "Cohen’s kappa")
    assert stored() == [("Ann", "false", "Too curt"), ("Ann", "true", "")]

    page.go_back()
    page.goto(f"/review/label?{query}&reviewer=ANN")
    see(page, "1 of 1")
    page.keyboard.press("1")
    click(page, "Go back to those", "link")
    assert page.locator("article:visible").get_attribute("data-target") == skipped

    click(page, "My labels", "link")
    see(page, "3 spans")
    check_screen(page)
    curt = page.locator("form", has_text="Too curt")
    curt.get_by_label("Your label").select_option(label="true")
    curt.get_by_role("button", name="Save").click()
    see(page, "Saved", "#toast")
    page.get_by_role("button", name="Remove").nth(1).click()
    see(page, "2 spans")
    assert stored() == [("Ann", "true", ""), ("Ann", "true", "Too curt")]


def test_a_label_keeps_the_probability_with_which_its_target_was_sampled(site, page):
    name = unique("uneven")
    site.send(span(output="answer"), project=name)
    monitor = {"name": name, "evaluator": {"use": "json_parsable"}, "where": f"project = '{name}'", "sample": 0.5}
    site.post("/v1/monitors", monitor | {"oversample": [{"where": "true"}]}, status=201)
    run(site, name)

    page.goto(f"/review/label?monitor={name}&evaluator={name}&reviewer=Ann")
    see(page, "1 of 1")
    with page.expect_navigation():
        page.keyboard.press("1")

    (label,) = site.get("/v1/annotations", name=name, annotator="human")["data"]
    assert label["metadata"] == {"in_turn": True, "sampled_at": 1}


def test_a_disagreement_leads_to_its_reviewers_its_trace_and_a_better_prompt(site, page):
    answers = [span(output=f"answer {n}" + " WRONG" * (n % 2)) for n in range(40)]
    name, query = scored(site, answers, {"use": "coherence"})
    run(site, name)

    def label(reviewer, spans, said):
        given = {"name": name, "annotator": "human", "identifier": reviewer, "label": said, "explanation": "I read it."}
        site.post("/v1/annotations", {"data": [given | {"span_id": each.span_id.hex()} for each in spans]})

    label("Ann", answers[:30], "coherent")
    label("Ann", answers[31::2], "incoherent")
    label("Bo", answers[:3], "incoherent")
    label("picked:Bo", answers[30::2], "incoherent")

    page.goto(f"/review/agreement?{query}")
    settle(page)
    said = page.inner_text("main")
    assert re.search(r"Labelled by people\s+35\s.*Agreement\s+57%.*Reviewers differ on 3", said, re.S)
    assert re.search(r"Bo\s+8\s+5 picked by hand\s+33%.*0 of 3", said, re.S)
    check_screen(page)
    click(page, "15 where people said coherent and the evaluator incoherent", "link")
    assert page.locator("article").count() == 15
    click(page, "Reviewers differ", "link")
    see(page, "3 spans")
    check_screen(page)
    page.get_by_role("link", name="Open the trace").first.click()
    see(page, "answer 2")
    page.go_back()
    click(page, "Improve the prompt", "link")
    click(page, "Write a candidate")
    see(page, "Labels that it did not see")
    check_screen(page)
