"""SQLite, set up the one way in which every file of the data folder uses it."""

import sqlite3
import threading
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

from filelock import FileLock

from spanjudge.errors import StorageUnavailable

BUSY_TIMEOUT_S = 30
WAL_KEPT_BYTES = 64 << 20


class Database:
    """One SQLite file, shared between threads and processes.

    A commit always survives the death of the process. With `durable`, it also survives a power cut.
    """

    def __init__(
        self, path: Path, schema: str, *, upgrade: str = "", durable: bool = False, page_bytes: int = 4_096
    ) -> None:
        """`upgrade` is the SQL that brings a file of format 1 up to date. It runs once, atomically, before `schema`."""
        self.path = path
        self._lock = threading.RLock()
        # SQLite does not wait for its own lock when it first switches to WAL, so openers take turns.
        with FileLock(path.parent / "open.lock"), self._guard():
            if not path.exists():  # opening and closing a live file would drop this process's locks on it
                path.touch(mode=0o600)
            self._connection = sqlite3.connect(path, BUSY_TIMEOUT_S, isolation_level=None, check_same_thread=False)
            self._connection.executescript(f"""
                PRAGMA page_size = {page_bytes};
                PRAGMA journal_mode = WAL;
                PRAGMA journal_size_limit = {WAL_KEPT_BYTES};
                PRAGMA synchronous = {"FULL" if durable else "NORMAL"};
                PRAGMA secure_delete = OFF;
            """)
            if upgrade:
                self._upgrade(upgrade)
            self._connection.executescript(schema)

    def _upgrade(self, script: str) -> None:
        if not self.rows("PRAGMA user_version")[0][0]:
            needed = script if self.rows("SELECT 1 FROM sqlite_master") else ""  # a new file has nothing to upgrade
            self._connection.executescript(f"BEGIN IMMEDIATE; {needed}; PRAGMA user_version = 2; COMMIT;")

    def rows(self, sql: str, values: Sequence[object] = ()) -> list[Any]:
        """Run one statement, in a transaction of its own."""
        with self.scan(sql, values) as rows:
            return rows.fetchall()

    @contextmanager
    def scan(self, sql: str, values: Sequence[object] = ()) -> Iterator[sqlite3.Cursor]:
        """Like `rows`, for a reader that may stop early."""
        with self._guard(), closing(self._connection.execute(sql, values)) as rows:
            yield rows

    @contextmanager
    def transaction(self) -> Iterator[sqlite3.Connection]:
        """Hold the write lock; commit on leaving, or roll back on an error."""
        with self._guard(), self._connection:
            self._connection.execute("BEGIN IMMEDIATE")
            yield self._connection

    def shrink(self) -> None:
        """Give free pages back to the file system, and with them all trace of deleted rows."""
        self.rows("VACUUM")
        if self.rows("PRAGMA wal_checkpoint(TRUNCATE)")[0][0]:
            raise StorageUnavailable(f"{self.path.name} is in use by a long read; try again")

    def close(self) -> None:
        with self._lock:
            self._connection.close()

    def __del__(self) -> None:
        if hasattr(self, "_connection"):
            self._connection.close()

    @contextmanager
    def _guard(self) -> Iterator[None]:
        with self._lock:
            try:
                yield
            except sqlite3.DatabaseError as error:
                raise StorageUnavailable(f"{self.path.name}: {error}") from error
