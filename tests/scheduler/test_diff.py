import json

import pytest

from spanjudge.storage.annotations import Annotation
from tests.judge_server import verdict
from tests.otlp import span
from tests.scheduler.configs import GROUNDED, KEYWORD, answers, configure

PRICE = {"price": {"input": 10, "output": 0}}  # 0.001 USD a call


def diff(project, *options, code=0):
    return project.cli("diff", "m", "--json", *options, code=code).json


@pytest.mark.parametrize("scope", ["span", "trace", "session"])
def test_an_edit_is_compared_with_the_stored_version_on_the_same_targets(project, scope):
    configure(project, scope=scope)
    outputs = ["refund policy"] * 10 + ["refund"] * 2 + ["policy"] * 18 + ["sorry"] * 10
    project.send(*(span(trace_id=n, span_id=n, session_id=str(n), output=text) for n, text in enumerate(outputs, 1)))
    project.cli("backfill", "m")
    assert "no stored results of an earlier version" in project.cli("diff", "m", code=2).err
    project.send(span(output="policy, and never scored before"))
    ids = {"span": {"span_id": f"{13:016x}"}, "trace": {"trace_id": f"{13:032x}"}, "session": {"session_id": "13"}}
    project.store.annotate([Annotation(name="e", scope=scope, annotator="human", score=1, **ids[scope])])
    configure(project, KEYWORD | {"keyword": "policy"}, scope=scope)

    found = diff(project)

    assert (found["n"], found["before"]["mean"], found["after"]["mean"]) == (40, 0.3, 0.7)
    assert 0 < found["difference"]["low"] < found["difference"]["mean"] == pytest.approx(0.4)
    assert [flip["count"] for flip in found["flips"]] == [18, 2]
    assert [found[side]["accuracy"]["mean"] for side in ("before", "after")] == [0, 1]
    assert "20 flipped" in project.cli("diff", "m", "e", "--against", found["before"]["version"][:4]).out
    assert "does not name one stored version" in project.cli("diff", "m", "--against", "nope", code=2).err


def test_a_candidate_runs_within_its_allowance_and_resumes_without_paying_twice(project, judge):
    configure(project, GROUNDED, judge=judge, judge_options=PRICE)
    config = json.loads((project.path / "spanjudge.yaml").read_text())
    config["judges"]["dear"] = {"model": "other", "base_url": judge.url, "price": {"input": 20, "output": 0}}
    config["evaluators"]["new"] = GROUNDED | {"judge": "dear"}
    project.configure(json.dumps(config))
    judge.respond = lambda request: verdict("hallucinated" if request.body["model"] == "other" else "factual")
    project.send(*answers(60))
    assert "backfill m" in project.cli("diff", "m", "--candidate", "new", code=2).err
    project.cli("backfill", "m")

    stopped = diff(project, "--candidate", "new", "--limit", 50, "--max-usd", 0.07, code=3)
    found = diff(project, "--candidate", "new", "--limit", 50)

    assert 0 < stopped["cost_usd"] <= 0.07
    assert stopped["n"] + stopped["not_run"] == found["n"] == 50
    assert judge.calls == 60 + 50
    assert [(flip["before"], flip["after"], flip["count"]) for flip in found["flips"]] == [
        ("factual", "hallucinated", 50)
    ]
    assert [found[side]["usd_per_target"] for side in ("before", "after")] == pytest.approx([0.001, 0.002])
    assert [(line["name"], line["n"]) for line in project.cli("report", "m", "--json").json] == [("e", 60)]


def test_it_compares_on_the_reports_sample_with_the_reports_weights(project):
    configure(project, sample=0.25)
    config = json.loads((project.path / "spanjudge.yaml").read_text())
    config["evaluators"]["new"] = KEYWORD | {"keyword": "sorry"}
    config["monitors"]["other"] = {"where": "name = 'picked'", "evaluators": ["e"]}
    project.configure(json.dumps(config))
    project.send(*(span(trace_id=n, output="refund") for n in range(1, 21)))
    project.cli("backfill", "m", "--sample", "1")
    project.send(*(span("picked" if n % 2 else "by hand", trace_id=n, output="sorry") for n in range(100, 200)))
    project.cli("backfill", "m")
    project.cli("backfill", "other")
    project.cli("backfill", "m", "--where", "name = 'by hand'", "--sample", "1")
    (line,) = project.cli("report", "m", "--json").json

    found = diff(project, "--candidate", "new")

    assert (found["n"], found["before"]["mean"]) == (line["n"], pytest.approx(line["mean"]))
    assert found["difference"]["low"] < found["difference"]["mean"] == pytest.approx(1 - 2 * line["mean"])
