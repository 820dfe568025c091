"""The one writer: moves entries from the inbox into the tables. Safe to kill at any line."""

import logging
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import ExitStack
from functools import partial

import pyarrow as pa
from filelock import Timeout

from spanjudge.collector import rereading
from spanjudge.collector.attribute_index import with_index
from spanjudge.collector.dead_letters import DeadLetters
from spanjudge.collector.decode_pool import DecodePool
from spanjudge.collector.decoding import Rows, Staged, decode_batch
from spanjudge.collector.evaluations import ResentEvaluations
from spanjudge.collector.rows import BatchTooLarge
from spanjudge.errors import StorageUnavailable
from spanjudge.privacy.orders import Eraser, is_erasing
from spanjudge.privacy.policy import read_policy
from spanjudge.privacy.retention import Retention
from spanjudge.privacy.screening import PrivacyFilter
from spanjudge.storage import compaction
from spanjudge.storage.deduplication import Deduplicator
from spanjudge.storage.folder import Folder
from spanjudge.storage.inbox import Stretch
from spanjudge.storage.parquet import read_file
from spanjudge.storage.schema import KEYS, TableName

FLUSH_BYTES = 24 << 20
POLL_S = 0.05
IDLE_POLL_S = 0.2
FLUSH_EVERY_S = 0.2  # under a trickle; each flush is a file and a commit
UPKEEP_EVERY_S = 5
RETRY_S = 1
STUCK_AFTER_S = 60

log = logging.getLogger(__name__)


class Writer:
    def __init__(self, folder: Folder) -> None:
        self.folder = folder
        self._lock = folder.lock("writer")
        self._turn = threading.Lock()
        self._privacy = PrivacyFilter(folder)
        self._dead_letters = DeadLetters(folder, self._privacy)
        self._decoding = threading.Lock()  # the marks that count deaths allow one decoding at a time
        self._pool = DecodePool(folder)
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
                self._pool.stop()
                self._lock.release()
        return True

    def run(self, stop: threading.Event) -> None:
        """Be the writer until told to stop. A failure, such as a full disk, loses nothing and is tried again."""
        with self._lock, ThreadPoolExecutor(1, "compaction") as compactor, ExitStack() as ending:
            ending.callback(self._pool.stop)
            compacting, upkept, active = compactor.submit(bool), 0.0, 0.0
            while not stop.is_set():
                began = time.monotonic()
                try:
                    wrote = self._drain(lambda _: stop.is_set() or time.monotonic() - began > UPKEEP_EVERY_S)  # noqa: B023
                    if self._eraser.has_work():
                        wait([compacting])
                        self._eraser.work(self._drain_through)
                    self._privacy.scrub_inbox(now=False)
                    self._pool.stop_if_idle()
                    has_more = compacting.done() and not compacting.exception() and compacting.result()
                    if has_more or (compacting.done() and began - upkept > UPKEEP_EVERY_S):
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
        inbox = self.folder.inbox
        progress = inbox.progress()
        if progress.written_seq == progress.last_seq:
            return False
        # A table's position commits with its rows, so it tells what an earlier writer stored just before it died.
        done = {name: table.position() for name, table in self.folder.tables.items()}
        reached = progress.written_seq
        # Storing releases the GIL, so it runs beside the decoding of the next batch.
        with _InOrder() as storing:
            try:
                while stretch := inbox.stretch(after=reached, max_bytes=FLUSH_BYTES):
                    self._pool.fit(inbox.progress().waiting_bytes)
                    ahead = len(self._pool.ready) + 2 if self._pool.ready else 0
                    if reached >= max(done.values()) and (job := self._pool.offer(stretch)):
                        storing.add(partial(self._commit, job, stretch))
                        storing.wait(leaving=ahead + 1)
                    else:
                        for rows, position in self._decode(stretch, done):
                            storing.wait(leaving=ahead)
                            storing.add(partial(self._store, rows, position))
                    reached = stretch.through
                    if stretch.size < FLUSH_BYTES or enough(reached):
                        break
                storing.wait(leaving=0)
            except BaseException:
                self._pool.stop()
                raise
        return True

    def _decode(self, stretch: Stretch, done: Mapping[TableName, int]) -> Iterator[tuple[Rows, int]]:
        """The rows that their tables lack, each time with the inbox position that they reach."""
        left = [each for each in self.folder.inbox.entries(stretch) if each.last_seq > done.get(each.entry.table, 0)]
        reached = stretch.after
        while reached < stretch.through:
            with self._decoding:
                decode = partial(decode_batch, self.folder, self._privacy, attempt=self._dead_letters.decode)
                try:
                    reached, rows = stretch.through, decode(left)
                except BatchTooLarge as too_large:
                    reached = too_large.fitting_seq
                    rows = decode([queued for queued in left if queued.last_seq <= reached])
            left = [queued for queued in left if queued.last_seq > reached]
            yield rows, reached

    def _store(self, rows: Rows, position: int) -> None:
        for name, arrived in rows.items():
            self._append(name, self._privacy.without_erased(arrived), position)
        self.folder.inbox.discard(through=position)

    def _append(self, name: TableName, rows: pa.Table, position: int) -> None:
        if rows.num_rows and (fresh := self._deduplicators[name].unseen(rows)).num_rows:
            self.folder.tables[name].append(fresh, position=position)

    def _commit(self, decoded: Future[Staged | None], stretch: Stretch) -> None:
        """Commit a decoder's files as they are, unless they hold repeats."""
        if (staged := decoded.result()) is None:
            for rows, position in self._decode(stretch, {}):
                self._store(rows, position)
            return
        if staged.screened:
            self._privacy.scrub_soon()
        for name, path in staged.files.items():
            keys = pa.concat_tables(read_file(path, self._deduplicators[name].columns))
            if self._deduplicators[name].unseen(keys).num_rows == keys.num_rows:
                self.folder.tables[name].append(path, position=stretch.through)
            else:
                self._append(name, pa.concat_tables(read_file(path)), stretch.through)
                path.unlink()
        self.folder.inbox.discard(through=stretch.through)

    def _upkeep(self) -> bool:
        """Returns whether there may be more to do."""
        rereading.reread(self.folder)
        self._expire()
        inbox, tables = self.folder.inbox, self.folder.tables.values()
        if inbox.progress().waiting_bytes >= FLUSH_BYTES or compaction.is_flood(tables, now_s=inbox.clock()):
            return self._compact(patience=compaction.FLOOD_PATIENCE)
        return sum(compaction.tighten(table, with_index) or compaction.compact(table) for table in tables) > 0

    def _expire(self) -> None:
        if self._retention.apply(read_policy(self.folder)):
            self._privacy.scrub_soon()

    def _compact(self, *, patience: int = 1) -> bool:
        return sum(compaction.compact(table, patience=patience) for table in self.folder.tables.values()) > 0

    def _tidy(self, *, grace_s: float) -> None:
        self._dead_letters.move_format_1_letters()
        compaction.sweep(self.folder, grace_s=grace_s)
        self.folder.inbox.shrink(quiet_s=min(grace_s, UPKEEP_EVERY_S))


class _InOrder(ThreadPoolExecutor):
    """Runs steps in turn in a thread, and none after a failure, since that would move the inbox past unstored rows."""

    def __init__(self) -> None:
        super().__init__(1, "store")
        self._steps: deque[Future[None]] = deque()

    def add(self, step: Callable[[], None]) -> None:
        before = self._steps[-1] if self._steps else None

        def run() -> None:
            if before:
                before.result()
            step()

        self._steps.append(self.submit(run))

    def wait(self, *, leaving: int) -> None:
        while len(self._steps) > leaving:
            self._steps.popleft().result()
