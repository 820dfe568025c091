"""The durable queue between whoever has rows and the one writer. What `put` has taken is never lost."""

import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import pyarrow as pa

from spanjudge.errors import StorageUnavailable
from spanjudge.storage.schema import TableName
from spanjudge.storage.sqlite import Database

MAX_BYTES = 512 << 20
IDLE_BYTES = 1 << 20
# SQLite writes each byte twice. A batch of spans repeats itself so much that compressing it first takes far less time.
COMPRESSED_FROM_BYTES = 64 << 10

Encoding = Literal["protobuf", "json", "arrow"]
Clock = Callable[[], float]

_SCHEMA = """
    CREATE TABLE IF NOT EXISTS entries (
        last_seq INTEGER PRIMARY KEY, received_us INTEGER, "table" TEXT, encoding TEXT, count INTEGER,
        imported INTEGER, body BLOB, size INTEGER);  -- a body that is shorter than its size is compressed
    CREATE TABLE IF NOT EXISTS head AS SELECT 0 AS last_seq, 0 AS written_seq, 0 AS bytes;
    CREATE TABLE IF NOT EXISTS counters (name TEXT PRIMARY KEY, value INTEGER);
"""
_UPGRADE = "ALTER TABLE entries ADD COLUMN size INTEGER; UPDATE entries SET size = length(body)"
_INSERT = "INSERT INTO entries VALUES (?, ?, ?, ?, ?, ?, ?, ?)"
_ZSTD = pa.Codec("zstd", -1)


class InboxFull(StorageUnavailable):
    """The writer is behind by more than the inbox may hold."""


@dataclass(frozen=True, slots=True)
class Entry:
    """One OTLP request, or one Arrow stream of annotations. It yields at most `count` rows."""

    table: TableName
    encoding: Encoding
    packed: bytes  # the body, compressed if it is shorter than `full_size`
    count: int
    imported: bool = False
    full_size: int = 0

    @property
    def size(self) -> int:
        return self.full_size or len(self.packed)

    @property
    def body(self) -> bytes:
        """Inflated only now, so that it is still in the processor's cache when it is decoded."""
        if len(self.packed) < self.full_size:
            with suppress(OSError):  # a damaged body goes on to become a dead letter, and holds up no other
                return bytes(_ZSTD.decompress(self.packed, self.full_size, asbytes=True))
        return self.packed

    def with_body(self, body: bytes) -> "Entry":
        return Entry(self.table, self.encoding, body, self.count, self.imported)


@dataclass(frozen=True, slots=True)
class Queued:
    """An entry with its place in the order of arrival: it owns the `count` numbers that end at `last_seq`."""

    entry: Entry
    last_seq: int
    received_us: int


@dataclass(frozen=True, slots=True)
class Stretch:
    """The entries with `after < last_seq <= through`."""

    after: int
    through: int
    size: int


@dataclass(frozen=True, slots=True)
class WriterProgress:
    """How far the writer has come."""

    last_seq: int  # of the newest entry taken
    written_seq: int  # every row up to here is in the tables
    reached_s: float  # every entry that arrived before this time is in the tables
    waiting_bytes: int


class Inbox:
    def __init__(self, path: Path, *, max_bytes: int = MAX_BYTES, clock: Clock = time.time) -> None:
        self.database = Database(path, _SCHEMA, upgrade=_UPGRADE, durable=True, page_bytes=32_768)
        self._max_bytes = max_bytes
        self.clock = clock

    def put(self, entries: Sequence[Entry], counts: dict[str, int] | None = None) -> int:
        """Store the entries and add to the named counters, in one commit. Returns the last `seq` given out.

        Raises `StorageUnavailable` if nothing was stored.
        """
        stored = [_stored(entry) for entry in entries]
        with self.database.transaction() as db:
            seq, waiting = db.execute("SELECT last_seq, bytes FROM head").fetchone()
            # Annotations have room of their own, so that a flood of spans cannot keep out work already paid for.
            limit = self._max_bytes * (2 if all(entry.table == "annotations" for entry in entries) else 1)
            if entries and waiting >= limit:
                raise InboxFull(f"the inbox holds {waiting >> 20} MiB that the writer has yet to store; try again")
            now_us = int(self.clock() * 1e6)
            for entry, columns in zip(entries, stored, strict=True):
                # Never below the clock, so an inbox that was lost or restored cannot reuse numbers in the tables.
                seq = max(seq, now_us) + max(entry.count, 1)
                waiting += entry.size
                db.execute(_INSERT, (seq, now_us, *columns))
            db.execute("UPDATE head SET last_seq = ?, bytes = ?", (seq, waiting))
            db.executemany(
                "INSERT INTO counters VALUES (?, ?) ON CONFLICT DO UPDATE SET value = value + excluded.value",
                (counts or {}).items(),
            )
        return int(seq)

    def mark(self, *, after: int = 0) -> int:
        """Add an entry of no rows, even to a full inbox, and return its `seq`: one past `after` and all so far."""
        with self.database.transaction() as db:
            ((seq,),) = db.execute("UPDATE head SET last_seq = max(last_seq, ?) + 1 RETURNING last_seq", (after,))
            db.execute(_INSERT, (seq, int(self.clock() * 1e6), *_stored(Entry("spans", "protobuf", b"", 0))))
        return int(seq)

    def read(self, *, after: int, max_bytes: int) -> list[Queued]:
        """The entries of the next `stretch`, or of a later one if the writer has just stored those."""
        while stretch := self.stretch(after=after, max_bytes=max_bytes):
            if entries := self.entries(stretch):
                return entries
        return []

    def entries(self, stretch: Stretch) -> list[Queued]:
        sql = "SELECT * FROM entries WHERE last_seq > ? AND last_seq <= ? ORDER BY last_seq"
        return [
            Queued(Entry(table, encoding, body, count, bool(imported), size), last_seq, received_us)
            for last_seq, received_us, table, encoding, count, imported, body, size in self.database.rows(
                sql, (stretch.after, stretch.through)
            )
        ]

    def stretch(self, *, after: int, max_bytes: int) -> Stretch | None:
        """The oldest entries past `after`: at least one if there is any, and no more once `max_bytes` is reached."""
        through, total = after, 0
        sql = "SELECT last_seq, size FROM entries WHERE last_seq > ? ORDER BY last_seq"
        with self.database.scan(sql, (after,)) as rows:
            for last_seq, size in rows:
                through, total = last_seq, total + size
                if total >= max_bytes:
                    break
        return Stretch(after, through, total) if through > after else None

    def copy_to(self, copy: "Inbox", rewrite: Callable[[Queued], Entry]) -> None:
        """Fill a new inbox with what now waits in this one, less what reaches the tables meanwhile."""
        progress = self.progress()
        reached, waiting = progress.written_seq, 0
        with copy.database.transaction() as db:
            while reached < progress.last_seq and (batch := self.read(after=reached, max_bytes=IDLE_BYTES)):
                for queued in batch:
                    entry, reached = rewrite(queued), queued.last_seq
                    waiting += entry.size
                    db.execute(_INSERT, (reached, queued.received_us, *_stored(entry)))
            head = (max(reached, progress.last_seq), progress.written_seq, waiting)
            db.execute("UPDATE head SET last_seq = ?, written_seq = ?, bytes = ?", head)
            db.executemany("INSERT INTO counters VALUES (?, ?)", self.counters().items())

    def discard(self, *, through: int) -> None:
        """Drop entries whose rows are in the tables."""
        with self.database.transaction() as db:
            (size,) = db.execute("SELECT total(size) FROM entries WHERE last_seq <= ?", (through,)).fetchone()
            db.execute("DELETE FROM entries WHERE last_seq <= ?", (through,))
            db.execute("UPDATE head SET written_seq = max(written_seq, ?), bytes = bytes - ?", (through, int(size)))

    def shrink(self, *, quiet_s: float) -> None:
        """Give back the disk space that a burst took, once nothing has come for `quiet_s`."""
        files = (self.database.path, Path(f"{self.database.path}-wal"))
        if sum(file.stat().st_size for file in files if file.exists()) > IDLE_BYTES:
            progress = self.progress()
            if not progress.waiting_bytes and self.clock() * 1e6 - progress.last_seq >= quiet_s * 1e6:
                self.database.shrink()

    def progress(self) -> WriterProgress:
        now = self.clock()
        ((last_seq, written_seq, waiting, oldest_us),) = self.database.rows(
            "SELECT *, (SELECT received_us FROM entries ORDER BY last_seq LIMIT 1) FROM head"
        )
        return WriterProgress(last_seq, written_seq, now if oldest_us is None else min(oldest_us / 1e6, now), waiting)

    def counters(self) -> dict[str, int]:
        return dict(self.database.rows("SELECT name, value FROM counters"))


def _stored(entry: Entry) -> tuple[object, ...]:
    packed = entry.packed
    if len(packed) == entry.size >= COMPRESSED_FROM_BYTES:
        packed = min(packed, _ZSTD.compress(packed, asbytes=True), key=len)
    return entry.table, entry.encoding, entry.count, entry.imported, packed, entry.size
