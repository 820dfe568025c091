import runpy
import subprocess
import sys

from spanjudge import MetricEvaluator

METRIC = r"""
name: brand_voice
description: 'Says "hi" \ and */ too'
optimization_direction: maximize
messages:
  - role: user
    content: 'Is {{output}} on brand? {{#style-guide}}See {{style-guide}}.{{/style-guide}}'
choices: {on-brand: 1, "it's off": 0}
"""


def compile_in(folder, *arguments):
    command = [sys.executable, "-c", "from spanjudge.cli.app import main; main()", "compile", *arguments]
    return subprocess.run(command, cwd=folder, capture_output=True, text=True)


def test_a_metric_file_becomes_a_working_class_and_typescript_types(tmp_path, server):
    (tmp_path / "voice.yaml").write_text(METRIC)

    assert compile_in(tmp_path, ".", "--out", "out").returncode == 0

    generated = runpy.run_path(str(tmp_path / "out" / "metrics.py"))
    evaluator = generated["BrandVoiceEvaluator"](llm=server.judge())
    assert evaluator.evaluate({"output": "WRONG"}).label == "it's off"
    assert evaluator.version == MetricEvaluator(server.judge(), metric=tmp_path / "voice.yaml").version
    assert generated["BrandVoiceEvaluationRecord"].__required_keys__ == {"output"}
    typescript = (tmp_path / "out" / "metrics.ts").read_text()
    assert 'export type BrandVoiceLabel = "on-brand" | "it\'s off";' in typescript
    assert '"style-guide"?: JsonValue;' in typescript
    assert "export function createBrandVoiceEvaluator" in typescript


def test_the_mistakes_of_every_file_are_listed_and_nothing_is_written(tmp_path):
    for name, content in {"a": METRIC, "b": METRIC, "c": METRIC.replace("maximize", "up")}.items():
        (tmp_path / f"{name}.yaml").write_text(content)

    run = compile_in(tmp_path, ".")

    assert run.returncode == 2
    assert "b.yaml:2: name: a.yaml has this name too" in run.stderr
    assert "c.yaml:4: optimization_direction: should be 'maximize'" in run.stderr
    assert not (tmp_path / "generated").exists()


def test_a_users_own_file_is_not_overwritten(tmp_path):
    (tmp_path / "metrics.py").write_text("mine = 1")

    assert compile_in(tmp_path, "--out", ".").returncode == 2
    assert (tmp_path / "metrics.py").read_text() == "mine = 1"


def test_it_takes_the_options_that_every_command_takes(tmp_path):
    assert compile_in(tmp_path, "--check", "--data", "data", "--config", "spanjudge.yaml").returncode == 0
