"""A target that matches by a sampled result counts for all those that the sample left out."""

import json

import pytest

from spanjudge.alerts.history import RecentResults
from spanjudge.analysis.statistics import Sums
from spanjudge.storage.annotations import Annotation
from spanjudge.storage.browse.annotations import annotation_page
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
def test_complaints_that_wait_count_in_a_report_by_a_sampled_result_and_in_a_diff(project, judge):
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
    fair = 20 / (20 + others)
    assert project.cli("report", "m", "--json").json[0]["waiting"] > 10
    assert not project.cli("report", "later").err
    means = dict(project.sql("SELECT name, sum(score * weight) / sum(weight) FROM results GROUP BY 1"))
    assert [mean(project, "later"), means["later"], means["m"]] == pytest.approx([fair] * 3)


def complain_without_budget(project, judge, *, scope="trace", calls=0, **later):
    """Of 100 traces the first 40 fail. Their users complain when the budget has only so many more calls."""
    judge.respond = lambda request: verdict("hallucinated" if "sorry" in str(request) else "factual")
    monitors = {"m": {"scope": scope, "sample": 0.25, "oversample": [{"where": DOWN}]}, **later}
    config = {
        "judges": {"default": {"model": "test-judge", "base_url": judge.url}},
        "evaluators": dict.fromkeys(later, SORRY) | {"m": GROUNDED},
        "monitors": {
            name: {"scope": scope, "quiet": 0, "evaluators": [name], **spec} for name, spec in monitors.items()
        },
    }
    project.configure(json.dumps(config))
    project.monitor()
    project.send(*(answer(n, "sorry" if n <= 40 else "A refund.", session_id=f"s{n}") for n in range(1, 101)))
    settle(project, 1)
    before = {name: totals(project)[name] for name in monitors}
    project.configure(json.dumps(config | {"budget": {"calls_per_day": len(judge.requests) + calls}}))
    thumbs(project, *range(1, 41))
    settle(project, 1)
    assert project.cli("report", "m", "--json").json[0]["waiting"] > 10
    return before


JUDGED = {"where": "annotations['m'].status = 'ok'"}
FLAGGED = "SELECT sum(weight) FROM results WHERE name = ? AND score = 1"


@pytest.mark.slow
@pytest.mark.parametrize(("scope", "calls"), [("span", 0), ("session", 12)])
def test_every_later_step_inherits_the_lag_but_one_whose_own_sample_is_all_done(project, judge, scope, calls):
    later = {
        "second": JUDGED,
        "third": {"where": "any_span(annotations['second'].score >= 0)", "scope": "trace"},
        "few": JUDGED | {"sample": 0.2},
    }
    before = complain_without_budget(project, judge, scope=scope, calls=calls, **later)

    flagged = {name: project.sql(FLAGGED, name)[0][0] for name in ("m", "second", "third")}
    assert flagged == pytest.approx(dict.fromkeys(flagged, 40))
    assert totals(project)["few"] == pytest.approx(before["few"])
    assert mean(project, "third") == pytest.approx(40 / totals(project)["m"])

    found = totals(project)
    project.store.workspace.state.database.rows("DELETE FROM probabilities WHERE lane LIKE '%/before'")
    assert totals(project) == pytest.approx(found)  # as in a folder from before these rows were stored


@pytest.mark.slow
def test_queries_of_a_few_rows_allow_for_the_complaints_that_wait(project, judge):
    complain_without_budget(project, judge, later=JUDGED)
    weights = dict(project.sql("SELECT trace_id, weight FROM results WHERE name = 'later'"))
    workspace, first = project.store.workspace, min(weights)

    (row,), _ = annotation_page(
        workspace.reader, {"name": "later", "trace_id": first}, before=None, limit=1, only_results=True
    )
    (evaluator,) = workspace.results_of("later")
    recent = RecentResults(workspace.reader, workspace.state, evaluator, length_s=3_600, of_errors=False)

    assert row["weight"] == pytest.approx(40 / sum(int(id, 16) <= 40 for id in weights))
    assert sum(recent.buckets().values(), Sums()).mean == pytest.approx(40 / totals(project)["m"])


def test_a_session_report_refuses_to_pick_by_a_sampled_result_of_traces(project):
    project.send(*(answer(n, "No.", session_id=f"s{n // 3}") for n in range(1, 31)))
    start(project, cheap={"sample": 0.5}, chats={"scope": "session"})
    project.cli("backfill", "cheap")
    project.cli("backfill", "chats")

    for command in (
        ["report", "--where", FAILED_CHEAP],
        ["report", "--by", "cheap"],
        ["explain", "--where", FAILED_CHEAP],
    ):
        assert "only a sample of the traces has a result of 'cheap'" in project.cli(*command, "chats", code=2).err
    project.cli("backfill", "cheap", "--sample", 1)
    assert project.cli("report", "chats", "--where", FAILED_CHEAP, "--json").json[0]["n"] == 11


def test_a_report_by_an_imported_result_allows_for_its_sample(project):
    project.send(*(answer(n, "No.", status="ERROR") for n in range(1, 21)))
    project.send(*(answer(n, "sorry") for n in range(21, 101)))
    start(project, {"all": SORRY}, cheap=RAISED, all={})
    project.cli("backfill", "cheap")
    project.cli("export", "all.jsonl")
    project.cli("import", "all.jsonl", "--data", "copy")
    project.cli("backfill", "all", "--data", "copy")

    fair = pytest.approx(1 - 20 / totals(project)["cheap"])
    assert mean(project, "all", "--where", FAILED_CHEAP, "--data", "copy") == fair
    assert mean(project, "all", "--by", "cheap", "--data", "copy") == fair


@pytest.mark.parametrize("is_recorded", [True, pytest.param(False, marks=pytest.mark.slow)])
def test_labels_behind_an_uneven_sample_keep_their_weights_after_all_traffic_is_judged(project, is_recorded):
    start(project, {"strong": SORRY}, cheap=RAISED, strong={"where": FAILED_CHEAP})
    project.send(
        *(answer(n, "No.", status="ERROR") for n in range(1, 11)), *(answer(n, "sorry") for n in range(11, 41))
    )
    settle(project)
    fair = 1 - 10 / totals(project)["strong"]
    people = {"name": "strong", "scope": "trace", "annotator": "human", "label": "true"}
    offered = project.store.workspace.agreement.next_round("strong", "strong", "ann", limit=40).targets
    project.store.annotate(
        [Annotation(trace_id=each["trace_id"], metadata=each if is_recorded else None, **people) for each in offered]
    )

    project.cli("backfill", "cheap", "--sample", 1)
    project.cli("backfill", "strong")

    assert project.cli("report", "strong", "--json").json[0]["agreement"]["accuracy"]["mean"] == pytest.approx(fair)


def some_fail(project, **monitors):
    """Of 120 traces, the first 20 are errors that fail the strong check too. The cheap check flags every trace."""
    project.send(*(answer(n, "No.", status="ERROR", session_id=f"s{n}") for n in range(1, 21)))
    project.send(*(answer(n, "sorry", session_id=f"s{n}") for n in range(21, 121)))
    start(project, {"strong": SORRY, "all": SORRY}, **monitors)


@pytest.mark.parametrize("scope", ["trace", pytest.param("session", marks=pytest.mark.slow)])
def test_hand_picked_results_stay_out_of_later_steps_also_after_a_move(project, scope):
    some_fail(project, cheap={"sample": 0.25, "scope": scope}, strong={"where": FAILED_CHEAP}, all={})
    for name in ("cheap", "strong", "all"):
        project.cli("backfill", name)
    fair, weights = pytest.approx(mean(project, "strong")), totals(project)

    project.cli("backfill", "cheap", "--where", "status = 'ERROR'")
    project.cli("backfill", "strong")
    project.cli("export", "all.jsonl")
    project.cli("import", "all.jsonl", "--data", "copy")
    project.cli("backfill", "all", "--data", "copy")

    assert project.sql("SELECT count(*) FROM results WHERE name = 'strong' AND score = 0") == [(20,)]
    assert totals(project) == pytest.approx(weights)
    assert mean(project, "strong") == fair
    assert [mean(project, "all", "--where", FAILED_CHEAP, *more) for more in ([], ["--data", "copy"])] == [fair] * 2


@pytest.mark.parametrize(
    "scopes",
    [
        ("trace", "trace"),
        *(pytest.param(each, marks=pytest.mark.slow) for each in [("span", "span"), ("session", "span")]),
        pytest.param(("session", "session"), marks=pytest.mark.slow),
    ],
)
def test_a_later_step_that_has_yet_to_follow_a_backfill_of_an_earlier_one_is_not_skewed(project, scopes):
    some_fail(project, cheap=RAISED | {"scope": scopes[0]}, strong={"where": FAILED_CHEAP, "scope": scopes[1]})
    project.cli("backfill", "cheap")
    project.cli("backfill", "strong")

    project.cli("backfill", "cheap", "--sample", 1)

    assert project.cli("report", "strong", "--json").json[0]["waiting"] > 50
    assert mean(project, "strong") == pytest.approx(100 / 120)
    assert totals(project)["strong"] == pytest.approx(120)


@pytest.mark.slow
def test_complaints_that_wait_for_a_later_step_count_there(project, judge):
    judge.respond = lambda request: verdict("hallucinated" if "sorry" in str(request) else "factual")
    first = {"sample": 0.25, "oversample": [{"where": DOWN}, {"where": "status = 'ERROR'"}]}
    monitors = {"m": first, "later": JUDGED}
    config = {
        "judges": {"default": {"model": "test-judge", "base_url": judge.url}},
        "evaluators": {"m": SORRY, "later": GROUNDED},
        "monitors": {name: {"scope": "trace", "quiet": 0, "evaluators": [name], **monitors[name]} for name in monitors},
    }
    project.configure(json.dumps(config))
    project.monitor()
    project.send(*(answer(n, "sorry" if n <= 40 else "A refund.") for n in range(1, 91)))
    project.send(*(answer(n, "A refund.", status="ERROR") for n in range(91, 101)))
    settle(project, 1)
    project.configure(json.dumps(config | {"budget": {"calls_per_day": len(judge.requests)}}))
    thumbs(project, *range(1, 41))
    settle(project, 1)

    workspace, fair = project.store.workspace, pytest.approx(mean(project, "m"))
    recent = RecentResults(
        workspace.reader, workspace.state, *workspace.results_of("later"), length_s=3_600, of_errors=False
    )
    assert project.cli("report", "later", "--json").json[0]["waiting"] > 10
    assert project.sql(FLAGGED, "later") == [(pytest.approx(40),)]
    assert [mean(project, "later"), sum(recent.buckets().values(), Sums()).mean] == [fair] * 2


@pytest.mark.slow
def test_results_of_an_older_version_take_their_sample_along(project):
    some_fail(project, cheap=RAISED, all={})
    project.cli("backfill", "cheap")
    fair = pytest.approx(1 - 20 / totals(project)["cheap"])
    start(project, {"cheap": KEYWORD | {"keyword": "other"}, "all": SORRY}, cheap=RAISED, all={})
    project.monitor()

    project.cli("export", "all.jsonl")
    project.cli("import", "all.jsonl", "--data", "copy")
    project.cli("backfill", "all", "--data", "copy")

    assert mean(project, "all", "--where", FAILED_CHEAP, "--data", "copy") == fair


@pytest.mark.slow
def test_what_was_picked_by_hand_does_not_stand_for_what_waits_nor_does_it_in_a_third_step(project):
    steps = {"strong": {"where": FAILED_CHEAP}, "all": {"where": "annotations['strong'].status = 'ok'"}}
    some_fail(project, cheap={"sample": 0.25}, **steps)
    for arguments in (["cheap"], ["strong"], ["all"]):
        project.cli("backfill", *arguments)
    fair = mean(project, "strong")
    for arguments in (["cheap", "--where", "status = 'ERROR'"], ["strong"], ["all"], ["cheap", "--sample", 1]):
        project.cli("backfill", *arguments)

    means = dict(project.sql("SELECT name, sum(score * weight) / sum(weight) FROM results GROUP BY 1"))
    found = [mean(project, "strong"), mean(project, "all"), means["strong"], means["all"]]
    assert found == pytest.approx([fair] * 4, abs=0.03)
    assert totals(project) == pytest.approx(dict.fromkeys(means, 120))


@pytest.mark.slow
def test_imported_labels_under_a_sampled_name_count_only_within_its_sample(project):
    some_fail(project, cheap={"sample": 0.25}, all={})
    project.cli("backfill", "cheap")
    people = {"name": "cheap", "scope": "trace", "annotator": "human", "score": 0.0}
    project.store.annotate([Annotation(trace_id=f"{n:032x}", **people) for n in range(1, 21)])
    project.cli("export", "all.jsonl")
    project.cli("import", "all.jsonl", "--data", "copy")

    found = []
    for more in ([], ["--data", "copy"]):
        project.cli("backfill", "all", *more)
        found.append(mean(project, "all", "--where", FAILED_CHEAP, *more))
    assert found[0] == pytest.approx(found[1]) == pytest.approx(100 / 120, abs=0.1)
