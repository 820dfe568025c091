"""Takes traces out of every store. Cut short at any line, the same call finishes the work."""

from collections.abc import Collection, Iterable, Iterator

import pyarrow as pa
import pyarrow.compute as pc

from spanjudge.privacy import expired_ids
from spanjudge.privacy.stores import DERIVED, SOURCES, stores
from spanjudge.privacy.tables import columns
from spanjudge.privacy.tombstones import Erased, Session, Tombstones
from spanjudge.storage.folder import Folder


def erase_rows(folder: Folder, traces: set[str], spans: Collection[str], sessions: Collection[str]) -> None:
    """`spans` and `sessions` lose their results. For the writer, while it neither writes nor compacts."""
    more = bool(traces or spans or sessions)
    while more:
        erased = _survey(folder, traces, spans, sessions)
        Tombstones(folder).add(erased)
        # The derived stores come again at the end, for what an evaluator put in them in between.
        found = _forget(folder, erased, DERIVED) or _forget(folder, erased, SOURCES + DERIVED)
        traces, more = traces | found, bool(found)
    for table in folder.tables.values():
        for path in table.retired():  # a query that loses a file starts again
            path.unlink()


def _forget(folder: Folder, erased: Erased, owners: Iterable[str]) -> set[str]:
    """Returns the other traces that must go too."""
    found = {id for store in stores(folder, owners) if store.forget for id in store.forget(folder, erased) or ()}
    return found.difference(erased.traces)


def _survey(folder: Folder, trace_ids: set[str], span_ids: Collection[str], sessions: Collection[str]) -> Erased:
    """All that goes with the traces."""
    table, traces = folder.tables["spans"], Erased(trace_ids)
    names = ["seq", "trace_id", "span_id", "session_id"]
    parts = [rows.filter(traces.touches(rows)) for _, rows in columns(table, names)]
    spans = pa.concat_tables([table.schema.empty_table().select(names), *parts])
    expired_spans, expired_sessions = expired_ids.recall(folder, trace_ids, _judged_sessions(folder))
    affected = {*sessions, *expired_sessions, *pc.unique(spans["session_id"]).drop_null().to_pylist()}
    living, listed = set(), pa.array(affected, pa.string())
    for _, rows in columns(table, ["trace_id", "session_id"]) if affected else ():
        others = pc.and_not(pc.is_in(rows["session_id"], listed), traces.touches(rows))
        living.update(pc.unique(rows["session_id"].filter(others)).to_pylist())
    through = folder.inbox.progress().written_seq
    return Erased(
        traces=trace_ids,
        spans=[*span_ids, *expired_spans, *spans["span_id"].to_pylist()],
        sessions={id: Session(through, id in living) for id in affected},
        seqs=spans["seq"].to_pylist(),
    )


def _judged_sessions(folder: Folder) -> Iterator[str]:
    for _, rows in columns(folder.tables["annotations"], ["scope", "session_id"]):
        yield from pc.unique(rows["session_id"].filter(pc.equal(rows["scope"], "session"))).drop_null().to_pylist()
