"""Takes traces out of the tables. Cut short at any line, the same call finishes the work."""

from collections.abc import Collection, Iterator

import pyarrow as pa
import pyarrow.compute as pc

from spanjudge.privacy.derived import forget_traces
from spanjudge.privacy.tombstones import ANNOTATION_KEYS, Erased, Session, Tombstones
from spanjudge.storage.damage import DamagedFile, notice
from spanjudge.storage.folder import Folder
from spanjudge.storage.parquet import read_file
from spanjudge.storage.tables import DataFile, Table


def erase_rows(folder: Folder, trace_ids: Collection[str]) -> None:
    """The caller holds the writer's lock, and neither writes nor compacts meanwhile."""
    erased, job_keys = _survey(folder, trace_ids)
    Tombstones(folder).add(erased)
    forget_traces(folder, trace_ids, job_keys)
    _rewrite(folder.tables["annotations"], erased, ANNOTATION_KEYS)
    _rewrite(folder.tables["logs"], erased, ["trace_id"])
    _rewrite(folder.tables["spans"], erased, ["trace_id"])  # last, as all the rest is found through them
    forget_traces(folder, trace_ids, job_keys)  # what an evaluator queued in between
    for table in folder.tables.values():
        for path in table.retired():  # a query that loses a file starts again
            path.unlink()


def _survey(folder: Folder, trace_ids: Collection[str]) -> tuple[Erased, list[int | str]]:
    """All that goes with the traces, and the keys under which their spans and emptied sessions may be queued."""
    table, traces = folder.tables["spans"], Erased(trace_ids)
    columns = ["seq", "trace_id", "span_id", "session_id"]
    parts = [rows.filter(traces.touches(rows)) for _, rows in _columns(table, columns)]
    spans = pa.concat_tables([table.schema.empty_table().select(columns), *parts])
    affected, living = pc.unique(spans["session_id"]).drop_null(), set()
    for _, rows in _columns(table, ["trace_id", "session_id"]) if len(affected) else ():
        others = pc.and_not(pc.is_in(rows["session_id"], affected), traces.touches(rows))
        living.update(pc.unique(rows["session_id"].filter(others)).to_pylist())
    through = folder.inbox.progress().written_seq
    sessions = {id: Session(through, id in living) for id in affected.to_pylist()}
    return Erased(trace_ids, spans["span_id"].to_pylist(), sessions), [
        *spans["seq"].to_pylist(),
        *(sessions.keys() - living),
    ]


def _rewrite(table: Table, erased: Erased, keys: list[str]) -> None:
    for file, rows in _columns(table, keys):
        if pc.any(erased.touches(rows)).as_py():
            table.replace([file], map(erased.remove_from, read_file(file.path)), data_change=True)


def _columns(table: Table, names: list[str]) -> Iterator[tuple[DataFile, pa.Table]]:
    for file in table.damaged():
        if file.path.exists():  # it may hold the traces, and would bring them back if it were mended
            raise DamagedFile(notice(file.path))
    for file in table.files():
        yield file, pa.concat_tables(read_file(file.path, names))
