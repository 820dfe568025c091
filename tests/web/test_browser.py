"""The UI in Chromium. Any error in the console, any refusal by the CSP and any request elsewhere fails a test."""

import re
from urllib.parse import quote

import pytest

from spanjudge import create_dataset, run_experiment
from spanjudge.config import load_config
from tests.otlp import new_span_id, new_trace_id, span
from tests.web.browser import click, see, settle
from tests.web.site import MARKUP, unique

pytestmark = pytest.mark.slow


def test_criteria_are_described_and_run_on_selected_spans(site, page):
    project = unique("shop")
    spans = [span(input="Hi", output=answer) for answer in ("Gladly.", "WRONG number, fool.", "Not selected.")]
    site.send(*spans, project=project)

    page.goto("/")
    page.get_by_role("link", name=project).click()
    click(page, "Spans", "link")
    for answer in ("Gladly.", "WRONG number"):
        page.get_by_role("row").filter(has_text=answer).get_by_role("checkbox").check()
    click(page, "Add Evaluator", "link")
    page.get_by_role("radio", name="Criteria").check()
    page.get_by_label("Criterion").fill(f"{project} manners")
    page.get_by_label("What that means here").fill("keeps a respectful tone")
    see(page, "Estimated cost")
    click(page, "Try on these")
    see(page, re.compile("^false$"), "#preview")
    click(page, "Save and run")
    click(page, "See the results", "link")

    stored = site.get("/v1/annotations", name=f"{project}_manners")["data"]
    assert {row["span_id"]: row["label"] for row in stored} == {
        spans[0].span_id.hex(): "true",
        spans[1].span_id.hex(): "false",
    }
    page.get_by_role("row").filter(has_text="WRONG number").filter(has_text="false").get_by_role("link").click()
    page.get_by_text("The judge’s prompt and reply").click()
    see(page, "What that means here: keeps a respectful tone")
    see(page, 'label: "false"')
    assert "has changed since" not in page.inner_text("main")


def test_an_own_prompt_is_saved_edited_shown_as_yaml_and_deleted(site, page):
    name = unique("own")
    site.send(span(input="Hi", output="Hello"), project=name)

    page.goto(f"/evaluators/new?project={name}")
    page.get_by_role("radio", name="Own prompt").check()
    page.get_by_label("Name", exact=True).fill(name)
    page.locator("[name=prompt]").fill("Is this a greeting?\n{{text}}")
    page.locator("[name=choices]").fill("yes: 1\nno: 0")
    page.get_by_text("Input mapping").click()
    page.locator("#mapping input").fill("output")
    see(page, "Hello", "#preview")
    page.get_by_role("radio", name="Continuously").check()
    click(page, "Save and start")
    click(page, "Edit", "link")
    page.get_by_label("Sample, in %").fill("25")
    click(page, "Save and start")
    click(page, "Pause")
    see(page, "Paused")

    site.project.write("shown.yaml", "judges: {default: {model: gpt-4o-mini}}\n" + page.inner_text("pre"))
    config = load_config(site.project.path / "shown.yaml")
    assert config.monitors[name].sample == 0.25
    assert config.evaluators[name].input_mapping == {"text": "output"}
    assert list(config.evaluators[name].inline_metric().choices.items()) == [("yes", 1), ("no", 0)]
    settle(page)
    page.locator(".top").get_by_role("button", name="Delete").click()
    page.get_by_role("dialog").get_by_role("button", name="Delete").click()
    page.wait_for_url("**/monitors")
    site.get(f"/v1/monitors/{name}", status=404)


def test_an_edit_changes_only_the_options_that_were_touched(site, page):
    name, evaluator = unique("path"), {"use": "trajectory", "order": "any", "only": [" book"]}
    site.post("/v1/monitors", {"name": name, "evaluator": evaluator}, status=201)

    page.goto(f"/evaluators/new?edit={name}")
    page.get_by_label("Extra").select_option("forbid")
    click(page, "Save")
    page.wait_for_url(f"**/monitors/{name}")

    assert site.get(f"/v1/monitors/{name}")["saved"]["evaluator"] == evaluator | {"extra": "forbid"}


def test_traces_are_found_picked_kept_and_exported_by_keyboard(site, page):
    project = unique("shop")
    site.send(span(input="Where is my parcel?", output="Lost."), span(input="Thanks", output="Bye."), project=project)

    page.goto(f"/traces?project={project}")
    page.keyboard.type("/PARCEL\n")
    page.wait_for_url("**q=PARCEL**")
    page.keyboard.type("jx")
    click(page, "Add to dataset")
    page.keyboard.type(f"{project}\n")
    see(page, "Added 1 example", "#toast")
    page.get_by_text("Export", exact=True).click()
    with page.expect_download() as download:
        click(page, "CSV", "link")

    assert [each["input"] for each in site.get(f"/v1/datasets/{project}/examples")["data"]] == ["Where is my parcel?"]
    exported = download.value.path().read_text()
    assert ("Lost." in exported, "Bye." in exported) == (True, False)


def test_a_reviewer_labels_blind_by_keyboard_and_then_sees_the_agreement(site, page):
    name = unique("review")
    site.send(*(span(output=f"answer {n}" + " WRONG" * (n < 2)) for n in range(4)), project=name)
    monitor = {"name": name, "evaluator": {"use": "coherence"}, "where": f"project = '{name}'"}
    site.post("/v1/monitors", monitor, status=201)
    site.finished(site.post("/v1/backfills", {"monitor": name}, status=202))

    page.goto("/review")
    page.get_by_label("Your name").fill("first reviewer")
    page.locator(".monitor", has_text=name).get_by_role("link", name="Start labelling").click()
    see(page, "1 of 4")
    assert "coherent" not in "".join(card.inner_html() for card in page.locator("article").all())
    page.keyboard.press("2")
    page.keyboard.press("ArrowLeft")  # a slip, which the next label corrects
    for _ in range(4):
        page.keyboard.press("2" if "answer 0" in page.inner_text("article:visible") else "1")
    see(page, "Nothing left to label")
    click(page, "See agreement", "link")

    see(page, "Cohen’s kappa")
    assert re.search(r"Labelled by people\s+4\s.*Agreement\s+75%", page.inner_text("main"), re.S)
    labels = site.get("/v1/annotations", name=name, annotator="human")["data"]
    assert sorted((row["identifier"], row["label"], row["score"]) for row in labels) == [
        *[("first reviewer", "coherent", 1)] * 3,
        ("first reviewer", "incoherent", 0),
    ]


def test_markup_in_anything_that_is_stored_stays_text(site, page):
    project, trace_id, root = unique("judged") + MARKUP, new_trace_id(), new_span_id()
    said = {"input": MARKUP, "output": MARKUP, "session_id": MARKUP, "trace_id": trace_id}
    call = "llm.output_messages.0.message.tool_calls.0.tool_call.function"
    attributes = dict.fromkeys([MARKUP, "llm.model_name", "user.id", f"{call}.name", f"{call}.arguments"], MARKUP)
    site.send(
        span(MARKUP, span_id=root, attributes=attributes, events=[(MARKUP, {MARKUP: MARKUP})], **said),
        found := span(MARKUP, kind="RETRIEVER", parent_id=root, documents=[MARKUP], **said),
        project=project,
    )
    note = dict.fromkeys(["name", "label", "explanation", "identifier"], MARKUP) | {"metadata": {MARKUP: MARKUP}}
    site.post("/v1/annotations", {"data": [note | {"trace_id": trace_id, "annotator": "human"}]})
    site.annotations(1, trace_id=trace_id, name="relevant")
    store, escaped = site.project.store, quote(project, safe="")
    dataset = create_dataset(project, [{"input": MARKUP, "expected": MARKUP}], store=store)
    run = run_experiment(dataset, lambda input: input, evaluators=[lambda output: output], store=store).id

    for address in (
        "/",
        *(f"/{view}?project={escaped}" for view in ("overview", "traces", "spans", "sessions", "evaluators/new")),
        f"/traces/{trace_id}",
        f"/traces/{trace_id}?span={found.span_id.hex()}",
        f"/sessions/{quote(MARKUP, safe='')}",
        f"/review/label?monitor=answers&evaluator=relevant&reviewer={escaped}",
        f"/datasets/{escaped}",
        f"/compare?before={run}&after={run}",
    ):
        assert "default-src 'self'" in page.goto(address).headers["content-security-policy"]
        page.evaluate("document.querySelectorAll('details:not(.menu)').forEach((each) => (each.open = true))")
        settle(page)
        assert "<img src=x" in page.inner_text("main"), address
        assert page.locator("main :is(img, script)").count() == 0, address
        assert page.evaluate("window.hit") is None


def test_a_span_is_chosen_by_keyboard_and_has_its_own_address(site, page):
    trace_id, root = new_trace_id(), new_span_id()
    child = span("lookup", kind="TOOL", trace_id=trace_id, parent_id=root, output="In the van")
    site.send(span("agent", kind="AGENT", trace_id=trace_id, span_id=root), child, project=unique("shop"))

    page.goto(f"/traces/{trace_id}")
    page.keyboard.press("j")
    see(page, "In the van")
    page.reload()
    see(page, "In the van")
    page.get_by_text("What each monitor did, and why").click()
    see(page, "It does not match the filter")
