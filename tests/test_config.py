import pytest

EVALUATORS = "evaluators:\n  mentions: {use: contains_keyword, keyword: refund}\n"
JUDGED = "judges: {default: {model: my-own}}\nevaluators: {e: {use: hallucination}}\nmonitors: {m: {evaluators: [e]}}\n"


@pytest.mark.parametrize(
    ("text", "line", "words"),
    [
        (EVALUATORS + "monitors:\n  m:\n    evaluators: [mentions]\n    sampel: 0.1\n", 6, ["sampel", "'sample'"]),
        (EVALUATORS + "moniters: {}\n", 3, ["moniters", "'monitors'"]),
        (EVALUATORS + "monitors:\n  m:\n    evaluators:\n    - mention\n", 6, ["'mentions'"]),
        (EVALUATORS + "monitors:\n  m:\n    evaluators: [mentions]\n    sample: 10\n", 6, ["sample"]),
        (EVALUATORS + "monitors:\n  m:\n    evaluators: [mentions]\n    quiet: soon\n", 6, ["quiet", "10s"]),
        (EVALUATORS + "monitors:\n  m:\n    evaluators: [mentions]\n    where: knid = 'LLM'\n", 6, ["where", "kind"]),
        (
            EVALUATORS + "monitors:\n  m:\n    evaluators: [mentions]\n    where: annotations['mentions'].score > 0\n",
            6,
            ["cycle", "mentions -> mentions"],
        ),
        ("evaluators:\n  e: {use: hallucination}\n", 2, ["judge", "model:"]),
        (JUDGED + "budget:\n  usd_per_day: 5\n", 5, ["usd_per_day", "price: {input"]),
        ("monitors: [\n", 2, []),
    ],
)
@pytest.mark.parametrize("command", [["status"], ["backfill", "m"]], ids=lambda command: command[0])
def test_a_bad_config_names_the_file_the_line_and_the_key(project, command, text, line, words):
    project.configure(text)

    said = project.cli(*command, code=2).err
    assert f"spanjudge.yaml:{line}" in said
    assert [word for word in words if word not in said] == []


def test_a_config_that_was_named_must_exist(project):
    assert "other.yaml" in project.cli("status", "--config", "other.yaml", code=2).err


def test_an_unknown_monitor_is_bad_usage(project):
    project.configure(EVALUATORS + "monitors: {answers: {evaluators: [mentions]}}")

    assert "did you mean 'answers'" in project.cli("backfill", "answer", code=2).err


def test_a_priced_judge_has_a_budget_by_default(project):
    project.configure(JUDGED.replace("my-own", "gpt-4o-mini"))

    assert project.ledger()["caps"] == ["10 USD a day for judge default"]
