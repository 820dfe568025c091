"""Keeps the SQL of a server's client to the public views.

A connection can read the tables' files and nothing else. Those files also hold replaced and deleted rows, and DuckDB's
catalogue shows paths, so the query's sources are checked too, in the tree that DuckDB's own parser makes.
"""

import json
import re
from typing import Any

import duckdb

from spanjudge.errors import UsageError
from spanjudge.storage.views import PUBLIC

_TOO_DEEP = "the query is nested too deeply"
_CATALOGUE = {"information_schema.tables", "information_schema.columns"}
_TABLE_FUNCTIONS = {"range", "generate_series", "unnest", "json_each", "json_tree"}
# These tell of the server, or bind a query of their own.
_REFUSED_FUNCTIONS = re.compile(r"current_(setting|query)|getenv|getvariable|write_log|(pg|duckdb|json_serialize)_.*")


def syntax_tree(parser: duckdb.DuckDBPyConnection, sql: str) -> Any:
    ((text,),) = parser.execute("SELECT json_serialize_sql(?, skip_null := true)", [sql]).fetchall()
    try:
        return json.loads(text)
    except RecursionError:
        raise UsageError(_TOO_DEEP) from None


def require_views_only(sql: str) -> None:
    with duckdb.connect(config={"enable_external_access": False, "threads": 1}) as parser:
        tree = syntax_tree(parser, sql)
    try:
        if tree["error"]:
            is_typo = tree["error_type"] == "parser"
            raise UsageError(
                f"Parser Error: {tree['error_message']}"
                if is_typo
                else "give one SELECT statement: the views cannot be changed through SQL"
            )
        _check(tree["statements"], frozenset(PUBLIC))
    except RecursionError:
        raise UsageError(_TOO_DEEP) from None


def _check(node: Any, names: frozenset[str]) -> None:
    """`names` are those that may be read here: the views, and the CTEs in scope."""
    if isinstance(node, list):
        for each in node:
            _check(each, names)
    if not isinstance(node, dict):
        return
    for cte in node.get("cte_map", {}).get("map", ()):
        _check(cte["value"], names)
        names |= {_folded(cte["key"])}
    _check_source(node, names)
    for key, child in node.items():
        if key == "right" and node.get("type") == "RECURSIVE_CTE_NODE":
            _check(child, names | {_folded(node["cte_name"])})
        elif key != "cte_map":
            _check(child, names)


def _check_source(node: dict[str, Any], names: frozenset[str]) -> None:
    kind = node.get("type")
    if kind == "BASE_TABLE" or (kind == "SHOW_REF" and node["show_type"] != "SHOW_SPECIAL" and node.get("table_name")):
        name = _folded(".".join(node["qualified_name"]["path"]))
        if name not in (names if len(node["qualified_name"]["path"]) == 1 else _CATALOGUE):
            raise UsageError(f"there is no view {name!r:.80}; a server's SQL reads {', '.join(PUBLIC)}")
    elif (
        kind == "TABLE_FUNCTION" and (name := node["function"].get("function_name", "").lower()) not in _TABLE_FUNCTIONS
    ) or _REFUSED_FUNCTIONS.fullmatch(name := node.get("function_name", "").lower()):
        raise UsageError(f"{name:.80}() cannot be used on a server, whose SQL reads the views alone")


def _folded(name: str) -> str:
    """As DuckDB compares names: only ASCII letters have a case."""
    return name.encode().lower().decode()
