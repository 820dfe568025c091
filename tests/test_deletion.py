"""`spanjudge delete`: what matches is gone from every file, and all else is as it was."""

import json
import os
import pty
import random
import subprocess
import sys
import threading
import uuid
from pathlib import Path

import pytest

from spanjudge import Example, Store, add_traces, create_dataset, get_dataset, get_experiment, run_experiment
from spanjudge.collector.checking import check
from spanjudge.collector.dead_letters import MAX_DEATHS
from spanjudge.privacy.orders import ErasureOrder, request_erasure
from spanjudge.scheduler.state import State
from spanjudge.storage.annotations import Annotation
from spanjudge.storage.inbox import Entry
from spanjudge.storage.layout import dead_letters
from tests.judge_server import verdict
from tests.otlp import as_json, log_record, request, span
from tests.scheduler.configs import GROUNDED, answer, configure
from tests.search import files_with, unclaimed
from tests.server import eventually
from tests.storage.test_retention import expire

MARKER = "zq-private-7431"
MATCHING = f"output LIKE '%{MARKER}%'"
ERASED_ID, KEPT_ID = "ab" * 16, "cd" * 16


def delete(project, where=MATCHING):
    return project.cli("delete", "--where", where, "--yes", "--json").json


def traces_left(project):
    return files_with(project.path / ".spanjudge", MARKER, ERASED_ID)


def quoting(request):
    return verdict("factual", f"It says {MARKER}." if MARKER in request.prompt else "It is fine.")


def note(**target):
    return Annotation(name="note", annotator="human", **target)


def test_a_trace_is_erased_from_every_part_of_the_folder_and_nothing_else_is(project, judge):
    judge.respond = quoting
    configure(project, GROUNDED, judge=judge, where="kind = 'AGENT'")
    project.monitor()
    child = span(kind="TOOL", trace_id=ERASED_ID, span_id=2, parent_id=1, input="does not match itself")
    project.send(answer(ERASED_ID, MARKER, session_id=MARKER, input="Hi?"), child, answer(KEPT_ID, span_id=3))
    project.send_logs(
        *(
            log_record(body={"content": text}, trace_id=id, span_id=1)
            for id, text in [(ERASED_ID, MARKER), (KEPT_ID, "kept")]
        )
    )
    project.monitor()
    project.store.annotate(
        [
            note(scope="span", span_id=f"{2:016x}", explanation=MARKER),
            note(scope="session", session_id=MARKER, explanation=MARKER),
            note(scope="span", span_id=f"{3:016x}", explanation="kept"),
        ]
    )
    add_traces("cases", None, store=project.store)
    dataset = get_dataset("cases", store=project.store)
    run_experiment(dataset, lambda metadata: metadata["original_output"], experiment_name="echo")
    with project.store.folder.reading():  # keeps the files that compaction replaces
        for _ in range(24):
            project.send(span(kind=None, name="filler"))
        project.send(span(kind=None, trace_id=ERASED_ID, parent_id=1, name=MARKER))
        held = {"spans", "logs", "annotations", "replies.db", "experiments.db", "scheduler.db", "inbox.db"}
        assert traces_left(project) == held
        before = project.sql(f"FROM spans WHERE trace_id = '{KEPT_ID}' OR name = 'filler' ORDER BY seq")

        assert delete(project, f"{MATCHING} AND project = 'tests'") == {"traces": 1, "spans": 3, "dry_run": False}

    assert files_with(project.store.folder.path, MARKER) == set()
    assert traces_left(project) <= {"experiments.db"}  # which keeps the bare id, as its own tombstone
    assert project.sql("FROM spans WHERE project = 'tests' ORDER BY seq") == before
    assert project.sql("SELECT input FROM log_rows") == [("kept",)]
    assert project.sql("SELECT explanation FROM annotations WHERE name IN ('e', 'note') ORDER BY name") == [
        ("It is fine.",),
        ("kept",),
    ]
    assert [example.trace_id for example in get_dataset("cases", store=project.store).examples] == [KEPT_ID]
    assert len(get_experiment("echo", store=project.store).runs) == 1
    assert [project.ledger()[key] for key in ("scored", "waiting")] == [1, 0]


def test_what_is_sent_again_stays_erased_and_its_neighbours_land(project):
    sent = span(trace_id=ERASED_ID, span_id=1, output=MARKER)
    project.send(sent)
    delete(project)

    project.send(sent, span(trace_id=ERASED_ID, output=MARKER), span(output="new"))
    project.send_logs(log_record(body={"content": MARKER}, trace_id=ERASED_ID, span_id=1))
    project.store.annotate([note(scope="trace", trace_id=ERASED_ID, explanation=MARKER)])
    project.store.annotate([note(scope="span", span_id=f"{1:016x}", explanation=MARKER)])

    assert project.sql("SELECT output FROM spans") == [("new",)]
    assert traces_left(project) == set()


@pytest.mark.parametrize("scope", ["span", "session"])
def test_a_judge_call_in_flight_leaves_no_result_and_no_cached_reply(project, judge, scope):
    def erase_then_answer(request):
        Path("deleted").write_text(str(delete(project)["traces"]))
        return quoting(request)

    judge.respond = erase_then_answer
    configure(project, GROUNDED, judge=judge, scope=scope)
    project.monitor()
    project.send(answer(ERASED_ID, MARKER, session_id=MARKER))
    project.monitor(after_s=3_600)

    assert (judge.calls, Path("deleted").read_text()) == (1, "1")
    assert traces_left(project) == set()


def test_a_backfill_sends_the_judge_nothing_of_a_trace_that_was_erased_meanwhile(project, judge):
    def erase_then_answer(request):
        if not erased:
            erased.append(delete(project)["traces"])
        return quoting(request)

    erased, judge.respond = [], erase_then_answer
    configure(project, GROUNDED, judge=judge, judge_options={"limits": {"concurrency": 1}})
    project.send(*(answer(number, MARKER) for number in range(1, 6)))

    (counts,) = project.cli("backfill", "m", "--json").json

    assert (erased, judge.calls) == ([5], 1)
    assert (counts["skipped"], counts["failed"]) == (4, 0)
    assert traces_left(project) == set()


def test_a_session_that_loses_a_trace_loses_its_results_and_can_be_judged_again(project, judge):
    judge.respond = quoting
    configure(project, GROUNDED, judge=judge, scope="session")
    project.monitor()
    project.send(answer(KEPT_ID, session_id="s"), answer(ERASED_ID, MARKER, session_id="s"), answer(7, session_id="t"))
    project.monitor(after_s=3_600)
    project.store.annotate([note(scope="session", session_id="s", explanation=MARKER)])
    assert "annotations" in traces_left(project)
    delete(project)

    assert traces_left(project) == set()
    ledger = project.ledger()
    assert [ledger[key] for key in ("scored", "skipped", "waiting")] == [1, 1, 0]
    assert "erased" in ledger["evaluators"][0]["skip_reasons"][0]["reason"]
    project.cli("backfill", "m")
    project.store.annotate([note(scope="session", session_id="s", explanation="later")])
    results = project.sql("SELECT explanation FROM annotations WHERE session_id = 's' ORDER BY name")
    assert results == [("It is fine.",), ("later",)]


def test_queued_work_goes_with_its_trace(project):
    configure(project, scope="session")
    project.monitor()
    project.send(answer(ERASED_ID, MARKER, session_id=MARKER), answer(KEPT_ID, session_id="kept"))
    project.monitor()
    assert "scheduler.db" in traces_left(project)
    delete(project)

    assert traces_left(project) == set()
    project.monitor(after_s=3_600)
    assert project.sql("SELECT session_id FROM annotations") == [("kept",)]


def test_stored_errors_lose_what_may_come_from_a_trace(project):
    project.send(span(trace_id=ERASED_ID, output=MARKER))
    state = State(project.store.folder)
    state.held.set(f"cannot read {MARKER}", "queue")
    state.paused.set(True, "m")
    delete(project)

    assert traces_left(project) == set()
    assert state.held.get("queue")
    assert state.paused.get("m")


def test_dead_letters_lose_the_trace_and_keep_the_rest(project):
    folder = project.store.folder
    project.send(span(trace_id=ERASED_ID, output=MARKER))
    body, other = (request(span(trace_id=ERASED_ID, output=MARKER), span(name="kept")) for _ in range(2))
    for entry in (check(body, "spans", "protobuf").entry, check(as_json(other), "spans", "json").entry):
        for name in ("spans-batch", folder.inbox.put([entry])):
            (folder.path / f"decoding-{name}").write_text("." * MAX_DEATHS)
        project.store.writer.catch_up()
    project.store.write([Entry("spans", "protobuf", body + b"\xff", 2)])
    assert len(dead_letters(folder.path)) == 3
    delete(project)

    assert traces_left(project) == set()
    project.cli("import", *dead_letters(folder.path))
    assert project.sql("SELECT name FROM spans") == [("kept",), ("kept",)]


def of_user(user, trace_id, text):
    return answer(trace_id, text, span_id=trace_id[:16], session_id=f"chat-{user}", attributes={"user.id": user})


@pytest.mark.parametrize(
    "where", ["user_id = 'ann'", "'chat-ann' = session_id", f"trace_id IN ('{ERASED_ID}')", "NOT user_id = 'bob'"]
)
def test_what_outlives_the_spans_is_erased_by_any_id(project, where):
    project.send(of_user("ann", ERASED_ID, MARKER), of_user("bob", KEPT_ID, "kept"), answer(7))
    for user, id, text in [("ann", ERASED_ID, MARKER), ("bob", KEPT_ID, "kept")]:
        targets = [("trace", "trace_id", id), ("span", "span_id", id[:16]), ("session", "session_id", f"chat-{user}")]
        project.store.annotate([note(scope=scope, explanation=text, **{key: id}) for scope, key, id in targets])
    add_traces("cases", None, store=project.store)
    for _ in range(2):  # the second drops the ids that nothing needs
        expire(project, after_days=8, spans="7d")
    assert delete(project, "user_id = 'nobody'") == {"traces": 0, "spans": 0, "dry_run": False}

    assert delete(project, where) == {"traces": 1, "spans": 0, "dry_run": False}

    assert files_with(project.store.folder.path, MARKER, "chat-ann") == set()
    assert project.sql("SELECT explanation FROM annotation_rows") == [("kept",)] * 3
    assert len(get_dataset("cases", store=project.store)) == 2
    assert delete(project, "true")["traces"] == 2
    assert files_with(project.store.folder.path, "kept", "bob") == set()


def test_a_filter_that_cannot_tell_what_is_left_erases_none_of_it_and_says_so(project):
    project.send(of_user("ann", ERASED_ID, MARKER), of_user("bob", KEPT_ID, "kept"))
    add_traces("cases", None, store=project.store)
    expire(project, after_days=8, spans="7d")

    assert delete(project, "output IS NULL") == {"traces": 0, "spans": 0, "dry_run": False, "undecided": 2}
    ran = project.cli("delete", "--where", "user_id = 'ann' AND kind = 'AGENT'", "--yes", code=1)
    assert "1 other traces or sessions may match" in ran.err
    (project.store.folder.path / "expired-ids.db").unlink()  # as when 0.1.0 applied the retention
    assert "2 other" in project.cli("delete", "--where", "user_id = 'ann'", "--yes", code=1).err
    assert delete(project, "session_id = 'chat-ann'")["traces"] == 1
    assert files_with(project.store.folder.path, MARKER) == set()


def test_the_ids_of_an_expired_trace_go_once_nothing_is_left_of_it(project):
    project.send(of_user("ann", ERASED_ID, MARKER))
    expire(project, after_days=8, spans="7d")
    assert traces_left(project) == {"expired-ids.db"}
    assert files_with(project.store.folder.path, MARKER, "chat-ann") == set()

    expire(project, after_days=3, spans="7d")
    assert traces_left(project) == set()


def test_redacted_ids_stay_distinct_and_are_erased_by_their_plain_form(project):
    expire(project, after_days=0, redact={"rules": ["email"]})
    project.send(of_user("ann@example.com", ERASED_ID, MARKER), of_user("bob@example.com", KEPT_ID, "kept"))
    project.send(span(attributes={"mlflow.trace.user": '"ann@example.com"'}), span(attributes={"user.id": "plain"}))
    project.store.annotate([note(scope="session", session_id="chat-ann@example.com", explanation=MARKER)])
    assert files_with(project.store.folder.path, "example.com") == set()
    assert project.sql("SELECT count(DISTINCT user_id), count(DISTINCT session_id) FROM spans") == [(3, 2)]
    assert len(project.store.traces("session_id = 'chat-ann@example.com' AND trace.user_id <> 'bob@example.com'")) == 1
    project.cli("backup", "copy")
    expire(project, after_days=0, redact={"rules": []})

    for data in (".spanjudge", "copy"):
        ran = project.cli("delete", "--where", "user_id = 'ann@example.com'", "--data", data, "--yes", "--json")
        assert ran.json["traces"] == 2
        assert files_with(Path(data), MARKER) == set()
    assert delete(project, "user_id <> 'bob@example.com'")["traces"] == 1
    assert project.sql("SELECT output FROM spans") == [("kept",)]


def test_every_filter_finds_a_redacted_id_by_its_plain_form(project):
    ann = "user_id = 'ann@example.com'"
    configure(project, where=ann)
    project.monitor()
    project.send(of_user("ann@example.com", "a1" * 16, "a refund, before any redaction"))
    expire(project, after_days=0, redact={"rules": ["email"]})
    project.send(of_user("ann@example.com", "a2" * 16, "a refund"), of_user("bob@example.com", KEPT_ID, "no"))
    project.store.annotate([note(scope="session", session_id="chat-bob@example.com", label="good")])
    project.monitor()

    assert project.sql("SELECT score FROM results WHERE name = 'e'") == [(1,), (1,)]
    add_traces("cases", ann)
    assert len(get_dataset("cases").examples) == 2
    for where, traces in {
        "attributes['user.id'] = 'ann@example.com'": 2,
        "any_span('bob@example.com' = (user_id))": 1,
        "trace.user_id NOT IN ('ann@example.com', 'it''s')": 1,
        "trace.user_id IS DISTINCT FROM 'bob@example.com'": 2,
        "output = 'decode(unhex(''6e6f''))'": 0,
    }.items():
        assert project.cli("delete", "--where", where, "--dry-run", "--json").json["traces"] == traces
    assert "does not match" in project.cli("why", "chat-bob@example.com").out
    server = project.serve()
    for path in (
        "traces?where=user_id='bob@example.com'",
        "sessions/chat-bob@example.com",
        "annotations?session_id=chat-bob@example.com",
    ):
        assert len(json.loads(server.request("GET", f"/v1/{path}")[1])["data"]) == 1


def test_a_user_whose_id_was_masked_like_any_text_is_not_said_to_have_no_traces(project):
    project.send(span(attributes={"user.id": "[REDACTED:email]"}))

    assert "may match" in project.cli("delete", "--where", "user_id = 'ann@example.com'", "--yes", code=1).err
    assert delete(project, "user_id = 'u-1'") == {"traces": 0, "spans": 0, "dry_run": False}


def test_dead_letters_are_searched_by_user_even_those_of_format_1(project):
    body = request(of_user("ann", ERASED_ID, MARKER), of_user("anna", KEPT_ID, "kept"))
    project.store.write([Entry("spans", "protobuf", request(of_user("anna", KEPT_ID, "kept")) + b"\xff", 1)])
    (old := project.store.folder.path / "set-aside").mkdir()
    (old / "spans-5.json").write_bytes(as_json(body))
    (old / "spans-6.protobuf").write_bytes(body + b"\xff")
    delete(project, "user_id = 'ann'")

    assert traces_left(project) == set()
    assert [b"kept" in path.read_bytes() for path in dead_letters(project.store.folder.path)] == [True, True]
    assert not old.exists()
    project.store.write([Entry("spans", "protobuf", body + b"\xff", 2)])
    assert traces_left(project) == set()


def test_an_order_that_format_1_left_is_carried_out(project):
    project.send(span(trace_id=ERASED_ID, output=MARKER))
    (project.store.folder.path / "erasures").mkdir()
    (project.store.folder.path / "erasures" / "1.json").write_text(f'["{ERASED_ID}"]')

    assert project.sql("FROM spans") == []


def test_erasure_beside_a_server_under_ingest_is_finished_when_the_command_returns(project):
    server = project.serve()
    server.export(body := request(span(trace_id=ERASED_ID, output=MARKER)))
    stop, sent = threading.Event(), []

    def send():
        while not stop.wait(0.005):
            server.export(request(span(name="kept")))
            sent.append(1)

    (sender := threading.Thread(target=send)).start()
    try:
        eventually(lambda: len(sent) > 20)
        assert delete(project)["traces"] == 1
        assert traces_left(project) == set()
        server.export(body)
    finally:
        stop.set()
        sender.join()

    assert project.sql("SELECT name, count(*) FROM spans GROUP BY ALL") == [("kept", len(sent))]
    eventually(lambda: not traces_left(project))
    assert unclaimed(project.store.folder) == []


# Forks a writer that carries out the waiting order and is killed at its Nth line in the erasure's modules.
DIE_AT_LINE = """
import os, signal, sys
from pathlib import Path
from spanjudge.collector.writer import Writer
from spanjudge.storage.folder import Folder

MODULES = ("/erasure.py", "/orders.py", "/forget.py", "/expired_ids.py", "/tables.py")

def count(frame, event, _):
    global left
    if not frame.f_code.co_filename.endswith(MODULES):
        return None
    if (left := left - (event == "line")) == 0:
        os.kill(os.getpid(), signal.SIGKILL)
    return count

for line in sys.stdin:
    path, left = line.split()[0], int(line.split()[1])
    if not (child := os.fork()):
        writer = Writer(Folder(Path(path)))
        sys.settrace(count)
        writer.catch_up()
        print("finished", -left, flush=True)
        os._exit(0)
    if os.waitpid(child, 0)[1]:
        print("killed", flush=True)
"""


def test_an_erasure_that_is_killed_at_any_line_is_finished_by_the_next_writer(project, judge):
    judge.respond = quoting
    configure(project, GROUNDED, judge=judge)
    project.monitor()
    for number in (1, 2):
        project.send(answer(ERASED_ID, MARKER, span_id=number, session_id=MARKER), answer(KEPT_ID, span_id=10 + number))
        project.store.annotate([note(scope="span", span_id=f"{number:016x}", explanation=MARKER)])
    project.store.annotate([note(scope="session", session_id=MARKER, explanation=MARKER)])
    project.monitor()
    request_erasure(project.store.folder, ErasureOrder([ERASED_ID]))
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True, "bufsize": 1}

    with subprocess.Popen([sys.executable, "-c", DIE_AT_LINE], **pipes) as killer:

        def erase_copy(line):
            subprocess.run(["cp", "-r", ".spanjudge", f"copy{line}"], check=True)
            print(f"copy{line}", line, file=killer.stdin)
            return killer.stdout.readline().split()

        lines = int(erase_copy(-1)[1])
        step = lines // int(os.environ.get("ERASURE_KILLS", 6))
        for line in range(random.Random(0).randrange(step) + 1, lines - 5, step):
            assert erase_copy(line) == ["killed"]
            counts = Store(f"copy{line}").rows(
                "SELECT count(*) AS n FROM span_rows UNION ALL SELECT count(*) FROM annotation_rows"
            )
            assert counts == [{"n": 2}, {"n": 2}], line
            assert files_with(project.path / f"copy{line}", MARKER, ERASED_ID) == set(), line


def test_an_erasure_that_fails_says_why_holds_up_no_span_and_is_finished_later(project):
    project.send(span(trace_id=ERASED_ID, output=MARKER))
    project.store.annotate([note(scope="trace", trace_id=ERASED_ID, explanation=MARKER)])
    (file,) = project.store.folder.tables["annotations"].files()
    whole = file.path.read_bytes()
    file.path.write_bytes(b"damaged")

    assert file.path.name in project.cli("delete", "--where", MATCHING, "--yes", code=1).err
    project.send(span(output="new"))
    file.path.write_bytes(whole)
    assert Store(".spanjudge").rows("SELECT output FROM spans") == [{"output": "new"}]
    assert traces_left(project) == set()


def test_nothing_is_erased_without_a_filter_and_a_yes(project):
    assert "no data folder" in project.cli("delete", "--where", "true", "--yes", code=2).err
    project.send(span(output=MARKER))

    assert "would erase 1 traces" in project.cli("delete", "--where", MATCHING, "--dry-run", "--yes").out
    assert "--yes" in project.cli("delete", "--where", MATCHING, code=2).err
    assert "empty" in project.cli("delete", "--where", " ", "--yes", code=2).err
    project.cli("delete", "--where", "-- nothing", "--yes", code=2)
    project.cli("delete", "--yes", code=2)
    assert "ambiguous" in project.cli("delete", "--where", "start_time < now() - INTERVAL '6m'", "--yes", code=2).err
    assert delete(project, "name = 'other'")["traces"] == 0
    assert project.sql("SELECT count(*) FROM spans") == [(1,)]


@pytest.mark.parametrize(("typed", "code", "left"), [("n", 1, 1), ("y", 0, 0)])
def test_a_terminal_is_asked(project, monkeypatch, typed, code, left):
    project.send(span(output=MARKER))
    keyboard, terminal = pty.openpty()
    with os.fdopen(keyboard, "w") as keys, os.fdopen(terminal) as stdin:
        print(typed, file=keys, flush=True)
        monkeypatch.setattr(sys, "stdin", stdin)
        assert "Erase 1 traces" in project.cli("delete", "--where", MATCHING, code=code).err

    assert project.sql("SELECT count(*) FROM spans") == [(left,)]


def test_an_example_goes_with_its_trace_however_the_id_was_spelt(project):
    project.send(span(trace_id=ERASED_ID))
    spellings = [f"0x{ERASED_ID}", f" {ERASED_ID.upper()} ", str(uuid.UUID(ERASED_ID))]
    rows = [{"input": id, "trace_id": id} for id in spellings]
    create_dataset("d", [*rows, Example(input="made", trace_id=spellings[0]), {"input": "kept"}])
    project.cli("delete", "--where", "true", "--yes")

    assert [example.input for example in get_dataset("d")] == ["kept"]


def test_erasure_and_backup_leave_a_users_own_files_alone(project):
    project.send(span())
    theirs = [project.store.folder.path / name for name in ("analysis.db", "keys.json", "notes.yaml")]
    for path in theirs:
        path.write_text("not SQLite " * 100)
    project.cli("delete", "--where", "true", "--yes")
    project.cli("backup", "copy")

    assert set(unclaimed(project.store.folder)) == {Path(path.name) for path in theirs}
    assert {path.read_text() for path in theirs} == {"not SQLite " * 100}
    assert not any(Path("copy", path.name).exists() for path in theirs)
