"""Data files that cannot be read. Each is marked when first met, named in a warning, and left out from then on."""

import functools
import logging
from pathlib import Path

from spanjudge.errors import StorageUnavailable

log = logging.getLogger(__name__)


class DamagedFile(StorageUnavailable):
    """Trying again leaves the file out."""


def mark(path: Path) -> DamagedFile:
    marks = path.parent / "_damaged"
    marks.mkdir(exist_ok=True)
    (marks / path.stem).write_text("unreadable" if path.exists() else "missing")
    return DamagedFile(notice(path))


def marked(table: Path) -> set[Path]:
    """The table's damaged files. One that was changed after it was marked, as by a restore, gets another chance."""
    found = set()
    for each in (table / "_damaged").glob("*"):
        path = table / f"{each.name}.parquet"
        if not path.exists() or path.stat().st_ctime_ns <= each.stat().st_mtime_ns:
            found.add(path)
    return found


def given_up(path: Path) -> bool:
    """Whether someone deleted the file after it was found unreadable."""
    return not path.exists() and (path.parent / "_damaged" / path.stem).read_text() == "unreadable"


def notice(path: Path) -> str:
    if not path.exists():
        return f"the data file {path} is missing, and its rows are left out. Copy it back from a backup"
    return f"the data file {path} is damaged, and its rows are left out. Copy it back from a backup, or delete it"


@functools.lru_cache(maxsize=1_024)
def warn_once(path: Path) -> None:
    log.warning("%s", notice(path))
