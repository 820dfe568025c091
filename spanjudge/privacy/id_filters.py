"""What a filter says about ids alone, for rows of which nothing else is known."""

from collections import defaultdict
from collections.abc import Iterable

import pyarrow as pa
import pyarrow.compute as pc
import sqlglot
from sqlglot import exp

from spanjudge.privacy.policy import PERSONAL_IDS
from spanjudge.privacy.redaction import Redact
from spanjudge.privacy.tombstones import is_among
from spanjudge.storage.pseudonyms import stored_forms

ID_COLUMNS = ("trace_id", "span_id", *PERSONAL_IDS)


class IdFilter:
    """Takes a filter that `parse_filter` has accepted, and the keys under which ids may be hashed."""

    def __init__(self, text: str, keys: Iterable[bytes]) -> None:
        self._tree = sqlglot.parse_one(f"SELECT {text}", dialect="duckdb").expressions[0].pop()
        self._keys = list(keys)
        self.named: dict[str, set[str]] = defaultdict(set)
        for column, ids in filter(None, map(_comparison, self._tree.walk())):
            self.named[column].update(ids)
        self.names_a_person = not self.named.keys().isdisjoint(PERSONAL_IDS)

    def verdicts(self, rows: pa.Table, mask: Redact) -> pa.Array:
        """For each row: true if it matches whatever its other columns were, false if it cannot, and else null.

        An empty id is known to be absent. One that `mask` makes of a named id may be that id, or another.
        """
        unknown = pa.nulls(rows.num_rows, pa.bool_())

        def verdict(node: exp.Expr, negated: bool) -> pa.Array:
            node = node.unnest()
            if isinstance(node, exp.Not):
                return verdict(node.this, not negated)
            if isinstance(node, exp.And | exp.Or):
                join = pc.and_kleene if isinstance(node, exp.And) != negated else pc.or_kleene
                return join(verdict(node.left, negated), verdict(node.right, negated))
            if isinstance(node, exp.Boolean):
                return pa.repeat(node.this != negated, rows.num_rows)
            if not (compared := _comparison(node)) or compared[0] not in rows.column_names:
                return unknown
            column, ids = compared
            values = rows[column].combine_chunks()
            found = is_among(values, self._spellings(column, ids))
            if negated != isinstance(node, exp.NEQ):
                found = pc.and_(pc.invert(found), pc.not_equal(values, ""))
            masked = {mask(id) for id in ids}.difference(ids) if column in PERSONAL_IDS else ()
            return pc.if_else(pc.or_(pc.is_null(values), is_among(values, masked)), unknown, found)

        return verdict(self._tree, negated=False)

    def _spellings(self, column: str, ids: list[str]) -> list[str]:
        keys = self._keys if column in PERSONAL_IDS else ()
        return [form for id in ids for form in stored_forms(id, keys)]


def _comparison(node: exp.Expr) -> tuple[str, list[str]] | None:
    """The column and ids of `user_id = 'a'`, `user_id <> 'a'` or `user_id IN ('a', 'b')`."""
    if isinstance(node, exp.In):
        column, values = node.this.unnest(), node.expressions
    elif isinstance(node, exp.EQ | exp.NEQ):
        column, *values = sorted(node.unnest_operands(), key=lambda side: side.is_string)
    else:
        return None
    if not isinstance(column, exp.Column) or column.table.lower() not in ("", "trace"):
        return None
    if column.name.lower() in ID_COLUMNS and values and all(value.is_string and value.name for value in values):
        return column.name.lower(), [value.name for value in values]
    return None
