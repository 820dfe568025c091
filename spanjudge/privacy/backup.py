"""Copies a data folder that may be in use. The copy is a data folder itself."""

import shutil
from contextlib import closing
from pathlib import Path

from spanjudge.errors import UsageError
from spanjudge.storage import layout
from spanjudge.storage.durable import sync, write_durably
from spanjudge.storage.folder import FORMAT, UNFINISHED, Folder
from spanjudge.storage.inbox import Inbox
from spanjudge.storage.paths import local_path
from spanjudge.storage.schema import TableName
from spanjudge.storage.sqlite import Database
from spanjudge.storage.tables import Table

# Each part is copied before those that it points into, so none is ahead of them: cursors and jobs, then the inbox,
# then the tables, which by then hold whatever has left the inbox.
_TABLES: tuple[TableName, ...] = ("annotations", "logs", "spans")


def back_up(folder: Folder, target: Path) -> None:
    """The copy has all that was acknowledged before this call."""
    target = local_path(target)
    if target.is_relative_to(folder.path):
        raise UsageError(f"{target} is inside the data folder; choose a place outside it")
    if target.exists() and (target.is_file() or any(target.iterdir())):
        raise UsageError(f"{target} is not an empty folder; choose a new one")
    target.mkdir(parents=True, exist_ok=True)
    target.chmod(0o700)
    write_durably(target / layout.MARKER, f"{UNFINISHED}\n".encode())
    with folder.lock("erasure"), folder.reading():
        for path in layout.databases(folder.path):
            with closing(Database(path, "")) as database:
                database.rows("VACUUM INTO ?", (str(target / path.name),))
        positions = [folder.tables[name].copy_to(Table(target / name, name)) for name in _TABLES]
        _copy_small_files(folder.path, target)
    with closing((inbox := Inbox(target / layout.INBOX)).database):
        inbox.mark(after=max(positions))  # so that monitors go on to the rows that came during the copy
    for path in target.rglob("*"):
        sync(path)
    write_durably(target / layout.MARKER, b"%d\n" % FORMAT)


def _copy_small_files(source: Path, target: Path) -> None:
    for path in layout.small_files(source):
        copy = target / path.relative_to(source)
        copy.parent.mkdir(mode=0o700, exist_ok=True)
        shutil.copy(path, copy)
