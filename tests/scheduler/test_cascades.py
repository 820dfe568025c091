"""A target that matches by a sampled result counts for all those that the sample left out."""

import json

import pytest

import spanjudge
from spanjudge.storage.annotations import Annotation
from tests.judge_server import verdict
from tests.otlp import span
from tests.scheduler.configs import GROUNDED, KEYWORD, answer, answers
from tests.scheduler.test_triggers import DOWN, FAILED_CHEAP, judged, start, thumbs

RAISED = {"sample": 0.25, "oversample": [{"where": "status = 'ERROR'"}]}
SORRY = KEYWORD | {"keyword": "sorry"}


def settle(project, after_s=11):
    for _ in range(3):
        project.monitor(after_s=after_s)


def totals(project):
    return dict(project.sql("SELECT name, sum(weight) FROM results GROUP BY 1"))


def mean(project, *arguments):
    return project.cli("report", *arguments, "--json").json[0]["mean"]


@pytest.mark.slow
def test_a_result_counts_by_its_chance_within_any_span_beside_another_and_in_explain(project):
    later = {
        "within": {"where": f"any_span({FAILED_CHEAP})"},
        "either": {"where": f"{FAILED_CHEAP} OR annotations['half'].score = 0"},
        "both": {"where": f"{FAILED_CHEAP} AND annotations['half'].score = 0"},
    }
    start(project, dict.fromkeys([*later, "all"], SORRY), cheap=RAISED, half={"sample": 0.5}, all={}, **later)
    project.send(*(answer(n, "No.", status="ERROR") for n in range(1, 21)))
    project.send(*(answer(n, "sorry") for n in range(21, 101)))
    settle(project)

    quarter, half = (sum(n > 20 for n in judged(project, name)) for name in ("cheap", "half"))
    expected = {
        "within": 20 + 4 * quarter,
        "either": 20 + 2 * half,
        "both": 2 * (len(judged(project, "half")) - half) + 4 * quarter,
    }
    respelt = "any_span(0 = annotations['cheap'].score)"
    found = {name: totals(project)[name] for name in later}
    found["means"] = [mean(project, "within", "--where", respelt), mean(project, "either")]
    found["means"].append(project.cli("explain", "all", "--where", FAILED_CHEAP, "--json").json["mean"])
    shares = [1 - 20 / expected[name] for name in ("within", "either", "within")]
    assert found == expected | {"means": pytest.approx(shares)}


def test_a_trace_has_the_chance_of_the_span_that_was_flagged_not_of_its_likeliest(project):
    start(project, cheap=RAISED | {"scope": "span"}, strong={"where": FAILED_CHEAP})
    failed = (span(kind="TOOL", trace_id=n, parent_id=1, status="ERROR", output="refund") for n in range(1, 41))
    project.send(*failed, *(answer(n, "No.") for n in range(1, 41)))
    settle(project)

    assert totals(project)["strong"] == 4 * len(judged(project, "strong")) > 0


@pytest.mark.slow
def test_a_trace_behind_a_sample_of_sessions_has_the_product_of_the_two_chances(project):
    later = {"strong": {"where": FAILED_CHEAP, "sample": 0.5}, "third": {"where": "annotations['strong'].score >= 0"}}
    start(project, dict.fromkeys(later, SORRY), cheap=RAISED | {"scope": "session"}, **later)
    project.send(*(answer(n, "No.", status="ERROR", session_id=f"s{n}") for n in range(1, 21)))
    project.send(*(answer(n, "sorry", session_id=f"s{n}") for n in range(21, 101)))
    settle(project, 2_000)

    errors = sum(n <= 20 for n in judged(project, "strong"))
    others = len(judged(project, "strong")) - errors
    total = 2 * errors + 8 * others
    assert min(errors, others) > 0
    found = [totals(project)["strong"], totals(project)["third"], mean(project, "strong"), mean(project, "third")]
    assert found == pytest.approx([total, total, 8 * others / total, 8 * others / total])


@pytest.mark.parametrize(
    ("scope", "where"),
    [("session", FAILED_CHEAP), ("trace", f"{FAILED_CHEAP} OR annotations['sessions'].score = 0")],
)
def test_a_cascade_whose_chances_cannot_be_known_is_refused(project, scope, where):
    def check(sample):
        monitors = {
            "cheap": {"scope": "trace", "sample": sample},
            "sessions": {"scope": "session", "sample": 0.5},
            "strong": {"scope": scope, "where": where},
        }
        monitors = {name: spec | {"evaluators": [name]} for name, spec in monitors.items()}
        project.configure(json.dumps({"evaluators": dict.fromkeys(monitors, KEYWORD), "monitors": monitors}))
        return project.cli("status", code=0 if sample == 1 else 2)

    check(1)
    assert "monitor 'cheap' samples" in check(0.5).err


def test_a_thumbs_down_that_waits_at_an_edit_does_not_enter_the_new_sample_without_its_peers(project):
    monitor = {"sample": 0.5, "oversample": [{"where": DOWN}], "quiet": "10s"}
    start(project, m=monitor)
    project.send(*(answer(n, "No.") for n in range(1, 11)), *answers(30, first=11))
    settle(project)
    project.store.workspace.state.paused.set(True, "m")  # so that their jobs wait
    thumbs(project, *range(1, 11))
    project.monitor()
    start(project, {"m": KEYWORD | {"keyword": "Refunds"}}, m=monitor)
    project.store.workspace.state.paused.set(None, "m")
    project.send(*answers(20, first=41))
    settle(project)

    assert mean(project, "m") == 1


@pytest.mark.slow
def test_complaints_that_wait_count_in_a_report_by_a_sampled_result_and_in_a_diff(project, judge, caplog):
    judge.respond = lambda request: verdict("hallucinated" if "sorry" in str(request) else "factual")
    monitors = {"m": {"sample": 0.25, "oversample": [{"where": DOWN}]}, "half": {"sample": 0.5}}
    monitors["later"] = {"where": "annotations['m'].status = 'ok'"}
    config = {
        "judges": {"default": {"model": "test-judge", "base_url": judge.url}},
        "evaluators": {"m": GROUNDED, "half": KEYWORD | {"keyword": "nowhere"}, "later": SORRY},
        "monitors": {name: {"scope": "trace", "evaluators": [name], **spec} for name, spec in monitors.items()},
    }
    project.configure(json.dumps(config))
    project.monitor()
    project.send(*(answer(n, "sorry") for n in range(1, 21)), *answers(40, first=21))
    project.monitor(after_s=11)
    done = judged(project, "m")
    assert not project.cli("report", "later").err
    project.configure(json.dumps(config | {"budget": {"calls_per_day": len(done)}}))
    thumbs(project, *range(1, 21))
    project.monitor(after_s=11)

    others, in_half = 4 * sum(n > 20 for n in done), 2 * sum(n <= 20 for n in judged(project, "half"))
    compared = project.cli("diff", "m", "--candidate", "half", "--json").json["before"]["mean"]
    assert [mean(project, "m", "--by", "half"), compared] == pytest.approx(
        [in_half / (in_half + others), 20 / (20 + others)]
    )
    for arguments in (["later"], ["half", "--by", "later"]):
        assert "depend on m, and may count too few" in project.cli("report", *arguments).err
    caplog.clear()
    spanjudge.report("later", data=project.store)
    assert "depend on m" in caplog.text


def test_labels_behind_an_uneven_sample_keep_their_weights_after_all_traffic_is_judged(project):
    start(project, {"strong": SORRY}, cheap=RAISED, strong={"where": FAILED_CHEAP})
    project.send(
        *(answer(n, "No.", status="ERROR") for n in range(1, 11)), *(answer(n, "sorry") for n in range(11, 41))
    )
    settle(project)
    fair = 1 - 10 / totals(project)["strong"]
    people = {"name": "strong", "scope": "trace", "annotator": "human", "label": "true"}
    offered = project.store.workspace.agreement.next_round("strong", "strong", "ann", limit=40).targets
    project.store.annotate([Annotation(trace_id=each["trace_id"], metadata=each, **people) for each in offered])

    project.cli("backfill", "cheap", "--sample", 1)

    assert project.cli("report", "strong", "--json").json[0]["agreement"]["accuracy"]["mean"] == pytest.approx(fair)
