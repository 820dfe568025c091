"""An evaluator's recent results, by when their targets arrived. A check reads back only as far as new results reach."""

from dataclasses import replace
from typing import Any

from spanjudge.alerts.messages import MAX_VALUE_CHARS, Example, Mover
from spanjudge.analysis.grouping import Grouping, by_name
from spanjudge.analysis.statistics import Sums
from spanjudge.analysis.tallies import Tally, tallies
from spanjudge.analysis.target_status import target_status
from spanjudge.scheduler.monitor_evaluator import MonitorEvaluator
from spanjudge.scheduler.selection import LOOK_BACK_SEQ
from spanjudge.scheduler.state import State
from spanjudge.storage.reader import Between, Reader, Within

BUCKET_S = 300
EXAMPLES = 3

# `seq` follows the clock in microseconds. An import says nothing of how things are now.
_VALUES = {"first_seq": "-seq", "live": "NOT imported"}
_ARRIVED_S = "(-first_seq // 1000000)"


class History:
    """With `of_errors`, a target counts as 1 if its evaluation failed and 0 if it was scored."""

    def __init__(
        self, reader: Reader, state: State, evaluator: MonitorEvaluator, *, length_s: float, of_errors: bool
    ) -> None:
        self._reader, self._state, self._evaluator = reader, state, evaluator
        self._length_s, self._of_errors = length_s, of_errors
        self._buckets: dict[int, Sums] = {}
        self._last_scored_s = 0.0
        self._read = (0, 0)  # the newest annotation, and how many backfills there had been

    def buckets(self) -> dict[int, Sums]:
        changed_s, read = self._changes()
        if changed_s is not None:
            grouping = Grouping(f"{_ARRIVED_S} // {BUCKET_S} * {BUCKET_S}")
            kept = {start: sums for start, sums in self._buckets.items() if start < changed_s}
            self._buckets = kept | self._sums(grouping, changed_s)
        self._read, oldest_s = read, self._oldest_s()
        self._buckets = {start: sums for start, sums in self._buckets.items() if start >= oldest_s}
        return self._buckets

    def last_scored_s(self) -> float:
        """When the newest score was stored, or 0."""
        changed_s, read = self._changes()
        if changed_s is not None:
            sql = f"""SELECT max(epoch(created_at0)) AS at_s FROM ({self._target_status()})
                      WHERE live AND stage0 = 'scored'"""
            (row,) = self._reader.rows(sql, within=_arrived_since(changed_s))
            self._last_scored_s = max(self._last_scored_s, row["at_s"] or 0)
        self._read = read
        return self._last_scored_s

    def examples(self, since_s: int, *, worse: int) -> list[Example]:
        """The worst targets since then, the newest first among equals. `worse` is 1 if higher is worse, else -1."""
        rows = self._reader.rows(
            f"""SELECT trace_id, span_id, session_id, score0 AS score FROM ({self._target_status()})
                WHERE live AND stage0 = '{"failed" if self._of_errors else "scored"}'
                QUALIFY row_number() OVER (PARTITION BY sample_hash ORDER BY {worse:d} * score0 DESC) = 1
                ORDER BY {worse:d} * score0 DESC, first_seq LIMIT {EXAMPLES}""",
            within=_arrived_since(since_s),
        )
        return [Example(**row) for row in rows]

    def movers(self, since_s: int, *, expected: float, worse: int) -> list[Mover]:
        """The model and the release that add most to the shortfall since then, where the spans name them."""
        movers = []
        for by in ("model", "release"):
            grouping = by_name(by, self._evaluator.spec.scope)
            recent = self._sums(grouping, since_s)
            excess = {value: worse * (sums.y - sums.w * expected) for value, sums in recent.items()}
            value = max(excess, key=excess.__getitem__, default=None)
            if value is not None and excess[value] > 0:
                earlier = self._sums(grouping, self._oldest_s(), f"{_ARRIVED_S} < {since_s:d}").get(value)
                before = earlier.mean if earlier else None
                movers.append(Mover(by, value[:MAX_VALUE_CHARS], recent[value].n, recent[value].mean, before))
        return movers

    def _changes(self) -> tuple[int | None, tuple[int, int]]:
        """The first bucket that results since the last look belong to, if any, and how far that takes in."""
        evaluator, files = self._evaluator, self._state.folder.tables["annotations"].files()
        newest = max((file.bounds["seq"][1] for file in files), default=0)
        read = newest, sum(not part.live for part in self._state.coverage.of(evaluator))
        if read == self._read:
            return None, read
        if not self._read[0] or read[1] != self._read[1]:  # a backfill changes the weights of what is known
            return self._oldest_s(), read
        (row,) = self._reader.rows(
            "SELECT min(target_seq) AS seq FROM annotation_rows WHERE name = ? AND version = ? AND target_seq >= ?",
            [evaluator.name, evaluator.version, self._oldest_s() * 10**6],
            within={"annotations": Between(self._read[0] + 1)},
        )
        return None if row["seq"] is None else _bucket(row["seq"] // 10**6), read

    def _sums(self, grouping: Grouping, since_s: int, condition: str = "true") -> dict[Any, Sums]:
        (groups,) = tallies(
            self._reader,
            self._state,
            [self._evaluator],
            replace(grouping, values={**grouping.values, **_VALUES}),
            condition=f"live AND {condition}",
            within=_arrived_since(since_s),
        )
        return {group: sums for group, tally in groups.items() if (sums := self._measure(tally)).n}

    def _measure(self, tally: Tally) -> Sums:
        return Sums.of_counts(tally.failed, tally.failed + tally.scored) if self._of_errors else tally.scores

    def _target_status(self) -> str:
        return target_status(self._state, [self._evaluator], _VALUES)

    def _oldest_s(self) -> int:
        return _bucket(max(self._state.folder.inbox.clock() - self._length_s, 0))


def _bucket(time_s: float) -> int:
    return int(time_s // BUCKET_S) * BUCKET_S


def _arrived_since(since_s: int) -> Within:
    """A target that began earlier may still have spans here, but has no result, and so does not count."""
    seq = since_s * 10**6
    return {
        "spans": Between(seq),
        "logs": Between(seq - LOOK_BACK_SEQ),
        "annotations": Between(seq, column="target_seq"),
    }
