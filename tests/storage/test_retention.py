from spanjudge.collector.checking import check
from spanjudge.privacy.spec import RedactSpec, RetentionSpec, keep_policy
from spanjudge.storage.inbox import Entry
from tests.judge_server import verdict
from tests.otlp import log_record, request, span
from tests.scheduler.configs import GROUNDED, answer, configure
from tests.search import files_with
from tests.server import eventually

DAY_S = 86_400


def expire(project, *, after_days, redact=None, **ages):
    project.skew_s += after_days * DAY_S
    keep_policy(project.store.folder, RetentionSpec(**ages), RedactSpec(**redact or {}))
    project.store.writer.write_if_free(through=0, expire=True)


def test_spans_expire_by_arrival_with_their_logs_and_replies_and_results_stay(project, judge):
    judge.respond = lambda request: verdict("factual", "old verdict" if "old text" in request.prompt else "new verdict")
    configure(project, GROUNDED, judge=judge)
    project.monitor()
    project.send(answer(1, "old text"))
    project.send_logs(log_record(body={"content": "old text"}, trace_id=1, span_id=1))
    project.store.write([Entry("spans", "protobuf", b"\xff old text", 1)])
    project.monitor()
    project.skew_s += 5 * DAY_S
    project.send(answer(2, "new text", start_ns=10**18))
    project.monitor()
    expire(project, after_days=3, spans="7d")

    folder = project.store.folder.path
    assert project.sql("SELECT output FROM spans") == [("new text",)]
    assert files_with(folder, "old text") == set()
    assert files_with(folder, "old verdict") == {"annotations"}
    assert files_with(folder, "new verdict") >= {"annotations", "replies.db"}
    assert project.sql("SELECT count(*) FROM annotations") == [(2,)]
    project.send(answer(1, "old text"), answer(2, "new text", span_id=2))
    project.monitor()
    assert judge.calls == 3  # only the old reply was no longer cached


def test_results_expire_on_their_own_and_the_ledger_does_not_wait_for_them(project):
    configure(project)
    project.monitor()
    for days in (0, 5):
        project.skew_s += days * DAY_S
        project.send(span(output="x"))
        project.monitor()
    expire(project, after_days=3, annotations="7d")

    assert project.sql("SELECT count(*) FROM spans UNION ALL SELECT count(*) FROM annotations") == [(2,), (1,)]
    assert [project.ledger()[key] for key in ("scored", "waiting", "not_seen")] == [1, 0, 1]


def test_a_file_of_old_and_young_rows_is_rewritten_only_when_well_overdue(project):
    table = project.store.folder.tables["spans"]
    project.store.folder.inbox.put([check(request(span(name="old")), "spans", "protobuf").entry])
    project.skew_s += DAY_S
    project.send(span(name="young"))
    (file,) = table.files()

    expire(project, after_days=6.01, spans="7d")
    assert table.files() == [file]
    expire(project, after_days=0.1, spans="7d")
    assert project.sql("SELECT name FROM spans") == [("young",)]
    assert not file.path.exists()


def test_a_damaged_file_expires_like_any_other(project):
    project.send(span(name="damaged"))
    project.store.folder.tables["spans"].files()[0].path.write_bytes(b"damaged")
    expire(project, after_days=8, spans="7d")

    assert project.sql("FROM spans") == []


def test_only_a_config_that_has_retention_deletes(project):
    project.send(span(name="old"))
    expire(project, after_days=0, spans="7d")
    project.skew_s += 30 * DAY_S
    project.send(span(name="with no config"))
    expire(project, after_days=30)

    assert project.sql("SELECT count(*) FROM spans") == [(2,)]


def test_a_server_applies_retention_and_an_edit_that_would_delete_says_how_much_and_waits(project):
    for project.skew_s, name in [(-2 * DAY_S, "old"), (-3_600, "recent")]:
        project.send(span(name=name))
    project.configure("retention: {spans: 1d}")
    (server := project.serve()).export(request(span(name="new")))
    eventually(lambda: project.sql("SELECT name FROM spans ORDER BY seq") == [("recent",), ("new",)])

    project.configure("retention: {spans: 6min}")
    eventually(lambda: "reloaded" in server.log)
    assert "deletes 1 spans in 10 minutes" in server.log
    server.stop()
    project.skew_s = 0
    expire(project, after_days=0, spans="6min")
    assert project.sql("SELECT count(*) FROM spans") == [(2,)]
    expire(project, after_days=1, spans="6min")
    assert project.sql("FROM spans") == []
