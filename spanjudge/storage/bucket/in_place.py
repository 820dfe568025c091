"""Reads a backup where it lies. A query fetches the byte ranges that it needs, and no row reaches the local disk."""

import atexit
import io
import shutil
import sqlite3
import tempfile
import threading
import weakref
from collections import OrderedDict
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from datetime import datetime
from functools import cache, partial
from pathlib import Path
from typing import Any, BinaryIO, cast

from fsspec import AbstractFileSystem

from spanjudge.errors import SpanjudgeError
from spanjudge.storage import layout, paths
from spanjudge.storage.bucket import databases
from spanjudge.storage.bucket.client import Bucket, BucketError, MissingObject
from spanjudge.storage.bucket.manifest import Manifest, data_key, read_chunk, read_manifest
from spanjudge.storage.bucket.restoring import write_files
from spanjudge.storage.folder import FORMAT, Folder
from spanjudge.storage.history import FILE as HISTORY
from spanjudge.storage.schema import TableName
from spanjudge.storage.tables import DataFile, Table

CACHE_BYTES = 128 << 20  # a report or `explain` makes many queries of the same columns

_SETTINGS = (HISTORY, layout.POLICY, layout.SAVED_MONITORS)


class BackupFolder(Folder):
    """The backup as it was when this was made. A temporary folder with its settings stands in for it."""

    def __init__(self, url: str) -> None:
        bucket = Bucket(url)
        manifest = read_manifest(bucket)
        path = Path(tempfile.mkdtemp(prefix="spanjudge-backup-")).resolve()
        atexit.register(weakref.finalize(self, _remove, path))  # a command ends before `finalize` would have its turn
        (path / layout.MARKER).write_text(f"{FORMAT}\n")
        with _of_this_backup(bucket):
            write_files(bucket, manifest, manifest.files.keys() & _SETTINGS, path)
        for name in manifest.databases:
            (path / name).touch()
        paths.STAND_INS[path] = cache(partial(_content, bucket, manifest))
        super().__init__(path)
        self.location, self.as_of_s = bucket.url, manifest.made_at.timestamp()
        self.filesystem = objects = _Objects(bucket, manifest)
        weakref.finalize(self, objects.forget)  # caches of the files' footers hold on to it
        self.tables = {name: _Table(path / name, name, objects, manifest) for name in self.tables}

    def require_local(self) -> None:
        self.require_writable()

    def require_writable(self) -> None:
        raise SpanjudgeError(
            f"{self.location} is a backup, which can only be read; `spanjudge restore {self.location} DIR` makes "
            "a data folder of it"
        )


class _Objects(AbstractFileSystem):  # type: ignore[misc]
    """The data files, for DuckDB, whose own S3 reader is an extension that it would have to download."""

    cachable = False

    def __init__(self, bucket: Bucket, manifest: Manifest) -> None:
        super().__init__()
        self.protocol = f"backup{id(self):x}"
        self._bucket, self._files, self._made_at = bucket, manifest.data_files(), manifest.made_at
        self._ranges: OrderedDict[tuple[str, int, int], bytes] = OrderedDict()
        self._held_bytes, self._lock = 0, threading.Lock()

    def info(self, path: str, **_: Any) -> dict[str, Any]:
        if (file := self._files.get(path.rpartition("/")[2])) is None:
            raise FileNotFoundError(path)
        return {"name": path, "size": file.size, "type": "file"}

    def modified(self, path: str) -> datetime:
        return self._made_at

    def _open(self, path: str, *_: Any, **__: Any) -> "_Opened":
        return _Opened(self, path.rpartition("/")[2], self.info(path)["size"])

    def forget(self) -> None:
        self._ranges, self._held_bytes = OrderedDict(), 0

    def fetch(self, name: str, start: int, length: int) -> bytes:
        key = name, start, length
        with self._lock:
            if key in self._ranges:
                self._ranges.move_to_end(key)
                return self._ranges[key]
        with _of_this_backup(self._bucket):
            content = self._bucket.get_range(data_key(name), start, length)
        with self._lock:
            self._held_bytes += 0 if key in self._ranges else len(content)
            self._ranges[key] = content
            while self._held_bytes > CACHE_BYTES:
                self._held_bytes -= len(self._ranges.popitem(last=False)[1])
        return content


class _Opened(io.RawIOBase):
    """DuckDB seeks and then reads, from any thread, so each thread has a position of its own."""

    def __init__(self, objects: _Objects, name: str, size: int) -> None:
        self._objects, self._name, self._size = objects, name, size
        self._positions: dict[int, int] = {}

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        origin = (0, self._positions.get(threading.get_ident(), 0), self._size)[whence]
        self._positions[threading.get_ident()] = origin + offset
        return origin + offset

    def read(self, size: int = -1) -> bytes:
        start = self.tell()
        end = self.seek(self._size if size < 0 else min(start + size, self._size))
        return self._objects.fetch(self._name, start, end - start) if end > start else b""


@dataclass(frozen=True)
class _Object:
    objects: _Objects
    url: str

    def open(self) -> BinaryIO:
        return cast(BinaryIO, self.objects.open(self.url))


class _Table(Table):
    def __init__(self, path: Path, name: TableName, objects: _Objects, manifest: Manifest) -> None:
        super().__init__(path, name)
        self._stored = manifest.tables[name]
        urls = {f"{objects.protocol}://{name}/{file.name}": file for file in self._stored.files}
        self._files = [
            DataFile(Path(url), file.rows, file.size, file.bounds, _Object(objects, url)) for url, file in urls.items()
        ]

    def files(self) -> list[DataFile]:
        return self._files

    def position(self) -> int:
        return self._stored.position


def _content(bucket: Bucket, manifest: Manifest, name: str) -> bytes | None:
    with _of_this_backup(bucket):
        if name in manifest.databases:
            with closing(sqlite3.connect(":memory:")) as database:
                databases.load(bucket, manifest.databases[name], database)
                return database.serialize()
        return read_chunk(bucket, manifest.files[name].chunk) if name in manifest.files else None


@contextmanager
def _of_this_backup(bucket: Bucket) -> Iterator[None]:
    try:
        yield
    except MissingObject as error:
        raise BucketError(
            f"{error}. A newer backup has probably replaced the one that was opened: run the command again, "
            "or make a new Store"
        ) from None


def _remove(path: Path) -> None:
    paths.STAND_INS.pop(path, None)
    shutil.rmtree(path, ignore_errors=True)
