"""Queries: an in-memory DuckDB over the files that the tables hold at that moment."""

import bisect
import glob
import re
import tempfile
import threading
import uuid
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import duckdb
import msgspec
import pyarrow as pa

from spanjudge.errors import SpanjudgeError, UsageError
from spanjudge.storage import views
from spanjudge.storage.folder import Folder
from spanjudge.storage.schema import TableName
from spanjudge.storage.sqlite import StorageUnavailable
from spanjudge.storage.tables import DataFile
from spanjudge.storage.views import literal

Row = dict[str, Any]
Values = Sequence[object] | Mapping[str, object]

_ROWS: dict[TableName, str] = {"spans": "span_rows", "logs": "log_rows", "annotations": "annotation_rows"}
# Narrowing the spans narrows the other tables to rows that may concern them.
_OF_THOSE_SPANS = {
    "logs": "span_id IN (SELECT span_id FROM span_rows)",
    "annotations": "trace_id IS NULL OR trace_id IN (SELECT trace_id FROM span_rows)",
}
_JSON_FIELD = {b"spanjudge": b"json"}


class QueryError(UsageError):
    """The SQL is wrong."""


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


# Narrows what the views see of a table. It is what keeps a query's time independent of the store's size.
Within = Mapping[TableName, Between | Among]


class Reader:
    """Safe to share between threads. A query can read the tables, and nothing else."""

    def __init__(self, folder: Folder) -> None:
        self.folder = folder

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

        def run() -> pa.Table:
            with self._cursor(sql, within or {}, given or {}, timeout_s) as cursor:
                return _fetch(cursor.sql(sql, params=values))

        try:
            return run()
        except StorageUnavailable:  # an erasure took a file from under us
            return run()

    def rows(self, sql: str, values: Values = (), **options: Any) -> list[Row]:
        """Like `table`, as plain Python."""
        return plain_rows(self.table(sql, values, **options))

    def free_sql(self, sql: str, values: Values = ()) -> pa.Table:
        """Run a user's own query. One that would write is refused."""
        listing = re.search(r"(?i)\bshow\b|information_schema|duckdb_", sql)
        with self._cursor(" ".join(views.PUBLIC) if listing else sql, {}, {}, None) as cursor:
            if [statement.type for statement in cursor.extract_statements(sql)] != [duckdb.StatementType.SELECT]:
                raise QueryError("give one SELECT statement: the views cannot be changed through SQL")
            # query() also refuses a write that hides in a WITH clause, but it cannot pass values on.
            return _fetch(cursor.sql(sql, params=values) if values else cursor.sql(f"FROM query({literal(sql)})"))

    @cached_property
    def _database(self) -> duckdb.DuckDBPyConnection:
        database = duckdb.connect()
        paths = [table.path for table in self.folder.tables.values()]
        directories = ", ".join(literal(f"{path}/") for path in [*paths, *map(_unglobbed, paths)])
        database.execute(f"""
            SET autoinstall_known_extensions = false; SET autoload_known_extensions = false;
            SET temp_directory = {literal(str(Path(tempfile.gettempdir()) / f"spanjudge-{uuid.uuid4().hex}"))};
            SET GLOBAL TimeZone = 'UTC'; SET GLOBAL enable_external_file_cache = false;
            SET allowed_directories = [{directories}]; SET enable_external_access = false;
            SET lock_configuration = true;
        """)
        return database

    @contextmanager
    def _cursor(
        self, sql: str, within: Within, given: Mapping[str, pa.Table], timeout_s: float | None
    ) -> Iterator[duckdb.DuckDBPyConnection]:
        with self.folder.reading(), self._database.cursor() as cursor:
            timer = threading.Timer(timeout_s or 0, cursor.interrupt)
            try:
                for name, table in given.items():
                    cursor.register(name, table)
                self._define(cursor, sql, within)
                if timeout_s is not None:
                    timer.start()
                yield cursor
            except duckdb.InterruptException as error:
                raise QueryTimeout(f"the query was stopped after {timeout_s:g} s; narrow it") from error
            except duckdb.Error as error:
                raise self._explained(error) from error
            finally:
                timer.cancel()

    def _define(self, cursor: duckdb.DuckDBPyConnection, sql: str, within: Within) -> None:
        """Create the views that `sql` names, and those that they name. Each costs milliseconds."""
        defined = views.definitions(with_logs=bool(self.folder.tables["logs"].files()))
        tables = {rows: name for name, rows in _ROWS.items()}
        made: set[str] = set()

        def create(text: str) -> None:
            for view in re.findall(r"\w+", text.lower()):
                if view not in made and (view in defined or view in tables):
                    made.add(view)
                    body = defined.get(view) or self._stored_rows(cursor, tables[view], within)
                    create(defined.get(view) or ("span_rows" if "spans" in within else ""))
                    cursor.execute(f"CREATE TEMP VIEW {view} AS {body}")

        create(sql)

    def _stored_rows(self, cursor: duckdb.DuckDBPyConnection, name: TableName, within: Within) -> str:
        table, part = self.folder.tables[name], within.get(name)
        files = [file for file in table.files() if part is None or part.touches(file)]
        if not files:
            cursor.register(f"no_{name}", table.schema.empty_table())
            return f"FROM no_{name}"
        paths = ", ".join(literal(_unglobbed(file.path)) for file in files)
        source = f"FROM read_parquet([{paths}], hive_partitioning = false)"
        if part is not None:
            return f"{source} WHERE {part.sql(name, cursor)}"
        return f"{source} WHERE {_OF_THOSE_SPANS[name]}" if "spans" in within else source

    def _explained(self, error: duckdb.Error) -> SpanjudgeError:
        message = str(error).split("\n\nLINE ")[0]
        if isinstance(error, duckdb.IOException | duckdb.OutOfMemoryException) or ".parquet" in message:
            return StorageUnavailable(message)
        return QueryError(message)


def plain_rows(table: pa.Table) -> list[Row]:
    """Rows as dicts, with JSON columns decoded."""
    columns = [plain_values(field, column) for field, column in zip(table.schema, table.columns, strict=True)]
    names = table.column_names
    return [dict(zip(names, row, strict=True)) for row in zip(*columns, strict=True)]


def plain_values(field: pa.Field, column: pa.ChunkedArray) -> list[Any]:
    values: list[Any] = column.to_pylist()
    if is_json(field):
        decode = msgspec.json.Decoder().decode
        return [None if text is None else decode(text) for text in values]
    if pa.types.is_decimal(field.type):  # a sum of integers, or a number with a point
        number = float if field.type.scale else int
        return [None if value is None else number(value) for value in values]
    return values


def is_json(field: pa.Field) -> bool:
    return bool(field.metadata == _JSON_FIELD)


def _unglobbed(path: Path) -> str:
    return glob.escape(str(path))


def _fetch(result: duckdb.DuckDBPyRelation) -> pa.Table:
    """The result in Arrow, with what Arrow would lose: which text is JSON."""
    table = result.to_arrow_table()
    fields = [
        field.with_metadata(_JSON_FIELD) if str(kind) == "JSON" else field
        for field, kind in zip(table.schema, result.types, strict=True)
    ]
    return pa.Table.from_arrays(table.columns, schema=pa.schema(fields))
