"""Whose traces have expired, so that what outlives their spans can still be erased by user or by session.

Users and sessions are kept as pseudonyms, and an entry goes a day or two after the last store has let go of its trace.
"""

import functools
import itertools
from collections.abc import Collection, Iterable, Iterator
from contextlib import closing

import msgspec
import pyarrow as pa
import pyarrow.compute as pc

from spanjudge.privacy.pseudonyms import id_key, is_masked
from spanjudge.privacy.stores import DataStore, Expiry, Named, id_batches, shrink, stores
from spanjudge.privacy.tables import readable_rows
from spanjudge.privacy.tombstones import Erased, distinct
from spanjudge.storage import layout
from spanjudge.storage.folder import Folder
from spanjudge.storage.pseudonyms import pseudonym
from spanjudge.storage.sqlite import AMONG, Database, as_json

COLUMNS = ["trace_id", "span_id", "session_id", "user_id"]
GRACE_S = 86_400  # for results and examples that were on their way when the spans expired

# An id that the spans did not have is ''. `needed_s` is when the entry was made, or was last found to be needed.
_SCHEMA = """
    CREATE TABLE IF NOT EXISTS expired (trace_id TEXT, session_id TEXT, user_id TEXT, span_ids TEXT, needed_s REAL);
    CREATE INDEX IF NOT EXISTS expired_by_trace ON expired (trace_id);
    CREATE INDEX IF NOT EXISTS expired_by_session ON expired (session_id) WHERE session_id <> '';
    CREATE INDEX IF NOT EXISTS expired_by_need ON expired (needed_s);
"""


def remember(folder: Folder, parts: Iterable[pa.Table]) -> None:
    """Record the `COLUMNS` of spans that are about to be removed."""
    key, now = id_key(folder.path), folder.inbox.clock()

    @functools.lru_cache(maxsize=4_096)
    def hidden(id: str | None) -> str:
        return pseudonym(id, key) if id and not is_masked(id) else id or ""

    with closing(_open(folder)) as database, database.transaction() as db:
        for spans in parts:
            groups = spans.group_by(["trace_id", "session_id", "user_id"]).aggregate([("span_id", "list")])
            db.executemany(
                "INSERT INTO expired VALUES (?, ?, ?, ?, ?)",
                (
                    (
                        row["trace_id"],
                        hidden(row["session_id"]),
                        hidden(row["user_id"]),
                        as_json(row["span_id_list"]),
                        now,
                    )
                    for row in groups.to_pylist()
                ),
            )


def recall(folder: Folder, trace_ids: Collection[str], sessions: Iterable[str]) -> tuple[list[str], list[str]]:
    """The expired spans of these traces, and those of the `sessions` that any of them was in."""
    if not (folder.path / layout.EXPIRED_IDS).exists():
        return [], []
    with closing(_open(folder)) as database:
        rows = database.rows(
            f"SELECT span_ids, session_id FROM expired WHERE trace_id {AMONG}", (as_json(list(trace_ids)),)
        )
    key, theirs = id_key(folder.path), {session for _, session in rows if session}
    span_ids = [id for listed, _ in rows for id in msgspec.json.decode(listed)]
    return span_ids, [session for session in sessions if pseudonym(session, key) in theirs] if theirs else []


def _ids(folder: Folder, named: Named) -> Iterator[pa.Table]:
    with closing(_open(folder)) as database:
        yield from id_batches(database, "SELECT trace_id, session_id, user_id FROM expired")


def _forget(folder: Folder, erased: Erased) -> None:
    with closing(_open(folder)) as database:
        database.rows(f"DELETE FROM expired WHERE trace_id {AMONG}", (as_json(list(erased.traces)),))


def _expire(folder: Folder, expiry: Expiry) -> None:
    """Mark the entries that some store still needs, and drop the rest. That reads all ids, so it is done once a day."""
    now, key = folder.inbox.clock(), id_key(folder.path)
    with closing(_open(folder)) as database:
        if not database.rows("SELECT 1 FROM expired WHERE needed_s < ? LIMIT 1", (now - 2 * GRACE_S,)):
            return
        mark, lone_spans = "UPDATE expired SET needed_s = ? WHERE", []
        for rows in _held_elsewhere(folder):
            database.rows(f"{mark} trace_id {AMONG}", (now, as_json(_distinct(rows, "trace_id"))))
            rows = rows.filter(pc.is_null(rows["trace_id"]))
            if sessions := [pseudonym(id, key) for id in _distinct(rows, "session_id")]:
                database.rows(f"{mark} session_id <> '' AND session_id {AMONG}", (now, as_json(sessions)))
            lone_spans += _distinct(rows, "span_id")
        if lone_spans:
            theirs = f"SELECT trace_id FROM expired, json_each(span_ids) AS span WHERE span.value {AMONG}"
            database.rows(f"{mark} trace_id IN ({theirs})", (now, as_json(lone_spans)))
        # A trace's user and its session may be on different spans, so its entries stay or go together.
        database.rows(
            """DELETE FROM expired WHERE needed_s < ?1
               AND trace_id NOT IN (SELECT trace_id FROM expired WHERE needed_s >= ?1)""",
            (now - GRACE_S,),
        )
        database.rows(f"{mark} needed_s < ?", (now, now - GRACE_S))
        shrink(database)


def _held_elsewhere(folder: Folder) -> Iterator[pa.Table]:
    others = (store.ids(folder, {}) for store in stores(folder) if store.ids and store.ids is not _ids)
    return itertools.chain(itertools.chain.from_iterable(others), readable_rows(folder, "spans", ["trace_id"]))


def _distinct(rows: pa.Table, column: str) -> list[str]:
    return distinct(rows[column]) if column in rows.column_names else []


def _open(folder: Folder) -> Database:
    return Database(folder.path / layout.EXPIRED_IDS, _SCHEMA, durable=True)


STORES = [DataStore(database=layout.EXPIRED_IDS, forget=_forget, expire=_expire, ids=_ids)]
