import json
import re
from collections import Counter
from pathlib import Path

import pandas as pd
import pytest

from spanjudge.experiments.benchmark.measure import read_labelled, shipped_sets
from tests.judge_server import error, verdict

METRIC = Path(__file__).parents[2] / "configs/metrics/next_step.yaml"


@pytest.fixture(autouse=True)
def _judge_is_the_provider(judge, monkeypatch):
    """It says the label that the output asks for, and fails on FAIL."""

    def respond(request):
        if re.search(r"FAIL\b", request.prompt):
            return error(400, "Bad request.")
        return next((verdict(label) for label in ("factual", "hallucinated") if f"say {label}" in request.prompt), None)

    judge.respond = respond
    monkeypatch.setenv("OPENAI_BASE_URL", judge.url)
    monkeypatch.setenv("OPENAI_API_KEY", "test")


def row(expected, said, category="plain"):
    return {"input": "Q", "reference": "R", "output": f"say {said}", "expected_label": expected, "category": category}


def save(project, rows):
    project.write("rows.jsonl", "\n".join(map(json.dumps, rows)))
    return "rows.jsonl"


RIGHT, WRONG, BROKEN = row("factual", "factual"), row("hallucinated", "factual", "subtle"), row("factual", "FAIL")
MIXED = [RIGHT] * 5 + [WRONG] * 2 + [row("hallucinated", "hallucinated", "subtle")] * 3


def test_it_reports_accuracy_categories_confusion_precision_and_recall(project, judge):
    found = project.cli("benchmark", "hallucination", save(project, MIXED), "--json").json

    assert [found[key] for key in ("accuracy", "low", "high")] == pytest.approx([0.8, 0.490, 0.943], abs=1e-3)
    assert {name: own["accuracy"] for name, own in found["categories"].items()} == {"plain": 1, "subtle": 0.6}
    assert found["confusion"] == {
        "factual": {"factual": 5, "hallucinated": 0},
        "hallucinated": {"factual": 2, "hallucinated": 3},
    }
    assert found["precision"] == {"factual": 5 / 7, "hallucinated": 1}
    assert found["recall"] == {"factual": 1, "hallucinated": 0.6}
    assert [miss["place"] for miss in found["misses"]] == ["rows.jsonl, line 6", "rows.jsonl, line 7"]
    assert not any("subtle" in request.prompt for request in judge.requests)

    out = project.cli("benchmark", "hallucination", "rows.jsonl", "--min-accuracy", 0.81, code=1).out
    assert "Accuracy 80.0% (95% interval 49.0% to 94.3%)" in out
    assert "hallucinated 2 3 100.0% 60.0%" in " ".join(out.split())


@pytest.mark.parametrize(
    ("right", "wrong", "failed", "code"), [(8, 0, 2, 0), (7, 0, 3, 3), (7, 2, 1, 3), (6, 3, 1, 1), (0, 0, 2, 3)]
)
def test_failures_get_no_label_and_decide_only_where_they_could_tip_it(project, right, wrong, failed, code):
    file = save(project, [RIGHT] * right + [WRONG] * wrong + [BROKEN] * failed)

    found = project.cli("benchmark", "hallucination", file, "--json", code=code).json

    assert (found["n"], found["failed"]) == (right + wrong, failed)
    assert found["accuracy"] == (right / (right + wrong) if right else None)


def test_a_wrong_key_is_inconclusive_and_says_so(project, judge):
    judge.respond = error(401, "Incorrect API key provided.")

    out = project.cli("benchmark", "hallucination", code=3).out

    assert "Incorrect API key" in out
    assert "Accuracy" not in out


@pytest.mark.parametrize("name", ["rows.csv", "rows.json", "rows.parquet"])
def test_other_formats_and_spellings_give_the_same_result(project, name):
    frame = pd.DataFrame(MIXED).rename(columns={"expected_label": "Expected Label", "output": "Bot Answer"})
    frame["Expected Label"] = frame["Expected Label"].str.title() + " "
    frame.to_csv("rows.csv", sep=";", index=False, encoding="utf-8-sig")
    frame.to_json("rows.json", orient="records")
    frame.to_parquet("rows.parquet")

    assert (
        project.cli("benchmark", "hallucination", name, "--map", "output=Bot Answer", "--json").json["accuracy"] == 0.8
    )


def test_scores_and_truth_values_become_the_files_labels(project):
    answers = [("red fox", "good"), ("red hen", "good"), ("blue hen", "bad")]
    file = save(project, [{"output": text, "reference": "red fox", "expected_label": label} for text, label in answers])

    def misses(*arguments):
        ran = project.cli("benchmark", *arguments, "--positive", "good", "--min-accuracy", 0, "--json")
        return len(ran.json["misses"])

    assert misses("word_overlap", file, "--threshold", 0.5) == 0
    assert misses("word_overlap", file, "--threshold", 0.6) == 1
    assert misses("exact_match", file, "--map", "expected=reference") == 1
    assert "--positive" in project.cli("benchmark", "word_overlap", file, code=2).err
    assert "--threshold" in project.cli("benchmark", "word_overlap", file, "--positive", "good", code=2).err


def test_a_label_that_a_code_evaluator_never_gave_is_pointed_out(project):
    rows = [{"output": "fox", "reference": "fox", "expected_label": label} for label in ("Grounded", "grounded.")]

    assert "never said 'grounded.'" in project.cli("benchmark", "word_overlap", save(project, rows), code=1).err


def test_own_python_cannot_see_the_answer_or_hang_the_run(project):
    project.write(
        "peek.py",
        """
        def peek(output, **rest):
            while output == "hang":
                pass
            return not {"expected_label", "category"} & set(rest)
        """,
    )
    project.configure('evaluators: {mine: {python: "peek:peek", timeout: 0.2s}}')
    rows = [{"output": text, "expected_label": True, "category": "c"} for text in ("a", "b", "c", "d", "hang")]

    found = project.cli("benchmark", "mine", save(project, rows), "--json").json

    assert (found["accuracy"], found["reasons"]) == (1, {"timed out after 0.2s": 1})


def test_a_metric_file_runs_on_a_sample_with_the_chosen_judge(project, judge):
    project.configure("judges: {big: {model: big-model}}")
    rows = [{"input": "Q", "output": "A", "expected_label": "clear"}] * 20
    rows += [{"input": "Q", "output": "WRONG", "expected_label": "unclear"}] * 20

    found = project.cli("benchmark", METRIC, save(project, rows), "--judge", "big", "--limit", 10, "--json").json

    assert (found["n"], found["recall"]) == (10, {"clear": 1, "unclear": 1})
    assert [request.body["model"] for request in judge.requests] == ["big-model"] * 10


@pytest.mark.parametrize(
    ("arguments", "rows", "message"),
    [
        (["halucination"], MIXED, "did you mean 'hallucination'"),
        (["contains_keyword"], MIXED, "needs keyword"),
        (["hallucination"], [], "has no examples"),
        (["hallucination"], [RIGHT, {"output": "A"}], "line 2 has no expected_label"),
        (["hallucination"], [RIGHT, row("factaul", "factual")], "line 2: the evaluator can never say 'factaul'"),
        (["correctness"], MIXED, "--positive"),
        (["hallucination", "--positive", "true"], MIXED, "one of two labels"),
        (["hallucination", "--map", "output"], MIXED, "INPUT=PATH"),
        (["hallucination", "--map", "output=expected_label"], MIXED, "can read only input, output, reference"),
        (["document_relevance"], [{"input": "Q", "expected_label": "relevant"}], "missing input 'query'"),
    ],
)
def test_mistakes_are_named_before_any_call(project, judge, arguments, rows, message):
    assert message in project.cli("benchmark", *arguments, save(project, rows), code=2).err
    assert judge.calls == 0


@pytest.mark.parametrize("name", shipped_sets())
def test_a_shipped_set_is_balanced_and_fits_its_judge(project, name):
    examples = read_labelled(shipped_sets()[name])
    project.configure(f"{{judges: {{default: {{model: m}}}}, evaluators: {{mine: {{use: {name}}}}}}}")

    found = project.cli("benchmark", "mine", "--min-accuracy", 0, "--json").json

    assert 30 <= found["n"] == len(examples) <= 50
    assert max(Counter(example.label for example in examples).values()) <= 0.55 * len(examples)
    assert sum(category.startswith("edge_") for category in found["categories"]) >= 2
    assert {example.record["labelled_by"] for example in examples} == {"model"}
