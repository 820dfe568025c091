"""Queries: an in-memory DuckDB over the files that the tables hold at that moment."""

import bisect
import glob
import itertools
import re
import tempfile
import threading
import uuid
from collections.abc import Callable, Iterator, Mapping, Sequence, Set
from contextlib import ExitStack
from dataclasses import dataclass
from functools import lru_cache, partial
from pathlib import Path
from typing import Any

import duckdb
import pyarrow as pa

from spanjudge.errors import QueryError, SpanjudgeError, StorageUnavailable
from spanjudge.storage import views
from spanjudge.storage.attribute_index import STAND_IN, is_attributes, left_out_of, picked_by_us, picked_by_user
from spanjudge.storage.filters.in_sql import with_attribute_paths
from spanjudge.storage.folder import Folder
from spanjudge.storage.history import merged, read_history
from spanjudge.storage.parquet import is_damaged
from spanjudge.storage.plain_values import plain_rows, with_json_marked
from spanjudge.storage.pseudonyms import id_keys, stored_forms, with_stored_forms
from spanjudge.storage.sampling import RAISED_VIEW, read_raised
from spanjudge.storage.schema import KEYS, TableName
from spanjudge.storage.syntax_trees import may_see
from spanjudge.storage.tables import DataFile
from spanjudge.storage.views import literal
from spanjudge.storage.views.results import FROM_WEIGHTS, WITHOUT_WEIGHTS
from spanjudge.storage.views_only import require_views_only, syntax_tree
from spanjudge.storage.weights import weights

Row = dict[str, Any]
Values = Sequence[object] | Mapping[str, object]

Views = Mapping[str, str]  # each one's SQL, after the views that it names
Picked = set[str] | None  # the keys that a query takes from `attributes`, if it does no more with that column
Needed = Callable[[Picked, Views], Views]  # a query's views, given some definitions in place of the usual ones
Query = Callable[[duckdb.DuckDBPyConnection, Needed], duckdb.DuckDBPyRelation]

# DuckDB keeps a note of each block that a query has freed, about 10 KB a query, until it has tens of megabytes of them.
QUERIES_PER_DATABASE = 200
PART_ROWS = 8_192

ROWS: dict[TableName, str] = {"spans": "span_rows", "logs": "log_rows", "annotations": "annotation_rows"}
# Narrowing the spans narrows the other tables to rows that may concern them.
_OF_THOSE_SPANS = {
    "logs": "span_id IN (SELECT span_id FROM span_rows)",
    "annotations": "trace_id IS NULL OR trace_id IN (SELECT trace_id FROM span_rows)",
}
_OF_DATA = {*ROWS.values(), "span_folders", "known_versions", "known_choices"}  # they hold names, but name no view
_PASS_ATTRIBUTES_ON = {"spans", "traces"}


class QueryTimeout(SpanjudgeError):
    """A query ran past its time limit."""


@dataclass(frozen=True)
class Between:
    """The rows with `low <= column <= high`, for a column whose bounds are in the Delta log."""

    low: int
    high: int = 2**63 - 1
    column: str = "seq"

    def touches(self, file: DataFile) -> bool:
        bounds = file.bounds.get(self.column)
        return bounds is not None and bounds[0] <= self.high and self.low <= bounds[1]

    def sql(self, name: str, cursor: duckdb.DuckDBPyConnection) -> str:
        return f"{self.column} BETWEEN {self.low:d} AND {self.high:d}"


class Among:
    """The rows that have one of some values in such a column."""

    def __init__(self, values: Sequence[int], column: str = "seq") -> None:
        self.values, self.column = sorted(values), column

    def touches(self, file: DataFile) -> bool:
        if (bounds := file.bounds.get(self.column)) is None:
            return False
        return bisect.bisect_left(self.values, bounds[0]) < bisect.bisect_right(self.values, bounds[1])

    def sql(self, name: str, cursor: duckdb.DuckDBPyConnection) -> str:
        if not self.values:
            return "false"
        cursor.register(f"wanted_{name}", pa.table({"value": pa.array(self.values, pa.int64())}))
        enclosing = Between(self.values[0], self.values[-1], self.column).sql(name, cursor)
        return f"{enclosing} AND {self.column} IN (FROM wanted_{name})"


class Shortened(Among):
    """Some spans, with only the start of each input and output. That is cut before anything is joined or grouped."""

    def __init__(self, seqs: Sequence[int], chars: int) -> None:
        super().__init__(seqs)
        self.replacements = f"left(input, {chars:d}) AS input, left(output, {chars:d}) AS output"


@dataclass(frozen=True)
class InFiles:
    """All rows of some files, with the column `filename`."""

    touches: Callable[[DataFile], bool]


# Narrows what the views see of a table. It is what keeps a query's time independent of the store's size.
Within = Mapping[TableName, Between | Among | InFiles]


class Reader:
    """Safe to share between threads. A query can read the tables, and nothing else."""

    SETTINGS = ""  # further SET statements

    def __init__(self, folder: Folder, *others: Folder) -> None:
        """With `others`, the views hold the rows of all the folders, each span once, and `seq` is no longer unique."""
        self.folder, self.folders = folder, (folder, *others)
        self._database: duckdb.DuckDBPyConnection | None = None
        self._queries, self._renewing = itertools.count(), threading.Lock()

    def table(
        self,
        sql: str,
        values: Values = (),
        *,
        within: Within | None = None,
        given: Mapping[str, pa.Table] | None = None,
        timeout_s: float | None = None,
    ) -> pa.Table:
        """Run our own SQL. `given` names Arrow tables that it may use."""
        (table,) = self._run(self._own(sql, values), _whole, sql, within or {}, given or {}, timeout_s)
        return table

    def parts(self, sql: str) -> Iterator[pa.Table]:
        """Like `table`, in parts, of which there is at least one."""
        return self._run(self._own(sql, ()), _in_parts, sql, {}, {}, None)

    def rows(self, sql: str, values: Values = (), **options: Any) -> list[Row]:
        """Like `table`, as plain Python."""
        return plain_rows(self.table(sql, values, **options))

    def free_sql(self, sql: str, values: Values = (), *, views_only: bool = False) -> Iterator[pa.Table]:
        """Run a user's own query, and give its rows in parts, at least one. A query that would write is refused."""
        sql = with_attribute_paths(sql)
        if views_only:
            require_views_only(sql)

        def query(cursor: duckdb.DuckDBPyConnection, needed: Needed) -> duckdb.DuckDBPyRelation:
            if [statement.type for statement in cursor.extract_statements(sql)] != [duckdb.StatementType.SELECT]:
                raise QueryError("give one SELECT statement: the views cannot be changed through SQL")
            picked = picked_by_user(syntax_tree(cursor, sql)) if "attributes" in sql else None
            is_spared = "results" in sql.lower() and not may_see(syntax_tree(cursor, sql), FROM_WEIGHTS)
            for name, body in needed(picked, WITHOUT_WEIGHTS if is_spared else {}).items():
                cursor.execute(f"CREATE TEMP VIEW {name} AS {body}")
            # As a subquery it cannot hide a write in a WITH clause. query() also takes SHOW, but no values.
            if values:
                return cursor.sql(f"FROM ({_without_semicolon(sql)}\n)", params=values)
            return cursor.sql(f"FROM query({literal(sql)})")

        listing = re.search(r"(?i)\bshow\b|information_schema|duckdb_", sql)
        return self._run(query, _in_parts, " ".join(views.PUBLIC) if listing else sql, {}, {}, None)

    def may_have(self, table: TableName, rows: Between | Among) -> bool:
        """False if the files' bounds show that there are no such rows, which spares a query."""
        return bool(self._files(table, rows))

    def stored_forms(self, id: str) -> list[str]:
        """A user or session id, and the pseudonyms that redaction may have stored in its place."""
        return stored_forms(id, id_keys(folder.path for folder in self.folders))

    def _own(self, sql: str, values: Values) -> Query:
        return partial(_own_query, with_stored_forms(sql, (folder.path for folder in self.folders)), values)

    def _current_database(self) -> duckdb.DuckDBPyConnection:
        with self._renewing:
            if next(self._queries) % QUERIES_PER_DATABASE == 0 or self._database is None:
                self._database = _connect(self.folders, self.SETTINGS)
            return self._database

    def _run(
        self,
        query: Query,
        fetch: Callable[[duckdb.DuckDBPyRelation], Iterator[pa.Table]],
        sql: str,
        within: Within,
        given: Mapping[str, pa.Table],
        timeout_s: float | None,
    ) -> Iterator[pa.Table]:
        has_begun = False
        while True:
            used: list[DataFile] = []
            with ExitStack() as stack:
                for folder in self.folders:
                    stack.enter_context(folder.reading())
                database = self._current_database()  # an old one closes once no query holds it
                cursor = stack.enter_context(database.cursor())
                try:
                    for name, table in given.items():
                        cursor.register(name, table)
                    needed = partial(self._views, cursor, sql, within, used)
                    if timeout_s is not None:
                        timer = threading.Timer(timeout_s, cursor.interrupt)
                        stack.callback(timer.cancel)
                        timer.start()
                    for part in fetch(query(cursor, needed)):
                        has_begun = True
                        yield part
                    return
                except duckdb.InterruptException as error:
                    raise QueryTimeout(f"the query was stopped after {timeout_s:g} s; narrow it") from error
                except duckdb.OutOfMemoryException as error:  # whose own advice is settings that no user can make
                    raise QueryError("the query needs more memory than it may use; narrow it") from error
                except duckdb.Error as error:
                    message = str(error).split("\n\nLINE ")[0]
                    if any(file.remote for file in used) and (found := re.search(r"BucketError: (.+)", message)):
                        raise StorageUnavailable(found[1]) from None
                    if not _is_file_trouble(error):
                        raise QueryError(message) from error
                    if not self._lost_any(used, message) or has_begun:
                        raise StorageUnavailable(message) from error

    def _lost_any(self, used: Sequence[DataFile], message: str) -> bool:
        """Whether the query would now leave out one of its files: an erasure replaced it, or it is damaged."""
        held = {file.path for name in ROWS for file in self._files(name, None)}
        suspects = [file for file in used if file.path.name in message] or used
        local = (file.path for file in suspects if not file.remote)
        return any(file.path not in held for file in used) or any(map(is_damaged, local))

    def _files(self, name: TableName, part: Between | Among | InFiles | None) -> list[DataFile]:
        files = (file for folder in self.folders for file in folder.tables[name].files())
        return [file for file in files if part is None or part.touches(file)]

    def _views(
        self,
        cursor: duckdb.DuckDBPyConnection,
        sql: str,
        within: Within,
        used: list[DataFile],
        picked: Picked,
        instead: Views,
    ) -> Views:
        """The views that `sql` names, and those that they name."""
        paths = [folder.path for folder in self.folders]
        fixed = {**views.definitions(with_logs=bool(self._files("logs", None))), **instead}
        # These cost a look at the folders, so each is made only for a query that needs it.
        made: dict[str, Callable[[], str]] = {
            **{rows: partial(self._stored_rows, cursor, name, within, used) for name, rows in ROWS.items()},
            "span_rows": str,  # made last, once it is known which attributes the other views read
            "known_versions": lambda: views.known_versions(merged(map(read_history, paths))),
            "known_choices": lambda: views.known_choices(merged(map(read_history, paths))),
            "weights": lambda: weights(paths),
            "span_folders": self._span_folders,
        }
        seen: set[str] = set()
        needed: dict[str, str] = {}

        def add(text: str) -> None:
            # A word that only looks like a view's name costs an unused definition, and nothing else.
            for view in re.findall(r"\w+", text.lower()):
                if (raised := RAISED_VIEW.fullmatch(view)) and int(raised[1]) < len(paths):
                    made[view] = partial(_raised, cursor, paths[int(raised[1])], raised[2], view, within)
                if view not in seen and (view in fixed or view in made):
                    seen.add(view)
                    body = fixed.get(view) or made[view]()
                    add(("span_rows" if "spans" in within else "") if view in _OF_DATA else body)
                    needed[view] = body

        add(sql)
        if "span_rows" in needed:
            others = picked_by_us(" ".join(needed[view] for view in needed.keys() - _OF_DATA - _PASS_ATTRIBUTES_ON))
            keys = set() if picked is None or others is None else picked | others
            needed["span_rows"] = self._stored_rows(cursor, "spans", within, used, keys)
        return needed

    def _span_folders(self) -> str:
        """Which of the folders, by number, holds each span."""
        parts = ["SELECT '' AS trace_id, '' AS span_id, 0::BIGINT AS seq, 0 AS folder WHERE false"]
        for number, folder in enumerate(self.folders):
            if files := folder.tables["spans"].files():
                parts.append(f"SELECT trace_id, span_id, seq, {number} {_read_files(files)}")
        return " UNION ALL ".join(parts)

    def _first_copies(self, name: TableName, columns: str, used: list[DataFile]) -> str:
        """The rows of all the folders, less those that an earlier folder holds too."""
        earlier: list[DataFile] = []
        parts = []
        for files in filter(None, (folder.tables[name].files() for folder in self.folders)):
            key = ", ".join(KEYS[name])
            repeats = f" ANTI JOIN (SELECT {key} {_read_files(earlier)}) USING ({key})" if earlier else ""
            parts.append(f"SELECT {columns} {_read_files(files)}{repeats}")
            earlier += files
        used += earlier
        return " UNION ALL ".join(parts)

    def _stored_rows(
        self,
        cursor: duckdb.DuckDBPyConnection,
        name: TableName,
        within: Within,
        used: list[DataFile],
        keys: Set[str] = frozenset(),
    ) -> str:
        table, part = self.folder.tables[name], within.get(name)
        files = self._files(name, part)
        used += files
        if not files:
            cursor.register(f"no_{name}", table.schema.empty_table())
            return f"SELECT *, '' AS filename FROM no_{name}" if isinstance(part, InFiles) else f"FROM no_{name}"
        is_plain = len(self.folders) == 1 or name not in KEYS or isinstance(part, InFiles)
        columns = ", ".join([*table.schema.names, *["filename"] * isinstance(part, InFiles)])  # and not the index
        source = f"FROM ({_selected(files, columns, keys) if is_plain else self._first_copies(name, columns, used)})"
        if isinstance(spans := within.get("spans"), Shortened) and name != "annotations":
            source = f"FROM (SELECT * REPLACE ({spans.replacements}) {source})"
        if isinstance(part, InFiles):
            return source
        if part is not None:
            return f"{source} WHERE {part.sql(name, cursor)}"
        return f"{source} WHERE {_OF_THOSE_SPANS[name]}" if "spans" in within else source


def _own_query(sql: str, values: Values, cursor: duckdb.DuckDBPyConnection, needed: Needed) -> duckdb.DuckDBPyRelation:
    def bound(defined: Views) -> duckdb.DuckDBPyRelation:
        # Creating a view binds it and all those below it, which can take longer than the query.
        inlined = ", ".join(f"{name} AS NOT MATERIALIZED ({body})" for name, body in defined.items())
        return cursor.sql(f"WITH {inlined} FROM ({sql})" if defined else sql, params=values)

    result = bound(defined := needed(picked_by_us(sql), {}))
    if STAND_IN in defined.get("span_rows", "") and any(map(is_attributes, result.columns)):
        return bound(needed(None, {}))
    return result


def _selected(files: Sequence[DataFile], columns: str, keys: Set[str]) -> str:
    """With `keys`, a file's short attributes stand in for the whole ones if they have all those keys."""
    arms: dict[str, list[DataFile]] = {}
    for file in files:
        is_enough = keys and (left_out := _left_out(file)) is not None and left_out.isdisjoint(keys)
        arms.setdefault(columns.replace(" attributes,", f" {STAND_IN},") if is_enough else columns, []).append(file)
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


def _connect(folders: Sequence[Folder], settings: str) -> duckdb.DuckDBPyConnection:
    database, readable = duckdb.connect(), list[object]()
    for folder in folders:
        if folder.filesystem:
            database.register_filesystem(folder.filesystem)
            readable += [f"{folder.filesystem.protocol}://{name}" for name in folder.tables]
        readable += [path for table in folder.tables.values() for path in (table.path, _unglobbed(table.path))]
    directories = ", ".join(literal(f"{path}/") for path in readable)
    database.execute(f"""
        SET autoinstall_known_extensions = false; SET autoload_known_extensions = false;
        SET temp_directory = {literal(str(Path(tempfile.gettempdir()) / f"spanjudge-{uuid.uuid4().hex}"))};
        SET GLOBAL TimeZone = 'UTC'; SET GLOBAL enable_external_file_cache = false;
        SET allowed_directories = [{directories}]; SET enable_external_access = false;
        {settings} SET lock_configuration = true;
    """)
    return database


def _is_file_trouble(error: duckdb.Error) -> bool:
    """DuckDB has no one error for a file that it cannot decode, and does not always name the file."""
    if isinstance(error, duckdb.InvalidInputException):
        return re.search(r"(?i)parquet|zstd|utf-?8", str(error)) is not None
    return type(error) in (duckdb.Error, duckdb.IOException, duckdb.InternalException, duckdb.SerializationException)


def _without_semicolon(statement: str) -> str:
    raw = statement.encode()  # the tokens' places count bytes
    return raw[: next((at for at, _ in duckdb.tokenize(statement) if raw[at : at + 1] == b";"), None)].decode()


def _read_files(files: Sequence[DataFile]) -> str:
    paths = ", ".join(literal(file.remote.url if file.remote else _unglobbed(file.path)) for file in files)
    return f"FROM read_parquet([{paths}], hive_partitioning = false)"


def _unglobbed(path: Path) -> str:
    return glob.escape(str(path))


def _whole(result: duckdb.DuckDBPyRelation) -> Iterator[pa.Table]:
    yield with_json_marked(result.to_arrow_table(), result.types)


def _in_parts(result: duckdb.DuckDBPyRelation) -> Iterator[pa.Table]:
    types, batches = result.types, result.to_arrow_reader(PART_ROWS)
    with batches:
        try:
            first = next(batches, None)
            yield with_json_marked(batches.schema.empty_table() if first is None else pa.table(first), types)
            yield from (with_json_marked(pa.table(batch), types) for batch in batches)
        except OSError as error:  # through Arrow, DuckDB's errors keep only their text
            kind = re.match(r"(?:([A-Z][\w ]+) Error: )?", str(error))
            name = f"{(kind and kind[1]) or ''}Exception".replace(" ", "")
            raise getattr(duckdb, name, duckdb.Error)(str(error)) from None
