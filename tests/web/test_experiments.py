"""The pages of datasets and experiments."""

import json
import re
from contextlib import contextmanager

import pytest

from spanjudge import compare_experiments, compare_pairwise, create_dataset, get_dataset, run_experiment
from spanjudge.web.workspace import SMALL_EXPERIMENTS_BYTES
from tests.judge_server import verdict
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
from tests.web.site import MARKUP, unique
from tests.web.test_pages import words

LONG = "Some words. " * 300


def quality(output):
    return float(output.split()[-1])


def answering(**scores):
    return lambda input: f"{LONG * (input == 'long')}{input} {MARKUP} is worth {scores.get(input, 0.98) + 0}"


@pytest.fixture(scope="module")
def runs(site):
    dataset = create_dataset(unique("set"), ["dips", "rises", "falls", "crashes", "long"], store=site.project.store)
    tasks = answering(rises=0.6), answering(dips=0.9, falls=0.55, crashes=None)
    return [run_experiment(dataset, task, [quality], repetitions=2).id for task in tasks]


def test_a_comparison_leads_with_crashes_and_then_the_largest_falls_though_they_still_pass(site, runs):
    before, after = runs
    page = site.page("/compare", before=before, after=after)

    assert re.findall('class="reason">(.*?)<', page) == [
        "now crashes",
        "quality went from 0.98 to 0.55",
        "quality went from 0.98 to 0.9",
    ]
    assert "3 of 5 examples got worse , and 1 better" in words(page)
    assert "The task crashed on 0 examples before and 1 after; a crash counts as the worst score Worse" in words(page)
    assert all(part in page for part in ("<del> 0.98</del>", "<ins> 0.55</ins>", "After, repetition 2"))
    assert re.findall(r"quality pass\^2 (\S+)", words(page)) == ["1.00", "0.80"]
    assert "0.6 to 0.98" in site.page("/compare", before=before, after=after, show="better")
    assert site.get(f"/v1/experiments/{before}/compare/{after}")["changes"][0]["reason"] == "now crashes"


def test_an_experiment_lists_what_failed_or_crashed_and_says_what_its_mean_leaves_out(site):
    dataset = create_dataset(unique("set"), ["passes", "fails", "crashes"], store=site.project.store)
    ran = run_experiment(dataset, answering(fails=0.1, crashes=None), [quality]).id

    assert re.search("leaves out 1 crashed run.* All 3 Failed 1 Crashed 1", words(site.page(f"/experiments/{ran}")))
    for show, input in (("failed", "fails"), ("crashed", "crashes")):
        assert re.findall(r"Input (\w+)", words(site.page(f"/experiments/{ran}", show=show))) == [input]


def test_experiments_too_large_for_the_receiving_process_are_shown_all_the_same(site):
    dataset = create_dataset(unique("set"), ["falls"], store=site.project.store)
    tasks = (lambda input, score=score: f"{LONG * 100}{score}" for score in (0.9, 0.2))
    before, after = (run_experiment(dataset, task, [quality]).id for task in tasks)

    assert site.project.store.workspace.experiments.stored_bytes(before) > SMALL_EXPERIMENTS_BYTES
    assert "quality went from 0.9 to 0.2" in site.page("/compare", before=before, after=after)
    assert "Failed 1" in words(site.page(f"/experiments/{after}"))
    assert site.get(f"/v1/experiments/{before}/compare/{after}")["changes"][0]["kind"] == "worse"
    assert site.get(f"/v1/experiments/{after}")["summary"][0]["mean"] == pytest.approx(0.2)
    site.page("/compare", before=before, after="unknown", status=404)


def test_runs_with_no_evaluator_are_compared_by_their_outputs_and_a_judges_preference(site, judge):
    dataset = create_dataset(unique("set"), ["Same", "lower"], store=site.project.store)
    before, after = (run_experiment(dataset, lambda input, f=f: f(input)).id for f in (str, str.capitalize))
    run_experiment(create_dataset(unique("other"), ["unrelated"], store=site.project.store), lambda input: input)

    assert re.findall(r'value="(\w+)"[^>]* checked', site.page("/experiments")) == [after, before]
    page = site.page("/compare", before=before, after=after)
    assert ("<ins>Lower</ins>" in page, "Same" in page, "They share no evaluator" in page) == (True, False, True)
    assert "0 worse, 0 better, 1 changed" in str(compare_experiments(before, after, store=site.project.store))

    judge.script(verdict("second"), verdict("first"))
    compare_pairwise(before, after, judge.judge(), store=site.project.store)
    assert "Win rate 75%" in words(site.page("/compare", before=before, after=after))


@pytest.mark.slow
def test_a_comparison_can_be_read_to_its_end_on_a_phone(page, runs):
    for address in (f"/experiments/{runs[1]}", f"/compare?before={runs[0]}&after={runs[1]}&show=all"):
        page.goto(address)
        check_accessible(page)
        check_fits_a_phone(page)
        page.get_by_text("Read on").first.press("Enter")
        see(page, "long <img")
        assert page.evaluate("window.hit") is None


@pytest.mark.slow
def test_a_dataset_is_made_from_a_file_edited_in_two_tabs_trimmed_renamed_and_deleted(site, page):
    def upload(text):
        page.set_input_files("[name=file]", {"name": "Cases.CSV", "mimeType": "text/csv", "buffer": text.encode()})

    name, store = unique("cases"), site.project.store
    page.goto("/datasets")
    click(page, "New from a file")
    page.keyboard.type("..")
    upload("id;question;answer\na;Größe?>>>;M\nb;Colour?;Red\nc;Price?;5\n")
    click(page, "Make it")
    see(page, re.compile("^The file.*name the input column"))
    page.fill("[name=input_keys]", "question")
    page.fill("[name=expected_keys]", "answer")
    page.get_by_role("button", name="Make it").dblclick()
    see(page, "Größe?>>>")
    check_accessible(page)
    check_fits_a_phone(page)

    click(page, "Open a", "link")
    other = page.context.new_page()
    page.wait_for_url("**/example?*")
    other.goto(page.url)
    other.fill("[name=expected]", "XL")
    other.fill("[name=metadata]", '{"order": 12345678901234567}')
    click(other, "Save")
    see(other, "3 examples")
    page.fill("[name=expected]", "S")
    with failing(page, "**/datasets/edit"):
        click(page, "Save")
        see(page, "The store is busy")
    click(page, "Save")
    see(page, "XL")
    see(page, "Someone has changed the example 'a' since version 1")
    check_accessible(page)
    check_fits_a_phone(page)
    click(page, "Save")
    page.get_by_label("Select b").press("Space")
    page.get_by_role("button", name="Remove selected").dblclick()
    see(page, "2 examples")
    click(page, "Rename")
    page.fill("#rename [name=name]", name)
    page.keyboard.press("Enter")
    page.wait_for_url(f"**/datasets/{name}")

    dataset = get_dataset(name, store=store)
    assert [(each.expected, each.metadata) for each in dataset] == [("S", {"order": 12345678901234567}), ("5", {})]
    assert dataset.version == 4
    click(page, "Delete")
    click(page, "Delete for good")
    page.wait_for_url("**/datasets")
    assert name not in json.dumps(site.get("/v1/datasets"))


@pytest.mark.slow
def test_what_is_typed_or_ticked_before_the_pages_script_comes_counts(site, page):
    @contextmanager
    def before(script, address):
        with page.expect_request(f"**/{script}"):
            held = []
            page.route(f"**/{script}", lambda route: held.append(route))
            page.goto(address, wait_until="commit")
        yield
        held.pop().continue_()
        page.unroute(f"**/{script}")
        page.wait_for_load_state()

    name, store = unique("cases"), site.project.store
    create_dataset(name, [{"id": id, "input": "One.\r\nTwo.", "expected": "old"} for id in "ab"], store=store)
    with before("example.js", f"/example?dataset={name}&id=a"):
        page.fill("[name=expected]", "new")
    click(page, "Save")
    see(page, "2 examples")
    with before("datasets.js", f"/datasets/{name}"):
        page.get_by_label("Select b").check()
    click(page, "Remove selected")
    see(page, re.compile("^1 example$"))

    assert [(each.input, each.expected) for each in get_dataset(name, store=store)] == [("One.\r\nTwo.", "new")]


@pytest.mark.slow
def test_a_reader_on_a_phone_sees_a_datasets_values_and_nothing_that_changes_it(browser, project):
    create_dataset("faq", [{"id": "a", "input": "Where is it?", "expected": "On its way."}], store=project.store)
    with watched_page(browser, serve_with_tokens(project).url) as page:
        log_in(page, "read")
        page.set_viewport_size(PHONE)
        for address in ("/topics", "/datasets", "/example?dataset=faq&id=a", "/datasets/faq"):
            page.goto(address)
            assert set(page.locator("main button:visible, main :checked:visible").all_inner_texts()) == set()
        assert all(page.get_by_text(text).bounding_box()["width"] > 200 for text in ("Where is it?", "On its way."))
