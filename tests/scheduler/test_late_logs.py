"""Targets whose content comes as log records, apart from their spans, are judged and counted like any other."""

import pytest

from tests.otlp import log_record, span
from tests.scheduler.configs import GROUNDED, KEYWORD, configure

REFUNDS = "output LIKE '%refund%'"
EDITED = KEYWORD | {"keyword": "days"}
WITH_REFERENCE = KEYWORD | {"input_mapping": {"output": "reference"}}  # so that a span is queued with its trace

every_unit = pytest.mark.parametrize(
    ("scope", "evaluator"),
    [("span", KEYWORD), ("span", WITH_REFERENCE), ("trace", KEYWORD), ("session", KEYWORD)],
    ids=["span", "span-with-reference", "trace", "session"],
)


def call(trace_id, **options):
    attributes = {"gen_ai.operation.name": "chat"}
    return span(
        kind=None, trace_id=trace_id, span_id=1, session_id=f"chat {trace_id}", attributes=attributes, **options
    )


def reply(trace_id):
    return log_record("gen_ai.choice", {"message": {"content": "a refund"}}, trace_id=trace_id, span_id=1)


def counts(project):
    """The stages that are not empty, with scores and skips alike as `judged`."""
    ledger = project.ledger()
    ledger["judged"] = ledger["scored"] + ledger["skipped"]
    return {key: ledger[key] for key in ("judged", "waiting", "filtered_out", "not_sampled", "not_seen") if ledger[key]}


def why(project, trace_id):
    (line,) = project.cli("why", f"{trace_id:032x}", "--json").json
    return line["stage"], line["cause"]


def test_an_edit_counts_a_trace_with_no_root_whose_last_row_is_a_log_record(project):
    configure(project, scope="trace")
    project.monitor()
    project.send(call(1, parent_id=9), span(output="judged before the edit"))
    project.send_logs(reply(1))
    project.monitor(after_s=11)

    configure(project, EDITED, scope="trace")
    project.monitor()
    assert counts(project) == {"waiting": 1, "not_seen": 1}
    assert why(project, 1)[0] == "waiting"
    project.monitor(after_s=900)
    assert counts(project) == {"judged": 1, "not_seen": 1}


@every_unit
@pytest.mark.parametrize("sample", [1, 0])
def test_an_edit_counts_a_queued_target_whose_last_row_is_a_log_record(project, scope, evaluator, sample):
    monitor = {"scope": scope, "where": REFUNDS, "quiet": 60}
    configure(project, evaluator, **monitor)
    project.monitor()
    project.send(call(1), span(output="a refund, judged before the edit", session_id="other"))
    project.monitor(after_s=61)
    project.send_logs(reply(1))
    project.monitor()

    configure(project, evaluator | {"keyword": "days"}, **monitor, sample=sample)
    project.monitor(after_s=61)
    assert counts(project) == {"judged": 1, "not_seen": 1}
    assert project.sql("SELECT count(*) FROM annotation_rows") == [(2,)]


def test_an_edit_counts_every_span_of_a_trace_that_was_queued_as_one(project, judge):
    configure(project, GROUNDED, judge=judge, quiet=60)
    project.monitor()
    project.send(*(span(trace_id=1, input=f"Question {n}?", output="Yes.", documents=["Yes."]) for n in range(3)))
    project.monitor()

    configure(project, GROUNDED, judge=judge, judge_options={"model": "another"}, quiet=60)
    project.monitor(after_s=61)
    assert (counts(project), judge.calls) == ({"judged": 3}, 3)


@every_unit
@pytest.mark.parametrize("logs_first", [False, True])
def test_a_target_that_matches_only_through_a_log_record_is_judged_once(project, scope, evaluator, logs_first):
    configure(project, evaluator, scope=scope, where=REFUNDS, quiet=0)
    project.monitor()
    steps = [lambda: project.send(call(1), call(2)), lambda: project.send_logs(reply(1))]
    for step in reversed(steps) if logs_first else steps:
        step()
        project.monitor(after_s=1_000)
    assert counts(project) == {"judged": 1, "filtered_out": 1}

    project.cli("backfill", "m")
    assert project.sql("SELECT count(*) FROM annotation_rows") == [(1,)]


@every_unit
@pytest.mark.parametrize("sampled_by", ["monitor", "backfill"])
def test_a_late_log_record_counts_at_the_rate_that_its_span_met(project, scope, evaluator, sampled_by):
    monitor = {"scope": scope, "where": REFUNDS, "quiet": 0}
    configure(project, evaluator, **monitor, sample=1 if sampled_by == "monitor" else 0)
    project.monitor()
    project.send(call(1))
    project.monitor(after_s=11)
    if sampled_by == "backfill":
        project.cli("backfill", "m", "--sample", 1)

    configure(project, evaluator, **monitor, sample=0)
    project.send(call(2))
    project.monitor()
    project.send_logs(reply(1), reply(2))
    project.monitor(after_s=11)
    assert counts(project) == {"judged": 1, "not_sampled": 1}
    assert project.sql("SELECT count(*) FROM annotation_rows") == [(1,)]


@every_unit
def test_why_knows_that_a_log_record_which_no_lane_has_read_will_bring_a_job(project, scope, evaluator):
    configure(project, evaluator, scope=scope, where=REFUNDS, quiet=0)
    project.monitor()
    project.send(call(1))
    project.monitor(after_s=11)
    project.send_logs(reply(1))

    assert why(project, 1) == ("waiting", "no server is running; it will be evaluated when one starts")
