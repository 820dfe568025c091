"""Judges' replies on disk, so that no request is paid for twice. Each is noted with its traces, for erasure."""

from collections.abc import Awaitable, Collection
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple, Protocol

from spanjudge.privacy.tombstones import Tombstones
from spanjudge.storage import layout
from spanjudge.storage.folder import Folder
from spanjudge.storage.sqlite import Database

MAX_REPLIES = 1_000_000

_SCHEMA = """
    PRAGMA secure_delete = ON;
    CREATE TABLE IF NOT EXISTS replies (key TEXT UNIQUE, reply TEXT, first_seq INTEGER);
    CREATE INDEX IF NOT EXISTS replies_by_age ON replies (first_seq);
    CREATE TABLE IF NOT EXISTS concerns (key TEXT, trace_id TEXT, PRIMARY KEY (key, trace_id)) WITHOUT ROWID;
    CREATE TRIGGER IF NOT EXISTS forget AFTER DELETE ON replies BEGIN DELETE FROM concerns WHERE key = old.key; END;
"""


def open_cache(folder: Folder) -> Database:
    return Database(folder.path / layout.REPLIES, _SCHEMA)


class KeptReply(NamedTuple):
    key: str
    reply: str
    trace_ids: list[str]


class ReplyStore(Protocol):
    def get(self, key: str) -> str | Awaitable[str | None] | None: ...

    def put(self, key: str, reply: str, trace_ids: Collection[str], seq: int | None) -> None: ...


class Replies:
    """A folder's cache. Its file is opened at the first question."""

    def __init__(self, folder: Folder) -> None:
        self._folder, self._tombstones = folder, Tombstones(folder)

    @cached_property
    def _database(self) -> Database:
        return open_cache(self._folder)

    def about(
        self, trace_ids: Collection[str] | None, *, seq: int | None = None, repetition: int = 1
    ) -> "CachedReplies":
        """The cache for one evaluation of something made from these traces. With None, no reply is kept.

        A reply expires with the span that has this `seq`, or else like one that arrives now.
        """
        return CachedReplies(self, trace_ids, seq, repetition)

    def get(self, key: str) -> str | None:
        rows = self._database.rows("SELECT reply FROM replies WHERE key = ?", (key,))
        return str(rows[0][0]) if rows else None

    def put(self, key: str, reply: str, trace_ids: Collection[str], seq: int | None) -> None:
        seq = seq or int(self._folder.inbox.clock() * 1e6)
        with self._database.transaction() as db:
            # An erasure sets its tombstones before it deletes replies, so it either shows here or comes after.
            if self._tombstones.traces_among(trace_ids):
                return
            db.execute("INSERT OR IGNORE INTO replies VALUES (?, ?, ?)", (key, reply, seq))
            db.executemany("INSERT OR IGNORE INTO concerns VALUES (?, ?)", ((key, id) for id in trace_ids))
            db.execute("DELETE FROM replies WHERE rowid <= (SELECT max(rowid) FROM replies) - ?", (MAX_REPLIES,))


@dataclass(slots=True)
class CachedReplies:
    """The judge client's `ReplyCache` for one evaluation."""

    replies: ReplyStore
    trace_ids: Collection[str] | None
    seq: int | None
    repetition: int
    _asked: list[str] = field(default_factory=list)

    def key(self, digest: str) -> str:
        """Each repetition has replies of its own. So has each vote of an evaluator that asks one question again."""
        votes = self._asked.count(digest)
        self._asked.append(digest)
        return f"{digest}/{self.repetition}/{votes}" if votes or self.repetition > 1 else digest

    def get(self, key: str) -> str | Awaitable[str | None] | None:
        return self.replies.get(key)

    def put(self, key: str, reply: str) -> None:
        if self.trace_ids is not None:
            self.replies.put(key, reply, self.trace_ids, self.seq)
