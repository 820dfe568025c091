"""What becomes of queued work when the config changes."""

import pytest

from spanjudge.scheduler.state import State
from tests.judge_server import error
from tests.otlp import span
from tests.scheduler.configs import GROUNDED, KEYWORD, answer, answers, configure

EDITED = KEYWORD | {"keyword": "days"}


def counts(project):
    ledger = project.ledger()
    return ledger["scored"], ledger["waiting"], ledger["not_seen"]


def test_work_that_waited_for_a_misspelt_model_counts_once_the_model_is_put_right(project, judge):
    configure(project, GROUNDED, judge=judge, judge_options={"model": "misspelt"})
    judge.respond = lambda request: error(404, "No such model") if request.body["model"] == "misspelt" else None
    project.monitor()
    project.send(*answers(5))
    project.monitor()
    assert counts(project) == (0, 5, 0)

    configure(project, GROUNDED, judge=judge)
    project.monitor()
    assert counts(project) == (5, 0, 0)
    assert [line["n"] for line in project.cli("report", "m", "--json").json] == [5]


@pytest.mark.parametrize(
    "edit", [{"evaluator": EDITED}, {"where": "kind = 'AGENT'"}, {"scope": "span"}], ids=["version", "filter", "scope"]
)
def test_an_edit_takes_over_what_was_queued_and_nothing_older(project, edit):
    configure(project, scope="trace")
    project.monitor()
    project.send(*answers(3))
    project.monitor(after_s=11)
    project.send(*answers(2, first=10))
    project.monitor()

    configure(project, **{"scope": "trace"} | edit)
    project.monitor(after_s=11)
    assert counts(project) == (2, 0, 3)
    assert project.sql("SELECT count(*) FROM annotation_rows") == [(5,)]

    configure(project, scope="trace")
    project.monitor()
    assert counts(project) == (3, 0, 2)


def test_a_trace_that_waits_for_its_root_does_not_make_an_edit_judge_all_since_again(project):
    configure(project, scope="trace")
    project.monitor()
    project.send(span(trace_id=99, parent_id=1, output="x"), *answers(3))
    project.monitor(after_s=11)

    configure(project, EDITED, scope="trace")
    project.monitor()
    assert counts(project) == (0, 1, 3)
    project.monitor(after_s=900)
    assert counts(project) == (1, 0, 3)
    assert project.sql("SELECT count(*), count(DISTINCT trace_id) FROM annotations") == [(4, 4)]


def test_a_span_that_waits_for_a_retry_counts_under_the_version_that_judges_it(project, judge):
    configure(project, GROUNDED, judge=judge, judge_options={"model": "broken"})
    judge.respond = lambda request: error(500) if "Question 2?" in request.prompt else None
    project.monitor()
    project.send(*answers(3))
    project.monitor()

    judge.respond = None
    configure(project, GROUNDED, judge=judge)
    project.monitor(after_s=6)
    assert counts(project) == (1, 0, 2)


@pytest.mark.parametrize("scope", ["span", "trace"])
def test_an_edit_while_paused_keeps_what_waited_and_leaves_out_what_came_in_the_pause(project, judge, scope):
    monitor, paused = {"scope": scope, "quiet": 0}, State(project.store.folder).paused
    configure(project, GROUNDED, judge=judge, judge_options={"model": "misspelt"}, **monitor)
    judge.respond = lambda request: error(404, "No such model") if request.body["model"] == "misspelt" else None
    project.monitor()
    project.send(*answers(5))
    project.monitor()
    paused.set(True, "m")
    project.send(*answers(3, first=10))
    project.monitor()

    configure(project, GROUNDED, judge=judge, **monitor)
    project.monitor()
    assert counts(project) == (0, 5, 0)
    paused.set(None, "m")
    project.monitor()
    assert (counts(project), project.ledger()["not_sampled"]) == ((5, 0, 0), 3)


def test_a_revert_finishes_what_its_version_still_counted_as_waiting(project):
    configure(project, scope="trace")
    project.monitor()
    project.send(span(trace_id=99, parent_id=1, output="x"), *answers(3))
    project.monitor(after_s=11)
    configure(project, EDITED, scope="trace")
    project.monitor(after_s=900)

    configure(project, scope="trace")
    project.monitor()
    assert counts(project) == (4, 0, 0)


def test_a_session_is_carried_over_at_the_rate_that_sampled_it(project):
    configure(project, scope="session")
    project.monitor()
    project.send(*(answer(n, session_id=f"chat {n}") for n in range(1, 21)))
    project.monitor()
    configure(project, scope="session", sample=0.01)
    project.send(*(answer(100 + n, session_id=f"chat {n}") for n in range(1, 21)))
    project.monitor()

    configure(project, EDITED, scope="session", sample=0.01)
    project.monitor(after_s=1_801)
    assert counts(project) == (20, 0, 0)


def test_an_edit_counts_any_number_of_traces_that_wait_for_their_roots(project):
    configure(project, scope="trace")
    project.monitor()
    project.send(*(span(trace_id=n + 1, parent_id=1, output="refund") for n in range(2_500)))
    project.monitor(after_s=11)

    for keyword in ("days", "weeks", "days"):
        configure(project, KEYWORD | {"keyword": keyword}, scope="trace")
        project.monitor()
        assert counts(project)[:2] == (0, 2_500)
    project.monitor(after_s=900)
    assert project.ledger()["seen"] == project.sql("SELECT count(*) FROM annotations")[0][0] == 2_500


@pytest.mark.parametrize("scope", ["trace", "session"])
@pytest.mark.parametrize("lowered", [0.1, 0])
def test_a_target_that_was_sampled_is_followed_to_its_end_after_the_rate_falls(project, scope, lowered):
    def turns(numbers, span_id, **options):
        return [span(trace_id=n, span_id=span_id, session_id=f"chat {n}", **options) for n in numbers]

    monitor = {"scope": scope, "where": "kind = 'AGENT'", "quiet": 10}
    configure(project, **monitor)
    project.monitor()
    project.send(*turns(range(1, 21), 2, kind="TOOL", parent_id=1))
    project.monitor(after_s=11)

    configure(project, **monitor, sample=lowered)
    project.send(*turns(range(1, 41), 1, kind="AGENT", output="refund"))
    project.monitor(after_s=11)
    ledger = project.ledger()
    assert (ledger["waiting"], ledger["seen"]) == (0, 40)
    assert 20 <= ledger["scored"] <= 20 + 60 * lowered
    assert project.sql("SELECT count(*) FROM annotations") == [(ledger["scored"],)]


@pytest.mark.parametrize(("evaluator", "expected"), [(KEYWORD, (1, 0, 1)), (EDITED, (0, 0, 2))], ids=["same", "edited"])
def test_a_monitor_that_comes_back_goes_on_with_its_queue_only_if_it_is_the_same(project, evaluator, expected):
    configure(project, scope="trace")
    project.monitor()
    project.send(answer(1))
    project.monitor()
    project.configure("monitors: {}")
    project.monitor()
    project.send(answer(2))

    configure(project, evaluator, scope="trace")
    project.monitor(after_s=11)
    assert counts(project) == expected
    assert project.sql("SELECT count(*) FROM annotations") == [expected[:1]]


@pytest.mark.parametrize("meanwhile", ["edited", "deleted", "only backfilled"])
def test_sessions_that_went_on_while_their_version_did_not_run_are_judged_again(project, meanwhile):
    def turn(trace_id, session_id, **options):
        return span(trace_id=trace_id, session_id=session_id, **options)

    monitor = {"scope": "session", "where": "kind = 'LLM'", "quiet": 0}
    configure(project, **monitor)
    if meanwhile != "only backfilled":
        project.monitor()
    project.send(turn(1, "turns bad", output="refund"), turn(2, "comes to match", kind="CHAIN"))
    if meanwhile == "only backfilled":
        project.cli("backfill", "m")
    else:
        project.monitor()
        configure(project, EDITED, **monitor) if meanwhile == "edited" else project.configure("monitors: {}")
        project.monitor()
    project.send(turn(3, "turns bad", output="no"), turn(4, "comes to match", output="no"), turn(5, "new", output="no"))
    if meanwhile == "edited":
        project.monitor()

    configure(project, **monitor)
    project.monitor()
    project.monitor()

    assert counts(project) == (2, 0, 1)
    assert project.cli("report", "m", "--json").json[0]["mean"] == 0
