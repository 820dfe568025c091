import asyncio
import itertools
import json

import pytest

from spanjudge.alerts.states import alert_states
from spanjudge.config import load_config
from spanjudge.scheduler.state import State
from tests.judge_server import error
from tests.otlp import request, span
from tests.scheduler.configs import GROUNDED, KEYWORD, answer, answers, configure
from tests.scheduler.process import endpoint, extend_config, run_once

ids = itertools.count(1)


@pytest.fixture
def hook():
    with endpoint() as server:
        server.messages = lambda: [json.loads(body) for _, _, body in server.accepted]
        server.states = lambda: [message["state"] for message in server.messages()]
        yield server


def watch(project, hook, **rule):
    address = {} if "webhook_env" in rule else {"webhook": f"{hook.url}/SECRET"}
    extend_config(project, alerts={"a": {"monitor": "m", **address, **rule}})
    run_once(project)


def send(project, good, bad, *, model="steady", release="1.0"):
    """Returns the ids of the bad traces."""
    outputs = ["a refund"] * good + ["sorry"] * bad
    spans = [span(trace_id=next(ids), output=text, attributes={"llm.model_name": model}) for text in outputs]
    project.send(*spans, resource={"service.version": release})
    return {each.trace_id.hex() for each in spans[good:]}


def status(project):
    config = load_config(None)
    (found,) = alert_states(State(project.store.folder), config.alerts, config.evaluators_of("m"))
    return found


@pytest.mark.parametrize("scope", ["span", "trace"])
def test_one_message_when_it_fires_and_one_when_it_clears_with_a_restart_before_every_look(project, hook, scope):
    configure(project, scope=scope, quiet=0)
    watch(project, hook, threshold=0.8)
    send(project, 1, 2)
    run_once(project, 300)
    assert hook.states() == []  # three scores prove nothing
    send(project, 95, 5)
    run_once(project, 300)

    send(project, 50, 0)
    bad = send(project, 10, 90, model="cheap", release="2.0")
    run_once(project, 300)
    run_once(project, 300)

    (message,) = hook.messages()
    assert (message["state"], message["alert"], message["evaluator"], message["n"]) == ("firing", "a", "e", 150)
    assert (message["value"], message["expected"], status(project).firing) == (0.4, 0.8, True)
    assert [(each["by"], each["value"]) for each in message["moved"]] == [("model", "cheap"), ("release", "2.0")]
    assert len({example["trace_id"] for example in message["examples"]} & bad) == 3
    assert message["finding"]["where"] == "trace.release = '2.0'"

    for _ in range(2):
        send(project, 200, 0)
        run_once(project, 300)
    assert (hook.states(), status(project).firing) == (["firing", "cleared"], False)


def test_a_drop_from_the_trailing_baseline_fires_in_a_process_that_keeps_running(project, hook):
    configure(project)
    watch(project, hook, baseline="6h")

    async def run():
        async with project.evaluation() as step:
            for good, bad in ((90, 10), (88, 12), (91, 9)):
                send(project, good, bad)
                await step(900)
            assert hook.states() == []
            send(project, 40, 60)
            await step()

    asyncio.run(run())

    (message,) = hook.messages()
    assert (message["value"], message["expected"]) == pytest.approx((0.4, 269 / 300))
    assert message["moved"][0]["before"] == pytest.approx(269 / 300)


def test_imported_history_raises_no_alarm(project, hook):
    configure(project)
    watch(project, hook, threshold=0.8)
    project.skew_s = 0
    (project.path / "old.pb").write_bytes(request(*(span(output="sorry") for _ in range(100))))
    project.cli("import", "old.pb")
    project.cli("backfill", "m")
    run_once(project)

    assert (project.ledger()["scored"], hook.states()) == (100, [])


def test_failed_evaluations_fire_the_error_rate_and_not_the_score(project, hook, judge):
    configure(project, GROUNDED, judge=judge)
    rules = {"a": {"error_rate": 0.1}, "b": {"threshold": 0.1}}
    extend_config(project, alerts={name: {"monitor": "m", "webhook": hook.url, **rule} for name, rule in rules.items()})
    run_once(project)
    judge.respond = "not JSON"
    project.send(*answers(15))
    run_once(project)

    (message,) = hook.messages()
    assert (message["rule"], message["value"], len(message["examples"])) == ("error_rate", 1, 3)


def test_no_data_fires_when_scores_stop_and_clears_when_they_return(project, hook):
    configure(project, where="model = 'steady'")
    watch(project, hook, no_data="30m")
    send(project, 1, 0)
    run_once(project, 1_700)
    assert hook.states() == []
    send(project, 1, 0, model="filtered out")
    run_once(project, 200)
    run_once(project, 200)
    assert hook.states() == ["firing"]
    send(project, 1, 0)
    run_once(project)
    run_once(project)
    assert hook.states() == ["firing", "cleared"]


def test_lag_fires_while_work_waits(project, hook):
    configure(project)
    watch(project, hook, lag="10m")
    send(project, 1, 0)
    run_once(project, 500, evaluate=False)
    assert hook.states() == []
    run_once(project, 500, evaluate=False)
    assert hook.states() == ["firing"]
    run_once(project)
    assert hook.states() == ["firing", "cleared"]


@pytest.mark.parametrize("cause", ["key", "budget", "outage"])
def test_lag_counts_from_first_queueing_however_often_the_work_is_tried(project, hook, judge, cause):
    configure(project, GROUNDED, judge=judge, budget={"calls_per_day": 0} if cause == "budget" else None)
    watch(project, hook, lag="10m")
    judge.respond = error(401) if cause == "key" else error(500, retry_after=0.001)
    project.send(*answers(2))
    for _ in range(4):
        run_once(project, 240)

    (message,) = hook.messages()
    assert (message["state"], message["value"]) == ("firing", pytest.approx(720, abs=60))


def test_one_record_that_keeps_failing_while_others_are_scored_is_no_lag(project, hook):
    project.write(
        "checks.py",
        """
        from spanjudge import EvaluationError

        def check(output):
            if output == "sorry":
                raise EvaluationError("not now", retryable=True)
            return True
        """,
    )
    configure(project, {"python": "checks:check"})
    watch(project, hook, lag="10m")

    async def run():
        async with project.evaluation() as step:
            send(project, 0, 1)
            for _ in range(3):
                send(project, 1, 0)
                await step(400)

    asyncio.run(run())
    assert (hook.states(), project.sql("SELECT count(*) FROM annotation_rows WHERE status = 'error'")) == ([], [(3,)])


@pytest.mark.parametrize("bad_while_ahead", [True, False])
def test_a_clock_that_was_a_day_ahead_for_a_moment_silences_no_alert(project, hook, bad_while_ahead):
    configure(project)
    rules = {"worse": {"baseline": "6h"}, "silent": {"no_data": "30m"}}
    extend_config(project, alerts={name: {"monitor": "m", "webhook": hook.url, **rule} for name, rule in rules.items()})

    def firing():
        return {name for name, state in {m["alert"]: m["state"] for m in hook.messages()}.items() if state == "firing"}

    async def run():
        async with project.evaluation() as step:
            send(project, 100, 0)
            await step(600)
            project.skew_s += 86_400
            send(project, *((0, 100) if bad_while_ahead else (100, 0)))
            await step(8)
            project.skew_s -= 86_400
            send(project, 1, 0 if bad_while_ahead else 100)
            await step()
            assert firing() == {"worse"}
            await step(600)
            send(project, 400, 0)
            await step(1_900)
            assert firing() == {"silent"}

    asyncio.run(run())


def test_sessions_that_began_days_ago_count_once_and_when_they_turn_bad(project, hook):
    def turn(text):
        project.send(*(answer(next(ids), text, session_id=f"chat {n}") for n in range(40)))

    configure(project, scope="session", where="output = 'a refund'")
    watch(project, hook, threshold=0.8)

    async def run():
        async with project.evaluation() as step:
            turn("a refund")
            await step(1_801)
            await step(2 * 86_400)
            turn("sorry")
            await step(1_801)
            assert hook.states() == []
            await step()

    asyncio.run(run())

    (message,) = hook.messages()
    assert (message["state"], message["n"], message["value"], len(message["examples"])) == ("firing", 40, 0, 3)


def test_messages_wait_in_order_for_a_webhook_that_is_down_and_its_url_is_kept_nowhere(
    project, hook, caplog, monkeypatch
):
    configure(project)
    watch(project, hook, threshold=0.8, webhook_env="HOOK")
    assert "HOOK is not set" in status(project).problem
    monkeypatch.setenv("HOOK", f"{hook.url}/SECRET")
    hook.status = 503
    send(project, 0, 100)
    run_once(project, 300)
    send(project, 200, 0)
    run_once(project, 300)
    assert (status(project).unsent, status(project).problem) == (
        2,
        "the webhook was not delivered: the server answered 503",
    )

    hook.status = 200
    run_once(project)

    assert (hook.states(), status(project).unsent, status(project).problem) == (["firing", "cleared"], 0, None)
    stored = b"".join(path.read_bytes() for path in project.store.folder.path.glob("scheduler.db*"))
    assert "SECRET" not in caplog.text + stored.decode("latin-1")


def test_slack_gets_users_text_as_text_and_an_edited_alert_is_cleared(project, hook):
    configure(project)
    watch(project, hook, threshold=0.8, format="slack")
    send(project, 0, 100, model="<!channel> & <http://x|click>")
    run_once(project)
    watch(project, hook, no_data="1d", format="slack")

    fired, cleared = hook.messages()
    assert "&lt;!channel&gt; &amp; &lt;http" in fired["text"]
    assert "<" not in json.dumps(fired)
    assert "a CLEARED for m/e" in cleared["text"]


@pytest.mark.parametrize(
    ("alert", "message"),
    [
        ({}, "exactly one of threshold"),
        ({"threshold": 1, "lag": "5m"}, "exactly one of threshold"),
        ({"treshold": 1}, "did you mean 'threshold'"),
        ({"lag": "5m", "webhook": "hooks.example/SECRET"}, "starts with http"),
        ({"lag": "0s"}, "greater than 0"),
    ],
)
def test_a_bad_alert_is_a_config_error(project, alert, message):
    configure(project, KEYWORD)
    extend_config(project, alerts={"a": {"monitor": "m", **alert}})

    error = project.cli("status", code=2).err

    assert message in error
    assert "SECRET" not in error


def test_discord_teams_and_pagerduty_get_their_own_formats(project, hook, monkeypatch):
    monkeypatch.setenv("ROUTING_KEY", "R" * 32)
    configure(project)
    rule = {"monitor": "m", "threshold": 0.8}
    alerts = {form: {**rule, "format": form, "webhook": hook.url} for form in ("discord", "teams", "pagerduty")}
    alerts["pagerduty"]["routing_key_env"] = "ROUTING_KEY"
    extend_config(project, alerts=alerts)
    run_once(project)
    for good, bad in ((0, 40), (300, 0), (300, 0)):
        send(project, good, bad, model="``` @everyone [a](b)")
        run_once(project, 300)

    discord, teams, (trigger, resolve) = (
        [message for message in hook.messages() if key in message] for key in ("content", "attachments", "routing_key")
    )
    assert (discord[0]["content"].count("```"), discord[0]["allowed_mentions"]) == (2, {"parse": []})
    runs = [block["inlines"][0] for block in teams[0]["attachments"][0]["content"]["body"]]
    assert any(run["type"] == "TextRun" and "[a](b)" in run["text"] for run in runs)
    assert (trigger["event_action"], resolve["event_action"], trigger["routing_key"]) == (
        "trigger",
        "resolve",
        "R" * 32,
    )
    assert trigger["dedup_key"] == resolve["dedup_key"]


def test_a_running_alert_neither_sends_nor_stores_again_an_example_that_was_erased(project, hook):
    configure(project)
    watch(project, hook, threshold=0.8)
    hook.status = 503

    async def run():
        async with project.evaluation() as step:
            send(project, 0, 40, release="for-one-customer")
            await step(300)
            erased = status(project).last.examples[0].trace_id
            await asyncio.to_thread(project.cli, "delete", "--where", f"trace_id = '{erased}'", "--yes")
            hook.status = 200
            await step(300)
            return erased

    erased = asyncio.run(run())

    (message,) = hook.messages()
    assert (len(message["examples"]), message["moved"]) == (2, [])
    assert erased not in repr([message, status(project)])
