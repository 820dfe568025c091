"""The `attributes` and `prices` sections of the config."""

import pytest

from tests.otlp import request, span

CONFIG = """
    attributes:
      input: app.question
      output: [app.answer, app.draft]
      model: app.model
      prompt_tokens: app.tokens
      documents: app.sources
      user_id: app.customer
    prices:
      "acme-*": {input: 100}
      ollama/ACME-large: {input: 2, output: 8, cache_read: 1}
    redact: {rules: [email]}
"""


@pytest.fixture
def adopted(project):
    """The folder has seen the config, which is then gone."""
    project.configure(CONFIG)
    (project.path / "first.pb").write_bytes(request(span("first")))
    project.cli("import", "first.pb")
    (project.path / "spanjudge.yaml").unlink()
    return project


def test_any_writer_fills_the_columns_from_the_users_attributes_before_the_conventions(adopted):
    own = {"app.question": '{"query": "Why?"}', "app.draft": "", "app.sources": ["a"], "app.customer": "a@example.com"}
    adopted.send(
        span("own", kind=None, attributes=own),
        span("both", input="Prompt", output="Reply", attributes={"app.answer": "So.", "app.customer": "b@example.com"}),
    )

    assert adopted.sql(
        "SELECT input, output, documents->>'$[0].content' FROM spans WHERE name <> 'first' ORDER BY name"
    ) == [
        ("Prompt", "So.", None),
        ('{"query": "Why?"}', "", "a"),
    ]
    users = [user for (user,) in adopted.sql("SELECT DISTINCT user_id FROM spans WHERE user_id IS NOT NULL")]
    assert (len(users), "@" in "".join(users)) == (2, False)


def test_the_users_price_wins_and_an_exact_name_wins_over_a_pattern(adopted):
    usage = {"llm.token_count.prompt": 1000, "llm.token_count.completion": 100, "llm.cost.total": 0.0}
    cached = {"llm.token_count.prompt_details.cache_read": 400}
    adopted.send(
        span("a", attributes=usage | cached | {"llm.model_name": "acme-large", "llm.provider": "ollama"}),
        span("b", kind=None, attributes={"app.model": "acme-small", "app.tokens": 1000}),
        span("c", attributes=usage | {"llm.model_name": "other", "llm.cost.total": 0.5}),
    )

    costs = [cost for (cost,) in adopted.sql("SELECT cost_usd FROM spans WHERE name <> 'first' ORDER BY name")]
    assert costs == pytest.approx([(600 * 2 + 400 + 100 * 8) / 1e6, 0.1, 0.5])


def test_a_silent_config_keeps_them_and_an_empty_section_ends_them(adopted):
    for name, config in (("kept", "prices: {}"), ("ended", "attributes: {}")):
        adopted.configure(config)
        (adopted.path / "next.pb").write_bytes(request(span(name, kind=None, attributes={"app.question": "Why?"})))
        adopted.cli("import", "next.pb")

    assert adopted.sql("SELECT name FROM spans WHERE input = 'Why?'") == [("kept",)]


@pytest.mark.parametrize(
    ("config", "named"), [("attributes: {inputs: q}", "'input'"), ("prices: {m: {input: -1}}", "prices.m.input")]
)
def test_a_mistake_is_named(project, config, named):
    project.configure(config)
    (project.path / "spans.pb").write_bytes(request(span()))

    assert named in project.cli("import", "spans.pb", code=2).err


def test_a_server_follows_them_and_a_command_cannot_change_them_under_it(project):
    project.configure(CONFIG)
    server = project.serve()
    server.export(request(span(kind=None, attributes={"app.question": "Why?"})))
    project.write("other.yaml", "attributes: {input: other}")
    (project.path / "spans.pb").write_bytes(request(span()))

    assert "other attributes or prices" in project.cli("import", "spans.pb", "--config", "other.yaml", code=2).err
    assert project.cli("sql", "SELECT input FROM spans", "--json").json == [{"input": "Why?"}]
    assert server.request("POST", "/v1/metrics", b"", {"Content-Type": "application/x-protobuf"})[0] == 200
