import shutil

import pytest

from spanjudge import Store
from spanjudge.storage import compaction
from tests.otlp import span
from tests.scheduler.configs import configure


def cut(path):
    path.write_bytes(path.read_bytes()[:100])


def scramble(path):
    content = path.read_bytes()
    footer = int.from_bytes(content[-8:-4], "little") + 8
    path.write_bytes(content[:4] + b"\xff" * (len(content) - 4 - footer) + content[-footer:])


@pytest.fixture
def victim(project):
    for name in "abc":
        project.send(span(name, output="x"))
    return project.store.folder.tables["spans"].files()[1].path


@pytest.mark.parametrize("harm", [cut, scramble, lambda path: path.write_bytes(b""), lambda path: path.unlink()])
def test_a_damaged_file_is_named_and_the_rest_stays_readable_until_it_is_restored(project, victim, harm, caplog):
    shutil.copy(victim, "saved")
    harm(victim)

    assert project.sql("SELECT name FROM spans") == [("a",), ("c",)]
    assert victim.name in caplog.text

    shutil.copy("saved", victim)
    assert project.sql("SELECT name FROM spans") == [("a",), ("b",), ("c",)]


def test_ingest_compaction_and_monitors_go_on_past_a_damaged_file(project, victim):
    configure(project, scope="trace", quiet=0)
    project.monitor()
    cut(victim)
    del project.store  # for a writer that has not read the file before
    for _ in range(compaction.TIERS[0].files):
        project.send(span(output="x"))
    project.monitor()

    assert len(project.store.folder.tables["spans"].files()) < 10
    assert project.ledger()["scored"] == compaction.TIERS[0].files
    with project.spawn("sql", "SELECT count(*) FROM spans") as command:
        assert victim.name in command.communicate()[1]


def test_deleting_a_damaged_file_gives_it_up(project, victim):
    cut(victim)
    project.sql("FROM spans")
    victim.unlink()
    project.send(span())

    assert project.store.folder.tables["spans"].damaged() == []


def test_an_erasure_is_not_finished_until_a_damaged_file_is_dealt_with(project, victim):
    cut(victim)
    assert victim.name in project.cli("delete", "--where", "name = 'a'", "--yes", code=1).err

    victim.unlink()
    assert Store(project.store.folder.path).rows("SELECT name FROM spans") == [{"name": "c"}]
