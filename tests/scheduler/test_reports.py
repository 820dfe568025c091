import random
import time
from datetime import UTC, datetime

import pytest

import spanjudge
from spanjudge.analysis.reports import series
from spanjudge.analysis.review import labelling, next_to_label
from spanjudge.config import load_config
from spanjudge.scheduler.state import State
from spanjudge.storage.annotations import Annotation
from tests.judge_server import verdict
from tests.otlp import span
from tests.scheduler.configs import GROUNDED, KEYWORD, answer, configure

DAY_NS = 86_400 * 10**9


def calls(hits, misses, first=1, **options):
    outputs = ["a refund"] * hits + ["sorry"] * misses
    return [span(trace_id=first + n, span_id=1, output=output, **options) for n, output in enumerate(outputs)]


def report(project, *options):
    return project.cli("report", "m", "--json", *options).json


def means(project, *options):
    return {line["group"]: (line["n"], line["mean"]) for line in report(project, *options)}


def evaluators():
    return load_config(None).evaluators_of("m")


def label(project, trace_ids, reviewer="", **said):
    ids = {"name": "e", "scope": "span", "span_id": f"{1:016x}", "annotator": "human", "identifier": reviewer}
    project.store.annotate([Annotation(trace_id=f"{id:032x}", **ids, **said) for id in trace_ids])


def test_a_report_has_the_mean_its_interval_and_the_counts_beside_it(project):
    configure(project)
    project.send(*calls(30, 70), span(output=None))
    assert [(line["n"], line["mean"]) for line in report(project)] == [(0, None)]
    project.cli("backfill", "m")

    (line,) = report(project)

    assert (line["name"], line["group"], line["n"], line["skipped"], line["failed"]) == ("e", None, 100, 1, 0)
    assert (line["mean"], line["low"], line["high"]) == pytest.approx((0.3, 0.2189, 0.3958), abs=1e-4)  # Wilson's
    assert "0.3958" in project.cli("report", "m").out
    assert spanjudge.report("m").iloc[0].to_dict() == line


def test_results_count_for_the_rate_that_was_in_force_also_after_a_backfill(project):
    configure(project)
    project.monitor()
    project.send(*calls(200, 0))
    project.monitor()
    configure(project, sample=0.1)
    project.send(*calls(0, 1_800, first=1_000))
    project.monitor()
    (line,) = report(project)
    assert line["mean"] == pytest.approx(200 / (200 + (line["n"] - 200) / 0.1))

    project.cli("backfill", "m", "--sample", "0.5")

    (line,) = report(project)
    assert line["mean"] == pytest.approx(200 / (200 + (line["n"] - 200) / 0.5))
    assert line["mean"] == pytest.approx(0.1, abs=0.01)


def test_spans_of_one_trace_count_as_one_cluster(project):
    configure(project)
    project.send(*(span(trace_id=1 + n % 10, output="a refund" if n % 10 < 5 else "sorry") for n in range(400)))
    project.cli("backfill", "m")

    (line,) = report(project)

    assert (line["n"], line["mean"]) == (400, 0.5)
    assert line["high"] - line["low"] > 0.5


def test_intervals_cover_the_truth_when_the_rate_changes_and_after_a_backfill(project):
    """Each of 200 tenants is one trial. Its true rate is 0.2: 0.1 while all is sampled, then 0.3 at 30%."""
    chance, tenants = random.Random(1), 200

    def send(first, rate):
        outputs = ("a refund" if chance.random() < rate else "sorry" for _ in range(tenants * 100))
        project.send(*(span(str(n % tenants), trace_id=first + n, output=text) for n, text in enumerate(outputs)))
        project.monitor()

    def covered():
        return sum(line["low"] <= 0.2 <= line["high"] for line in report(project, "--by", "name")) / tenants

    configure(project)
    project.monitor()
    send(1, 0.1)
    configure(project, sample=0.3)
    send(100_000, 0.3)
    assert 0.9 <= covered() <= 0.99
    project.cli("backfill", "m", "--sample", "0.5")
    assert 0.9 <= covered() <= 0.99


def test_it_splits_by_a_column_an_attribute_or_the_release(project):
    configure(project)
    first = {"llm.model_name": "small", "app.tier": "free", "metadata": '{"tenant": "a"}'}
    project.send(*calls(1, 3, attributes=first), resource={"service.version": "1.0"})
    project.send(*calls(2, 0, first=10, attributes={"llm.model_name": "large"}), project="other")
    project.cli("backfill", "m")

    assert means(project, "--by", "model") == {"large": (2, 1), "small": (4, 0.25)}
    assert means(project, "--by", "release") == {"1.0": (4, 0.25), None: (2, 1)}
    assert means(project, "--by", "metadata.tenant") == {"a": (4, 0.25), None: (2, 1)}
    for spelling in ("app.tier", "attributes.app.tier", "attributes['app.tier']"):
        assert means(project, "--by", spelling) == {"free": (4, 0.25), None: (2, 1)}
    assert means(project, "--where", "project = 'other'") == {None: (2, 1)}
    assert "did you mean model?" in project.cli("report", "m", "--by", "modle", code=2).err
    assert "not the name of" in project.cli("report", "m", "--by", "", code=2).err
    assert "no target has" in project.cli("report", "m", "--by", "it's\"; --", code=2).err


@pytest.mark.parametrize("scope", ["trace", "session"])
def test_a_larger_target_goes_by_the_values_of_its_record(project, scope):
    configure(project, scope=scope)
    now = time.time_ns()

    def call(name, model, after_ns, **options):
        attributes = {"llm.model_name": model, "llm.token_count.prompt": 5}
        return span(name, trace_id=1, parent_id=1, start_ns=now + after_ns, attributes=attributes, **options)

    root = span("agent", kind="AGENT", trace_id=1, span_id=1, output="a refund", session_id="s", start_ns=now)
    project.send(call("z", "z-first", 1, status="ERROR"), call("y", "a-last", 2), root)
    project.cli("backfill", "m")

    groups = {by: [*means(project, "--by", by)] for by in ("name", "model", "status", "prompt_tokens")}

    assert groups == {"name": ["agent"], "model": ["a-last"], "status": ["ERROR"], "prompt_tokens": [10]}


@pytest.mark.parametrize("scope", ["span", "trace"])
def test_windows_and_periods_go_by_start_time_and_leave_out_the_far_future(project, scope):
    configure(project, scope=scope)
    yesterday_ns = time.time_ns() - DAY_NS
    project.send(*calls(0, 4, start_ns=yesterday_ns - 30 * DAY_NS))
    project.skew_s += 2 * 3_600
    project.send(*calls(2, 0, first=10, start_ns=yesterday_ns))
    project.send(*calls(0, 1, first=20, start_ns=yesterday_ns + 9_000 * DAY_NS))
    project.cli("backfill", "m")

    yesterday = datetime.fromtimestamp(yesterday_ns // 10**9, UTC)
    assert means(project, "--since", "7d", "--by", "day") == {f"{yesterday:%Y-%m-%d}": (2, 1)}
    assert means(project, "--until", "7d") == {None: (4, 0)}
    assert means(project)[None][0] == 7
    points = series(project.store.reader, State(project.store.folder), evaluators(), width_s=600)
    assert (points[1].group, points[1].n) == (yesterday.timestamp() // 600 * 600, 2)


def test_versions_have_lines_of_their_own_and_results_from_outside_have_none(project):
    configure(project)
    project.monitor()
    project.send(*calls(1, 3))
    project.monitor()
    configure(project, KEYWORD | {"keyword": "sorry"})
    project.send(*calls(1, 1, first=10))
    project.monitor()
    outside = {"name": "e", "scope": "span", "span_id": f"{1:016x}", "score": 1, "annotator": "code"}
    project.store.annotate([Annotation(trace_id=f"{11:032x}", **outside), Annotation(trace_id=f"{10:032x}", **outside)])

    assert [(line["current"], line["n"], line["mean"]) for line in report(project)] == [
        (True, 2, 0.5),
        (False, 4, 0.25),
    ]


def test_label_shares_have_intervals_and_failures_are_no_scores(project, judge):
    configure(project, GROUNDED, judge=judge)
    judge.respond = lambda request: "not JSON" if "BROKEN" in request.prompt else None
    project.send(*(answer(n + 1, output) for n, output in enumerate(["WRONG"] * 2 + ["Fine."] * 6 + ["BROKEN"])))
    project.cli("backfill", "m")

    (line,) = report(project)

    assert (line["n"], line["failed"], line["direction"]) == (8, 1, "minimize")
    assert sorted(share["mean"] for share in line["labels"].values()) == [0.25, 0.75]
    assert line["labels"]["hallucinated"] == pytest.approx({key: line[key] for key in ("n", "mean", "low", "high")})


def test_peoples_labels_correct_the_rate_for_judge_error(project):
    """The true rate is 5%. With 80% sensitivity and 95% specificity the evaluator reports 8.75%."""
    configure(project)
    project.send(*calls(175, 1_825))
    project.cli("backfill", "m")
    label(project, range(1, 17), score=1)
    assert "at least 30" in report(project)[0]["agreement"]["declined"]
    label(project, range(176, 180), score=1)
    label(project, [*range(17, 36), *range(180, 541)], score=0)

    (line,) = report(project)

    agreement = line["agreement"]
    assert (line["n"], line["mean"], agreement["n"]) == (2_000, 0.0875, 400)
    assert sorted(cell["count"] for cell in agreement["confusion"]) == [4, 16, 19, 361]
    assert agreement["kappa"] == pytest.approx(0.5534, abs=1e-4)
    assert agreement["corrected"]["mean"] == pytest.approx(0.05)
    assert agreement["corrected"]["high"] < 0.0875
    assert "corrected for judge error: 0.05 " in project.cli("report", "m").out


def test_people_may_label_in_any_letter_case_or_by_score(project, judge):
    configure(project, GROUNDED, judge=judge)
    project.send(answer(1), answer(2), answer(3, "WRONG"))
    project.cli("backfill", "m")
    given = dict(project.sql("SELECT trace_id, label FROM annotations"))
    label(project, [1], label=given[f"{1:032x}"].upper())
    label(project, [3], label="mine", score=float(given[f"{3:032x}"] == "hallucinated"))

    agreement = report(project)[0]["agreement"]

    assert (agreement["n"], agreement["accuracy"]["mean"]) == (2, 1)


def test_a_label_that_the_judge_has_never_given_is_still_one_of_its_choices(project, judge):
    configure(project, GROUNDED, judge=judge)
    judge.respond = verdict("factual")
    project.send(answer(1), answer(2), answer(3))
    project.cli("backfill", "m")
    label(project, [1], label="Hallucinated")
    label(project, [2], label="hallucinated")
    label(project, [3], score=1)

    agreement = report(project)[0]["agreement"]

    assert agreement["confusion"] == [{"people": "hallucinated", "judge": "factual", "count": 3}]
    assert "at least 30" in agreement["declined"]


def test_a_reviewer_gets_a_random_sample_of_what_is_scored_and_nothing_twice(project):
    configure(project)
    project.send(*calls(100, 100), span(trace_id=999, output=None))
    project.cli("backfill", "m")

    def next_ids(reviewer, limit):
        rows = next_to_label(project.store.reader, State(project.store.folder), evaluators()[0], reviewer, limit=limit)
        return [int(row["trace_id"], 16) for row in rows]

    first = next_ids("a", 60)
    label(project, first, "a", score=1)

    assert 20 <= sum(id <= 100 for id in first) <= 40
    assert sorted(first + next_ids("a", 500)) == list(range(1, 201))
    assert len(next_ids("b", 500)) == 200


def test_a_second_reviewer_does_not_replace_the_first_and_labels_picked_by_hand_count_for_nothing(project):
    configure(project)
    project.send(*calls(10, 10))
    project.cli("backfill", "m")

    def figures():
        agreement = report(project)[0]["agreement"]
        return agreement["n"], agreement["accuracy"]["mean"], agreement["disputed"]

    label(project, range(1, 11), "Ann", score=0)
    label(project, range(1, 11), "ann ", label="TRUE")
    assert figures() == (10, 1, 0)
    label(project, range(1, 7), "Bo", label="false")
    label(project, range(1, 11), "Ann", label="true", explanation="A note, added later.")
    assert figures() == (10, 1, 6)
    assert "reviewers differ on 6" in project.cli("report", "m").out
    label(project, [1, 2], "Cy", score=0)
    assert figures() == (10, 0.8, 6)
    for picker in ("picked:Ann", "picked:Di"):
        label(project, [3, 11, 12], picker, label="false")
    assert figures() == (10, 0.8, 6)

    found = labelling(project.store.reader, State(project.store.folder), evaluators()[0])
    assert {
        each.name: (each.labels, each.picked, each.accuracy and each.accuracy.mean, each.pairs_alike, each.pairs)
        for each in found.reviewers
    } == {"Ann": (13, 3, 1, 0, 8), "Bo": (6, 0, 0, 2, 8), "Cy": (2, 0, 0, 2, 4), "Di": (3, 3, None, 0, 0)}
    assert sorted(each.people for each in found.targets if each.counts) == ["false"] * 2 + ["true"] * 8


def test_what_a_reviewer_skipped_is_set_aside_but_what_was_scored_since_is_not(project):
    configure(project)
    project.send(*calls(10, 0))
    project.cli("backfill", "m")

    def pile(name, reviewer="ann"):
        state = State(project.store.folder)
        rows = next_to_label(project.store.reader, state, evaluators()[0], reviewer, pile=name, limit=100)
        return [int(row["trace_id"], 16) for row in rows]

    first = pile("new")
    label(project, first[3:5], "Ann", score=1, metadata={"in_turn": True})
    label(project, first[5:], "picked:Ann", score=1)
    project.send(*calls(30, 0, first=11))
    project.cli("backfill", "m")

    assert pile("skipped") == first[:3]
    assert sorted(pile("new")) == sorted([*first[5:], *range(11, 41)])
    assert sorted(pile("second", "bo")) == sorted(first[3:5])


def test_it_splits_by_several_things_at_once(project):
    configure(project, scope="trace")
    small = {"llm.model_name": "small", "llm.token_count.prompt": 5}
    project.send(*calls(1, 1, attributes=small), *calls(1, 0, first=5, attributes={"llm.model_name": "large"}))
    project.send(*calls(0, 3, first=10, attributes=small), project="other")
    project.cli("backfill", "m")

    lines = report(project, "--by", "model", "--by", "project", "--by", "prompt_tokens")

    assert [(line["group"], line["n"], line["mean"]) for line in lines] == [
        (["large", "tests", None], 1, 1),
        (["small", "other", 5], 3, 0),
        (["small", "tests", 5], 2, 0.5),
    ]
    assert list(spanjudge.report("m", by=["project", "model"])["n"]) == [3, 1, 2]
    assert "by project" in project.cli("report", "m", "--by", "model", "--by", "project").out
    assert "did you mean model?" in project.cli("report", "m", "--by", "project", "--by", "modle", code=2).err
    assert means(project, "--where", "trace.prompt_tokens = 5") == {None: (5, 0.2)}


def test_a_respelt_filter_keeps_its_sample_and_an_edited_one_keeps_its_history(project):
    def lines():
        return [(line["current"], line["where"], line["n"]) for line in report(project)]

    first, respelt = "kind = 'LLM' AND name IN ('a', 'b')", "(name in ('b','a')) and KIND=='LLM' -- the same"
    configure(project, where=first)
    project.monitor()
    project.send(*(span(name, output="a refund") for name in "aabc"))
    project.monitor()
    configure(project, where=respelt)
    assert not project.cli("report", "m").err
    project.monitor()
    assert lines() == [(True, respelt, 3)]

    configure(project, where="name = 'c'")
    assert "has changed since it last ran" in project.cli("report", "m").err
    assert lines() == [(True, respelt, 3)]
    project.cli("backfill", "m")
    assert lines() == [(True, "name = 'c'", 1), (False, respelt, 3)]


def test_an_edit_to_the_users_code_is_pointed_out_until_it_is_adopted(project):
    def warns(helpers):
        project.write("helpers.py", helpers)
        return "has changed since it last ran" in project.cli("report", "m").err

    project.write("helpers.py", "LIMIT = 10\n")
    project.write("checks.py", "from helpers import LIMIT\n\ndef short(output):\n    return len(output) < LIMIT\n")
    configure(project, {"python": "checks:short"})
    project.send(answer(1))
    project.cli("backfill", "m")

    assert not warns("LIMIT = (10)  # characters\n")
    assert warns("LIMIT = 500\n")
    project.cli("backfill", "m")
    assert not warns("LIMIT = 500\n")


def test_reading_runs_none_of_the_users_code_and_needs_no_config(project):
    project.write("checks.py", "def short(output):\n    return len(output) < 6\n")
    configure(project, {"python": "checks:short", "direction": "minimize"})
    project.send(*calls(1, 3))
    project.cli("backfill", "m")
    project.write("checks.py", "open('imported', 'w').close()\nimport a_missing_library\n")

    for _ in ("with the config", "and without"):
        assert [(line["n"], line["mean"], line["direction"]) for line in report(project)] == [(4, 0.75, "minimize")]
        assert list(spanjudge.report("m")["n"]) == [4]
        assert project.ledger()["scored"] == 4
        assert [each["stage"] for each in project.cli("why", f"{1:032x}", "--json").json] == ["scored"]
        (project.path / "spanjudge.yaml").unlink(missing_ok=True)
    assert not (project.path / "imported").exists()


def test_a_person_agrees_with_a_score_on_the_same_side_of_the_pass_mark(project):
    project.write("checks.py", "def sure(output):\n    return 0.9 if 'refund' in output else 0.1\n")
    configure(project, {"python": "checks:sure"})
    project.send(*calls(2, 3))
    project.cli("backfill", "m")
    label(project, [1, 2, 3], score=1)
    label(project, [4, 5], score=0)

    cells = report(project)[0]["agreement"]["confusion"]

    assert [tuple(cell.values()) for cell in cells] == [("fail", "fail", 2), ("pass", "fail", 1), ("pass", "pass", 2)]
