"""A data folder: where its parts lie, and which format they are in."""

import fcntl
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock, Timeout

from spanjudge.errors import SpanjudgeError
from spanjudge.storage import layout
from spanjudge.storage.durable import write_durably
from spanjudge.storage.inbox import Inbox
from spanjudge.storage.schema import CONTENT, TableName
from spanjudge.storage.tables import Table

FORMAT = 1
UNFINISHED = "unfinished backup"  # the marker of a copy that is still being made


class Folder:
    """Opens a data folder, making it first if need be."""

    def __init__(self, path: Path) -> None:
        self.path = path.expanduser().resolve()
        if self.path.is_file():
            raise SpanjudgeError(f"the data folder {path} is a file")
        marker = self.path / layout.MARKER
        if not marker.exists():
            self._create(marker)
        found = marker.read_text().strip()
        if found == UNFINISHED:
            raise SpanjudgeError(f"{path} is a backup that was cut short; remove it, and make it again")
        if found != str(FORMAT):
            raise SpanjudgeError(
                f"{path} is in data format {found[:20]!r}, and this spanjudge reads format {FORMAT}. "
                "A newer release wrote it: upgrade spanjudge."
            )
        self.inbox = Inbox(self.path / layout.INBOX)
        self.tables: dict[TableName, Table] = {name: Table(self.path / name, name) for name in CONTENT}

    def lock(self, role: str) -> FileLock:
        """The lock that makes its holder the folder's one `writer` or `server`. It dies with its process."""
        return FileLock(self.path / f"{role}.lock", thread_local=False)

    def has_server(self) -> bool:
        try:
            with self.lock("server").acquire(blocking=False):
                return False
        except Timeout:
            return True

    @contextmanager
    def reading(self) -> Iterator[None]:
        """Ask the writer to keep files that compaction has replaced. This holds up no write."""
        with self._flock(fcntl.LOCK_SH):
            yield

    def is_being_read(self) -> bool:
        try:
            with self._flock(fcntl.LOCK_EX | fcntl.LOCK_NB):
                return False
        except BlockingIOError:
            return True

    @contextmanager
    def _flock(self, mode: int) -> Iterator[None]:
        descriptor = os.open(self.path, os.O_RDONLY)
        try:
            fcntl.flock(descriptor, mode)
            yield
        finally:
            os.close(descriptor)

    def _create(self, marker: Path) -> None:
        self.path.mkdir(parents=True, exist_ok=True)
        if not any(self.path.iterdir()):  # a folder that holds other things keeps its mode; our parts are private
            self.path.chmod(0o700)
        with self.lock("open"):
            if not marker.exists():
                for name in CONTENT:
                    Table(self.path / name, name).create()
                write_durably(marker, f"{FORMAT}\n".encode())
