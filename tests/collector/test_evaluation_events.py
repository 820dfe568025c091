"""`gen_ai.evaluation.result` events that arrive become annotations."""

import pytest

from spanjudge.collector.checking import check
from spanjudge.store import Store
from tests.collector.receivers import TRANSPORTS, running
from tests.otlp import log_record, logs_request, request, span
from tests.scheduler.configs import answer, configure
from tests.scheduler.process import endpoint, extend_config, run_once

EVENT = "gen_ai.evaluation.result"
ON_SPAN = {"trace_id": 1, "span_id": 1}


def stated(name="helpful", *, score=None, label=None, explanation=None, **others):
    result = {"name": name, "score.value": score, "score.label": label, "explanation": explanation}
    return {f"gen_ai.evaluation.{key}": value for key, value in result.items() if value is not None} | others


def event(attributes, *, time_ns=1, **ids):
    return log_record(EVENT, attributes=attributes, time_ns=time_ns, **ids)


def stored_rows(store):
    return sum(file.rows for file in store.folder.tables["annotations"].files())


@pytest.mark.parametrize("transport", TRANSPORTS)
def test_each_event_is_stored_once_on_its_target_and_a_bad_one_is_rejected(project, transport):
    spans = request(span(**ON_SPAN, events=[(EVENT, stated("inline", label="pass")), (EVENT, {})]))
    logs = logs_request(
        event(stated(score=0.5, **{"spanjudge.annotator": "human"}), **ON_SPAN),
        event(stated("of_trace", score=1), trace_id=1),
        event(stated("of_session", label="good", **{"gen_ai.conversation.id": "s"})),
        event(stated("slow", score=0, **{"error.type": "timeout"}), **ON_SPAN),
        event(stated("nowhere", score=1)),
        event(stated("vague", score="high"), **ON_SPAN),
    )
    with running(project.store.folder.path) as server:
        for _ in range(2):
            assert server.export(transport, spans).outcome == "ok"
            rejection = server.export(transport, logs, logs=True).reply.partial_success
            project.store.writer.catch_up()

    assert (rejection.rejected_log_records, "names no span" in rejection.error_message) == (2, True)
    assert project.sql("SELECT name, scope, status, score, label, annotator FROM results ORDER BY name") == [
        ("helpful", "span", "ok", 0.5, None, "code"),
        ("inline", "span", "ok", None, "pass", "code"),
        ("of_session", "session", "ok", None, "good", "code"),
        ("of_trace", "trace", "ok", 1.0, None, "code"),
        ("slow", "span", "error", None, None, "code"),
    ]
    assert stored_rows(project.store) == 5


def test_a_resent_event_does_not_replace_a_newer_one_even_in_another_process(project):
    older, newer = event(stated(score=0), **ON_SPAN), event(stated(score=1), time_ns=2, **ON_SPAN)
    project.send_logs(older, older)
    project.send_logs(newer)
    (project.path / "again.pb").write_bytes(logs_request(older))

    assert project.cli("import", "again.pb", "--json").json["evaluations"] == 1
    assert (project.sql("SELECT score FROM results"), stored_rows(project.store)) == ([(1.0,)], 2)


def test_an_event_is_redacted_and_stays_erased(project):
    project.configure("redact: {rules: [email]}")
    result = event(stated(score=1, explanation="Ask ann@example.com", reviewer="ann@example.com"), **ON_SPAN)
    (project.path / "spans.pb").write_bytes(request(span(**ON_SPAN)))
    (project.path / "logs.pb").write_bytes(logs_request(result))
    project.cli("import", "spans.pb", "logs.pb")
    ((texts,),) = project.sql("SELECT explanation || metadata::TEXT FROM annotations")

    assert ("Ask" in texts, "reviewer" in texts, "ann@" in texts) == (True, True, False)
    project.store.workspace.lifecycle.erase([f"{1:032x}"], [], [])
    project.send_logs(result)
    assert project.sql("FROM annotations") == []


def test_a_forwarded_result_reaches_another_folder_and_goes_no_further(project, tmp_path_factory):
    other = Store(tmp_path_factory.mktemp("other"))
    with endpoint() as collector:
        configure(project, {"use": "matches_regex", "pattern": "."}, scope="trace", quiet=0)
        extend_config(project, forward={"endpoint": collector.url})
        run_once(project)
        project.send(answer(1))
        run_once(project)
        ((_, _, body),) = collector.accepted

        for store in (project.store, other):
            store.write(check(body, "logs", "protobuf").entries)
        project.send_logs(event(stated(score=1), **ON_SPAN))
        run_once(project)

        assert len(collector.accepted) == 1
    assert other.rows("SELECT name, scope, score FROM results") == [{"name": "e", "scope": "trace", "score": 1.0}]
    assert project.sql("SELECT name FROM annotations ORDER BY name") == [("e",), ("helpful",)]
