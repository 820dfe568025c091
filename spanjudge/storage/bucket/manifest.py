"""The one object that says what a backup holds. It is written last, so a backup is either the old one or the new."""

import hashlib
import re
from datetime import datetime
from typing import Annotated

import msgspec
import pyarrow as pa

from spanjudge.errors import SpanjudgeError, UsageError
from spanjudge.storage.bucket.client import Bucket, MissingObject
from spanjudge.storage.folder import FORMAT
from spanjudge.storage.schema import TableName

KEY = "spanjudge-backup.json"
OBJECTS = "spanjudge-objects"
LAYOUT = 1

_DATA_FILE, _DIGEST = r"part-[\w-]+\.parquet", r"[0-9a-f]{64}"

Digest = Annotated[str, msgspec.Meta(pattern=f"^{_DIGEST}$")]  # SHA-256
InFolder = Annotated[str, msgspec.Meta(pattern=r"^(?:[\w-]+/)?[^./][^/]*$")]  # a path that cannot lead out of it


class StoredDataFile(msgspec.Struct, frozen=True):
    name: Annotated[str, msgspec.Meta(pattern=f"^{_DATA_FILE}$")]
    rows: int
    size: int
    bounds: dict[str, tuple[int, int]]
    digest: Digest


class StoredTable(msgspec.Struct):
    position: int
    files: list[StoredDataFile]


class StoredDatabase(msgspec.Struct):
    page_bytes: int
    user_version: int
    schema: list[Annotated[str, msgspec.Meta(pattern="^CREATE ")]]
    rows: dict[str, list[Digest]]  # each table's chunks, in order


class StoredFile(msgspec.Struct):
    chunk: Digest
    modified_ns: int  # a dead letter expires by it


class Manifest(msgspec.Struct, kw_only=True):
    layout: int = LAYOUT
    format: int = FORMAT
    id: str  # random. Only a folder that wrote this backup, or was restored from it, may replace it.
    made_at: datetime
    tables: dict[TableName, StoredTable]
    databases: dict[InFolder, StoredDatabase]
    files: dict[InFolder, StoredFile]

    def data_files(self) -> dict[str, StoredDataFile]:
        return {file.name: file for table in self.tables.values() for file in table.files}

    def keys(self) -> set[str]:
        chunks = [chunk for database in self.databases.values() for own in database.rows.values() for chunk in own]
        chunks += [file.chunk for file in self.files.values()]
        return {*map(chunk_key, chunks), *map(data_key, self.data_files())}


class _Versions(msgspec.Struct):
    layout: int
    format: int


def data_key(name: str) -> str:
    return f"{OBJECTS}/{name}"


def chunk_key(digest: str) -> str:
    return f"{OBJECTS}/{digest}.zst"


def is_ours(key: str) -> bool:
    return bool(re.fullmatch(rf"{OBJECTS}/(?:part-[0-9a-f]{{32}}[\w-]*\.parquet|{_DIGEST}\.zst)", key))


def digest_of(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()


def packed(chunk: bytes) -> bytes:
    return bytes(pa.Codec("zstd", 3).compress(chunk, asbytes=True))


def read_chunk(bucket: Bucket, digest: str) -> bytes:
    body = bucket.get(chunk_key(digest))
    try:
        chunk: bytes = pa.input_stream(pa.py_buffer(body), compression="zstd").read()
    except OSError:
        chunk = body
    return checked(bucket, chunk_key(digest), chunk, digest)


def checked(bucket: Bucket, key: str, content: bytes, digest: str) -> bytes:
    if digest_of(content) != digest:
        raise SpanjudgeError(f"{bucket.url}/{key} is damaged. Delete it, and the folder's next backup sends it again")
    return content


def find_manifest(bucket: Bucket) -> tuple[Manifest | None, str | None]:
    """With its tag, for `Bucket.swap`."""
    try:
        body, tag = bucket.get_tagged(KEY)
    except MissingObject:
        return None, None
    try:
        versions = msgspec.json.decode(body, type=_Versions)
        if versions.layout > LAYOUT or versions.format > FORMAT:
            raise SpanjudgeError(f"a newer release wrote the backup at {bucket.url}: upgrade spanjudge")
        return msgspec.json.decode(body, type=Manifest), tag
    except msgspec.DecodeError as error:
        raise SpanjudgeError(f"{bucket.url}/{KEY} is damaged, or is not spanjudge's: {error}") from None


def read_manifest(bucket: Bucket) -> Manifest:
    if (manifest := find_manifest(bucket)[0]) is None:
        raise UsageError(f"there is no backup at {bucket.url}; give the address that `spanjudge backup` was given")
    return manifest
