"""Defines the views that a query needs, over the files that the tables hold at that moment."""

import glob
import re
from collections.abc import Callable, Mapping, Sequence, Set
from functools import lru_cache, partial
from pathlib import Path

import duckdb
import pyarrow as pa

from spanjudge.storage import views
from spanjudge.storage.attribute_index import STAND_IN, left_out_of, picked_by_us
from spanjudge.storage.folder import Folder
from spanjudge.storage.history import merged, read_history
from spanjudge.storage.label_chances import label_chances
from spanjudge.storage.lags import LAGS_VIEW
from spanjudge.storage.parquet import is_damaged
from spanjudge.storage.sampling import RAISED_VIEW, read_raised, sample_hash
from spanjudge.storage.schema import KEYS, TableName
from spanjudge.storage.tables import DataFile
from spanjudge.storage.trace_hashes import TRACE_HASH
from spanjudge.storage.views import literal
from spanjudge.storage.waiting import Ask, lagging
from spanjudge.storage.weights import result_chances, weights
from spanjudge.storage.within import Among, Between, InFiles, Shortened, Within

Views = Mapping[str, str]  # each one's SQL, after the views that it names
Picked = set[str] | None  # the keys that a query takes from `attributes`, if it does no more with that column
Needed = Callable[[Picked, Views], Views]  # a query's views, given some definitions in place of the usual ones

ROWS: dict[TableName, str] = {"spans": "span_rows", "logs": "log_rows", "annotations": "annotation_rows"}
# Narrowing the spans narrows the other tables to rows that may concern them.
_OF_THOSE_SPANS = {
    "logs": "span_id IN (SELECT span_id FROM span_rows)",
    "annotations": "trace_id IS NULL OR trace_id IN (SELECT trace_id FROM span_rows)",
}
_OF_DATA = {*ROWS.values(), "span_folders", "known_versions", "known_choices"}  # they hold names, but name no view
_PASS_ATTRIBUTES_ON = {"spans", "hashed_spans", "traces"}
_COMPUTED_HASH = f"{sample_hash('trace_id')} AS {TRACE_HASH.name}"


class QueryViews:
    """For one try at one query."""

    def __init__(self, folders: Sequence[Folder], cursor: duckdb.DuckDBPyConnection, within: Within, ask: Ask) -> None:
        """`ask` runs another query, for a view that depends on rows which this one leaves out."""
        self._folders, self._cursor, self._within, self._ask = folders, cursor, within, ask
        self.used: list[DataFile] = []

    def needed(self, sql: str, picked: Picked, instead: Views) -> Views:
        """The views that `sql` names, and those that they name."""
        cursor, within = self._cursor, self._within
        paths = [folder.path for folder in self._folders]
        fixed = {**views.definitions(with_logs=bool(files_of(self._folders, "logs"))), **instead}
        # These cost a look at the folders, so each is made only for a query that needs it.
        made: dict[str, Callable[[], str]] = {
            **{rows: partial(self._stored_rows, name) for name, rows in ROWS.items()},
            "span_rows": str,  # made last, once it is known which attributes the other views read
            "known_versions": lambda: views.known_versions(merged(map(read_history, paths))),
            "known_choices": lambda: views.known_choices(merged(map(read_history, paths))),
            "weights": lambda: weights(self._folders),
            "result_chances": lambda: result_chances(self._folders),
            "label_chances": lambda: self._found("label_chances", label_chances(self._ask, self._folders)),
            "span_folders": self._span_folders,
        }
        seen: set[str] = set()
        needed: dict[str, str] = {}

        def add(text: str) -> None:
            # A word that only looks like a view's name costs an unused definition, and nothing else.
            for view in re.findall(r"\w+", text.lower()):
                if (raised := RAISED_VIEW.fullmatch(view)) and int(raised[1]) < len(paths):
                    made[view] = partial(_raised, cursor, paths[int(raised[1])], raised[2], view, within)
                if (lags := LAGS_VIEW.fullmatch(view)) and int(lags[1]) < len(paths):
                    made[view] = partial(self._lags, int(lags[1]), lags[2], view)
                if view not in seen and (view in fixed or view in made):
                    seen.add(view)
                    body = fixed.get(view) or made[view]()
                    add(("span_rows" if "spans" in within else "") if view in _OF_DATA else body)
                    needed[view] = body

        add(sql)
        if "span_rows" in needed:
            others = picked_by_us(" ".join(needed[view] for view in needed.keys() - _OF_DATA - _PASS_ATTRIBUTES_ON))
            keys = set() if picked is None or others is None else picked | others
            needed["span_rows"] = self._stored_rows("spans", keys, hashed="hashed_spans" in needed)
        return needed

    def lost_any(self, message: str) -> bool:
        """Whether the query would now leave out one of its files: an erasure replaced it, or it is damaged."""
        held = {file.path for name in ROWS for file in files_of(self._folders, name)}
        suspects = [file for file in self.used if file.path.name in message] or self.used
        local = (file.path for file in suspects if not file.remote)
        return any(file.path not in held for file in self.used) or any(map(is_damaged, local))

    def _lags(self, number: int, coverage_id: str, view: str) -> str:
        return self._found(view, lagging(self._ask, self._folders, number, coverage_id))

    def _found(self, view: str, rows: pa.Table) -> str:
        self._cursor.register(f"found_{view}", rows)
        return f"FROM found_{view}"

    def _span_folders(self) -> str:
        """Which of the folders, by number, holds each span."""
        parts = ["SELECT '' AS trace_id, '' AS span_id, 0::BIGINT AS seq, 0 AS folder WHERE false"]
        for number, folder in enumerate(self._folders):
            if files := folder.tables["spans"].files():
                parts.append(f"SELECT trace_id, span_id, seq, {number} {_read_files(files)}")
        return " UNION ALL ".join(parts)

    def _first_copies(self, name: TableName, columns: str) -> str:
        """The rows of all the folders, less those that an earlier folder holds too."""
        earlier: list[DataFile] = []
        parts = []
        for files in filter(None, (folder.tables[name].files() for folder in self._folders)):
            key = ", ".join(KEYS[name])
            repeats = f" ANTI JOIN (SELECT {key} {_read_files(earlier)}) USING ({key})" if earlier else ""
            parts.append(f"SELECT {columns} {_read_files(files)}{repeats}")
            earlier += files
        self.used += earlier
        return " UNION ALL ".join(parts)

    def _stored_rows(self, name: TableName, keys: Set[str] = frozenset(), *, hashed: bool = False) -> str:
        cursor, within = self._cursor, self._within
        table, part = self._folders[0].tables[name], within.get(name)
        files = files_of(self._folders, name, part)
        self.used += files
        if not files:
            cursor.register(f"no_{name}", (table.schema.append(TRACE_HASH) if hashed else table.schema).empty_table())
            return f"SELECT *, '' AS filename FROM no_{name}" if isinstance(part, InFiles) else f"FROM no_{name}"
        is_plain = len(self._folders) == 1 or name not in KEYS or isinstance(part, InFiles)
        columns = ", ".join([*table.schema.names, *["filename"] * isinstance(part, InFiles)])  # and not the index
        columns += f", {_COMPUTED_HASH}" * hashed
        source = f"FROM ({_selected(files, columns, keys) if is_plain else self._first_copies(name, columns)})"
        if isinstance(spans := within.get("spans"), Shortened) and name != "annotations":
            source = f"FROM (SELECT * REPLACE ({spans.replacements}) {source})"
        if isinstance(part, InFiles):
            return source
        if part is not None:
            return f"{source} WHERE {part.sql(name, cursor)}"
        return f"{source} WHERE {_OF_THOSE_SPANS[name]}" if "spans" in within else source


def files_of(
    folders: Sequence[Folder], name: TableName, part: Between | Among | InFiles | None = None
) -> list[DataFile]:
    files = (file for folder in folders for file in folder.tables[name].files())
    return [file for file in files if part is None or part.touches(file)]


def _selected(files: Sequence[DataFile], columns: str, keys: Set[str]) -> str:
    """With `keys`, a file's short attributes stand in for the whole ones if they have all those keys."""
    arms: dict[str, list[DataFile]] = {}
    for file in files:
        is_enough = keys and (left_out := _left_out(file)) is not None and left_out.isdisjoint(keys)
        own = columns.replace(" attributes,", f" {STAND_IN},") if is_enough else columns
        arms.setdefault(own.replace(_COMPUTED_HASH, TRACE_HASH.name) if file.has_trace_hashes else own, []).append(file)
    return " UNION ALL ".join(f"SELECT {selected} {_read_files(some)}" for selected, some in arms.items())


@lru_cache(maxsize=4_096)
def _left_out(file: DataFile) -> frozenset[str] | None:
    return left_out_of(footer.metadata) if (footer := file.footer()) else None


def _raised(cursor: duckdb.DuckDBPyConnection, folder: Path, coverage_id: str, view: str, within: Within) -> str:
    part, low, high = within.get("spans"), 0, 2**63 - 1
    if isinstance(part, Between) and part.column == "seq":
        low, high = part.low, part.high
    elif isinstance(part, Among) and part.column == "seq" and part.values:
        low, high = part.values[0], part.values[-1]
    cursor.register(f"stored_{view}", read_raised(folder, coverage_id, low, high))
    return f"FROM stored_{view}"


def _read_files(files: Sequence[DataFile]) -> str:
    paths = ", ".join(literal(file.remote.url if file.remote else unglobbed(file.path)) for file in files)
    return f"FROM read_parquet([{paths}], hive_partitioning = false)"


def unglobbed(path: Path) -> str:
    return glob.escape(str(path))
