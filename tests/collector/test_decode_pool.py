import threading
from contextlib import contextmanager

import psutil
import pytest

from spanjudge.collector import decode_pool, writer
from spanjudge.collector.checking import check
from spanjudge.collector.decode_pool import DecodePool
from spanjudge.collector.limits import DECODERS_VARIABLE
from spanjudge.storage.annotations import Annotation, annotation_entry
from spanjudge.storage.inbox import COMPRESSED_FROM_BYTES, Entry
from spanjudge.storage.layout import dead_letters
from tests.otlp import request, span
from tests.server import eventually


def entry(*spans):
    return check(request(*spans), "spans", "protobuf").entry


@contextmanager
def pooled_writer(project, monkeypatch, helped_up_to):
    """A running writer with two decoders, to which each entry is a batch."""
    monkeypatch.setenv(DECODERS_VARIABLE, "2")
    monkeypatch.setattr(writer, "FLUSH_BYTES", 1)
    monkeypatch.setattr(decode_pool, "HELPED_UP_TO", helped_up_to)
    running, stop = writer.Writer(project.store.folder), threading.Event()
    eventually(lambda: running._pool.fit(0) or len(running._pool.ready) == 2)
    thread = threading.Thread(target=running.run, args=[stop])
    thread.start()
    try:
        yield running
    finally:
        stop.set()
        thread.join()


def put_and_wait(project, entries):
    inbox = project.store.folder.inbox
    last_seq = inbox.put(entries)
    eventually(lambda: inbox.progress().written_seq >= last_seq)


@pytest.mark.slow
@pytest.mark.parametrize("helped_up_to", [1, 2])
def test_a_pool_stores_what_the_writer_alone_would(project, monkeypatch, helped_up_to):
    project.configure("redact: {rules: [email]}")
    project.send(span(trace_id=99))
    project.cli("delete", "--where", "true", "--yes")
    (project.path / "one.pb").write_bytes(request(span(trace_id=99)))
    project.cli("import", "one.pb")  # which adopts the rules
    first = [span(str(number), trace_id=number + 1, span_id=1, output="ann@example.com") for number in range(20)]
    entries = [entry(each, first[0], span("erased", trace_id=99)) for each in first]
    entries.insert(5, Entry("spans", "protobuf", b"\xff\xff", 1))
    label = Annotation(name="n", scope="trace", trace_id="1".zfill(32), annotator="human", label="ann@example.com")
    entries.append(annotation_entry([label]))
    stored_by_writer = []

    with pooled_writer(project, monkeypatch, helped_up_to) as running:
        store = running._store
        running._store = lambda rows, position: (stored_by_writer.append(rows), store(rows, position))
        put_and_wait(project, entries)
        assert len(stored_by_writer) < len(entries) if helped_up_to == 2 else stored_by_writer == [{}]  # the letter
        processes = [psutil.Process(process.pid) for process, _ in running._pool._processes]
        processes[0].kill()
        put_and_wait(project, [entry(span(str(number), output="ann@example.com")) for number in range(20, 30)])

    assert project.sql("SELECT name, output FROM spans ORDER BY seq") == [
        (str(number), "[REDACTED:email]") for number in range(30)
    ]
    assert project.sql("SELECT label FROM annotations") == [("[REDACTED:email]",)]
    assert len(dead_letters(project.store.folder.path)) == 1
    assert b"ann@example.com" not in b"".join(file.read_bytes() for file in project.store.folder.path.glob("inbox*"))
    assert not any(process.is_running() for process in processes)


def test_nothing_is_stored_past_a_batch_that_could_not_be(project, monkeypatch):
    stored = []

    def fail():
        queued.wait()
        raise OSError("the disk is full")

    queued = threading.Event()
    with writer._InOrder() as steps:
        for step in (lambda: stored.append(1), fail, lambda: stored.append(3), lambda: stored.append(4)):
            steps.add(step)
        queued.set()
        with pytest.raises(OSError, match="full"):
            steps.wait(leaving=0)

    assert stored == [1]


def test_the_pool_grows_only_while_a_backlog_lasts_and_only_to_the_cores(project, monkeypatch):
    now = [100.0]
    monkeypatch.setattr(decode_pool.time, "monotonic", lambda: now[0])
    monkeypatch.setattr("joblib.cpu_count", lambda: 6)
    pool, sizes = DecodePool(project.store.folder), []

    for after_s, waiting in [(0, 0), (2, 1), (0.5, 1), (2, 0), (1, 1), (1, 1), (1, 1), (1, 1)]:
        now[0] += after_s
        wanted = pool._wanted(waiting * decode_pool.BACKLOG_BYTES)
        pool._processes += [None] * (wanted - len(pool._processes))
        sizes.append(len(pool._processes))

    assert sizes == [0, 1, 1, 1, 2, 4, 5, 5]


def test_a_server_does_not_start_with_a_bad_number_of_decoders(project, monkeypatch):
    monkeypatch.setenv(DECODERS_VARIABLE, "many")

    with project.spawn("serve", "--http", "127.0.0.1:0", "--grpc", "127.0.0.1:0") as server:
        assert "a whole number from 0 to 16" in str(server.communicate(timeout=60)[1])


def test_a_large_request_is_compressed_in_the_inbox_and_counts_at_its_own_size(project):
    large, inbox = entry(span(output="word " * COMPRESSED_FROM_BYTES)), project.store.folder.inbox

    inbox.put([large, large])
    ((stored,), _) = inbox.database.rows("SELECT length(body) FROM entries")

    assert stored < len(large.body) / 10
    assert inbox.progress().waiting_bytes == 2 * len(large.body)
    assert [queued.entry.body for queued in inbox.read(after=0, max_bytes=len(large.body))] == [large.body]


def test_a_compressed_request_that_was_damaged_holds_up_no_other(project):
    inbox = project.store.folder.inbox
    inbox.put([entry(span(output="word " * COMPRESSED_FROM_BYTES))])
    inbox.database.rows("UPDATE entries SET body = x'ffff'")

    project.send(span("next"))

    assert project.sql("SELECT name FROM spans") == [("next",)]
    assert len(dead_letters(project.store.folder.path)) == 1
