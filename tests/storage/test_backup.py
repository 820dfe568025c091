import itertools
import stat
import threading

from spanjudge import Store
from spanjudge.collector.checking import check
from spanjudge.collector.dead_letters import MAX_DEATHS
from spanjudge.privacy.orders import ErasureOrder, request_erasure
from spanjudge.storage.annotations import Annotation, annotation_entry
from spanjudge.storage.inbox import Entry
from tests.otlp import as_json, request, span
from tests.project import Project
from tests.scheduler.configs import configure
from tests.search import files_with
from tests.server import eventually
from tests.storage.test_retention import expire


def test_a_copy_made_under_ingest_has_every_acknowledged_span_and_its_monitor_goes_on(project):
    configure(project)
    server = project.serve()
    stop, acknowledged, copies = threading.Event(), [], {}

    def send():
        for number in itertools.takewhile(lambda _: not stop.wait(0.002), itertools.count()):
            server.export(request(span(name=str(number), output="a refund")))
            acknowledged.append(str(number))

    (sender := threading.Thread(target=send)).start()
    try:
        eventually(lambda: project.sql("FROM annotations LIMIT 1"))
        for name in ("a", "b", "c"):
            copies[name] = set(acknowledged)
            project.cli("backup", f"{name}/.spanjudge")
    finally:
        stop.set()
        sender.join()
    server.kill()

    for name, before in copies.items():
        restored = Project(project.path / name)
        configure(restored)
        names = [name for (name,) in restored.sql("SELECT name FROM spans")]
        assert len(set(names)) == len(names)
        assert set(names) >= before
        restored.monitor()
        assert restored.sql("SELECT count(*) FROM annotation_rows") == [(len(names),)]


def test_a_copy_keeps_the_inbox_the_rules_and_the_erasures(project):
    project.configure("redact: {rules: [email]}")
    (project.path / "in.pb").write_bytes(request(span(trace_id=1, name="erased"), span(trace_id=2, name="ordered")))
    project.cli("import", "in.pb")
    project.cli("delete", "--where", "name = 'erased'", "--yes")
    waiting = request(span(trace_id=1), span(name="ann@example.org"))
    project.store.folder.inbox.put([check(waiting, "spans", "protobuf").entry])
    request_erasure(project.store.folder, ErasureOrder([f"{2:032x}"]))
    project.cli("backup", "copy")

    assert Store("copy").rows("SELECT name FROM spans") == [{"name": "[REDACTED:email]"}]
    assert stat.S_IMODE((project.path / "copy").stat().st_mode) == 0o700


def test_no_backup_or_dead_letter_holds_what_is_redacted_or_erased(project):
    card, folder = "4111111111111111", project.store.folder
    expire(project, after_days=0, redact={"rules": ["card", "email", "phone"], "patterns": {"code": r"\d{16}"}})
    project.send(erased := span(trace_id=1, output="erased text"))
    project.cli("delete", "--where", "true", "--yes")
    attributes = {"number": int(card), "user.id": "ann@example.org", "map": {"ann@example.org": [card]}}
    attributes |= {"to:ann@example.org": 1, "phone": 4155552671, "contact": {"phones": ["4155552671"]}}
    bodies = [request(erased, span(span_id=number, input=card, attributes=attributes)) for number in range(1, 5)]
    entries = [check(as_json(body), "spans", "json").entry for body in bodies[:2]]
    entries += [check(body, "spans", "protobuf").entry for body in bodies[2:]]
    entries += [annotation_entry([Annotation(name="n", scope="trace", trace_id="t", annotator="human", label=card)])]
    for entry in (*entries[::2], Entry("spans", "protobuf", bodies[0] + b"\xff", 2)):
        for name in (f"{entry.table}-batch", folder.inbox.put([entry])):
            (folder.path / f"decoding-{name}").write_text("." * MAX_DEATHS)
        project.store.writer.catch_up()
    private = (card, "ann@example.org", "4155552671", "erased text")
    assert files_with(folder.path, *private) == set()
    folder.inbox.put([*entries[1::2], entries[-1]])
    project.cli("backup", "copy")

    assert files_with(project.path / "copy", *private) == set()
    project.cli("import", "--data", "copy", *sorted(project.path.glob("copy/dead-letters/spans-*"))[:2])
    stored = "SELECT input, user_id, attributes, count(*) FROM spans GROUP BY ALL"
    ((*alike, count),) = [row.values() for row in Store("copy").rows(stored)]
    assert (count, project.sql(stored)) == (4, [(*alike, 2)])


def test_a_backup_overwrites_nothing(project):
    project.send(span())
    project.write("file", "mine")

    for target in (".", "file", ".spanjudge/copy"):
        assert "choose" in project.cli("backup", target, code=2).err
    assert "no data folder" in project.cli("backup", "copy", "--data", "mistyped", code=2).err


def test_a_backup_that_was_cut_short_says_so(project):
    project.send(span())
    (project.store.folder.path / "scheduler.db").write_text("damaged " * 100)
    project.cli("backup", "copy", code=1)

    assert "a backup that was cut short" in project.cli("status", "--data", "copy", code=1).err
    assert "was cut short or still runs; remove it" in project.cli("backup", "copy", code=2).err
