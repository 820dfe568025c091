"""How the three Delta tables are erased from and backed up. `retention` expires them."""

from collections.abc import Iterator
from contextlib import closing
from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc

from spanjudge.privacy.stores import DataStore, Named
from spanjudge.privacy.tombstones import ANNOTATION_KEYS, Erased
from spanjudge.storage import layout
from spanjudge.storage.damage import DamagedFile, notice
from spanjudge.storage.folder import Folder
from spanjudge.storage.inbox import Inbox
from spanjudge.storage.parquet import read_file
from spanjudge.storage.schema import TableName
from spanjudge.storage.tables import DataFile, Table

NAMES: tuple[TableName, ...] = ("annotations", "logs", "spans")  # spans last, as the rest is found through them


def columns(table: Table, names: list[str]) -> Iterator[tuple[DataFile, pa.Table]]:
    """Some columns of each file, for an erasure, which may leave none out."""
    for file in table.damaged():
        if file.path.exists():  # it may hold the traces, and would bring them back if it were mended
            raise DamagedFile(notice(file.path))
    for file in table.files():
        yield file, pa.concat_tables(read_file(file.path, names))


def readable_rows(folder: Folder, name: TableName, keys: list[str]) -> Iterator[pa.Table]:
    """Some columns of a table that the writer may be changing. A row may come twice."""
    with folder.reading():
        lost = False
        for file in folder.tables[name].files():
            try:
                yield from read_file(file.path, keys)
            except DamagedFile:  # or an erasure has replaced it
                lost = True
    if lost:
        yield from readable_rows(folder, name, keys)


def remove_annotations(folder: Folder, seqs: list[int]) -> None:
    """For the writer, while it neither writes nor compacts."""
    table, doomed = folder.tables["annotations"], pc.field("seq").isin(pa.array(seqs, pa.int64()))
    for file, rows in columns(table, ["seq"]) if seqs else ():
        if rows.filter(doomed).num_rows:
            table.replace([file], (part.filter(~doomed) for part in read_file(file.path)), data_change=True)


def _forget(folder: Folder, erased: Erased) -> None:
    for name in NAMES:
        table = folder.tables[name]
        for file, rows in columns(table, ANNOTATION_KEYS if name == "annotations" else ["trace_id"]):
            if pc.any(erased.touches(rows)).as_py():
                table.replace([file], map(erased.remove_from, read_file(file.path)), data_change=True)


def _ids(folder: Folder, named: Named) -> Iterator[pa.Table]:
    """The spans are left out, since a filter reads those itself."""
    wanted: dict[TableName, list[str]] = {"annotations": ["trace_id", "span_id", "session_id"], "logs": ["trace_id"]}
    for name, keys in wanted.items():
        yield from (rows.group_by(keys).aggregate([]) for rows in readable_rows(folder, name, keys))


def _back_up(folder: Folder, target: Path) -> None:
    positions = [folder.tables[name].copy_to(Table(target / name, name)) for name in NAMES]
    with closing((inbox := Inbox(target / layout.INBOX)).database):
        inbox.mark(after=max(positions))  # so that monitors go on to the rows that came during the copy


STORES = [DataStore(files=NAMES, forget=_forget, expire=None, ids=_ids, back_up=_back_up)]
