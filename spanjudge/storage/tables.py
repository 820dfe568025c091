"""A Delta table: Parquet files that we write ourselves, under a log that makes each change atomic."""

import json
import shutil
import threading
import time
import uuid
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, BinaryIO, Protocol

import pyarrow as pa
import pyarrow.parquet as pq
from deltalake import CommitProperties, DeltaTable, Transaction
from deltalake.exceptions import DeltaError
from deltalake.transaction import AddAction, RemoveAction

from spanjudge.errors import StorageUnavailable
from spanjudge.storage import damage
from spanjudge.storage.parquet import QUICK, Compression, column_bounds, is_damaged, null_count, write_file
from spanjudge.storage.schema import ARRIVAL, CONTENT, SPAN_INDEX, TableName
from spanjudge.storage.trace_hashes import TRACE_HASH

_APP_ID = "spanjudge-inbox"
_TIGHT_MARK = "-tight"
_HASHED_MARK = "-hashed"  # in the name, which spares a query a look at every footer
# Only these have their bounds in the log. Text there would outlive its erasure.
_BOUNDED = ("seq", "start_ns", "time_ns", "target_seq")
_LOG_SETTINGS = {
    "delta.logRetentionDuration": "interval 1 minute",
    "delta.deletedFileRetentionDuration": "interval 1 minute",
}


class Remote(Protocol):
    """A data file in a bucket."""

    @property
    def url(self) -> str:
        """By which DuckDB reads it."""

    def open(self) -> BinaryIO: ...

    def __hash__(self) -> int: ...


@dataclass(frozen=True, slots=True)
class DataFile:
    path: Path
    rows: int
    size: int
    bounds: Mapping[str, tuple[int, int]] = field(hash=False)  # lowest and highest value; a column of nulls has none
    remote: Remote | None = None  # then `path` only names it

    @property
    def is_tight(self) -> bool:
        return self.path.stem.endswith(_TIGHT_MARK)

    @property
    def has_trace_hashes(self) -> bool:
        return _HASHED_MARK in self.path.name

    def footer(self) -> pq.FileMetaData | None:
        """None if the file was replaced or is damaged, which a read of its rows will find."""
        try:
            return pq.read_metadata(self.remote.open() if self.remote else self.path)
        except (OSError, pa.ArrowInvalid):
            return None


class Table:
    """Anyone may list the files. Only the holder of the writer's lock may change them."""

    def __init__(self, path: Path, name: TableName) -> None:
        self.path, self._name = path, name
        self.schema = pa.schema([*ARRIVAL, *CONTENT[name]])
        self._file_schema = pa.schema([*self.schema, *SPAN_INDEX]) if name == "spans" else self.schema
        self._bounded = [column for column in _BOUNDED if column in self.schema.names]
        self._lock = threading.RLock()
        self._handle: DeltaTable | None = None
        self._listed: tuple[int, list[DataFile]] = (-1, [])
        self._by_name: dict[str, DataFile] = {}
        self._position = (-1, 0)  # like `_listed`, with the version that it is of

    def create(self) -> None:
        self.path.mkdir(mode=0o700, exist_ok=True)
        settings = _LOG_SETTINGS | {"delta.dataSkippingStatsColumns": ",".join(self._bounded)}
        DeltaTable.create(self.path, self.schema, mode="ignore", configuration=settings)

    def files(self) -> list[DataFile]:
        """The files of the newest version that can be read, oldest rows first."""
        damaged = self.damaged()
        for file in damaged:
            damage.warn_once(file.path)
        return [file for file in self._held() if file not in damaged] if damaged else self._held()

    def damaged(self) -> list[DataFile]:
        marked = damage.marked(self.path)
        return [file for file in self._held() if file.path in marked] if marked else []

    def newest_seq(self) -> int:
        """The highest `seq` of its rows, or 0."""
        return max((file.bounds["seq"][1] for file in self.files()), default=0)

    def position(self) -> int:
        """The last inbox entry whose rows are in this table."""
        with self._delta() as delta:
            if delta.version() != self._position[0]:
                self._position = (delta.version(), delta.transaction_version(_APP_ID) or 0)
            return self._position[1]

    def stage(self, parts: Iterable[pa.Table], compression: Compression = QUICK) -> Path:
        """Write a file that the table does not hold yet."""
        schema, marks = self._file_schema, "" if compression == QUICK else _TIGHT_MARK
        if marks and self._name == "spans":
            schema, marks = schema.append(TRACE_HASH), _HASHED_MARK + marks
        path = self.path / f"part-{uuid.uuid4().hex}{marks}.parquet"
        write_file(path, schema, parts, compression)
        return path

    def append(self, rows: pa.Table | Path, *, position: int) -> None:
        """Commit the rows, or a staged file, and the inbox position together."""
        path = rows if isinstance(rows, Path) else self.stage([rows])
        self._commit(self._unless_empty(path, data_change=True), [Transaction(_APP_ID, position)])

    def replace(
        self,
        files: Sequence[DataFile],
        rows: Iterable[pa.Table],
        *,
        data_change: bool,
        compression: Compression = QUICK,
    ) -> None:
        """Swap files for one that holds `rows`. The old ones stay on disk for readers."""
        added = self._unless_empty(self.stage(rows, compression), data_change=data_change)
        now_ms = int(time.time() * 1_000)
        for file in files:
            if file.path.exists():
                file.path.touch()  # its age now counts from its retirement
        self._commit([*added, *(RemoveAction(file.path.name, data_change, now_ms) for file in files)], [])

    def version(self) -> tuple[list[DataFile], int]:
        """The files and the position of one moment."""
        before, files, position = -1, self.files(), self.position()
        while before != position:  # the writer may commit between the calls
            before, files, position = position, self.files(), self.position()
        return files, position

    def copy_to(self, copy: "Table") -> int:
        """Make a new table of one version's files and position, and return that position."""
        files, position = self.version()
        copy.create()
        copy.adopt([Path(shutil.copy(file.path, copy.path)) for file in files], position)
        return position

    def adopt(self, paths: Sequence[Path], position: int) -> None:
        """Make a new table of files that were put in its folder."""
        self.create()
        added = [self._added(path, pq.read_metadata(path), data_change=True) for path in paths]
        self._commit(added, [Transaction(_APP_ID, position)])

    def restate(self) -> None:
        """Write each file's statistics to the log again. Format 1 left out the null counts, which other engines use."""
        readable = [file.path for file in self.files() if not is_damaged(file.path)]
        if added := [self._added(path, pq.read_metadata(path), data_change=False) for path in readable]:
            self._commit(added, [])

    def retired(self) -> list[Path]:
        """Files on disk that the table does not hold: replaced, or written and never committed."""
        on_disk = set(self.path.glob("part-*.parquet"))
        return list(on_disk - {file.path for file in self._held()})

    def _held(self) -> list[DataFile]:
        with self._delta() as delta:
            if delta.version() != self._listed[0]:
                actions, known = pa.table(delta.get_add_actions(flatten=True)), self._by_name
                names = actions["path"].to_pylist()
                # A large table gains a file several times a second, so only the new ones are converted.
                new = actions.filter(pa.array([name not in known for name in names], pa.bool_())) if known else actions
                known |= {action["path"]: self._data_file(action) for action in new.to_pylist()}
                self._list(delta.version(), {name: known[name] for name in names})
            return self._listed[1]

    def _list(self, version: int, by_name: dict[str, DataFile]) -> None:
        self._by_name = by_name
        self._listed = (version, sorted(by_name.values(), key=lambda file: file.bounds["seq"]))

    @contextmanager
    def _delta(self) -> Iterator[DeltaTable]:
        with self._lock:
            try:
                if self._handle is None or not self._commit_file(self._handle.version()).exists():
                    self._handle = DeltaTable(self.path)  # first use, or the log was trimmed past our version
                elif self._commit_file(self._handle.version() + 1).exists():
                    self._handle.update_incremental()
                yield self._handle
            except (DeltaError, OSError) as error:
                self._handle = None
                raise StorageUnavailable(f"{self.path}: {error}") from error

    def _commit_file(self, version: int) -> Path:
        return self.path / "_delta_log" / f"{version:020}.json"

    def _commit(self, actions: Sequence[AddAction | RemoveAction], transactions: list[Transaction]) -> None:
        with self._delta() as delta:
            before, properties = delta.version(), CommitProperties(app_transactions=transactions)
            delta.create_write_transaction(list(actions), "append", delta.schema(), commit_properties=properties)
            # Asking Delta for the files takes longer than the commit, and an append says what they now are.
            added = [self._data_file(_flattened(action)) for action in actions if isinstance(action, AddAction)]
            is_append = transactions and len(added) == len(actions)
            if is_append and self._listed[0] == before and not self._commit_file(before + 2).exists():
                self._list(before + 1, self._by_name | {file.path.name: file for file in added})
                self._position = (before + 1, transactions[0].version)

    def _data_file(self, action: Mapping[str, Any]) -> DataFile:
        bounds = {
            column: (action[f"min.{column}"], action[f"max.{column}"])
            for column in self._bounded
            if action.get(f"min.{column}") is not None
        }
        return DataFile(self.path / action["path"], action["num_records"], action["size_bytes"], bounds)

    def _unless_empty(self, path: Path, *, data_change: bool) -> list[AddAction]:
        written = pq.read_metadata(path)
        if not written.num_rows:
            path.unlink()
            return []
        return [self._added(path, written, data_change=data_change)]

    def _added(self, path: Path, written: pq.FileMetaData, *, data_change: bool) -> AddAction:
        bounds = {column: found for column in self._bounded if (found := column_bounds(written, column))}
        stats = {
            "numRecords": written.num_rows,
            "minValues": {column: low for column, (low, _) in bounds.items()},
            "maxValues": {column: high for column, (_, high) in bounds.items()},
            "nullCount": {column: null_count(written, column) for column in self._bounded},
        }
        return AddAction(path.name, path.stat().st_size, {}, int(time.time() * 1_000), data_change, json.dumps(stats))


def _flattened(action: AddAction) -> dict[str, Any]:
    """As Delta lists it."""
    stats = json.loads(action.stats)
    bounds = {f"{end}.{column}": value for end in ("min", "max") for column, value in stats[f"{end}Values"].items()}
    return {"path": action.path, "num_records": stats["numRecords"], "size_bytes": action.size, **bounds}
