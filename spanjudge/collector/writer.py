"""The one writer: moves entries from the inbox into the tables. Safe to kill at any line."""

import gc
import logging
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import contextmanager
from functools import partial

import pyarrow as pa
from filelock import Timeout

from spanjudge.collector import rereading
from spanjudge.collector.dead_letters import DeadLetters, Decode
from spanjudge.collector.evaluations import ResentEvaluations
from spanjudge.collector.rows import BatchTooLarge, log_rows, span_rows
from spanjudge.errors import StorageUnavailable
from spanjudge.privacy.orders import Eraser, is_erasing
from spanjudge.privacy.policy import read_policy
from spanjudge.privacy.retention import Retention
from spanjudge.privacy.screening import PrivacyFilter, redacted_annotations
from spanjudge.storage import compaction
from spanjudge.storage.annotations import decode_annotations
from spanjudge.storage.deduplication import Deduplicator
from spanjudge.storage.folder import Folder
from spanjudge.storage.inbox import Queued
from spanjudge.storage.schema import KEYS, TableName

FLUSH_BYTES = 24 << 20
POLL_S = 0.05
IDLE_POLL_S = 0.2
FLUSH_EVERY_S = 0.2  # under a trickle; each flush is a file and a commit
UPKEEP_EVERY_S = 5
RETRY_S = 1
STUCK_AFTER_S = 60

log = logging.getLogger(__name__)

Rows = dict[TableName, pa.Table]


class Writer:
    def __init__(self, folder: Folder) -> None:
        self.folder = folder
        self._lock = folder.lock("writer")
        self._turn = threading.Lock()
        self._privacy = PrivacyFilter(folder)
        self._dead_letters = DeadLetters(folder, self._privacy)
        self._eraser, self._retention = Eraser(folder), Retention(folder)
        self._deduplicators: dict[TableName, Deduplicator | ResentEvaluations] = {
            "spans": Deduplicator(folder.tables["spans"], KEYS["spans"], "start_ns"),
            "logs": Deduplicator(folder.tables["logs"], KEYS["logs"], "time_ns"),
            "annotations": ResentEvaluations(folder),
        }

    def catch_up(self) -> None:
        """Return once all that is now in the inbox can be queried: write it, or wait for whoever is the writer."""
        progress = self.folder.inbox.progress()
        wanted, written, moved = progress.last_seq, progress.written_seq, time.monotonic()
        if self.folder.read_only and not self.folder.has_server():
            if progress.waiting_bytes or self._eraser.has_work():
                raise StorageUnavailable(
                    f"{self.folder.path} is read-only, and has rows or an erasure that are not yet in its tables; "
                    "copy it to a place where it can be written"
                )
            return
        if self._eraser.has_work() or rereading.is_due(self.folder):
            self.write_if_free(through=wanted)
            written = self.folder.inbox.progress().written_seq
        while written < wanted:
            if not self.write_if_free(through=wanted):
                time.sleep(POLL_S / 2)
            if (now_written := self.folder.inbox.progress().written_seq) > written or is_erasing(self.folder):
                written, moved = now_written, time.monotonic()
            elif time.monotonic() - moved > STUCK_AFTER_S:
                raise StorageUnavailable(
                    f"the writer of {self.folder.path} has stored nothing for {STUCK_AFTER_S} s; see the server's log. "
                    "What was accepted is safe in the inbox."
                )

    def write_if_free(self, *, through: int, expire: bool = False) -> bool:
        """Be the writer for a moment, unless someone else is.

        `expire` applies retention, for a caller that has just read the config: the stored one may be stale.
        """
        if self.folder.read_only:
            return False
        with self._turn:
            try:
                self._lock.acquire(blocking=False)
            except Timeout:
                return False
            try:
                self._drain_through(through)
                if self._eraser.has_work():
                    self._eraser.work(self._drain_through)
                rereading.reread(self.folder)
                if expire:
                    self._expire()
                while self._compact():
                    pass
                self._tidy(grace_s=0)
                self._privacy.scrub_inbox(now=True)
            finally:
                self._lock.release()
        return True

    def run(self, stop: threading.Event) -> None:
        """Be the writer until told to stop. A failure, such as a full disk, loses nothing and is tried again."""
        with self._lock, ThreadPoolExecutor(1, "compaction") as compactor:
            compacting, upkept, active = compactor.submit(bool), 0.0, 0.0
            while not stop.is_set():
                began = time.monotonic()
                try:
                    wrote = self._drain(lambda _: stop.is_set() or time.monotonic() - began > UPKEEP_EVERY_S)  # noqa: B023
                    if self._eraser.has_work():
                        wait([compacting])
                        self._eraser.work(self._drain_through)
                    self._privacy.scrub_inbox(now=False)
                    if compacting.done() and began - upkept > UPKEEP_EVERY_S:
                        finished, compacting, upkept = compacting, compactor.submit(bool), began
                        finished.result()
                        self._tidy(grace_s=compaction.GRACE_S)
                        compacting = compactor.submit(self._upkeep)
                    active = began if wrote else active
                    poll_s = POLL_S if began - active < UPKEEP_EVERY_S else IDLE_POLL_S
                    stop.wait(FLUSH_EVERY_S - (time.monotonic() - began) if wrote else poll_s)
                except Exception as error:
                    log.error(
                        "the writer will try again: %s",
                        error,
                        exc_info=not isinstance(error, StorageUnavailable | OSError),
                    )
                    stop.wait(RETRY_S)
            self._privacy.scrub_inbox(now=True)

    def _drain_through(self, seq: int) -> None:
        self._drain(lambda reached: reached >= seq)

    def _drain(self, enough: Callable[[int], bool]) -> bool:
        """Write entries until the inbox holds no backlog, or `enough` of it is done. Returns whether there were any."""
        progress = self.folder.inbox.progress()
        if progress.written_seq == progress.last_seq:
            return False
        # A table's position commits with its rows, so it tells what an earlier writer stored just before it died.
        done = {name: table.position() for name, table in self.folder.tables.items()}
        reached, storing = progress.written_seq, None
        # Storing releases the GIL, so it runs beside the decoding of the next batch.
        with ThreadPoolExecutor(1, "store") as storer:
            while batch := self.folder.inbox.read(after=reached, max_bytes=FLUSH_BYTES):
                backlog = sum(len(queued.entry.body) for queued in batch) >= FLUSH_BYTES
                unwritten = [queued for queued in batch if queued.last_seq > done[queued.entry.table]]
                try:
                    reached, rows = batch[-1].last_seq, self._decode(unwritten)
                except BatchTooLarge as too_large:
                    reached, backlog = too_large.fitting_seq, True
                    rows = self._decode([queued for queued in unwritten if queued.last_seq <= reached])
                _finish(storing)
                storing = storer.submit(self._store, rows, reached)
                if not backlog or enough(reached):
                    break
            _finish(storing)
        return True

    def _decode(self, batch: Sequence[Queued]) -> Rows:
        redact = self._privacy.redactor()
        decoders: dict[TableName, Decode] = {
            "logs": partial(log_rows, redact=redact),
            "spans": partial(span_rows, redact=redact, policy=read_policy(self.folder)),
            "annotations": lambda entries: redacted_annotations(decode_annotations(entries), redact),
        }
        rows: Rows = {}
        with _no_cyclic_gc():
            for name, decode in decoders.items():
                entries = [queued for queued in batch if queued.entry.table == name and queued.entry.count]
                if entries and (decoded := self._dead_letters.decode(entries, decode)):
                    rows[name] = pa.concat_tables(decoded)
        return rows

    def _store(self, rows: Rows, position: int) -> None:
        for name, arrived in rows.items():
            fresh = self._privacy.without_erased(arrived)
            if fresh.num_rows:
                fresh = self._deduplicators[name].unseen(fresh)
            if fresh.num_rows:
                self.folder.tables[name].append(fresh, position=position)
        self.folder.inbox.discard(through=position)

    def _upkeep(self) -> bool:
        rereading.reread(self.folder)
        self._expire()
        return self._compact()

    def _expire(self) -> None:
        if self._retention.apply(read_policy(self.folder)):
            self._privacy.scrub_soon()

    def _compact(self) -> bool:
        return sum(compaction.compact(table) for table in self.folder.tables.values()) > 0

    def _tidy(self, *, grace_s: float) -> None:
        self._dead_letters.move_format_1_letters()
        compaction.sweep(self.folder, grace_s=grace_s)
        self.folder.inbox.shrink(quiet_s=min(grace_s, UPKEEP_EVERY_S))


def _finish(work: Future[None] | None) -> None:
    if work is not None:
        work.result()


@contextmanager
def _no_cyclic_gc() -> Iterator[None]:
    """Decoding makes millions of containers and no cycles; looking for some would double its time."""
    enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if enabled:
            gc.enable()
