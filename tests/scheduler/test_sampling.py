"""`oversample` and `adaptive`, live and in backfills."""

import asyncio
import json

import pytest

from spanjudge.config import load_config
from spanjudge.scheduler.adoption import adopt_served
from spanjudge.scheduler.live_monitors import LiveMonitors
from spanjudge.scheduler.pipeline import running
from spanjudge.scheduler.state import State
from spanjudge.storage.annotations import Annotation
from tests.judge_server import verdict
from tests.otlp import span
from tests.scheduler.configs import GROUNDED, answer, configure

ERRORS = {"where": "status = 'ERROR'", "sample": 1}
UNHAPPY = {"where": "annotations['thumbs'].label = 'down'", "sample": 1}
BAD = "Sorry, something else entirely."


def hex_id(n):
    return f"{n:032x}"


def traffic(count, first=1):
    """Every tenth answer fails the keyword check, and looks like it."""
    return [answer(n, BAD if n % 10 == 0 else "A refund takes 30 days.") for n in range(first, first + count)]


def with_errors(count, first=1):
    """Every tenth trace is an error, and fails the keyword check."""
    return [
        answer(n, BAD, status="ERROR") if n % 10 == 0 else answer(n, "A refund.") for n in range(first, first + count)
    ]


def thumbs(project, traces, label="down"):
    feedback = {"name": "thumbs", "scope": "trace", "annotator": "human", "label": label}
    project.store.annotate([Annotation(trace_id=hex_id(n), **feedback) for n in traces])


def weights(project):
    rows = project.sql("SELECT trace_id, weight FROM results WHERE name = 'e' AND weight IS NOT NULL")
    return {int(id, 16): weight for id, weight in rows}


def report(project, *options):
    return project.cli("report", "m", "--json", *options).json


def why(project, n):
    (explanation,) = project.cli("why", hex_id(n), "--json").json
    return explanation


def run_live(project, *batches):
    async def run():
        async with project.evaluation() as step:
            for spans in batches:
                project.send(*spans)
                await step(0)

    asyncio.run(run())


def test_rules_take_errors_and_late_feedback_and_keep_their_weights_through_later_changes(project):
    configure(project, scope="trace", sample=0.2, quiet=0, oversample=[ERRORS, UNHAPPY])
    project.monitor()
    project.send(*with_errors(200))
    project.monitor()
    before = weights(project)
    sampled, left_out = next(n for n in before if n % 10), next(n for n in range(1, 200) if n not in before)
    grows = next(n for n in range(left_out + 1, 200) if n not in before)

    thumbs(project, [sampled, left_out])
    project.send(span(trace_id=grows, parent_id=1, kind="TOOL", status="ERROR"))
    project.monitor(after_s=1)
    after = weights(project)

    assert before == {n: 5 if n % 10 else 1 for n in {*before, *range(10, 201, 10)}}
    assert after == before | {sampled: 1, left_out: 1, grows: 1}
    assert (why(project, left_out)["probability"], why(project, left_out)["raised_by"]) == (1, UNHAPPY["where"])
    assert (project.ledger()["scored"], project.ledger()["waiting"]) == (len(after), 0)
    assert report(project)[0]["mean"] == pytest.approx(1 - 20 / sum(after.values()))

    thumbs(project, [left_out], "up")
    configure(project, scope="trace", sample=0.2, quiet=0)
    project.monitor(after_s=1)
    project.cli("delete", "--where", f"trace_id = '{hex_id(10)}'", "--yes")
    assert weights(project) == {n: weight for n, weight in after.items() if n != 10}
    assert hex_id(10).encode() not in (project.store.folder.path / "scheduler.db").read_bytes()
    project.cli("backfill", "m", "--sample", 0.5)
    assert {n: weight for n, weight in weights(project).items() if weight != 2} == {
        n: 1 for n, weight in after.items() if weight == 1 and n != 10
    }


def test_complaints_that_wait_for_the_budget_still_count_in_the_mean(project, judge):
    judge.respond = lambda request: verdict("hallucinated" if BAD in str(request) else "factual")
    monitor = {"scope": "trace", "sample": 0.25, "quiet": 0, "oversample": [UNHAPPY]}
    configure(project, GROUNDED, judge=judge, **monitor)
    project.monitor()
    project.send(*traffic(200))
    project.monitor()
    judged = weights(project)
    configure(project, GROUNDED, judge=judge, budget={"calls_per_day": len(judged)}, **monitor)

    thumbs(project, range(10, 201, 10))
    project.monitor(after_s=1)

    (line,) = report(project)
    fair = pytest.approx(20 / (20 + 4 * sum(n % 10 > 0 for n in judged)))
    assert line["waiting"] > 10
    assert (line["mean"], line["labels"]["hallucinated"]["mean"]) == (fair, fair)
    assert project.cli("explain", "m", "--json").json["mean"] == fair
    assert f"spent today: {len(judged)} calls;" in project.cli("status").out  # not 0 USD: the judge has no price


def test_a_rule_raises_nothing_where_the_others_had_no_chance(project):
    configure(project, scope="trace", sample=0.5, quiet=100)
    project.monitor()
    project.send(*with_errors(100))
    project.monitor()  # only the sampled half is queued
    configure(project, scope="trace", sample=0.5, quiet=100, oversample=[ERRORS, UNHAPPY])
    project.monitor(after_s=101)
    state = State(project.store.folder)
    state.paused.set(True, "m")
    project.send(*with_errors(20, first=101))
    project.monitor()
    state.paused.set(None, "m")
    thumbs(project, [101])
    project.monitor(after_s=101)

    assert set(weights(project).values()) == {2}
    assert max(weights(project)) <= 100


@pytest.mark.parametrize("scope", ["span", "document", "session"])
def test_a_backfill_and_its_quote_follow_the_rules_at_every_scope(project, scope):
    spans = [answer(n, session_id=f"s{n}", status="ERROR" if n % 10 == 0 else "OK") for n in range(1, 101)]
    project.send(*spans, *(answer(n, span_id=2, parent_id=1) for n in range(1, 101)))
    evaluator = {"use": "word_overlap", "input_mapping": {"output": "document"} if scope == "document" else {}}
    configure(project, evaluator, scope=scope, sample=0.1, oversample=[ERRORS | {"sample": 0.5}, ERRORS])

    quote = project.cli("backfill", "m", "--dry-run", "--json").json
    project.cli("backfill", "m")

    ledger = project.ledger()
    stored = project.sql("SELECT count(*) FROM results")[0][0]
    assert f'"targets": {stored},' in json.dumps(quote)
    assert (ledger["scored"] + ledger["skipped"], ledger["waiting"]) == (stored, 0)
    assert sum(each["probability"] == 1 for each in project.cli("why", hex_id(10), "--json").json) == 1
    assert 10 < stored < 45


def test_a_few_certain_failures_alone_do_not_pass_for_a_precise_estimate(project):
    project.send(*with_errors(100))
    configure(project, scope="trace", sample=0.000001, oversample=[ERRORS])

    project.cli("backfill", "m")

    (row,) = report(project)
    assert (row["n"], row["low"]) == (10, 0)
    assert row["high"] > 0.9


def test_agreement_counts_peoples_labels_by_their_weights(project):
    project.send(*with_errors(400))
    configure(project, scope="trace", sample=0.25, oversample=[ERRORS])
    project.cli("backfill", "m")
    sampled = weights(project)

    people = {"name": "e", "scope": "trace", "annotator": "human", "label": "true"}
    project.store.annotate([Annotation(trace_id=hex_id(n), **people) for n in sampled])

    agreement = report(project)[0]["agreement"]
    assert agreement["accuracy"]["mean"] == pytest.approx(1 - 40 / sum(sampled.values()))
    assert agreement["corrected"]["mean"] == pytest.approx(1)


@pytest.mark.slow
@pytest.mark.parametrize("of_sample", [True, False])
def test_labels_that_record_no_chance_count_as_they_were_drawn_after_all_traffic_is_judged(project, of_sample):
    project.send(*with_errors(100))
    configure(project, scope="trace", sample=0.25, oversample=[ERRORS])
    project.cli("backfill", "m")
    labelled = weights(project) if of_sample else dict.fromkeys(range(1, 101), 1)
    people = {"name": "e", "scope": "trace", "annotator": "human", "label": "true"}
    project.store.annotate([Annotation(trace_id=hex_id(n), **people) for n in labelled])

    project.cli("backfill", "m", "--sample", 1)

    project.cli("export", "all.jsonl")
    project.cli("import", "all.jsonl", "--data", "copy")
    project.cli("backfill", "m", "--sample", 1, "--data", "copy")

    for more in ([], ["--data", "copy"]):
        (row,) = project.cli("report", "m", "--json", *more).json
        assert row["agreement"]["accuracy"]["mean"] == pytest.approx(1 - 10 / sum(labelled.values()))


@pytest.mark.slow
def test_labels_from_an_uneven_sample_keep_their_weights_after_all_traffic_is_judged(project):
    project.send(*with_errors(200))
    configure(project, scope="trace", sample=0.25, oversample=[ERRORS])
    project.cli("backfill", "m")
    fair, service = pytest.approx(1 - 20 / sum(weights(project).values())), project.store.workspace.agreement
    people = {"name": "e", "scope": "trace", "annotator": "human", "identifier": "ann", "label": "true"}
    offered = service.next_round("m", "e", "ann", limit=200).targets
    project.store.annotate([Annotation(trace_id=each["trace_id"], metadata=each, **people) for each in offered])
    project.store.annotate([Annotation(trace_id=each["trace_id"], **people) for each in offered])  # as if corrected

    project.cli("backfill", "m", "--sample", 1)

    assert report(project)[0]["agreement"]["accuracy"]["mean"] == fair
    assert service.labelling("m", "e").reviewers[0].accuracy.mean == fair
    assert project.cli("benchmark", "e", "--from", "e", "--json").json["accuracy"] == fair
    configure(project, {"use": "contains_keyword", "keyword": "A refund"}, scope="trace")
    assert project.cli("diff", "m", "--json").json["before"]["accuracy"]["mean"] == fair


def test_an_adaptive_backfill_finds_more_failures_for_the_quoted_calls_and_a_rerun_pays_for_none(project):
    project.send(*traffic(3_000))
    configure(project, scope="trace", sample=0.15, adaptive=True)

    project.cli("backfill", "m")
    found = weights(project)
    project.cli("backfill", "m")

    (row,) = report(project)
    assert weights(project) == found
    assert project.sql("SELECT count(*) FROM annotation_rows") == [(len(found),)]
    assert len(found) == pytest.approx(450, rel=0.12)
    assert sum(n % 10 == 0 for n in found) > 3 * 45
    assert row["low"] < 0.9 < row["high"] < row["low"] + 0.05  # a plain sample's is 0.056 wide
    assert row["labels"]["true"]["mean"] == pytest.approx(row["mean"])
    assert "predicted risk" in why(project, 3_000)["cause"]
    assert why(project, 3_000)["probability"] > 0.5 > 0.15 > why(project, 2_999)["probability"]

    project.cli("backfill", "m", "--sample", 0.4)
    assert weights(project).keys() > found.keys()
    assert len(weights(project)) == pytest.approx(1_200, rel=0.08)


def test_live_sampling_starts_plain_learns_and_gives_a_late_span_no_second_chance(project):
    configure(project, scope="trace", sample=0.25, quiet=0, adaptive=True)
    run_live(project, traffic(600), traffic(600, first=601))
    found = weights(project)

    run_live(project, [span(trace_id=n, parent_id=1, kind="TOOL") for n in range(1, 1_201)])

    later = [n for n in found if n > 600]
    assert {found[n] for n in found if n <= 600} == {4}
    assert len(later) == pytest.approx(150, rel=0.2)
    assert sum(n % 10 == 0 for n in later) > 50
    assert weights(project) == found
    assert (project.ledger()["evaluators"][0]["sample"], project.ledger()["waiting"]) == (0.25, 0)


def test_where_nothing_predicts_failure_the_sample_is_a_plain_one(project):
    project.send(*traffic(1_000))
    project.write("checks.py", "def marked(trace_id):\n    return int(trace_id, 16) * 7919 % 101 > 20\n")
    configure(project, {"python": "checks:marked"}, scope="trace", sample=0.3, adaptive=True)

    project.cli("backfill", "m")

    assert {round(weight, 6) for weight in weights(project).values()} == {round(1 / 0.3, 6)}


def test_a_backfill_that_its_allowance_stops_counts_as_a_smaller_fair_sample(project, judge):
    project.send(*with_errors(200))
    options = {"max_tokens": 100, "price": {"input": 0, "output": 1_000}}
    configure(project, GROUNDED, judge=judge, judge_options=options, scope="trace", sample=0.2, oversample=[ERRORS])

    project.cli("backfill", "m", "--max-usd", 0.7, code=3)
    other, error, waiting = why(project, 1)["probability"], why(project, 10)["probability"], project.ledger()["waiting"]
    project.cli("backfill", "m")

    assert waiting == 0
    assert 1 > error == pytest.approx(5 * other)
    assert set(weights(project).values()) == {1, 5}


def test_a_tight_budget_lowers_the_base_rate_before_the_rules(project, judge):
    budget = {"calls_per_day": 100_000}
    configure(project, GROUNDED, judge=judge, budget=budget, scope="trace", sample=0.5, quiet=0, oversample=[ERRORS])

    async def run():
        async with running(project.store) as engine:
            evaluators = load_config(None, project.store.folder.path).evaluators_of("m")
            adopt_served(project.store.folder, evaluators)
            engine.state.start(evaluators)
            monitors = LiveMonitors(engine, evaluators)
            for first, share in ((1, 0.2), (21, 0.05)):
                monitors.evaluators[0].share = share
                project.send(*with_errors(20, first))
                while await monitors.step():
                    await monitors.finish()

    asyncio.run(run())

    assert [why(project, n)["probability"] for n in (1, 10, 21, 30)] == pytest.approx([0.1, 1, 0.025, 0.5])


def test_a_backlog_that_is_thinned_loses_base_targets_before_those_of_rules(project, judge):
    monitor = {"scope": "trace", "sample": 0.5, "quiet": 0, "adaptive": True, "oversample": [ERRORS]}
    configure(project, GROUNDED, judge=judge, budget={"calls_per_day": 20}, **monitor)

    async def run():
        async with project.evaluation() as step:
            project.send(*with_errors(200))
            for _ in range(3):
                await step()

    asyncio.run(run())

    ledger = project.ledger()
    assert ledger["evaluators"][0]["shed"]
    assert 0 < why(project, 199)["probability"] < 0.2 < 0.5 < why(project, 200)["probability"]
    assert ledger["waiting"] < 50


def test_rules_that_would_skew_the_mean_are_refused(project):
    def error(**monitors):
        evaluators = {name: {"use": "json_parsable"} for name in "ab"}
        project.configure(json.dumps({"evaluators": evaluators, "monitors": monitors}))
        return project.cli("status", code=2).err

    on_a = {"sample": 0.1, "oversample": [{"where": "annotations['a'].score = 0"}]}

    assert "needs a sample above 0" in error(m={"evaluators": ["a"], "sample": 0, "oversample": [ERRORS]})
    assert "cycle" in error(m={"evaluators": ["a"], **on_a})
    assert "'first' samples it" in error(first={"evaluators": ["a"], "sample": 0.5}, m={"evaluators": ["b"], **on_a})
