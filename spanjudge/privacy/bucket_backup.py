"""Backs a data folder up to a bucket, sending only what the bucket lacks. Safe to kill at any line."""

import secrets
import shutil
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path

import msgspec

from spanjudge.errors import Conflict, SpanjudgeError
from spanjudge.privacy import tables
from spanjudge.privacy.orders import POLL_S, failure
from spanjudge.privacy.stores import copy_store, stores
from spanjudge.storage import backup_log, damage, layout
from spanjudge.storage.bucket import databases
from spanjudge.storage.bucket import manifest as stored
from spanjudge.storage.bucket.client import Bucket
from spanjudge.storage.bucket.manifest import Manifest, StoredDataFile, StoredFile, StoredTable
from spanjudge.storage.bucket.transfers import overlapped
from spanjudge.storage.folder import Folder
from spanjudge.storage.inbox import Inbox
from spanjudge.storage.parquet import is_damaged
from spanjudge.storage.schema import TableName
from spanjudge.storage.tables import DataFile

Versions = dict[TableName, tuple[list[DataFile], int]]


@dataclass(frozen=True)
class Sent:
    url: str
    total_bytes: int  # that the backup takes in the bucket
    sent_bytes: int
    removed_objects: int

    def __str__(self) -> str:
        sizes = f"{self.sent_bytes / 1e6:,.2f} of {self.total_bytes / 1e6:,.2f} MB"
        return f"sent {sizes}, and removed {self.removed_objects:,} old objects"


def back_up_to_bucket(folder: Folder, url: str, catch_up: Callable[[], None]) -> Sent:
    """The backup has all that was acknowledged before this call. `catch_up` is the writer's."""
    folder.require_writable()
    began_s = folder.inbox.clock()
    try:
        bucket = Bucket(url)
        with _between_erasures(folder, catch_up), _staging(folder) as staging:
            sent = _Backup(folder, bucket).make(staging, catch_up, began_s)
    except (SpanjudgeError, OSError) as error:
        with suppress(SpanjudgeError, OSError):
            backup_log.note_failure(folder.path, url, folder.inbox.clock(), str(error))
        raise
    backup_log.note_success(folder.path, url, began_s)
    return sent


class _Backup:
    def __init__(self, folder: Folder, bucket: Bucket) -> None:
        self._folder, self._bucket = folder, bucket
        self._previous, self._tag = stored.find_manifest(bucket)
        known = {id for ids in backup_log.read_log(folder.path).known.values() for id in ids}
        if self._previous and self._previous.id not in known:
            raise Conflict(
                f"{bucket.url} holds the backup of another data folder, made {self._previous.made_at:%Y-%m-%d %H:%M} "
                "UTC, and is left as it is; give each folder a prefix of its own"
            )
        self._earlier = self._previous.data_files() if self._previous else {}
        self._sizes = bucket.sizes(stored.OBJECTS)  # with those of a backup that was cut short, which serve as well
        self._sent: list[int] = []

    def make(self, staging: Path, catch_up: Callable[[], None], began_s: float) -> Sent:
        with backup_log.changing(self._folder.path) as log:  # so that an erasure names it, even if this is cut short
            log.known.setdefault(self._bucket.url, [])
        with self._folder.reading():
            versions = _snapshot(self._folder, staging, catch_up)
            self._require_no_loss()
            sent_tables = {
                name: StoredTable(position, list(overlapped(self._send_data_file, files)))
                for name, (files, position) in versions.items()
            }
        orders = {store.database: store.order for store in stores(self._folder) if store.database}
        made_at = datetime.fromtimestamp(began_s, UTC)
        manifest = Manifest(id=secrets.token_hex(16), made_at=made_at, tables=sent_tables, databases={}, files={})
        self._send_staged(staging, orders, manifest)
        size, keys = self._commit(manifest), manifest.keys()
        if unused := [key for key in self._sizes if key not in keys and stored.is_ours(key)]:
            self._bucket.delete(unused)
        return Sent(self._bucket.url, size + sum(self._sizes[key] for key in keys), size + sum(self._sent), len(unused))

    def _require_no_loss(self) -> None:
        """A backup leaves out a damaged file, and would so delete the good copy just when it is needed."""
        for file in (file for table in self._folder.tables.values() for file in table.damaged()):
            key = stored.data_key(file.path.name)
            if file.path.name in self._earlier and key in self._sizes and not damage.given_up(file.path):
                raise SpanjudgeError(
                    f"the data file {file.path} cannot be read, so the last backup is kept; "
                    f"copy {self._bucket.url}/{key} in its place"
                )

    def _send_data_file(self, file: DataFile) -> StoredDataFile:
        name, key = file.path.name, stored.data_key(file.path.name)
        is_there = self._sizes.get(key) == file.size
        if is_there and name in self._earlier:
            return self._earlier[name]
        content = file.path.read_bytes()
        if is_damaged(file.path):
            raise damage.DamagedFile(damage.notice(file.path))
        if not is_there:
            self._put(key, content)
        return StoredDataFile(name, file.rows, file.size, dict(file.bounds), stored.digest_of(content))

    def _send_staged(self, staging: Path, orders: Mapping[str, Mapping[str, str]], manifest: Manifest) -> None:
        waiting: dict[str, bytes] = {}

        def flush() -> None:
            list(overlapped(lambda key: self._put(key, stored.packed(waiting[key])), waiting))
            waiting.clear()

        def keep(chunk: bytes) -> str:
            digest = stored.digest_of(chunk)
            if stored.chunk_key(digest) not in self._sizes:
                waiting[stored.chunk_key(digest)] = chunk
                if sum(map(len, waiting.values())) > 64 * databases.CHUNK_BYTES:
                    flush()
            return digest

        for path in sorted(staging.rglob("*")):
            name = path.relative_to(staging).as_posix()
            if name in orders:
                manifest.databases[name] = databases.dump(path, orders[name], keep)
            elif path.is_file() and path.suffix != ".lock":
                manifest.files[name] = StoredFile(keep(path.read_bytes()), path.stat().st_mtime_ns)
        flush()

    def _put(self, key: str, body: bytes) -> None:
        self._bucket.put(key, body)
        self._sizes[key] = len(body)
        self._sent.append(len(body))

    def _commit(self, manifest: Manifest) -> int:
        with backup_log.changing(self._folder.path) as log:  # first, since no answer may come to say which one stands
            log.known[self._bucket.url] = [each.id for each in (self._previous, manifest) if each]
        body = msgspec.json.encode(manifest)
        try:
            self._bucket.swap(stored.KEY, body, self._tag)
        except Conflict:
            standing, _ = stored.find_manifest(self._bucket)
            if standing is None or standing.id != manifest.id:  # else a retry met the request's own first try
                raise
        return len(body)


def _snapshot(folder: Folder, staging: Path, catch_up: Callable[[], None]) -> Versions:
    """Copies all but the tables. What waits in the inbox is written to them first, so no request is ever sent."""
    versions: Versions = {}
    for store in stores(folder):
        if store.database == layout.INBOX:
            catch_up()
        elif store in tables.STORES:
            versions = {name: folder.tables[name].version() for name in tables.NAMES}
        else:
            copy_store(store, folder, staging)
    shutil.rmtree(staging / layout.ERASURES, ignore_errors=True)  # asked for since this began, and not started
    with closing((inbox := Inbox(staging / layout.INBOX)).database):
        inbox.put([], folder.inbox.counters())
        reached = max(folder.inbox.progress().written_seq, *(position for _, position in versions.values()))
        inbox.discard(through=inbox.mark(after=reached))
    return versions


@contextmanager
def _between_erasures(folder: Folder, catch_up: Callable[[], None]) -> Iterator[None]:
    """Every erasure that was asked for is finished, and no other starts. Nor does another backup of the folder."""
    while True:
        catch_up()
        with folder.lock("erasure"):
            if not (orders := layout.erasure_orders(folder.path)):
                yield
                return
        if all(reasons := [failure(order) for order in orders]):
            raise SpanjudgeError(f"an erasure is not finished, so its traces would be sent: {reasons[0]}")
        time.sleep(POLL_S)


@contextmanager
def _staging(folder: Folder) -> Iterator[Path]:
    """In the data folder, where an erasure reaches what a killed backup leaves."""
    path = folder.path / layout.BACKUP_STAGING
    shutil.rmtree(path, ignore_errors=True)
    path.mkdir(mode=0o700)
    try:
        yield path
    finally:
        shutil.rmtree(path, ignore_errors=True)
