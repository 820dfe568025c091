"""A dry run's quote beside the real run that follows it."""

import pytest

from spanjudge.scheduler import forecast
from tests.judge_server import verdict
from tests.otlp import span
from tests.scheduler.configs import GROUNDED, answer, answers, configure

PRICED = {"price": {"input": 1.0, "output": 4.0}}


def assert_quote_holds(project, *options, cost_within=0.25):
    (quote,) = project.cli("backfill", "m", "--json", "--dry-run", *options).json
    (run,) = project.cli("backfill", "m", "--json", *options).json
    assert quote["to_evaluate"] == pytest.approx(run["scored"], rel=0.05)
    assert quote["targets"] == pytest.approx(run["scored"] + run["skipped"] + run["already_done"], rel=0.05)
    assert quote["cost_usd"] == pytest.approx(run["cost_usd"], rel=cost_within)
    return quote


@pytest.mark.parametrize(("prompt_tokens", "completion_tokens"), [(100, 3), (900, 900)], ids=["short", "long"])
def test_the_cost_goes_by_what_earlier_calls_took(project, judge, prompt_tokens, completion_tokens):
    configure(project, GROUNDED, judge=judge, judge_options=PRICED, sample=0.25)
    judge.respond = verdict("factual", prompt_tokens=prompt_tokens, completion_tokens=completion_tokens)
    project.send(*answers(40), span(output="no sources"))
    project.cli("backfill", "m")

    quote = assert_quote_holds(project, "--sample", 1)
    assert (quote["cost_usd"] > 0, quote["reply_length"]) == (True, "measured")


def test_repeated_and_cached_requests_are_quoted_as_free_and_no_judge_is_called(project, judge):
    configure(project, GROUNDED, judge=judge, judge_options=PRICED)
    project.send(*answers(10))
    (quote,) = project.cli("backfill", "m", "--json", "--dry-run").json
    assert (quote["cost_usd"] > 0, quote["reply_length"]) == (True, "guessed")
    assert "can cost many times" in project.cli("backfill", "m", "--dry-run").err
    assert judge.calls == 0
    project.cli("backfill", "m")
    project.send(*(answer(n, input=f"Question {n % 15}?") for n in range(100, 160)))

    assert assert_quote_holds(project)["to_evaluate"] == 60


@pytest.mark.parametrize("judged", [0.25, 0.99, 1])
def test_a_large_history_is_quoted_right_whatever_share_was_judged_before(project, monkeypatch, judged):
    monkeypatch.setattr(forecast, "FIRST_UNITS", 500)
    configure(project, sample=judged)
    project.send(*(span(trace_id=n + 1, output="a refund") for n in range(3_000)))
    project.cli("backfill", "m")

    assert_quote_holds(project, "--sample", 1)


def test_a_hand_picked_backfill_takes_all_that_match_unless_given_a_sample(project):
    configure(project, sample=0.3)
    project.send(*answers(60))
    picked = ("--where", "kind = 'AGENT'")

    assert 15 < assert_quote_holds(project, *picked, "--sample", 0.5)["targets"] < 45
    assert assert_quote_holds(project, *picked)["targets"] == 60
