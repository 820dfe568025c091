import re
from pathlib import Path

import pytest

from spanjudge.analysis.init.first_config import MAX_PROJECTS
from spanjudge.analysis.init.survey import survey
from spanjudge.config import load_config
from tests.otlp import span

CAPTURES = Path(__file__).parents[1] / "fixtures/captures"


@pytest.fixture(autouse=True)
def _no_keys(monkeypatch):
    for name in ("ANTHROPIC_API_KEY", "GEMINI_API_KEY"):
        monkeypatch.delenv(name, raising=False)


def load(project, *names):
    project.cli("import", *(path for name in names for path in (CAPTURES / name).glob("*-[0-9].*")))


def test_it_reports_each_projects_shares(project):
    project.send(
        span(input="Hi", output="Hello", session_id="s", trace_id=1),
        span(kind="RETRIEVER", documents=["A page"], trace_id=1, parent_id=1),
        span(kind="TOOL", trace_id=1, parent_id=1),
        span(input="Anyone there?"),
        project="shop",
    )
    project.send(span("GET /", kind=None), project="gateway")

    ran = project.cli("init", "--json")

    shop, gateway = ran.json["projects"]
    assert (shop["project"], shop["traces"], shop["spans"], shop["conventions"]) == ("shop", 2, 4, ["openinference"])
    assert [shop["shares"][name] for name in ("input", "output", "documents", "session")] == [1, 0.5, 0.5, 0.5]
    assert gateway["conventions"] == []
    assert "input 100%, output 50%, documents 50%, session 50%, tool calls 50%" in ran.err
    assert {monitor.where for monitor in load_config(None).monitors.values()} == {"project = 'shop'"}


def test_with_no_key_it_scores_at_once_and_the_judges_work_when_uncommented(project, judge, monkeypatch):
    load(project, "openinference-langchain-rag", "openinference-openai-tools")

    monitors = project.cli("init", "--json").json["monitors"]

    assert load_config(None).judges == {}
    assert monitors == ["agent_steps", "answers", "tool_calls"]
    assert "apologises" not in load_config(None).evaluators
    assert all(evaluator["scored"] for name in monitors for evaluator in project.cli("backfill", name, "--json").json)

    _, body = (project.path / "spanjudge.yaml").read_text().split("\n\n", 1)
    project.configure(re.sub(r"(?m)^# ", "", body))
    monkeypatch.setenv("OPENAI_BASE_URL", judge.url)
    monkeypatch.setenv("OPENAI_API_KEY", "test")
    judged = load_config(None).monitors.keys() - set(monitors)
    assert len(judged) == 5
    assert load_config(None).monitors["judged_tasks"].evaluators == ["goal_reached", "instructions_followed"]
    assert all(
        evaluator["scored"]
        for name in judged
        for evaluator in project.cli("backfill", name, "--sample", 1, "--json").json
    )


@pytest.mark.parametrize("provider", ["openai", "anthropic", "gemini"])
def test_with_a_key_judges_have_a_small_sample_and_a_budget(project, monkeypatch, provider):
    monkeypatch.setenv(f"{provider.upper()}_API_KEY", "secret")
    project.send(span(input="Hi", output="Hello"))

    out = project.cli("init").out

    config = load_config(None)
    assert config.judges["default"].provider == provider
    assert (config.monitors["judged_answers"].sample, config.budget.usd_per_day) == (0.05, 1)
    assert "secret" not in out + (project.path / "spanjudge.yaml").read_text()


def test_it_names_the_paid_monitors_that_a_running_server_will_start(project, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "secret")
    project.send(span(input="Hi", output="Hello"))
    assert "server is running" not in project.cli("init").err

    with project.store.folder.lock("server"):
        ran = project.cli("init", "--force")

    assert re.search("server is running.*paid monitors judged_answers", ran.err)


def test_it_says_how_to_turn_content_on_only_where_it_is_off(project):
    load(project, "otel-openai-v2-logs-chat", "pydantic-ai-chat")
    project.send(span(input="Hi", output="Hello", trace_id=1, span_id=1), span(trace_id=1, parent_id=1))
    assert "content capture" not in project.cli("init").out

    load(project, "otel-openai-v2-no-content")
    out = project.cli("init", "--force").out

    assert "content capture is off in this library: opentelemetry.instrumentation.openai_v2 (3 calls" in out
    assert "OTEL_INSTRUMENTATION_GENAI_CAPTURE_MESSAGE_CONTENT=SPAN_ONLY" in out


def test_project_names_stay_text(project):
    names = ["it's' OR '1'='1", 'a: "b" #c\nmonitors: {}', "back\\", "🙂\u2028\x85", "a b", "a-b", "123", "nul\0.'"]
    for name in names:
        project.send(span(input="Hi", output="Hello"), project=name)

    project.cli("init")

    monitors = load_config(None).monitors.values()
    matched = [list(project.store.traces(monitor.where)["project"]) for monitor in monitors]
    assert sorted(matched) == sorted([name] for name in names)


def test_many_projects_make_a_short_config(project):
    for number in range(MAX_PROJECTS + 1):
        project.send(span(output="Hello"), project=f"app-{number}")

    assert f"at most {MAX_PROJECTS} projects" in project.cli("init").out
    assert len(load_config(None).monitors) == MAX_PROJECTS


def test_an_empty_store_gets_directions_and_a_starter_that_works_later(project):
    assert "OTEL_EXPORTER_OTLP_ENDPOINT=" in project.cli("init").out

    project.send(span(input="Hi", output="Sorry, no."))
    project.cli("backfill", "answers")

    assert project.sql("SELECT name, score FROM annotations") == [("apologises", 1)]


def test_it_replaces_a_config_only_when_forced(project):
    project.configure("# mine")

    assert "--force" in project.cli("init", code=2).err
    project.cli("init", "--config", "other.yaml")
    assert (project.path / "spanjudge.yaml").read_text() == "# mine"

    project.cli("init", "--force")
    assert load_config(None).monitors


def test_only_the_newest_spans_are_surveyed(project):
    project.send(span(), span(), project="old")
    project.send(span(), span(), span(), project="new")

    assert [(found.project, found.spans) for found in survey(project.store.reader, max_spans=3)] == [("new", 3)]


def test_it_makes_the_configs_folder(project):
    project.cli("init", "--config", "deploy/spanjudge.yaml")

    assert load_config(Path("deploy/spanjudge.yaml")).monitors


def test_the_traces_of_experiments_get_no_monitor(project):
    project.send(span(output="Hello"), project="app")
    project.send(span(), project="spanjudge-experiments")

    assert [found["project"] for found in project.cli("init", "--json").json["projects"]] == ["app"]
    assert "spanjudge-experiments" not in Path("spanjudge.yaml").read_text()
