import itertools
import stat
import threading

from spanjudge import Store
from spanjudge.collector.checking import check
from spanjudge.privacy.orders import Order, request_erasure
from tests.otlp import request, span
from tests.project import Project
from tests.scheduler.configs import configure
from tests.server import eventually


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
    request_erasure(project.store.folder, Order([f"{2:032x}"]))
    project.cli("backup", "copy")

    assert Store("copy").rows("SELECT name FROM spans") == [{"name": "[REDACTED:email]"}]
    assert stat.S_IMODE((project.path / "copy").stat().st_mode) == 0o700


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
