"""SQLite, set up the one way in which every file of the data folder uses it."""

import sqlite3
import threading
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, closing, contextmanager, nullcontext
from pathlib import Path
from typing import Any

import msgspec
from filelock import FileLock, Timeout

from spanjudge.errors import SpanjudgeError, StorageUnavailable
from spanjudge.storage.locks import has_server
from spanjudge.storage.paths import STAND_INS, is_read_only

OLDEST_SQLITE = (3, 35)  # for RETURNING
BUSY_TIMEOUT_S = 30
WAL_KEPT_BYTES = 64 << 20

AMONG = "IN (SELECT value FROM json_each(?))"  # takes one value, a list from `as_json`, however long


class Database:
    """One SQLite file, shared between threads and processes.

    A commit always survives the death of the process. With `durable`, it also survives a power cut.
    """

    def __init__(
        self, path: Path, schema: str, *, upgrade: str = "", durable: bool = False, page_bytes: int = 4_096
    ) -> None:
        """`upgrade` is the SQL that brings a file of format 1 up to date. It runs once, atomically, before `schema`."""
        if sqlite3.sqlite_version_info < OLDEST_SQLITE:
            raise SpanjudgeError(
                f"this Python uses SQLite {sqlite3.sqlite_version}, and spanjudge needs 3.35 or newer; "
                "install a newer Python, such as one from `uv python install`"
            )
        self.path = path
        self._lock = threading.RLock()
        read_only = is_read_only(path.parent)
        is_followed = read_only and Path(f"{path}-wal").exists() and has_server(path.parent)
        # Before SQLite 3.51.3, a commit during another process's checkpoint can lose a later one ("the WAL-reset
        # bug"). A checkpoint runs inside the commit that sets it off, so taking turns at writing rules that out.
        self._turn: AbstractContextManager[object] = nullcontext()
        if durable and not read_only:
            self._turn = FileLock(path.with_suffix(".lock"), BUSY_TIMEOUT_S, thread_local=False, poll_interval=0.001)
        # SQLite does not wait for its own lock when it first switches to WAL, so openers take turns.
        with nullcontext() if read_only else FileLock(path.parent / "open.lock"), self._guard():
            self._connection = _open_read_only(path, is_followed) if read_only else _open(path, durable, page_bytes)
            if upgrade:
                self._upgrade(upgrade)
            self._connection.executescript(f"{'' if is_followed else schema}; PRAGMA query_only = {read_only}")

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
        with self._guard(), self._turn, self._connection:
            self._connection.execute("BEGIN IMMEDIATE")
            yield self._connection

    def has_table(self, name: str) -> bool:
        return bool(self.rows("SELECT 1 FROM sqlite_master WHERE name = ?", (name,)))

    def truncate_log(self) -> bool:
        """Empty the write-ahead log, which still has deleted rows. Returns False if a reader keeps it from that."""
        return not self.rows("PRAGMA wal_checkpoint(TRUNCATE)")[0][0]

    def shrink(self) -> None:
        """Give free pages back to the file system, and with them all trace of deleted rows."""
        with self._guard(), self._turn:
            self.rows("VACUUM")
            if not self.truncate_log():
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
            except Timeout as error:
                raise StorageUnavailable(f"{self.path.name}: database is locked") from error
            except sqlite3.DatabaseError as error:
                raise StorageUnavailable(f"{self.path.name}: {error}") from error


def as_json(value: object) -> str:
    return msgspec.json.encode(value).decode()


def _open(path: Path, durable: bool, page_bytes: int) -> sqlite3.Connection:
    if not path.exists():  # opening and closing a live file would drop this process's locks on it
        path.touch(mode=0o600)
    connection = _connect(path.absolute().as_uri())
    connection.executescript(f"""
        PRAGMA page_size = {page_bytes};
        PRAGMA journal_mode = WAL;
        PRAGMA journal_size_limit = {WAL_KEPT_BYTES};
        PRAGMA synchronous = {"FULL" if durable else "NORMAL"};
        PRAGMA fullfsync = ON;
        PRAGMA secure_delete = OFF;
    """)
    return connection


def _open_read_only(path: Path, is_followed: bool) -> sqlite3.Connection:
    """A file that a server has open is followed. Any other is copied into memory, where it can be upgraded."""
    has_log = Path(f"{path}-wal").exists()
    uri = f"{path.absolute().as_uri()}?{'mode=ro' if has_log else 'immutable=1'}"
    if is_followed:
        return _connect(uri)
    copy = _connect(":memory:")
    if fetch := STAND_INS.get(path.parent):
        if content := fetch(path.name):
            copy.deserialize(content)
    elif path.exists():
        with closing(_connect(uri)) as stored:
            stored.backup(copy)
    return copy


def _connect(uri: str) -> sqlite3.Connection:
    return sqlite3.connect(uri, BUSY_TIMEOUT_S, isolation_level=None, check_same_thread=False, uri=True)
