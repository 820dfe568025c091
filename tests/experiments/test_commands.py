import json
import sys
import threading
from xml.etree import ElementTree

import pytest

from spanjudge import Example, add_traces, evaluate_experiment, exact_match, get_dataset, get_experiment, run_experiment
from spanjudge.experiments.datasets.versions import ExampleRow
from tests import otlp
from tests.judge_server import error, verdict

POLICY = "Refunds take 30 days."


@pytest.fixture(autouse=True)
def _forget_users_modules(monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    yield
    sys.modules.pop("bot", None)


def conversation(trace_id, question, answer):
    return (
        otlp.span("agent", kind="AGENT", trace_id=trace_id, span_id=1, input=question, output=answer),
        otlp.span("search", kind="RETRIEVER", trace_id=trace_id, parent_id=1, documents=[POLICY]),
    )


def test_flagged_traces_become_a_gate_that_a_worse_task_fails_and_a_better_one_passes(project, judge):
    judge.respond = lambda request: verdict("hallucinated" if "90 days" in request.prompt else "factual")
    project.configure(f"""
        judges: {{default: {{model: test, base_url: "{judge.url}"}}}}
        evaluators: {{grounded: {{use: hallucination}}}}
        monitors: {{answers: {{scope: trace, evaluators: [grounded]}}}}
        suites:
          worse: {{dataset: failures, target: "bot:worse", evaluators: [grounded]}}
          better: {{dataset: failures, target: "bot:better", evaluators: [grounded]}}
    """)
    project.write("bot.py", "worse = lambda question: 'In 90 days.'\nbetter = lambda question: 'In 30 days.'")
    answers = {1: "90 days.", 2: "30 days.", 3: "About 90 days."}
    spans = [span for id, answer in answers.items() for span in conversation(id, f"Refund {id}?", answer)]
    (project.path / "traces.pb").write_bytes(otlp.request(*spans))
    flagged = ("dataset", "add", "failures", "--where", "annotations['grounded'].label = 'hallucinated'")

    project.cli("import", "traces.pb")
    project.cli("backfill", "answers")
    assert "failures v1: 2 added" in project.cli(*flagged).out
    assert "failures v1: 0 added" in project.cli(*flagged).out
    examples = project.cli("dataset", "show", "failures", "--json").json
    assert [(each["trace_id"], each["input"], each["expected"]) for each in examples] == [
        (f"{id:032x}", f"Refund {id}?", None) for id in (1, 3)
    ]

    project.cli("test", "worse", "--junit", "junit.xml", code=1)
    assert ElementTree.parse("junit.xml").getroot().get("failures") == "2"
    assert POLICY in judge.requests[-1].prompt
    project.cli("test", "better")
    (change,) = project.cli("experiment", "compare", "worse", "better", "--json").json
    assert (change["difference"], [flip["improved"] for flip in change["flipped"]]) == (-1, [True, True])
    assert [each["verdict"] for each in project.cli("experiment", "list", "--json").json] == ["passed", "failed"]

    judge.respond = error(401)
    project.cli("test", "better")  # from the cache
    for file in project.path.glob(".spanjudge/replies.db*"):
        file.unlink()
    assert "inconclusive" in project.cli("test", "better", code=3).out


def test_suites_come_from_python_files_too_and_can_be_held_to_a_baseline(project):
    project.write("cases.csv", "Input;Expected\nhi;HI\nho;no\n")
    project.write(
        "bot.py",
        """
        import os
        from spanjudge import Suite, exact_match

        def shout(text):
            print("noise")
            return text if os.path.exists("broken") else text.upper()

        gates = {"min_pass_rate": 0}
        suite = Suite(name="shout", cases="cases.csv", target=shout, metrics=[exact_match()], gates=gates)
        """,
    )
    (first,) = project.cli("test", "bot.py", "--json").json
    project.write("broken", "")

    assert (first["passed"], first["failed"]) == (1, 1)
    assert "0.5 in" in project.cli("test", "bot.py", "--baseline", first["experiment_id"], code=1).out
    assert [run["output"] for run in project.cli("experiment", "show", "shout", "--json").json] == ["hi", "ho"]


@pytest.mark.parametrize(
    ("suite", "code", "message"),
    [
        ("{cases: [], target: 'bot:echo', evaluators: [same]}", 3, "there are no cases"),
        ("{cases: [{input: a, expected: a}], target: 'bot:echo', evaluators: [same]}", 0, "passed"),
        (
            "{cases: gone.csv, target: 'bot:echo', evaluators: [same]}",
            2,
            "spanjudge.yaml:2: suites.one: there is no file",
        ),
        ("{cases: [], target: 'bot:ehco', evaluators: [same]}", 2, "did you mean 'echo'"),
        ("{cases: [], target: 'bot:echo', evaluators: [sam]}", 2, "did you mean 'same'"),
        ("{target: 'bot:echo', evaluators: [same]}", 2, "give either `dataset`"),
    ],
)
def test_exit_codes(suite, code, message, project):
    project.write("bot.py", "def echo(text): return text")
    project.configure(f"evaluators: {{same: {{use: exact_match}}}}\nsuites: {{one: {suite}}}")
    ran = project.cli("test", code=code)
    assert message in ran.out + ran.err


def test_no_suite_at_all_is_inconclusive(project):
    assert "no suite ran" in project.cli("test", code=3).err


def test_shown_examples_can_be_edited_and_added_again(project):
    project.send(*conversation(1, "Refund?", "90 days."), otlp.span(kind="TOOL"))
    assert "1 matching traces have no input" in project.cli("dataset", "add", "faq", "--where", "true").err
    (example,) = project.cli("dataset", "show", "faq", "--json").json
    project.write("edited.json", json.dumps([example | {"expected": "30 days"}]))
    project.cli("dataset", "add", "faq", "edited.json")
    add_traces("faq", "true")

    assert [(each["version"], each["examples"]) for each in project.cli("dataset", "list", "faq", "--json").json] == [
        (2, 1),
        (1, 1),
    ]
    assert (get_dataset("faq")[0].expected, get_dataset("faq")[0].trace_id) == ("30 days", f"{1:032x}")


def test_erasing_a_trace_takes_all_that_was_made_from_it_for_good(project):
    secret, kept = f"{1:032x}", f"{2:032x}"
    project.send(*conversation(1, "MARKER?", "MARKER."), *conversation(2, "Refund?", "Yes."))
    project.store.workspace.datasets.add_trace_ids("faq", [secret, kept])
    dataset = get_dataset("faq")
    failed = run_experiment(dataset, lambda: 1 / 0)
    resumed = run_experiment(dataset, lambda input: input, [lambda output: (1, output)], resume=failed.id)
    listed = run_experiment(list(dataset), lambda input: input)
    task_traces = {each.runs[f"{secret}#1"].trace_id for each in (failed, resumed, listed)}

    assert len(task_traces) == 3
    assert {id for (id,) in project.sql("SELECT trace_id FROM spans WHERE input = 'MARKER?'")} == {secret, *task_traces}
    project.cli("delete", "--where", f"trace_id = '{secret}'", "--yes")
    evaluate_experiment(resumed, [exact_match("x")])
    run_experiment(dataset, lambda input: input)
    run_experiment(list(dataset), lambda input: input)

    assert [example.id for example in get_dataset("faq")] == [kept]
    assert list(get_experiment(resumed.id).runs) == [f"{kept}#1"]
    assert not any(b"MARKER" in file.read_bytes() for file in project.store.folder.path.glob("experiments.db*"))
    assert project.sql("FROM spans WHERE input = 'MARKER?'") == []


def test_a_trace_that_was_erased_after_it_was_loaded_stays_out_of_the_dataset(project):
    project.send(*conversation(1, "MARKER?", "MARKER."))
    loaded = [Example(id="one", input="MARKER?", trace_id=f"{1:032x}")]
    project.cli("delete", "--where", "true", "--yes")

    assert project.store.workspace.datasets.extend("faq", [*map(ExampleRow.of, loaded)], replace=False).added == 0


@pytest.mark.parametrize(
    "evaluator",
    [
        "python: 'bot:sleeps'",
        "python: 'bot:waits'",
        "use: matches_regex, pattern: '^(a+)+$'",
        "use: coherence",
    ],
)
def test_an_evaluators_timeout_holds_in_a_suite(evaluator, project, judge):
    released = threading.Event()
    judge.respond = lambda request: ("a!" in request.prompt and released.wait(20), verdict("coherent"))[1]
    project.write(
        "bot.py",
        """
        import asyncio, time

        def echo(text): return text
        def sleeps(output): return time.sleep(20 * output.count("!")) or True
        async def waits(output): return await asyncio.sleep(20 * output.count("!"), True)
        """,
    )
    project.configure(f"""
        judges: {{default: {{model: test, base_url: "{judge.url}"}}}}
        evaluators: {{slow: {{{evaluator}, timeout: {4 if "coherence" in evaluator else 1}s}}}}
        suites: {{one: {{cases: [{{input: a}}, {{input: {"a" * 31}!}}], target: "bot:echo", evaluators: [slow]}}}}
    """)
    try:
        (summary,) = project.cli("test", "--json", code=3).json
    finally:
        released.set()

    assert (summary["passed"], summary["invalid"]) == (1, 1)
    assert "timed out" in project.cli("experiment", "show", "one").out


def test_a_suite_in_a_new_folder_stores_its_traces_under_the_configs_redaction(project):
    project.configure("""
        redact: {rules: [email]}
        evaluators: {fine: {use: no_loops}}
        suites: {s: {target: "bot:answer", cases: [{input: "I am eve@example.com"}], evaluators: [fine]}}
    """)
    traced = "from opentelemetry import trace\nfrom opentelemetry.sdk.trace import TracerProvider\n"
    project.write("bot.py", f"{traced}trace.set_tracer_provider(TracerProvider())\nanswer = str.lower")

    with project.spawn("test") as process:  # since it sets the global provider
        assert process.wait() == 0

    assert project.sql("SELECT input FROM spans") == [("I am [REDACTED:email]",)]
