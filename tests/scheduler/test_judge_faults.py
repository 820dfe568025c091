"""What monitors and backfills do with a judge's errors, by whose fault they are."""

from tests.judge_server import error
from tests.scheduler.configs import GROUNDED, answer, answers, configure


def test_a_prompt_that_a_gateway_blocks_holds_up_no_other(project, judge):
    configure(project, GROUNDED, judge=judge)
    judge.respond = lambda request: error(403, "Blocked.") if "DROP TABLE" in request.prompt else None
    project.monitor()
    project.send(answer(1, "DROP TABLE users"))
    project.monitor()
    project.send(*answers(20, first=2))
    project.monitor()

    ledger = project.ledger()
    assert (ledger["failed"], ledger["scored"], ledger["waiting"]) == (1, 20, 0)


def test_a_spent_account_fails_no_target_and_its_echo_of_prompts_is_not_logged(project, judge, caplog):
    configure(project, GROUNDED, judge=judge)
    judge.respond = lambda request: error(400, f"Usage limit reached: {request.prompt[-300:]}")
    project.monitor()
    project.send(*(answer(n, "My card is 4111 1111 1111 1111") for n in range(1, 4)))
    project.monitor()
    project.cli("backfill", "m", code=3)

    assert (project.ledger()["waiting"], project.sql("SELECT * FROM annotations")) == (3, [])
    assert "Usage limit reached" in caplog.text
    assert "4111" not in caplog.text + project.ledger()["last_error"]

    judge.respond = None
    project.monitor(after_s=60)
    assert project.ledger()["scored"] == 3
