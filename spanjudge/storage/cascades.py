"""The chance that a target matches a filter which reads sampled results.

A result is there only if the target's hash is under that result's chance. Every result with a higher chance is then
there too. So the chance of a match is the highest one at which the filter holds without the less likely results.

Sessions draw other hashes than traces. For a smaller target, its session's chance is a factor of its own.

While the targets of a rule wait (`lags.py`), a result is surely there only under a lower chance, and sometimes between
the two. Each chance is followed through the filter alone, and a later step's rate is scaled down between them.
"""

import re
from collections.abc import Iterable, Mapping, Sequence
from functools import reduce
from typing import NamedTuple

from spanjudge.storage.annotations import Scope
from spanjudge.storage.filters import Filter, parse_filter, quoted
from spanjudge.storage.filters.filter import alias

LEVELS = ("own", "now", "sure")


class Chances(NamedTuple):
    """Of one column or result that a filter reads. Each is SQL for a span, and 1 where no sample has a part in it."""

    joins: Sequence[str]
    own: str  # by the target's own hash
    of_session: str | None = None
    now: str | None = None  # these two only if some may wait: the chance that it is there already,
    sure: str | None = None  # and the hash under which none waits

    @property
    def levels(self) -> dict[str, str]:
        return {"own": self.own, "now": self.now or self.own, "sure": self.sure or self.own}


class Part(NamedTuple):
    """One of the samples that give a result. `rows` have their ids, the `LEVELS` and their session's `factor`.

    A target that the sample left out has a chance of 0. If it has a result all the same, that was picked by hand.
    """

    id: str
    scope: Scope
    rows: str
    reads_sessions: bool
    may_lag: bool


def chances_of(parts: Sequence[Part], scope: Scope) -> Chances:
    """Of the result that these give, for a later monitor of this scope."""
    joins, found = [], dict[str, list[str]]()
    levels = LEVELS if any(part.may_lag for part in parts) else ["own"]
    for part in parts:
        rows = f"({part.rows})"
        columns = {level: level for level in levels} | ({"factor": "factor"} if part.reads_sessions else {})
        if part.scope == "session":
            rows = f"(SELECT * EXCLUDE (trace_id) FROM {rows}) JOIN session_of_trace USING (session_id)"
            if scope != "session":
                columns = dict.fromkeys(levels, "sign(own)") | {"factor": "now"}
        key = "trace_id" if part.scope in ("trace", "session") else "trace_id, span_id"
        highest = ", ".join(f"max({sql}) AS {alias(name, part.id)}" for name, sql in columns.items())
        joins.append(f" LEFT JOIN (SELECT {key}, {highest} FROM {rows} GROUP BY {key}) USING ({key})")
        for name in columns:
            found.setdefault(name, []).append(alias(name, part.id))
    # 1 for a result that no sample brought
    best = {name: f"coalesce(greatest({', '.join(own)}), 1)" for name, own in found.items()}
    return Chances(joins, best["own"], best.get("factor"), best.get("now"), best.get("sure"))


class Cascade:
    """Without this, what an earlier step oversampled would pass for a fair sample of all that it would have flagged.

    `sampled` has the chances of each sampled result, by its name. A target must match all the filters.
    """

    def __init__(self, filters: Iterable[Filter], sampled: Mapping[str, Chances]) -> None:
        self._sampled = sampled
        self._any_spans: dict[str, Chances] = {}  # by column, which two spellings share
        self.steps = [where for where in filters if not sampled.keys().isdisjoint(where.results)]
        found = list(map(self._of_match, self.steps))
        self.may_lag = any(each.now for each in found)
        self._levels = {
            level: {f"{level}_chance{n}": each.levels[level] for n, each in enumerate(found)}
            for level in (LEVELS if self.may_lag else ["own"])
        }
        self._of_session = {f"session_chance{n}": each.of_session for n, each in enumerate(found) if each.of_session}
        joins = Filter(joins=tuple(join for each in found for join in each.joins))
        self.filter = reduce(Filter.beside, [*self.steps, joins], Filter())  # whose `source` the values need
        levels = {column: sql for own in self._levels.values() for column, sql in own.items()}
        self.values = levels | self._of_session  # what `capped` needs of `per_target`

    @property
    def reads_sessions(self) -> bool:
        """Whether a sample of sessions is a factor in the chances."""
        return bool(self._of_session)

    @property
    def factor(self) -> str:
        """SQL for the chance of the target's session. This and the methods below are for a row with the `values`."""
        return f"least(1, {', '.join(self._of_session)})" if self._of_session else "1"

    def lowest(self, level: str, rate: str) -> str:
        """The rate, or the chance of a match at one of the `LEVELS` if that is lower."""
        return f"least({', '.join([rate, *self._levels.get(level, self._levels['own'])])})"

    def done_under(self, rate: str) -> str:
        """The chance that the hash is under this rate and the results are there. It rises with the rate up to `own`."""
        if not self.may_lag:
            return rate
        own, now = self.lowest("own", "1"), self.lowest("now", "1")
        sure = self.lowest("sure", f"{now} * 0.999")  # some room, as hashes must stay apart
        return f"""CASE WHEN {now} >= {own} OR {rate} <= {sure} THEN {rate} WHEN {rate} = {own} THEN {now}
                        ELSE {sure} + ({rate} - {sure}) * ({now} - {sure}) / ({own} - {sure}) END"""

    def capped(self, targets: str, rates: Iterable[str]) -> str:
        """The rows of `targets` with these rate columns lowered. Only hand-picked ones leave the sample by that."""
        if not self.values:
            return targets
        lowered = [
            f"if({rate} > 0, {self.done_under(self.lowest('own', rate))} * {self.factor}, {rate}) AS {rate}"
            for rate in rates
        ]
        return f"""SELECT * EXCLUDE ({", ".join(self.values)})
                   REPLACE ({", ".join(lowered)}, {self.done_under("sample_hash")} * {self.factor} AS sample_hash)
                   FROM ({targets})"""

    def _of_match(self, where: Filter) -> Chances:
        """Null for a span that does not match."""
        read = {alias("result", name): own for name, own in self._sampled.items() if alias("result", name) in where.sql}
        for column, inner in where.any_spans:
            if column in where.sql and not self._sampled.keys().isdisjoint(inner.results):
                read[column] = self._any_spans.setdefault(column, self._of_any_span(column, inner))
        of_session = {prefix: each.of_session for prefix, each in read.items() if each.of_session}
        own, *waiting = (
            _highest(where.sql, {prefix: each.levels[level] for prefix, each in read.items()})
            for level in (LEVELS if any(each.now for each in read.values()) else ["own"])
        )
        joins = [join for each in read.values() for join in each.joins]
        return Chances(joins, own, _highest(where.sql, of_session) if of_session else None, *waiting)

    def _of_any_span(self, column: str, inner: Filter) -> Chances:
        found = self._of_match(inner)
        parts = {alias(part, column): sql for part, sql in zip(found._fields[1:], found[1:], strict=True)}
        traces = f"""SELECT trace_id, {", ".join(f"max({sql}) AS {name}" for name, sql in parts.items() if sql)}
                     FROM {inner.beside(Filter(joins=tuple(found.joins))).source} WHERE {inner.sql} GROUP BY trace_id"""
        own, *rest = (f"coalesce({name}, 1)" if sql else None for name, sql in parts.items())
        return Chances([f" LEFT JOIN ({traces}) USING (trace_id)"], str(own), *rest)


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
