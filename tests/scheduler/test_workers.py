"""Users' own Python, which runs in processes that can be killed."""

import asyncio
import json
import shutil
import subprocess
import sys

import pytest

from spanjudge.config import load_config
from spanjudge.scheduler.backfill import Backfill
from tests.otlp import span
from tests.scheduler.configs import answer, configure

RESULTS = (
    "SELECT s.output, a.status, a.score, a.explanation FROM annotations a JOIN spans s USING (span_id) ORDER BY s.seq"
)


def run(project, code, *outputs, **options):
    project.write("checks.py", code)
    configure(project, {"python": "checks:check", **options})
    project.send(*(span(input="Why?", output=output) for output in outputs))
    project.cli("backfill", "m", "--json")
    return {output: tuple(result) for output, *result in project.sql(RESULTS)}


def test_whatever_one_record_does_to_the_worker_costs_only_that_record(project):
    code = """
        import os, signal, sys, time
        def check(output):
            print("noise")
            if output == "raises": raise ValueError("no good")
            if output == "sleeps": time.sleep(600)
            if output == "exits": sys.exit(3)
            if output == "dies": os._exit(9)
            if output == "deaf":
                signal.signal(signal.SIGALRM, signal.SIG_IGN)
                signal.signal(signal.SIGTERM, signal.SIG_IGN)
                time.sleep(600)
            return float("nan") if output == "nan" else 1.0
    """
    bad = ["raises", "sleeps", "exits", "dies", "deaf", "nan"]
    results = run(project, code, "a", *bad[:4], "b", *bad[4:], "c", timeout="300ms")

    assert [results[name][:2] for name in "abc"] == [("ok", 1)] * 3
    assert [results[name][:2] for name in bad] == [("error", None)] * len(bad)
    for name, cause in zip(bad, ["no good", "timed out", "exit(3)", "code 9", "timed out", "nan"], strict=True):
        assert cause in results[name][2].lower()


def test_an_async_evaluator_with_function_mappings_runs_in_several_workers(project):
    code = """
        import asyncio
        from spanjudge import NotApplicable, bind_evaluator, create_evaluator

        @create_evaluator
        async def length(text):
            await asyncio.sleep(0.01)
            if "skip" in text:
                raise NotApplicable("told to")
            return len(text)

        check = bind_evaluator(length, {"text": lambda record: record["input"] + record["output"]})
    """
    assert run(project, code, "a", "bb", "skip", workers=2) == {
        "a": ("ok", 5, None),
        "bb": ("ok", 6, None),
        "skip": ("skipped", None, "told to"),
    }


def test_editing_the_code_gives_a_new_version(project):
    run(project, "def check(output): return 1", "a")
    run(project, "def check(output): return 0")

    assert project.sql("SELECT count(DISTINCT version), list(score ORDER BY created_at) FROM annotations") == [
        (2, [1, 0])
    ]


def test_a_process_that_starts_after_an_edit_runs_the_files_as_they_were_loaded(project, judge):
    (project.path / "evals").mkdir()
    project.write("evals/checks.py", "def check(output):\n    from . import weights\n    return weights.OF_ANSWER")
    project.write("evals/weights.py", "OF_ANSWER = 0.25")
    project.write(
        "tone.yaml",
        """
        {name: tone, description: d, optimization_direction: maximize, choices: {kind: 1, rude: 0},
         messages: [{role: user, content: "Is {{output}} kind?"}]}
        """,
    )
    project.configure(f"""
        judges: {{default: {{model: test-judge, base_url: "{judge.url}"}}}}
        evaluators: {{own: {{python: "evals.checks:check"}}, tone: {{metric: tone.yaml}}}}
        monitors: {{m: {{evaluators: [own, tone]}}}}
    """)
    project.send(answer(1))
    evaluators = load_config(None).evaluators_of("m")
    shutil.rmtree(project.path / "evals")
    project.write("tone.yaml", "messages: [")
    asyncio.run(Backfill(project.store, evaluators).run())

    assert project.sql("SELECT name, score FROM annotations ORDER BY name") == [("own", 0.25), ("tone", 1)]


@pytest.mark.parametrize(
    ("code", "message"), [("import os; os._exit(1)", "ended the process"), ("1 / 0", "checks.py:1")]
)
def test_a_module_that_cannot_be_imported_is_a_config_error(project, code, message):
    project.write("checks.py", code)
    configure(project, {"python": "checks:check"})

    said = project.cli("backfill", "m", code=2).err
    assert "spanjudge.yaml:3" in said
    assert message in said


@pytest.mark.parametrize("scope", ["span", "session"])
def test_an_evaluator_of_the_whole_record_is_resumed_by_another_process(project, monkeypatch, scope):
    project.write("checks.py", "def check(**record): return 1")
    configure(project, {"python": "checks:check"}, scope=scope)
    project.send(span(output="a", session_id="s"))

    def already_done(hash_seed):
        monkeypatch.setenv("PYTHONHASHSEED", hash_seed)
        out, _ = project.spawn("backfill", "m", "--json").communicate()
        return json.loads(out)[0]["already_done"]

    assert [already_done("1"), already_done("2")] == [0, 1]


@pytest.mark.parametrize("own", [None, "narenas:3"])
def test_an_evaluator_sees_the_users_setting_for_polars_allocator_and_not_ours(project, monkeypatch, own):
    monkeypatch.setenv("_RJEM_MALLOC_CONF", own) if own else monkeypatch.delenv("_RJEM_MALLOC_CONF", raising=False)
    project.write("checks.py", "import os\ndef check(output): return os.environ.get('_RJEM_MALLOC_CONF', 'unset')")
    configure(project, {"python": "checks:check"})
    project.send(span(output="a"))

    project.spawn("backfill", "m").communicate()

    assert project.sql("SELECT label FROM annotations") == [(own or "unset",)]


def test_a_script_that_starts_workers_needs_no_main_guard(project):
    project.write("checks.py", "def check(output): return 1")
    configure(project, {"python": "checks:check"})
    project.send(span(output="a"))
    project.write(
        "script.py",
        """
        from spanjudge.cli.app import main
        with open("starts", "a") as starts:
            starts.write("once")
        main(["backfill", "m"])
        """,
    )

    subprocess.run([sys.executable, "script.py"], check=True, capture_output=True)

    assert (project.path / "starts").read_text() == "once"
    assert project.sql("SELECT score FROM annotations") == [(1,)]


def test_metadata_of_a_class_that_only_the_worker_knows_is_stored(project):
    code = """
        from dataclasses import dataclass

        @dataclass
        class Found:
            words: int

        def check(output):
            return {"score": 1, "found": Found(2), "odd": {(1, 2): lambda: 0} if output == "odd" else None}
    """
    assert {result[0] for result in run(project, code, "plain", "odd").values()} == {"ok"}
    assert ("2",) in project.sql("SELECT metadata->'found'->>'words' FROM annotations")


def test_an_input_that_is_too_deep_to_send_costs_only_its_record(project):
    deep, code = f'{{"answer": {"[" * 600}{"]" * 600}}}', "def check(answer): return 1"
    results = run(project, code, '{"answer": 1}', deep, '{"answer": 2}', input_mapping={"answer": "output.answer"})
    assert [status for status, *_ in results.values()] == ["ok", "error", "ok"]


@pytest.mark.slow
def test_a_mapping_whose_pattern_hangs_is_timed_out(project):
    mapping, slow = {"text": "$.output.`sub(/^([a-z]+ *)+$/, x)`"}, "a" * 60 + "!"
    results = run(project, "def check(text): return 1", "fine", slow, input_mapping=mapping, timeout="300ms")
    assert (results["fine"][0], results[slow][0]) == ("ok", "error")


def test_a_subclass_keeps_the_version_that_its_stored_results_have(project):
    code = """
        from spanjudge import Evaluator
        class Long(Evaluator):
            def __init__(self, least):
                self.least = least
                super().__init__(self.check, name="long")
            def check(self, output):
                return len(output) > self.least
        e = Long(3)
    """
    project.write("mine.py", code)
    configure(project, {"python": "mine:e"})
    (evaluator,) = load_config(project.path / "spanjudge.yaml").evaluators_of("m")
    assert evaluator.version == "1c70f42c1409"


def test_evaluators_that_a_module_makes_on_demand_do_not_share_their_sources(project):
    (project.path / "lazy").mkdir()
    project.write("lazy/__init__.py", "def __getattr__(name): return __import__(f'lazy.of_{name}', fromlist='f').f")
    for name in "ab":
        project.write(f"lazy/of_{name}.py", "def f(output): return 1")
    evaluators = {name: {"python": f"lazy:{name}"} for name in "ab"}
    project.configure(json.dumps({"evaluators": evaluators, "monitors": {"m": {"evaluators": ["a", "b"]}}}))
    _, second = load_config(project.path / "spanjudge.yaml").evaluators_of("m")
    assert ("of_a" in str(second.info.sources), "of_b" in str(second.info.sources)) == (False, True)
