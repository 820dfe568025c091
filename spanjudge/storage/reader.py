"""Queries: an in-memory DuckDB over the files that the tables hold at that moment."""

import itertools
import re
import tempfile
import threading
import uuid
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

import duckdb
import pyarrow as pa

from spanjudge.errors import QueryError, SpanjudgeError, StorageUnavailable
from spanjudge.storage import views
from spanjudge.storage.attribute_index import STAND_IN, is_attributes, picked_by_us, picked_by_user
from spanjudge.storage.filters.in_sql import with_attribute_paths
from spanjudge.storage.folder import Folder
from spanjudge.storage.plain_values import plain_rows, with_json_marked
from spanjudge.storage.pseudonyms import id_keys, stored_forms, with_stored_forms
from spanjudge.storage.query_views import Needed, QueryViews, Views, files_of, unglobbed
from spanjudge.storage.schema import TableName
from spanjudge.storage.syntax_trees import may_see
from spanjudge.storage.views import literal
from spanjudge.storage.views.results import FROM_WEIGHTS, WITHOUT_WEIGHTS
from spanjudge.storage.views_only import require_views_only, syntax_tree
from spanjudge.storage.within import Among, Between, Within

Row = dict[str, Any]
Values = Sequence[object] | Mapping[str, object]

Query = Callable[[duckdb.DuckDBPyConnection, Needed], duckdb.DuckDBPyRelation]

# DuckDB keeps a note of each block that a query has freed, about 10 KB a query, until it has tens of megabytes of them.
QUERIES_PER_DATABASE = 200
PART_ROWS = 8_192


class QueryTimeout(SpanjudgeError):
    """A query ran past its time limit."""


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
        return bool(files_of(self.folders, table, rows))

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
            with ExitStack() as stack:
                for folder in self.folders:
                    stack.enter_context(folder.reading())
                database = self._current_database()  # an old one closes once no query holds it
                cursor = stack.enter_context(database.cursor())
                over_files = QueryViews(self.folders, cursor, within, self.table)
                try:
                    for name, table in given.items():
                        cursor.register(name, table)
                    needed = partial(over_files.needed, sql)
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
                    if any(file.remote for file in over_files.used) and (
                        found := re.search(r"BucketError: (.+)", message)
                    ):
                        raise StorageUnavailable(found[1]) from None
                    if not _is_file_trouble(error):
                        raise QueryError(message) from error
                    if not over_files.lost_any(message) or has_begun:
                        raise StorageUnavailable(message) from error


def _own_query(sql: str, values: Values, cursor: duckdb.DuckDBPyConnection, needed: Needed) -> duckdb.DuckDBPyRelation:
    def bound(defined: Views) -> duckdb.DuckDBPyRelation:
        # Creating a view binds it and all those below it, which can take longer than the query.
        inlined = ", ".join(f"{name} AS NOT MATERIALIZED ({body})" for name, body in defined.items())
        return cursor.sql(f"WITH {inlined} FROM ({sql})" if defined else sql, params=values)

    result = bound(defined := needed(picked_by_us(sql), {}))
    if STAND_IN in defined.get("span_rows", "") and any(map(is_attributes, result.columns)):
        return bound(needed(None, {}))
    return result


def _connect(folders: Sequence[Folder], settings: str) -> duckdb.DuckDBPyConnection:
    database, readable = duckdb.connect(), list[object]()
    for folder in folders:
        if folder.filesystem:
            database.register_filesystem(folder.filesystem)
            readable += [f"{folder.filesystem.protocol}://{name}" for name in folder.tables]
        readable += [path for table in folder.tables.values() for path in (table.path, unglobbed(table.path))]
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
