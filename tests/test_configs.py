from pathlib import Path

import pytest

from spanjudge.config import load_config

ROOT = Path(__file__).parents[1]
CAPTURES = sorted((ROOT / "tests/fixtures/captures").glob("openinference-langchain-*/traces-*.pb"))


@pytest.mark.parametrize("path", sorted((ROOT / "configs").glob("*.yaml")), ids=lambda path: path.stem)
def test_every_evaluator_of_an_example_scores_real_traces(project, judge, monkeypatch, path):
    monkeypatch.setenv("OPENAI_BASE_URL", judge.url)
    monkeypatch.setenv("OPENAI_API_KEY", "test")
    project.cli("import", *CAPTURES)
    config = load_config(path)

    evaluators = [
        evaluator
        for monitor in config.monitors
        for evaluator in project.cli("backfill", monitor, "--sample", 1, "--config", path, "--json").json
    ]

    assert {evaluator["name"] for evaluator in evaluators if evaluator["scored"]} == set(config.evaluators)
    errors = project.sql("SELECT DISTINCT explanation FROM results WHERE status = 'error'")
    assert all("the traced application ended in an error" in reason for (reason,) in errors)
    assert bool(judge.calls) == bool(config.judges)
