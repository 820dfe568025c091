"""The chance that a target matches a filter which reads sampled results.

A result is there only if the target's hash is under that result's chance. Every result with a higher chance is then
there too. So the chance of a match is the highest one at which the filter holds without the less likely results.

Sessions draw other hashes than traces. For a smaller target, its session's chance is a factor of its own.
"""

import re
from collections.abc import Iterable, Mapping, Sequence
from functools import reduce
from typing import NamedTuple

from spanjudge.storage.filters import Filter, parse_filter, quoted
from spanjudge.storage.filters.filter import alias

SESSION_CHANCE = "session_chance"


class Chances(NamedTuple):
    """Of one column or result that a filter reads. Each is SQL for a span, and 1 where no sample has a part in it."""

    joins: Sequence[str]
    own: str  # by the target's own hash
    of_session: str | None = None


class Cascade:
    """Without this, what an earlier step oversampled would pass for a fair sample of all that it would have flagged.

    `sampled` has the chances of each sampled result, by its name. A target must match all the filters.
    """

    def __init__(self, filters: Iterable[Filter], sampled: Mapping[str, Chances]) -> None:
        self._sampled = sampled
        self._any_spans: dict[str, Chances] = {}  # by column, which two spellings share
        self.steps = [where for where in filters if not sampled.keys().isdisjoint(where.results)]
        found = list(map(self._of_match, self.steps))
        self._own = {f"own_chance{n}": each.own for n, each in enumerate(found)}
        self._of_session = {f"{SESSION_CHANCE}{n}": each.of_session for n, each in enumerate(found) if each.of_session}
        joins = Filter(joins=tuple(join for each in found for join in each.joins))
        self.filter = reduce(Filter.beside, [*self.steps, joins], Filter())  # whose `source` the values need
        self.values = self._own | self._of_session  # what `capped` needs of `per_target`

    @property
    def reads_sessions(self) -> bool:
        """Whether a sample of sessions is a factor in the chances."""
        return bool(self._of_session)

    def capped(self, targets: str, rates: Iterable[str], *, with_factor: bool = False) -> str:
        """The rows of `targets` with these rate columns lowered. No target enters or leaves the sample by that.

        `with_factor` adds the column `SESSION_CHANCE`, if it `reads_sessions`.
        """
        if not self.values:
            return targets
        factor = f"least(1, {', '.join(self._of_session)})" if self._of_session else "1"
        lowered = [
            f"if({rate} > 0, least({rate}, {', '.join(self._own)}) * {factor}, {rate}) AS {rate}" for rate in rates
        ]
        added = f", {factor} AS {SESSION_CHANCE}" if with_factor and self._of_session else ""
        return f"""SELECT * EXCLUDE ({", ".join(self.values)})
                          REPLACE ({", ".join(lowered)}, sample_hash * {factor} AS sample_hash){added}
                   FROM ({targets})"""

    def _of_match(self, where: Filter) -> Chances:
        """Null for a span that does not match."""
        read = {alias("result", name): own for name, own in self._sampled.items() if alias("result", name) in where.sql}
        for column, inner in where.any_spans:
            if column in where.sql and not self._sampled.keys().isdisjoint(inner.results):
                read[column] = self._any_spans.setdefault(column, self._of_any_span(column, inner))
        of_session = {prefix: each.of_session for prefix, each in read.items() if each.of_session}
        return Chances(
            [join for each in read.values() for join in each.joins],
            _highest(where.sql, {prefix: each.own for prefix, each in read.items()}),
            _highest(where.sql, of_session) if of_session else None,
        )

    def _of_any_span(self, column: str, inner: Filter) -> Chances:
        found, own, of_session = self._of_match(inner), alias("own", column), alias("session", column)
        traces = f"""SELECT trace_id, max({found.own}) AS {own}, max({found.of_session or 1}) AS {of_session}
                     FROM {inner.beside(Filter(joins=tuple(found.joins))).source} WHERE {inner.sql} GROUP BY trace_id"""
        join = f" LEFT JOIN ({traces}) USING (trace_id)"
        return Chances([join], f"coalesce({own}, 1)", found.of_session and f"coalesce({of_session}, 1)")


def having_results(grouped_by: Filter) -> list[Filter]:
    """The filters that a target meets by being in a group of each result that this one reads."""
    return [parse_filter(f"annotations[{quoted(name)}].status = 'ok'") for name in grouped_by.results]


def _highest(condition: str, chances: Mapping[str, str]) -> str:
    """SQL for the highest chance at which the condition holds, given the chances of the columns with each prefix."""

    def holds_at(level: str) -> str:
        def hidden(column: re.Match[str]) -> str:
            return f"(CASE WHEN {chances[column[1]]} >= {level} THEN {column[0]} END)"

        return re.sub(rf"\b({'|'.join(chances)})\w*", hidden, condition) if chances else condition

    levels = (f"CASE WHEN {holds_at(level)} THEN {level} END" for level in dict.fromkeys(["1", *chances.values()]))
    return f"CASE WHEN {condition} THEN greatest({', '.join(levels)})::DOUBLE END"
