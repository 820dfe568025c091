"""`spanjudge train`, and the `learned` evaluator that runs its model."""

import json
import random

import pytest

from spanjudge.config import load_config
from spanjudge.evaluators import Learned
from spanjudge.storage.annotations import Annotation
from tests.judge_server import verdict
from tests.scheduler.configs import GROUNDED, answer, configure

WORDS = [f"zq{a}{b}x" for a in "bcdfghjklmnp" for b in "aeiou"]
LEARNED = {"use": "learned", "model": "model.json"}


def examples(count, *, seed=0, bad=0.5):
    """A hallucinated answer has words that its reference lacks."""
    rng = random.Random(seed)
    for _ in range(count):
        words, is_bad = rng.sample(WORDS, 12), rng.random() < bad
        output = " ".join(words[6:10] if is_bad else words[:4])
        label = "hallucinated" if is_bad else "factual"
        yield {"output": output, "reference": " ".join(words[:7]), "expected_label": label, "source": label}


def save(project, rows, name="examples.jsonl"):
    project.write(name, "".join(json.dumps(row) + "\n" for row in rows))
    return name


def send(project, rows):
    project.send(*(answer(n, row["output"], documents=[row["reference"]]) for n, row in enumerate(rows, 1)))


def test_a_model_from_a_file_judges_unseen_traffic_and_holds_none_of_the_text(project):
    trained = project.cli("train", "model.json", save(project, examples(80)), "--json")
    unseen = list(examples(30, seed=1))
    send(project, unseen)
    configure(project, LEARNED, scope="trace")

    project.cli("backfill", "m")

    assert (trained.json["accuracy"], trained.json["inputs"], trained.err) == (1, ["output", "reference"], "")
    assert project.sql("SELECT label, score FROM results ORDER BY trace_id") == [
        (row["expected_label"], row["expected_label"] == "hallucinated") for row in unseen
    ]
    assert project.cli("report", "m", "--json").json[0]["direction"] == "minimize"
    assert "zq" not in (project.path / "model.json").read_text()
    assert project.cli("benchmark", "e", save(project, unseen), "--json").json["accuracy"] == 1


def test_the_version_follows_the_models_numbers(project):
    configure(project, LEARNED)
    versions = []
    for seed in (0, 0, 1):
        project.cli("train", "model.json", save(project, examples(40, seed=seed)))
        config = load_config(None)
        (evaluator,) = config.evaluators_of("m")
        versions.append(evaluator.version)
    (project.path / "model.json").unlink()

    assert versions[0] == versions[1] != versions[2]
    assert evaluator.definition.build().version == versions[2]


def test_labels_that_nothing_predicts_get_a_warning_even_where_each_example_is_repeated(project):
    rng = random.Random(0)
    rows = [row | {"expected_label": rng.choice("ab")} for row in examples(60)]

    ran = project.cli("train", "model.json", save(project, rows * 5))

    assert "no better than always saying" in ran.err
    assert "Cross-validated accuracy" in ran.out
    assert "The majority label" in ran.out


def test_a_model_gives_a_rare_label_as_often_as_it_is_true(project):
    rng = random.Random(0)
    noisy = [
        row | {"expected_label": "fail" if row["source"] == "hallucinated" and rng.random() < 0.4 else "pass"}
        for row in examples(1_200, bad=0.3)
    ]
    project.cli("train", "model.json", save(project, noisy[:600]))

    scores = [Learned("model.json").evaluate(row).score for row in noisy[600:]]

    assert sum(scores) / 600 == pytest.approx(0.88, abs=0.04)


def test_a_model_from_stored_results_takes_peoples_labels_and_the_evaluators_mapping(project):
    rows = list(examples(60))
    send(project, rows)
    configure(project, {"use": "word_overlap", "input_mapping": {"reference": "$.documents[0].content"}}, scope="span")
    project.cli("backfill", "m")
    project.store.annotate(
        [
            Annotation(name="tone", scope="trace", trace_id=f"{n:032x}", label="abc"[n % 3], annotator="human")
            for n in range(1, 61)
        ]
    )

    own = project.cli("train", "model.json", "--from", "e", "--json").json
    peoples = project.cli("train", "tone.json", "--from", "tone", "--json").json

    assert (own["examples"], own["accuracy"]) == (60, 1)
    assert Learned("model.json").evaluate(output="zqbax", documents=[{"content": "zqbax"}]).label == "grounded"
    assert [label["label"] for label in peoples["labels"]] == ["a", "b", "c"]
    assert not peoples["is_better"]


def test_where_reviewers_differ_a_model_learns_the_commonest_label_and_not_the_newest(project):
    send(project, list(examples(20)))
    for reviewer, labels in (("ann", "ab"), ("bo", "ab"), ("cy", "cd")):
        said = {"name": "tone", "scope": "trace", "annotator": "human", "identifier": reviewer}
        project.store.annotate([Annotation(trace_id=f"{n:032x}", label=labels[n % 2], **said) for n in range(1, 21)])

    trained = project.cli("train", "tone.json", "--from", "tone", "--json").json

    assert [label["label"] for label in trained["labels"]] == ["a", "b"]


def test_a_persons_label_that_is_none_of_the_choices_is_learned_by_its_score(project, judge):
    send(project, list(examples(20)))
    configure(project, GROUNDED, judge=judge, scope="trace")
    judge.respond = verdict("factual")
    project.cli("backfill", "m")
    said = {"name": "e", "scope": "trace", "annotator": "human", "label": "made up", "score": 1}
    project.store.annotate([Annotation(trace_id=f"{n:032x}", **said) for n in range(1, 11)])

    trained = project.cli("train", "model.json", "--from", "e", "--json").json

    assert [label["label"] for label in trained["labels"]] == ["factual", "hallucinated"]


def test_an_input_that_reads_another_result_is_learned_from(project):
    project.send(*(answer(n) for n in range(1, 41)))
    project.store.annotate(
        [
            Annotation(name=name, scope="trace", trace_id=f"{n:032x}", label=labels[n % 2], annotator="human")
            for n in range(1, 41)
            for name, labels in {"thumbs": ("down", "up"), "quality": ("bad", "good")}.items()
        ]
    )

    ran = project.cli("train", "model.json", "--from", "quality", "--map", "vote=annotations.thumbs.label", "--json")

    assert ran.json["accuracy"] == 1


def test_mistakes_are_named_and_nothing_is_overwritten(project):
    name = save(project, rows := list(examples(40)))
    project.send(answer(1))

    def error(*arguments):
        return project.cli(*arguments, code=2).err

    assert "is not a model, so it is not replaced" in error("train", name, "model.json")
    assert "give either" in error("train", "model.json")
    assert "no current scores or labels named 'x'" in error("train", "model.json", "--from", "x")
    assert "no example has anything" in error("train", "model.json", name, "--map", "input=question")
    assert "one of the labels: factual, hallucinated" in error("train", "model.json", name, "--positive", "good")
    rare = save(project, [*rows, rows[0] | {"expected_label": "typo"}])
    assert "'typo' has 1" in error("train", "model.json", rare)
    configure(project, LEARNED)
    assert "`spanjudge train` makes one" in error("backfill", "m")
    project.cli("train", "model.json", save(project, rows))
    model = json.loads((project.path / "model.json").read_text())
    project.write("model.json", json.dumps(model | {"inputs": model["inputs"][:1]}))
    assert "is damaged" in error("backfill", "m")


@pytest.mark.parametrize(("good", "bad"), [(["up"], "down"), (["Good"], "bad"), (["1", "1.0"], "0.0")])
def test_labels_that_a_report_counts_as_1_and_0_get_those_scores(project, good, bad):
    rows = [
        row | {"expected_label": good[n % len(good)] if row["source"] == "factual" else bad}
        for n, row in enumerate(examples(40))
    ]
    project.cli("train", "model.json", save(project, rows))

    assert Learned("model.json").choices == {good[0].lower(): 1, bad.removesuffix(".0"): 0}
