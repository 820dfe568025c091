import stat

import deltalake
import pyarrow as pa
import pytest

from spanjudge import SpanjudgeError, Store
from spanjudge.collector.checking import check
from spanjudge.collector.dead_letters import MAX_DEATHS
from spanjudge.storage import compaction, deduplication
from spanjudge.storage.annotations import Annotation, annotation_entry, decode_annotations, shared_rows, table_entry
from spanjudge.storage.inbox import Entry, Inbox, InboxFull
from spanjudge.storage.layout import dead_letters
from tests.otlp import request, span


def entry(*spans):
    return check(request(*spans), "spans", "protobuf").entry


def test_a_span_sent_twice_is_stored_once_and_its_id_in_another_trace_is_kept(project):
    sent = span(trace_id=1, span_id=7, output="first")
    project.send(sent, sent)
    Store(project.store.folder.path).write([entry(sent, span(trace_id=2, span_id=7, output="other"))])
    project.send(span(trace_id=1, span_id=7, output="stamped afresh"))

    assert project.sql("SELECT output FROM spans ORDER BY seq") == [("first",), ("other",)]


def test_a_repeat_is_found_behind_many_newer_spans_whatever_its_time(project, monkeypatch):
    monkeypatch.setattr(deduplication, "MAX_RUN", 64)
    project.send(*(span("old", trace_id=1, span_id=n, start_ns=1_700_000_000 * 10**9) for n in (1, 2)))
    project.send(*(span(kind=None, trace_id=9, span_id=n + 1) for n in range(50_000)))
    project.send(span("old", trace_id=1, span_id=1, start_ns=1_700_000_000 * 10**9), span("new"))
    project.send(span("old", trace_id=1, span_id=2))
    Store(project.store.folder.path).write([entry(span("old", trace_id=1, span_id=1), span("new"))])

    assert project.sql("SELECT name FROM spans WHERE name <> 'chat' ORDER BY seq") == [("old",)] * 2 + [("new",)] * 2


@pytest.mark.parametrize("length", [10, 10_000])
def test_rows_that_share_an_outcome_are_stored_whole_and_a_long_one_counts_for_each(project, length):
    outcomes = [Annotation(name="n", scope="trace", annotator="code", explanation=text * length) for text in "ab"]
    picks, own = pa.array([1, 0] * 50, pa.int32()), pa.table({"trace_id": [f"{n:032x}" for n in range(100)]})
    shared = table_entry(shared_rows(outcomes, picks, own))
    project.store.write([shared])

    assert project.sql("SELECT explanation FROM annotations ORDER BY trace_id") == [(t * length,) for t in "ba" * 50]
    assert len(shared.body) > 100 * length


def test_entries_that_a_dead_writer_stored_but_did_not_discard_are_not_stored_again(project):
    folder = project.store.folder
    position = folder.inbox.put(
        [annotation_entry([Annotation(name="n", scope="trace", trace_id="t", annotator="code")])]
    )
    folder.tables["annotations"].append(decode_annotations(folder.inbox.read(after=0, max_bytes=1)), position=position)

    assert project.sql("SELECT count(*) FROM annotation_rows") == [(1,)]
    assert folder.inbox.progress().waiting_bytes == 0


def test_a_trickle_is_compacted_into_few_files_that_other_engines_can_read(project):
    count = 2 * compaction.TIERS[0].files + 3
    for number in range(count):
        project.send(span(name=str(number)))

    path = project.store.folder.tables["spans"].path
    assert len(list(path.glob("*.parquet"))) < compaction.TIERS[0].files
    assert project.sql("SELECT name FROM spans") == [(str(number),) for number in range(count)]
    assert deltalake.DeltaTable(path).to_pyarrow_table(engine="datafusion").num_rows == count


def test_the_writer_knows_the_same_files_and_position_as_the_log(project):
    table = project.store.folder.tables["spans"]
    for _ in range(3):
        project.send(span())
        from_log = Store(project.store.folder.path).folder.tables["spans"]

        assert (table.files(), table.position()) == (from_log.files(), from_log.position())


def test_replaced_files_stay_while_a_query_may_need_them(project):
    table = project.store.folder.tables["spans"]
    with project.store.folder.reading():
        for _ in range(compaction.TIERS[0].files):
            project.send(span())
        assert len(table.retired()) == compaction.TIERS[0].files
    project.send(span())

    assert table.retired() == []


def test_prompts_are_not_copied_into_the_delta_log(project):
    project.send(span(name="marker", input="marker", output="marker"))

    logs = list((project.store.folder.tables["spans"].path / "_delta_log").glob("*.json"))
    assert len(logs) == 2
    assert not any("marker" in log.read_text() for log in logs)


def test_a_request_that_cannot_be_decoded_is_a_dead_letter_and_its_neighbours_land(project):
    project.store.write([entry(span(name="a")), Entry("spans", "protobuf", b"\xff\xff", 1), entry(span(name="b"))])

    assert project.sql("SELECT name FROM spans") == [("a",), ("b",)]
    assert [path.read_bytes() for path in dead_letters(project.store.folder.path)] == [b"\xff\xff"]


def test_a_request_that_keeps_killing_the_writer_is_a_dead_letter_and_can_be_imported(project):
    folder = project.store.folder
    deadly = folder.inbox.put([entry(span(name="deadly"))])
    folder.inbox.put([entry(span(name="innocent"))])
    for name in ("spans-batch", deadly):  # what three deaths leave behind
        (folder.path / f"decoding-{name}").write_text("." * MAX_DEATHS)

    assert project.sql("SELECT name FROM spans") == [("innocent",)]
    assert "dead letter" in project.cli("status").err
    project.cli("import", *dead_letters(folder.path))
    assert project.sql("SELECT count(*) FROM spans") == [(2,)]


def test_a_full_inbox_refuses_until_the_writer_has_made_room(tmp_path):
    inbox = Inbox(tmp_path / "inbox.db", max_bytes=10)
    first = inbox.put([entry(span())])
    with pytest.raises(InboxFull):
        inbox.put([entry(span())])
    inbox.discard(through=first)

    assert inbox.put([entry(span())]) > first


def test_spans_sent_after_the_inbox_file_was_lost_are_stored(tmp_path):
    store = Store(tmp_path)
    store.write([entry(span())])
    store.folder.inbox.database.close()
    (tmp_path / "inbox.db").unlink()
    store = Store(tmp_path)
    store.write([entry(span())])

    assert store.rows("SELECT count(*) AS n FROM spans") == [{"n": 2}]


def test_a_newer_data_format_is_refused(project):
    (project.store.folder.path / "format").write_text("3")

    with pytest.raises(SpanjudgeError, match="upgrade spanjudge"):
        Store(project.store.folder.path)
    assert "format '3'" in project.cli("sql", "SELECT 1", code=1).err


def test_a_new_data_folder_is_private(project):
    assert stat.S_IMODE(project.store.folder.path.stat().st_mode) == 0o700


@pytest.mark.parametrize("name", ["it's here", "a[1]*?", "k=v", "100% données #1"])
def test_any_folder_name_works(tmp_path, name):
    store = Store(tmp_path / name)
    store.write([entry(span(name="found"))])

    assert store.rows("SELECT name FROM spans") == [{"name": "found"}]
