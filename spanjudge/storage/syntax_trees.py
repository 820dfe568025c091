"""Which columns a user's SELECT can see, from DuckDB's tree of it. What it cannot see need not be worked out."""

from collections.abc import Iterator, Set
from typing import Any

Node = dict[str, Any]

_BY_PLACE = ("STAR", "POSITIONAL_REFERENCE")
_PLAIN_SOURCES = {"BASE_TABLE", "JOIN", "SUBQUERY", "EMPTY", "EXPRESSION_LIST"}


def may_see(tree: Any, columns: Set[str]) -> bool:
    read = columns_read(tree)
    return read is None or not columns.isdisjoint([*read, *names_given(tree)])


def columns_read(tree: Any) -> list[str] | None:
    """In lower case, once for each use. None if it could see a column without naming it."""
    nodes = list(nodes_of(tree))
    sources = [node["from_table"] for node in nodes if "from_table" in node]
    sources += [node[side] for node in nodes if node.get("type") == "JOIN" for side in ("left", "right")]
    if tree["error"] or any(map(_may_see_whole_rows, sources)) or any(node.get("class") in _BY_PLACE for node in nodes):
        return None
    # A table's name stands for its whole row.
    rows = {(node.get("alias") or node.get("table_name", "")).lower() for node in sources}
    read = [name.lower() for node in nodes for name in _columns_read_by(node)]
    return None if any(name in rows or name.startswith("unnamed_subquery") for name in read) else read


def names_given(tree: Any) -> set[str]:
    """In lower case: aliases and USING lists, and the start of `attributes.key`."""
    return {
        name.lower()
        for node in nodes_of(tree)
        for name in (node.get("alias", ""), *node.get("using_columns", ()), *node.get("column_names", ())[:-1])
    }


def nodes_of(tree: Any) -> Iterator[Node]:
    left = [tree]
    while left:
        if isinstance(node := left.pop(), dict):
            yield node
            left += node.values()
        elif isinstance(node, list):
            left += node


def _may_see_whole_rows(source: Node) -> bool:
    is_renamed = bool(source.get("column_name_alias"))  # by place
    return source["type"] not in _PLAIN_SOURCES or is_renamed or source.get("ref_type") == "NATURAL"


def _columns_read_by(node: Node) -> list[str]:
    """In the tree, the column of `attributes.length()` is only a part of the function's name."""
    before_dot = node.get("qualified_name", {}).get("path", [])[:-1] if "function_name" in node else []
    return [*node.get("column_names", ())[-1:], *before_dot]
