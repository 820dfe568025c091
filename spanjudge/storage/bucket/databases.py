"""A SQLite file as chunks of rows, most of which are the same from one backup to the next.

Its pages would not do: a few new rows change most pages of an index on random keys.
"""

import sqlite3
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import closing
from pathlib import Path

import msgspec

from spanjudge.storage.bucket.client import Bucket
from spanjudge.storage.bucket.manifest import StoredDatabase, read_chunk
from spanjudge.storage.bucket.transfers import overlapped

CHUNK_BYTES = 128 << 10  # on average, before compression


def dump(path: Path, order: Mapping[str, str], keep: Callable[[bytes], str]) -> StoredDatabase:
    """Of a file that nobody is changing. `keep` stores a chunk and gives its digest."""
    with closing(sqlite3.connect(f"{path.as_uri()}?immutable=1", uri=True)) as source:
        # Tables come first, and SQLite makes its own table of counters.
        listed = source.execute("SELECT type, name, sql FROM sqlite_master ORDER BY type <> 'table', rowid").fetchall()
        rows = {}
        for name in (name for kind, name, _ in listed if kind == "table" and not name.startswith("sqlite_stat")):
            ordered = f"SELECT * FROM {_quoted(name)} " + (
                f"ORDER BY {order[name]}" if name in order else "NOT INDEXED"
            )
            rows[name] = [keep(chunk) for chunk in _chunks(source.execute(ordered))]
        page_bytes, user_version = source.execute("SELECT * FROM pragma_page_size, pragma_user_version").fetchone()
    schema = [sql for _, name, sql in listed if not name.startswith("sqlite_")]
    return StoredDatabase(page_bytes, user_version, schema, rows)


def load(bucket: Bucket, stored: StoredDatabase, empty: sqlite3.Connection) -> None:
    empty.executescript(f"PRAGMA page_size = {stored.page_bytes:d}; PRAGMA user_version = {stored.user_version:d}")
    tables = [sql for sql in stored.schema if sql.startswith("CREATE TABLE")]
    with empty:
        for sql in tables:
            empty.execute(sql)
        for name in sorted(stored.rows, key=lambda name: name == "sqlite_sequence"):
            empty.execute(f"DELETE FROM {_quoted(name)}")  # the counters, which the other tables' rows have set
            for chunk in overlapped(lambda digest: read_chunk(bucket, digest), stored.rows[name]):
                rows = msgspec.msgpack.decode(chunk)
                empty.executemany(f"INSERT INTO {_quoted(name)} VALUES ({', '.join('?' * len(rows[0]))})", rows)
        for sql in stored.schema[len(tables) :]:
            empty.execute(sql)


def _chunks(rows: Iterable[object]) -> Iterator[bytes]:
    """A row's own content decides whether a chunk ends after it, so a change moves no other chunk's ends."""
    held: list[msgspec.Raw] = []
    size = 0
    for row in map(msgspec.msgpack.Encoder().encode, rows):
        held.append(msgspec.Raw(row))
        size += len(row)
        if zlib.crc32(row) % CHUNK_BYTES < len(row) or size > 8 * CHUNK_BYTES:
            yield msgspec.msgpack.encode(held)
            held, size = [], 0
    if held:
        yield msgspec.msgpack.encode(held)


def _quoted(name: str) -> str:
    return '"{}"'.format(name.replace('"', '""'))
