"""What has been erased, kept as hashes of its ids, so that nothing that comes late or again brings it back."""

import hashlib
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Literal, NamedTuple

import pyarrow as pa
import pyarrow.compute as pc

from spanjudge.storage import layout
from spanjudge.storage.folder import Folder
from spanjudge.storage.schema import with_column
from spanjudge.storage.sqlite import Database, as_json

Kind = Literal["trace", "span", "session"]

ANNOTATION_KEYS = ["trace_id", "span_id", "scope", "session_id", "as_of", "seq"]
WITHDRAWN = "a trace of this session was erased, and with it this result; a backfill judges what is left"

_SCHEMA = "CREATE TABLE IF NOT EXISTS tombstones (hash TEXT PRIMARY KEY, through INTEGER, lives INTEGER) WITHOUT ROWID"
_BLANK = {"status": "skipped", "explanation": WITHDRAWN, **dict.fromkeys(("score", "label", "metadata", "digest"))}


class Session(NamedTuple):
    """A session that has lost a trace."""

    through: int  # a result on the rows up to this `seq` may quote that trace
    lives: bool  # it has other traces


@dataclass(frozen=True)
class Erased:
    traces: Collection[str]
    spans: Collection[str] = ()  # for results that do not name their trace
    sessions: Mapping[str, Session] = field(default_factory=dict)
    seqs: Collection[int] = ()  # of the traces' spans

    def touches(self, rows: pa.Table) -> pa.ChunkedArray:
        """Which rows of any table cannot stay as they are. Reads `trace_id`, or annotations' `ANNOTATION_KEYS`."""
        touched = is_among(rows["trace_id"], self.traces)
        if "scope" in rows.column_names:
            unplaced = pc.and_(pc.is_null(rows["trace_id"]), is_among(rows["span_id"], self.spans))
            through = self._of_session(rows, [session.through for session in self.sessions.values()], pa.int64())
            may_quote = pc.less_equal(pc.coalesce(rows["as_of"], rows["seq"]), through).fill_null(False)
            touched = pc.or_(pc.or_(touched, unplaced), may_quote)
        return touched

    def remove_from(self, rows: pa.Table) -> pa.Table:
        """A monitor's result on a session that lives on is kept as a skip, or the ledger would wait for it for ever."""
        touched = self.touches(rows)
        if "scope" in rows.column_names:
            lives = self._of_session(rows, [session.lives for session in self.sessions.values()], pa.bool_())
            blanked = pc.and_(touched, pc.and_(lives.fill_null(False), pc.is_valid(rows["monitor"])))
            for name, blank in _BLANK.items():
                column = pc.if_else(blanked, pa.scalar(blank, rows[name].type), rows[name])
                rows = with_column(rows, name, column)
            touched = pc.and_not(touched, blanked)
        return rows.filter(pc.invert(touched))

    def _of_session(self, rows: pa.Table, values: list[object], kind: pa.DataType) -> pa.ChunkedArray:
        """For each result on one of the sessions, that session's value. Null for other rows."""
        places = pc.index_in(rows["session_id"], pa.array(list(self.sessions), pa.string()))
        return pc.if_else(pc.equal(rows["scope"], "session"), pc.take(pa.array(values, kind), places), None)


class Tombstones:
    """Until something is erased there is no file, and asking costs one `stat`."""

    def __init__(self, folder: Folder) -> None:
        self._path = folder.path / layout.TOMBSTONES

    def exist(self) -> bool:
        return self._path.exists()

    def add(self, erased: Erased) -> None:
        rows: list[tuple[object, ...]] = [(_hash("trace", id), None, None) for id in erased.traces]
        rows += [(_hash("span", id), None, None) for id in erased.spans]
        rows += [(_hash("session", id), *session) for id, session in erased.sessions.items()]
        with self._database.transaction() as db:
            db.executemany("REPLACE INTO tombstones VALUES (?, ?, ?)", rows)

    def traces_among(self, trace_ids: Iterable[str]) -> Collection[str]:
        return self._find("trace", trace_ids) if self.exist() else ()

    def among(self, rows: pa.Table) -> Erased | None:
        """What is erased of all that these rows name, if anything."""
        if not self.exist():
            return None
        erased = Erased(self._find("trace", distinct(rows["trace_id"])))
        if "scope" in rows.column_names:
            unplaced = rows.select(ANNOTATION_KEYS).filter(pc.is_null(rows["trace_id"]))
            spans = self._find("span", distinct(unplaced["span_id"]))
            erased = Erased(erased.traces, spans, self._find("session", distinct(unplaced["session_id"])))
        return erased if pc.any(erased.touches(rows)).as_py() else None

    @cached_property
    def _database(self) -> Database:
        return Database(self._path, _SCHEMA, durable=True)

    def _find(self, kind: Kind, ids: Iterable[str]) -> dict[str, Session]:
        by_hash = {_hash(kind, id): id for id in ids}
        sql = "SELECT tombstones.* FROM json_each(?) CROSS JOIN tombstones ON hash = value"
        found = self._database.rows(sql, (as_json(list(by_hash)),))
        return {by_hash[hashed]: Session(through, bool(lives)) for hashed, through, lives in found}


def _hash(kind: Kind, id: str) -> str:
    return hashlib.blake2b(f"{kind}:{id}".encode(), digest_size=16).hexdigest()


def distinct(column: pa.ChunkedArray) -> list[str]:
    return list(pc.unique(column).drop_null().to_pylist())


def is_among(column: pa.ChunkedArray, ids: Iterable[str]) -> pa.ChunkedArray:
    return pc.is_in(column, pa.array(list(ids), pa.string()))
