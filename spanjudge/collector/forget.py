"""How the inbox and the dead letters are erased from, expire and are backed up."""

import hashlib
import json
import os
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc

from spanjudge.collector.dead_letters import read_letter
from spanjudge.collector.stored_requests import ids_in, screened, trace_ids_in
from spanjudge.privacy.policy import read_policy
from spanjudge.privacy.screening import storage_redactor
from spanjudge.privacy.stores import DataStore, Expiry, Named
from spanjudge.privacy.tombstones import Erased, Tombstones
from spanjudge.storage import layout
from spanjudge.storage.durable import write_durably
from spanjudge.storage.folder import Folder
from spanjudge.storage.inbox import Inbox


def _back_up_inbox(folder: Folder, target: Path) -> None:
    """The writer has yet to screen what waits in it, so that is done on the way."""
    policy, redact, tombstones = read_policy(folder), storage_redactor(folder, target), Tombstones(folder)
    with closing((copy := Inbox(target / layout.INBOX)).database):
        folder.inbox.copy_to(copy, lambda queued: screened(queued, policy, redact, tombstones.among))


def _back_up_letters(folder: Folder, target: Path) -> None:
    """A letter may be older than the rules."""
    redact = storage_redactor(folder, target)
    for path in layout.dead_letters(folder.path):
        body = screened(read_letter(path), read_policy(folder), redact, lambda rows: None).body
        _write_as_old(target / layout.DEAD_LETTERS / path.name, body, path.stat())


def _letter_ids(folder: Folder, named: Named) -> Iterator[pa.Table]:
    for path in layout.dead_letters(folder.path):
        letter = read_letter(path)
        ids = ids_in(letter, read_policy(folder))
        yield _search(path, letter.entry.body, named) if ids is None else ids


def _search(path: Path, body: bytes, named: Named) -> pa.Table:
    """A letter that cannot be read counts as one trace, with each of the named ids that stands in it as a value."""

    def present(column: str) -> list[str]:
        spellings = {
            id: (json.dumps(id).encode(), bytes([len(id.encode()) % 256]) + id.encode()) for id in named.get(column, ())
        }
        return [id for id, forms in spellings.items() if any(form in body for form in forms)] or [""]

    traces = trace_ids_in(body).intersection(named.get("trace_id", ())) or [_stand_in_id(path)]
    return pa.Table.from_pylist(
        [
            {"trace_id": trace, "session_id": session, "user_id": user}
            for trace in traces
            for session in present("session_id")
            for user in present("user_id")
        ]
    )


def _stand_in_id(path: Path) -> str:
    return hashlib.blake2b(path.name.encode(), digest_size=16).hexdigest()


def _forget_letters(folder: Folder, erased: Erased) -> None:
    """A request keeps its other traces. One that cannot be read goes whole."""
    for draft in folder.path.glob(f"{layout.DEAD_LETTERS}/.*"):
        draft.unlink()
    policy = read_policy(folder)

    def find_erased(rows: pa.Table) -> Erased | None:
        return erased if pc.any(erased.touches(rows)).as_py() else None

    for path in layout.dead_letters(folder.path):
        letter = read_letter(path)
        body = screened(letter, policy, None, find_erased).body
        if body == letter.entry.body and _stand_in_id(path) not in erased.traces:
            continue
        if (left := ids_in(read_letter(path, body), policy)) is not None and left.num_rows:
            _write_as_old(path, body, path.stat())
        else:
            path.unlink()


def _expire_letters(folder: Folder, expiry: Expiry) -> None:
    for path in layout.dead_letters(folder.path) if expiry.spans_before_us else ():
        if path.stat().st_mtime * 1e6 < (expiry.spans_before_us or 0):
            path.unlink()


def _write_as_old(path: Path, body: bytes, original: os.stat_result) -> None:
    write_durably(path, body)
    os.utime(path, ns=(original.st_atime_ns, original.st_mtime_ns))


STORES = [
    DataStore(files=(layout.REREAD,), forget=None, expire=None),  # copied before the tables that it is about
    # An erasure empties the inbox through the writer, which drops what is erased.
    DataStore(database=layout.INBOX, forget=None, expire=None, back_up=_back_up_inbox),
    DataStore(
        files=(layout.DEAD_LETTERS, layout.FORMAT_1_DEAD_LETTERS),
        forget=_forget_letters,
        expire=_expire_letters,
        ids=_letter_ids,
        back_up=_back_up_letters,
    ),
]
