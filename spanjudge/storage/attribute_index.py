"""Lets a query that only picks small attributes skip the prompts that are stored beside them.

Each span's `short_attributes` repeats its attributes without content or long values, and a file's footer lists the keys
that any of its rows left out. If a query does nothing with `attributes` but pick keys, then in each file that left out
none of them, the short column stands in for the whole one. The result is the same either way.
"""

import json
import re
from typing import Any

import pyarrow as pa

from spanjudge.storage import compute as pc
from spanjudge.storage.syntax_trees import Node, columns_read, names_given, nodes_of

MAX_LISTED_KEYS = 1_000
STAND_IN = "short_attributes AS attributes"

_FOOTER_KEY = "spanjudge.long_keys"
_FROM_INDEX = re.compile(r"\.[0-9]+(\..*)?\Z", re.S)
_PLAIN_KEY = r"""[^"'\\*]+"""
# As `filters.json_text` and `trace.attributes` write them.
_OWN_USE = re.compile(
    rf"""json_extract_string\((?:trace_)?attributes, \(?'\$\."({_PLAIN_KEY})"'\)|attributes AS trace_attributes"""
)
_ANY_USE = re.compile(r"\b(trace_)?attributes\b", re.I)
_COLUMN = re.compile(r"(trace_)?attributes([_:]\d+)?")  # DuckDB numbers a name that comes twice
_PATH = re.compile(rf'\$\."({_PLAIN_KEY})"(?:[.\[].*)?|\$\.(\w+)(?:[.\[].*)?|(?![$/])({_PLAIN_KEY})', re.S)
_PICKING = {"->>", "json_extract", "json_extract_string", "json_exists"}


def family(key: str) -> str:
    """`llm.input_messages.3.message.role` is of the family `llm.input_messages`."""
    return _FROM_INDEX.sub("", key, count=1)


class LeftOut:
    """Gathers a footer's list from the rows themselves, so that a key goes when its last row is erased."""

    def __init__(self) -> None:
        self._keys: set[str] | None = set()

    def add(self, rows: pa.Table) -> None:
        if self._keys is None or "long_keys" not in rows.column_names or rows["long_keys"].null_count:
            self._keys = None
            return
        self._keys.update(*map(json.loads, pc.unique(rows["long_keys"]).to_pylist()))
        if len(self._keys) > MAX_LISTED_KEYS:
            self._keys = None

    def as_metadata(self) -> dict[str, str]:
        return {} if self._keys is None else {_FOOTER_KEY: json.dumps(sorted(self._keys))}


def left_out_of(footer: dict[bytes, bytes] | None) -> frozenset[str] | None:
    """The families that a file's index lacks, or None if it has no index."""
    listed = (footer or {}).get(_FOOTER_KEY.encode())
    return None if listed is None else frozenset(json.loads(listed))


def picked_by_us(sql: str) -> set[str] | None:
    """The families that our own SQL picks, or None if it names `attributes` in any other way.

    Our SQL could still pass the whole column on by `*`, which shows among the columns of its result.
    """
    if "attributes" not in sql:
        return set()
    if _ANY_USE.search(_OWN_USE.sub("", sql)):
        return None
    return {family(key) for key in _OWN_USE.findall(sql) if key}


def is_attributes(column: str) -> bool:
    return _COLUMN.fullmatch(column) is not None


def picked_by_user(tree: Any) -> set[str] | None:
    """The same for any SELECT, from DuckDB's tree of it: None if it could see the column in any other way."""
    if (read := columns_read(tree)) is None or "attributes" in names_given(tree):
        return None
    keys = [key for node in nodes_of(tree) if (key := _picked_key(node))]
    return set(map(family, keys)) if len(keys) == read.count("attributes") else None


def _picked_key(node: Node) -> str | None:
    if node.get("function_name", "").lower() in _PICKING:
        operands = [argument["expression"] for argument in node.get("arguments", ())]
    elif node.get("type") == "ARRAY_EXTRACT":
        operands = node["children"]
    else:
        return None
    match operands:
        case [{"column_names": [*_, column]}, {"literal": {"kind": "STRING", "text": path}}]:
            if "function_name" not in node:
                path = f'$."{path}"'  # brackets hold a key, even one that looks like a path
            found = _PATH.fullmatch(path) if column.lower() == "attributes" else None
            return found[found.lastindex or 0] if found else None
    return None
