"""Agents in experiments and suites: their own spans, repetitions, and preferences."""

import json
import re
import subprocess
import sys
from itertools import count

import pytest
from opentelemetry.exporter.otlp.proto.common.trace_encoder import encode_spans
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
from opentelemetry.trace import StatusCode

import spanjudge as sj
from spanjudge.collector.checking import check
from spanjudge.errors import UsageError
from spanjudge.experiments.tracing import LoggerProvider, logs
from tests.judge_server import error, verdict

ORDERS = ["good", "lost", "none"]


class Agent:
    """Looks an order up, and tries three times for a lost one."""

    def __init__(self):
        self.provider, self.exported = TracerProvider(shutdown_on_exit=False), InMemorySpanExporter()
        self.provider.add_span_processor(SimpleSpanProcessor(self.exported))

    def span(self, name, kind, given, output):
        attributes = {"openinference.span.kind": kind, "input.value": given, "output.value": output, "tier": "gold"}
        return self.provider.get_tracer("app").start_as_current_span(name, attributes=attributes)

    def __call__(self, order):
        with self.span("desk", "AGENT", order, "Done."):
            for _ in range({"good": 1, "lost": 3, "none": 0}[order]):
                with self.span("track", "TOOL", json.dumps({"order": order}), "ann@example.com has it") as span:
                    span.set_status(StatusCode.ERROR if order == "lost" else StatusCode.OK)
        return "Done."

    def send_to(self, store):
        request = encode_spans(self.exported.get_finished_spans()).SerializeToString()
        store.write([check(request, "spans", "protobuf").entry])


def seen(name, span_count, trajectory, tool_calls, attributes):
    return sj.EvaluationResult(
        1, explanation=json.dumps([name, span_count, trajectory, tool_calls, attributes["tier"]])
    )


def explanations(experiment, name):
    return [run.results[name].explanation for run in experiment.runs.values()]


def test_evaluators_see_what_a_monitor_would_in_a_run_a_dry_run_a_suite_and_later(project):
    agent, store = Agent(), project.store
    for order in ORDERS:
        agent(order)
    agent.send_to(store)
    live = [sj.create_evaluator(seen).evaluate(record).explanation for record in store.records("trace")]
    options = {"tracer_provider": agent.provider}

    async def awaited(order):
        return agent(order)

    run = sj.run_experiment(ORDERS, agent, [seen, sj.NoLoops()], store=store, **options)
    dry = sj.run_experiment(ORDERS, awaited, [seen], dry_run=3, **options)
    suite = sj.run_eval_suite("s", ORDERS, agent, [seen], reporters=[sj.StoreReporter(store)], **options).experiment
    later = [sj.evaluate_experiment(each.id, {"later": seen}, store=store) for each in (run, suite)]

    assert [explanations(each, "seen") for each in (run, dry, suite)] == [live] * 3
    assert [explanations(each, "later") for each in later] == [live] * 2
    assert list(run.scores("no_loops").values()) == [1, 0, 1]


@pytest.mark.parametrize("option", [{"timeout": 60}, {"rate_limit_errors": KeyError}, {"concurrency": 3}])
def test_a_tasks_spans_are_found_in_whichever_thread_it_runs(option):
    agent = Agent()

    run = sj.run_experiment(ORDERS, agent, [sj.NoLoops()], tracer_provider=agent.provider, dry_run=3, **option)

    assert list(run.scores("no_loops").values()) == [1, 0, 1]


def test_a_run_has_the_content_of_its_log_events_and_the_users_own_prices(project, monkeypatch):
    project.configure("prices: {own: {input: 2, output: 0}}")
    project.store.workspace.apply_policy()
    provider, of_logs = TracerProvider(shutdown_on_exit=False), LoggerProvider(shutdown_on_exit=False)
    monkeypatch.setattr(logs, "get_logger_provider", lambda: of_logs)
    chat = {"gen_ai.operation.name": "chat", "gen_ai.request.model": "own", "gen_ai.usage.input_tokens": 10**6}
    call = {"id": "1", "type": "function", "function": {"name": "track", "arguments": "{}"}}

    def agent(order):
        with provider.get_tracer("app").start_as_current_span("chat", attributes=chat):
            of_logs.get_logger("app").emit(event_name="gen_ai.choice", body={"message": {"tool_calls": [call]}})
            of_logs.get_logger("app").emit(event_name="app.note", body=object())
        return "Done."

    def saw(tool_calls, cost_usd):
        return f"{tool_calls[0]['name']} for {cost_usd:g} USD"

    run = sj.run_experiment(["a"], agent, [saw], store=project.store, tracer_provider=provider)
    (later,) = sj.evaluate_experiment(run.id, {"later": saw}, store=project.store).runs.values()

    assert (later.results["saw"].label, later.results["later"].label) == ("track for 2 USD",) * 2


def test_an_application_that_is_not_traced_does_not_pass_for_having_made_no_calls(project):
    run = sj.run_experiment(["a"], str.upper, [sj.NoToolErrors(), sj.MaxLatency(60)], store=project.store)
    later = sj.evaluate_experiment(run, [sj.NoLoops()])
    traced = sj.run_experiment(["a"], str.upper, [sj.NoLoops()], tracer_provider=Agent().provider, dry_run=True)

    assert [(row["n"], row["skipped"]) for row in later.summary()] == [(0, 1), (1, 0), (0, 1)]
    assert traced.summary()[0]["mean"] == 1


def test_evaluating_again_keeps_a_result_whose_trace_is_gone():
    agent = Agent()
    run = sj.run_experiment(ORDERS, agent, [sj.NoLoops()], tracer_provider=agent.provider, dry_run=3)

    again = sj.evaluate_experiment(run, [sj.NoLoops(), sj.NoToolErrors()])

    assert [(row["n"], row["skipped"]) for row in again.summary()] == [(3, 0), (0, 3)]


def test_a_judge_gets_a_runs_steps_redacted(project, judge):
    project.configure("redact: {rules: [email], before: judge}")
    project.store.workspace.apply_policy()
    agent = Agent()

    sj.run_experiment(
        ["good"], agent, [sj.GoalReachedEvaluator(judge.judge())], tracer_provider=agent.provider, store=project.store
    )

    assert "call track" in judge.requests[0].prompt
    assert "ann@example.com" not in judge.requests[0].prompt


def test_an_example_keeps_what_its_trace_did_and_why_it_was_flagged_apart_from_the_new_run(project):
    agent = Agent()
    agent("lost")
    agent.send_to(project.store)
    project.configure("{evaluators: {loops: {use: no_loops}}, monitors: {m: {scope: trace, evaluators: [loops]}}}")
    project.cli("backfill", "m")

    sj.add_traces("flagged", "annotations['loops'].score = 0", store=project.store)

    (example,) = dataset = sj.get_dataset("flagged", store=project.store)
    assert (len(example["original_tool_calls"]), example["original_attributes"]["tier"]) == (3, "gold")
    assert [(each["name"], each["explanation"][:12]) for each in example["original_results"]] == [
        ("loops", "steps 1 to 3")
    ]
    mended = sj.run_experiment(dataset, lambda _: agent("good"), [sj.NoLoops()], tracer_provider=agent.provider)
    assert mended.summary()[0]["mean"] == 1


def replay(outcomes, **options):
    """A suite of four repetitions, in which each case's input spells them: Pass, Fail, Crash, or not judged (?)."""
    turns = {each: count() for each in outcomes}

    def target(text):
        return {"P": True, "F": False, "?": None}[text[next(turns[text])]]

    cases = [{"id": each, "input": each} for each in outcomes]
    return sj.run_eval_suite("s", cases, target, {"ok": lambda output: output}, repetitions=4, **options)


def test_repetitions_give_the_chance_that_all_or_any_pass_and_name_the_flaky_cases(project):
    reporters = [sj.StoreReporter(project.store), sj.JUnitReporter("junit.xml")]
    result = replay(["PPPP", "PFPC", "FFFF", "P???"], reporters=reporters)

    stored = sj.get_experiment("s", store=project.store)
    assert [stored.pass_hat_k("ok", k) for k in (1, 2, 4)] == pytest.approx([2.5 / 4, (1 + 1 / 6) / 3, 1 / 3])
    chance = stored.pass_at_k("ok", 2)
    assert (chance, chance.n) == (pytest.approx((1 + 5 / 6) / 3), 3)
    assert 0 < chance.low < chance < chance.high < 1
    assert stored.flaky("ok") == ["PFPC"]
    assert "4 cases, 4 times each" in str(result)
    assert "ok is flaky on 1: PFPC" in str(result)
    assert 'name="PFPC#2"' in (project.path / "junit.xml").read_text()
    with pytest.raises(UsageError, match="number of repetitions, 4, not 5"):
        stored.pass_hat_k("ok", 5)


@pytest.mark.parametrize(
    ("outcomes", "gates", "expected"),
    [
        (["PPPP", "PPFP"], {"min_pass_hat_k": {"ok": 0.5}}, "passed"),
        (["PPPP", "PPFP"], {"min_pass_hat_k": {"ok": 0.6}}, "failed"),
        (["PPPP", "PPFP"], {"min_pass_hat_k": {"ok": 0.75}, "k": 2}, "passed"),
        (["PFFF", "FFFF"], {"min_pass_at_k": {"ok": 0.6}}, "failed"),
        (["PPPP", "PPCP"], {"min_pass_hat_k": {"ok": 0.6}, "max_invalid": 0.2}, "failed"),
        (["PPPP", "PP?P"], {"min_pass_hat_k": {"ok": 0.6}, "max_invalid": 0.2}, "inconclusive"),
    ],
)
def test_a_gate_on_repetitions(outcomes, gates, expected):
    assert replay(outcomes, gates=gates).verdict == expected


def two_experiments(project, judge, budget="{}"):
    """The judge likes the answer with `good` in it, and else whichever comes first."""

    def respond(request):
        first, second = re.search(r"<first>(.*)</first>.*<second>(.*)</second>", request.prompt, re.DOTALL).groups()
        return verdict("second" if "good" in second and "good" not in first else "first")

    judge.respond = respond
    project.configure(f"{{judges: {{j: {{model: gpt-4o-mini, base_url: '{judge.url}'}}}}, budget: {budget}}}")
    answers = {
        "a": ("so so", "good"),
        "b": ("poor", "good too"),
        "c": ("good", "bad"),
        "d": ("x", "y"),
        "e": ("z", "z"),
    }
    answers["f"] = ("fine",)
    for side, name in enumerate(("old", "new")):
        sj.run_experiment(
            list(answers), lambda key, side=side: answers[key][side], experiment_name=name, store=project.store
        )


def test_a_preference_is_asked_in_both_orders_paid_for_once_and_stored(project, judge):
    two_experiments(project, judge)

    first, again = (project.cli("experiment", "compare", "old", "new", "--judge", "j", "--json") for _ in range(2))

    found = first.json["preference"]
    assert [found[key] for key in ("wins", "ties", "losses", "inconsistent", "crashes", "n")] == [2, 2, 2, 1, 1, 6]
    assert found["low"] < found["win_rate"] == 0.5 < found["high"]
    assert (again.json, judge.calls) == (first.json, 8)
    assert first.err.startswith("8 judge calls, for 0.000")
    rows = project.cli("experiment", "show", "new", "--json").json
    assert [row[f"eval.{found['name']}.label"] for row in rows] == ["win", "win", "loss", "tie", "tie", None]
    # A verdict may quote the other output, so it goes with that one's trace.
    rival = next(iter(sj.get_experiment("old", store=project.store).runs.values()))
    project.store.workspace.lifecycle.erase([rival.trace_id], [], [])
    assert [row["input"] for row in sj.get_experiment("new", store=project.store).rows()] == list("bcdef")


@pytest.mark.parametrize("trouble", ["budget", "errors"])
def test_a_preference_that_the_judge_could_not_give_is_inconclusive(project, judge, trouble):
    two_experiments(project, judge, budget="{calls_per_day: 1}" if trouble == "budget" else "{}")
    if trouble == "errors":
        judge.respond = lambda request: error(400)

    ran = project.cli("experiment", "compare", "old", "new", "--judge", "j", code=3)

    assert "4 runs were not judged" in ran.out
    assert trouble == "errors" or judge.calls == 1


def test_in_github_actions_the_summary_compares_with_the_baseline_and_text_stays_text(project, monkeypatch):
    monkeypatch.setenv("GITHUB_STEP_SUMMARY", "summary.md")
    hostile = "<img src=x> | [a](https://b.example) `c`\n# @d"
    project.write("echoing.py", "import os\ndef answer(text): return os.environ.get('ANSWER') or text")
    suite = {"target": "echoing:answer", "evaluators": ["same"], "cases": [{"input": hostile, "expected": hostile}]}
    project.configure(json.dumps({"evaluators": {"same": {"use": "exact_match"}}, "suites": {"s": suite}}))

    project.cli("test")
    monkeypatch.setenv("ANSWER", "**no**")
    project.cli("test", code=1)

    passed, failed = (project.path / "summary.md").read_text().split("## ")[1:]
    assert "no baseline yet" in passed
    assert "1 to 0, on 1 case" in failed
    assert "&#60;img src=x&#62; &#124; &#91;a&#93;(https&#58;//b.example) &#96;c&#96; # &#64;d" in failed
    assert "**" not in failed


def test_pytest_gets_a_test_for_each_case_and_other_projects_import_nothing(project):
    project.write(
        "test_bot.py",
        """
        import sys
        assert [name for name in sys.modules if name.startswith("spanjudge.")] == ["spanjudge.pytest_plugin"]
        from spanjudge import Suite, exact_match

        def shout(text):
            print(text, file=open("calls", "a"), flush=True)
            return text.upper()

        cases = [{"id": id, "input": f"say {id}", "expected": "SAY HI"} for id in ("hi", "bye", "dear")]
        test_strict = Suite(name="strict", cases=iter(cases), target=shout, metrics=[exact_match()])
        gates = {"min_pass_rate": 0.5}
        test_gated = Suite(name="gated", cases=cases[:2], target=shout, metrics=[exact_match()], gates=gates)
        not_a_test = test_strict
        """,
    )
    command = [sys.executable, "-m", "pytest", "-q", "-p", "spanjudge.pytest_plugin", "-k", "not dear"]

    out = subprocess.run(command, capture_output=True, text=True).stdout

    assert "1 failed, 3 passed, 1 deselected, 1 xfailed" in out, out
    assert "test_bot.py::test_strict::bye" in out
    assert "input: 'say bye'" in out
    assert (project.path / "calls").read_text().splitlines() == ["say hi", "say bye"] * 2
