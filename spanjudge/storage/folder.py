"""A data folder: where its parts lie, and which format they are in."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from filelock import FileLock

from spanjudge.errors import SpanjudgeError, UsageError, require_posix
from spanjudge.storage import layout
from spanjudge.storage.backup_log import read_log
from spanjudge.storage.durable import sync, write_durably
from spanjudge.storage.inbox import Inbox
from spanjudge.storage.locks import flock, has_server, is_locked
from spanjudge.storage.paths import is_read_only, local_path
from spanjudge.storage.schema import CONTENT, TableName
from spanjudge.storage.tables import Table

FORMAT = 2
UNFINISHED = "unfinished backup"  # the marker of a copy that is still being made


class Folder:
    """Opens a data folder, making it first if need be."""

    filesystem: Any = None  # through which DuckDB reads data files that are not on this machine
    as_of_s: float | None = None  # of a backup in a bucket: it lacks what came later

    def __init__(self, path: Path) -> None:
        require_posix("a data folder or a backup", "give a server's address as --url or SPANJUDGE_URL")
        self.path = local_path(path)
        self.location = str(self.path)  # for messages
        self.read_only = is_read_only(self.path)
        if self.path.is_file():
            raise SpanjudgeError(f"the data folder {path} is a file")
        marker = self.path / layout.MARKER
        if not marker.exists():
            self._create(marker)
        found = marker.read_text().strip()
        if found == UNFINISHED:
            raise SpanjudgeError(f"{path} is a backup that was cut short; remove it, and make it again")
        if found not in ("1", str(FORMAT)):
            raise SpanjudgeError(
                f"{path} is in data format {found[:20]!r}, and this spanjudge reads format {FORMAT}. "
                "A newer release wrote it: upgrade spanjudge."
            )
        self.tables: dict[TableName, Table] = {name: Table(self.path / name, name) for name in CONTENT}
        if found == "1" and not self.read_only:
            self._upgrade(marker)
        self.inbox = Inbox(self.path / layout.INBOX)

    def lock(self, role: str) -> FileLock:
        """The lock that makes its holder the folder's one `writer` or `server`. It dies with its process."""
        return FileLock(self.path / f"{role}.lock", thread_local=False)

    def require_writable(self) -> None:
        if self.read_only:
            raise SpanjudgeError(f"the data folder {self.path} is read-only, so nothing can be stored in it")

    def require_local(self) -> None:
        """For what may only look, but needs the files themselves or runs evaluators. A backup in a bucket refuses."""

    def backed_up_s(self) -> dict[str, float]:
        """By a bucket's address, when the last good backup to it began."""
        if self.as_of_s is not None:
            return {self.location: self.as_of_s}
        return {url: at_s for url, each in read_log(self.path).outcomes.items() if (at_s := each.succeeded_s)}

    def has_server(self) -> bool:
        return has_server(self.path)

    def is_settled(self) -> bool:
        """Whether a read has nothing to wait for: no row in the inbox, no erasure and no upgrade."""
        progress = self.inbox.progress()
        is_written = progress.written_seq >= progress.last_seq and not progress.waiting_bytes
        return is_written and not layout.erasure_orders(self.path) and not (self.path / layout.REREAD).exists()

    @contextmanager
    def reading(self) -> Iterator[None]:
        """Ask the writer to keep files that compaction has replaced. This holds up no write."""
        with flock(self.path):
            yield

    def is_being_read(self) -> bool:
        return is_locked(self.path, exclusive=True)

    def _upgrade(self, marker: Path) -> None:
        """From format 1. Safe to kill at any line.

        Once the marker has changed no older release opens the folder, so each SQLite file can upgrade itself when it
        is next opened.
        """
        with self.lock("open"):
            if marker.read_text().strip() != "1":
                return
            if self.has_server():
                raise SpanjudgeError(f"an older spanjudge is serving {self.path}; stop it, then try again")
            with self.lock("writer"):
                self.tables["annotations"].restate()  # the one table that has nulls in a column with bounds
                write_durably(self.path / layout.REREAD, b"")
                write_durably(marker, f"{FORMAT}\n".encode())

    def _create(self, marker: Path) -> None:
        self.path.mkdir(parents=True, exist_ok=True)
        if not any(self.path.iterdir()):  # a folder that holds other things keeps its mode; our parts are private
            self.path.chmod(0o700)
        with self.lock("open"):
            if not marker.exists():
                for name in CONTENT:
                    Table(self.path / name, name).create()
                write_durably(marker, f"{FORMAT}\n".encode())


@contextmanager
def new_copy(target: Path) -> Iterator[Path]:
    """Gives a new or empty folder to fill. It refuses to open until the block has ended well."""
    target = local_path(target)
    if (marker := target / layout.MARKER).is_file() and marker.read_bytes().strip() == UNFINISHED.encode():
        raise UsageError(
            f"{target} holds a backup or restore that was cut short or still runs; remove it, and try again"
        )
    if target.exists() and (target.is_file() or any(target.iterdir())):
        raise UsageError(f"{target} is not an empty folder; choose a new one")
    target.mkdir(parents=True, exist_ok=True)
    target.chmod(0o700)
    write_durably(marker, f"{UNFINISHED}\n".encode())
    yield target
    for path in target.rglob("*"):
        sync(path)
    write_durably(marker, b"%d\n" % FORMAT)
