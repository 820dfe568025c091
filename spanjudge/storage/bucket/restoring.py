"""Makes a data folder of a backup."""

import os
import sqlite3
from collections.abc import Iterable
from contextlib import closing
from pathlib import Path

from spanjudge.errors import SpanjudgeError
from spanjudge.storage import layout
from spanjudge.storage.backup_log import changing
from spanjudge.storage.bucket import databases
from spanjudge.storage.bucket.client import Bucket, MissingObject
from spanjudge.storage.bucket.manifest import Manifest, checked, data_key, read_chunk, read_manifest
from spanjudge.storage.bucket.transfers import overlapped
from spanjudge.storage.folder import new_copy
from spanjudge.storage.tables import Table


def restore(url: str, target: Path) -> Manifest:
    bucket = Bucket(url)
    manifest = read_manifest(bucket)
    with new_copy(target) as target:
        while True:
            try:
                _fetch(bucket, manifest, target)
                break
            except MissingObject as error:
                if (newer := read_manifest(bucket)).id == manifest.id:
                    raise SpanjudgeError(f"the backup is not whole: {error}") from None
                manifest = newer  # it has replaced ours meanwhile, and shares most of the data files
        for name, table in manifest.tables.items():
            Table(target / name, name).adopt([target / name / file.name for file in table.files], table.position)
        with changing(target) as log:
            log.known[bucket.url] = [manifest.id]
    return manifest


def write_files(bucket: Bucket, manifest: Manifest, names: Iterable[str], target: Path) -> None:
    def write(name: str) -> None:
        file = manifest.files[name]
        _private(target / name).write_bytes(read_chunk(bucket, file.chunk))
        os.utime(target / name, ns=(file.modified_ns, file.modified_ns))

    list(overlapped(write, names))


def _fetch(bucket: Bucket, manifest: Manifest, target: Path) -> None:
    wanted = {target / name / file.name: file for name, table in manifest.tables.items() for file in table.files}
    for path in list(target.rglob("*")):  # of an earlier try
        if path.is_file() and path not in wanted and path != target / layout.MARKER:
            path.unlink()

    def fetch(path: Path) -> None:
        key = data_key(path.name)
        content = checked(bucket, key, bucket.get(key), wanted[path].digest)
        _private(path).write_bytes(content)

    list(overlapped(fetch, [path for path in wanted if not path.exists()]))
    write_files(bucket, manifest, manifest.files, target)
    for name, stored in manifest.databases.items():
        with closing(sqlite3.connect(_private(target / name))) as database:
            databases.load(bucket, stored, database)


def _private(path: Path) -> Path:
    path.parent.mkdir(mode=0o700, exist_ok=True)
    path.touch(mode=0o600)
    return path
