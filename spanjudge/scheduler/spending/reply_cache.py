"""Judges' replies on disk, so that no request is paid for twice. Each is noted with its traces, for erasure."""

from collections.abc import Collection
from dataclasses import dataclass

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


@dataclass(frozen=True, slots=True)
class CachedReplies:
    """The judge client's `ReplyCache` while it judges something made from these traces."""

    database: Database
    tombstones: Tombstones
    trace_ids: Collection[str]
    first_seq: int  # of the target's first span, with which the reply expires

    def get(self, key: str) -> str | None:
        rows = self.database.rows("SELECT reply FROM replies WHERE key = ?", (key,))
        return str(rows[0][0]) if rows else None

    def put(self, key: str, reply: str) -> None:
        with self.database.transaction() as db:
            # An erasure sets its tombstones before it deletes replies, so it either shows here or comes after.
            if self.tombstones.traces_among(self.trace_ids):
                return
            db.execute("INSERT OR IGNORE INTO replies VALUES (?, ?, ?)", (key, reply, self.first_seq))
            db.executemany("INSERT OR IGNORE INTO concerns VALUES (?, ?)", ((key, id) for id in self.trace_ids))
            db.execute("DELETE FROM replies WHERE rowid <= (SELECT max(rowid) FROM replies) - ?", (MAX_REPLIES,))
