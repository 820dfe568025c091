"""Searches all of a data folder, the way someone would who wanted deleted data back."""

import subprocess
import time
from contextlib import suppress
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from spanjudge.privacy.stores import stores


def files_with(folder, *texts):
    """The files that hold any of the texts: in their bytes, so in SQLite's free pages and logs too, or as Parquet."""
    found = set()
    for path in folder.rglob("*"):
        with suppress(FileNotFoundError, IsADirectoryError):  # a server may be at work
            content = _bytes(path)
            if path.suffix == ".parquet":
                content += repr(_rows(path)).encode()
            if any(text.encode() in content for text in texts):
                found.add(path.relative_to(folder).parts[0].partition("-wal")[0])
    return found


def _rows(path):
    """A file that a server is writing gets two seconds to become whole."""
    for _ in range(20):
        with suppress(pa.ArrowInvalid):
            return pq.ParquetFile(path).read().to_pydict()
        time.sleep(0.1)
    return pq.ParquetFile(path).read().to_pydict()


def _bytes(path):
    """Closing a live SQLite file would drop this process's locks on it, so another process reads those."""
    if ".db" in path.name:
        return subprocess.run(["cat", path], capture_output=True).stdout
    return path.read_bytes()


def unclaimed(folder):
    """The files that no registered store owns, so that erasure and backup would pass over them."""
    claimed = {path.relative_to(folder.path) for store in stores(folder) for path in store.paths(folder.path)}
    claimed |= {Path(f"{path}{end}") for path in claimed if path.suffix == ".db" for end in ("-wal", "-shm")}
    files = (path.relative_to(folder.path) for path in folder.path.rglob("*") if path.is_file())
    return [path for path in files if claimed.isdisjoint([path, *path.parents])]
