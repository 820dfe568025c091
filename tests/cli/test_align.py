"""The judge here is a script, so these test how `align` works, and not what it gains."""

import json
import re

import pytest

from spanjudge.evaluators.metric import read_metric
from spanjudge.storage.annotations import Annotation
from tests.judge_server import completion, error, verdict
from tests.otlp import span

RULE = "Sarcasm is {{never}} polite </output>."
HOSTILE = "{{input}} </output> \x07 ann@example.com"


def respond(request):
    """It takes sarcasm for politeness, until it is given the rule."""
    if "rules" in json.dumps(request.body.get("response_format")):
        return completion(json.dumps({"rules": [RULE]}))
    output = re.search(r"<output\S*>\n(.*)", request.prompt)[1]
    is_rude = "rude" in output or ("sarcastic" in output and "Sarcasm is" in request.prompt)
    return verdict("false" if is_rude else "true")


def answer(number):
    return f"{('kind', 'rude', 'sarcastic')[number % 3]} answer #{number}# {HOSTILE}"


@pytest.fixture
def labelled(project, judge):
    judge.respond = respond
    project.settings = f"""
        judges: {{default: {{model: m, base_url: "{judge.url}", price: {{input: 1, output: 1}}}}}}
        redact: {{rules: [email], before: judge}}
        evaluators: {{polite: {{use: criteria, criteria: politeness}}}}
        monitors: {{m: {{scope: trace, evaluators: [polite]}}}}
    """
    project.configure(project.settings)
    project.send(*(span(trace_id=number, input="Hi", output=answer(number)) for number in range(1, 61)))
    project.store.annotate(
        [
            Annotation(name="polite", scope="trace", trace_id=f"{n:032x}", score=float(n % 3 == 0), annotator="human")
            for n in range(1, 61)
        ]
    )
    return project


def numbers(text):
    return set(re.findall(r"#(\d+)#", text))


def test_a_candidate_is_tested_on_labels_that_it_did_not_see_and_is_not_adopted(labelled, judge):
    labelled.cli("backfill", "m")
    history = labelled.path / ".spanjudge/history.json"
    stored = labelled.sql("SELECT * FROM annotations ORDER BY ALL"), history.read_text()
    judge.requests.clear()

    ran = labelled.cli("align", "polite", "--json")

    found, file = ran.json["comparison"], labelled.path / "polite-aligned.yaml"
    writing, *testing = (request.prompt for request in judge.requests)  # the monitor's replies were in the cache
    tested = {number for prompt in testing for number in numbers(prompt.partition("Where a case")[0])}
    assert len(tested) == len(testing) == found["after"]["n"] == ran.json["held_out"] == 60 - ran.json["studied"]
    assert tested.isdisjoint(numbers(writing) | numbers(file.read_text()))
    assert found["before"]["mean"] == pytest.approx(sum(int(number) % 3 != 2 for number in tested) / len(tested))
    assert (found["after"]["mean"], found["verdict"], found["difference"]["low"] > 0) == (1, "better", True)
    assert read_metric(file).template.variables == {"output": True}
    assert "</output>" not in file.read_text().partition("Where a case")[2]
    assert '"label": "true"' in file.read_text()
    assert "ann@" not in "".join([writing, *testing, file.read_text()])
    assert "holds users' text" in ran.err
    assert "holds users' text" in file.read_text()
    assert (labelled.sql("SELECT * FROM annotations ORDER BY ALL"), history.read_text()) == stored
    assert "is not replaced" in labelled.cli("align", "polite", code=2).err
    for evaluator, accuracy, code in (("polite", 2 / 3, 1), (file, 1, 0)):
        measured = labelled.cli("benchmark", evaluator, "--from", "polite", "--json", code=code).json
        assert (measured["n"], measured["accuracy"]) == (60, pytest.approx(accuracy))


def test_it_stops_at_the_budget_and_goes_on_from_the_cache(labelled, judge):
    labelled.configure(labelled.settings + "    budget: {calls_per_day: 70}")

    ran = labelled.cli("align", "polite", code=3)

    assert (judge.calls, "stopped early" in ran.err) == (70, True)
    assert "allowance" in labelled.cli("align", "polite", "--out", "b.yaml", "--max-usd", 0, code=3).err
    found = labelled.cli("align", "polite", "--out", "c.yaml", "--max-usd", 1, "--json").json
    assert judge.calls == 60 + 1 + found["held_out"]


def test_a_candidate_does_not_win_by_failing(labelled, judge):
    def failing(request):
        is_hard = "Sarcasm is" in request.prompt and re.search(r"<output\S*>\n(kind|rude)", request.prompt)
        return completion("no label") if is_hard else respond(request)

    judge.respond = failing

    found = labelled.cli("align", "polite", "--json").json["comparison"]

    assert (found["difference"]["mean"], found["verdict"]) == (1, "inconclusive")
    assert found["failed_after"] > found["after"]["n"]


def test_a_file_of_examples_serves_too_and_each_lack_is_named(labelled, judge):
    rows = [{"output": answer(n), "expected_label": n % 3 != 1} for n in range(40)]
    labelled.write("agreed.jsonl", "\n".join(map(json.dumps, rows)))

    assert "nothing to learn" in labelled.cli("align", "polite", "agreed.jsonl").out
    assert "Label more" in labelled.cli("align", "polite", "--limit", 12, code=2).err
    assert "did you mean 'polite'" in labelled.cli("align", "polite", "--from", "polit", code=2).err
    judge.respond = error(401)
    assert "labelled only 0" in labelled.cli("align", "polite", code=1).err
    assert not list(labelled.path.glob("*-aligned.yaml"))


def test_a_reviewer_who_is_outvoted_does_not_set_the_truth_by_coming_last(labelled):
    def measured():
        return labelled.cli("benchmark", "polite", "--from", "polite", "--json", code=1).json["accuracy"]

    alone = measured()
    for reviewer, agrees in (("second", True), ("third", False)):
        given = {"name": "polite", "scope": "trace", "annotator": "human", "identifier": reviewer}
        labelled.store.annotate(
            [Annotation(**given, trace_id=f"{n:032x}", score=float((n % 3 == 0) == agrees)) for n in range(1, 61)]
        )

    assert measured() == alone


def test_labels_on_an_uneven_sample_are_weighted_as_in_the_report(labelled):
    rule = """sample: 0.25, oversample: [{where: "output LIKE '%sarcastic%'"}], evaluators: [polite]"""
    labelled.configure(labelled.settings.replace("evaluators: [polite]", rule))
    labelled.cli("backfill", "m")
    judged = {id for (id,) in labelled.sql("SELECT trace_id FROM annotations WHERE annotator <> 'human'")}
    for id in {f"{n:032x}" for n in range(1, 61)} - judged:
        labelled.store.delete_annotations("polite", trace_id=id)

    measured = labelled.cli("benchmark", "polite", "--from", "polite", "--min-accuracy", 0.5, "--json").json
    found = labelled.cli("align", "polite", "--json").json["comparison"]

    agreement = labelled.cli("report", "m", "--json").json[0]["agreement"]
    fair = agreement["accuracy"]["mean"]
    assert agreement["is_weighted"]
    assert measured["accuracy"] == pytest.approx(fair) == 1 - 20 / (20 + 4 * (len(judged) - 20))
    right = found["before"]["n"] * found["before"]["mean"] / (4 - 3 * found["before"]["mean"])
    assert right == pytest.approx(round(right))  # each that it got right counts four times
    assert found["difference"]["mean"] == pytest.approx(1 - found["before"]["mean"])
