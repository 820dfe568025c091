"""Removes what the scheduler made from rows that are gone: jobs, notes and cached replies.

The scheduler owns these files. The deletes are here because any writer must be able to finish them.
"""

import time
from collections.abc import Collection
from contextlib import closing

import msgspec

from spanjudge.errors import StorageUnavailable
from spanjudge.storage import layout
from spanjudge.storage.folder import Folder
from spanjudge.storage.sqlite import Database

SHRINK_WITHIN_S = 5

_IDS = "(SELECT value FROM json_each(?))"
_ALERTS_WITHOUT_EXAMPLES = """
    UPDATE notes SET value = json_set(
        json_remove(value, '$.last.examples', '$.last.moved'), '$.unsent',
        json((SELECT json_group_array(json_remove(message.value, '$.examples', '$.moved'))
              FROM json_each(notes.value, '$.unsent') AS message)))
    WHERE topic = 'alert' AND value <> 'null'
"""


def forget_traces(folder: Folder, trace_ids: Collection[str], job_keys: Collection[int | str]) -> None:
    traces = _json(trace_ids)
    _run(
        folder,
        layout.REPLIES,
        f"DELETE FROM replies WHERE key IN (SELECT key FROM concerns WHERE trace_id IN {_IDS})",
        traces,
    )
    _run(folder, layout.SCHEDULER, f"DELETE FROM jobs WHERE key IN {_IDS}", _json([*trace_ids, *job_keys]))
    # These notes are errors' messages, which may quote anything.
    sql = "UPDATE notes SET value = ? WHERE topic IN ('held', 'forward_error') AND value <> 'null'"
    _run(folder, layout.SCHEDULER, sql, '"the reason is in the log of the server"')
    _run(folder, layout.SCHEDULER, _ALERTS_WITHOUT_EXAMPLES)


def forget_spans_before(folder: Folder, seq: int) -> None:
    _run(folder, layout.REPLIES, "DELETE FROM replies WHERE first_seq < ?", seq)
    _run(folder, layout.SCHEDULER, "DELETE FROM jobs WHERE last_seq < ?", seq)


def uncover_spans_before(folder: Folder, seq: int) -> None:
    """For when their results have expired: the ledger counts them as not seen, rather than waiting."""
    _run(folder, layout.SCHEDULER, "DELETE FROM coverage WHERE high < ?", seq)
    _run(folder, layout.SCHEDULER, "UPDATE coverage SET low = ?1 WHERE live AND low < ?1", seq)


def shrink_databases(folder: Folder) -> None:
    """Leave no trace of deleted rows in the free pages or the log of any of our SQLite files."""
    for path in layout.databases(folder.path):
        with closing(Database(path, "", durable=True)) as database:
            shrink(database)


def shrink(database: Database) -> None:
    """SQLite does not wait for another process's checkpoint, and under ingest there are many."""
    deadline = time.monotonic() + SHRINK_WITHIN_S
    while True:
        try:
            return database.shrink()
        except StorageUnavailable:
            if time.monotonic() > deadline:
                raise
            time.sleep(0.05)


def _run(folder: Folder, file_name: str, sql: str, *values: object) -> None:
    if (folder.path / file_name).exists():
        with closing(Database(folder.path / file_name, "PRAGMA secure_delete = ON")) as database:
            try:
                database.rows(sql, values)
            except StorageUnavailable as error:
                if "no such table" not in str(error):  # its maker died before the schema was in
                    raise


def _json(values: Collection[object]) -> str:
    return msgspec.json.encode(list(values)).decode()
