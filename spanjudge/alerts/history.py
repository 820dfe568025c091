"""An evaluator's recent results, by when they fell due. A check reads back only as far as new results reach."""

from dataclasses import replace
from typing import Any, NamedTuple

from spanjudge.alerts.messages import MAX_VALUE_CHARS, ExampleTarget, Mover
from spanjudge.analysis.grouping import Grouping, by_name
from spanjudge.analysis.statistics import Sums
from spanjudge.analysis.tallies import Tally, tallies
from spanjudge.analysis.target_status import target_status
from spanjudge.scheduler.annotated import around_results
from spanjudge.scheduler.monitor_evaluator import MonitorEvaluator
from spanjudge.scheduler.state import State
from spanjudge.storage.arrival import LOOK_BACK_SEQ, arrived_s
from spanjudge.storage.lookup import members
from spanjudge.storage.reader import Reader
from spanjudge.storage.within import Among, Between, Within

BUCKET_S = 300
EXAMPLES = 3
CLOCK_SLACK_S = 5  # `seq` further ahead of the clock than this means that the clock was set back

_VALUES = {"last_s": "epoch(received_at)", "live": "NOT imported"}  # an import says nothing of how things are now


class _Seen(NamedTuple):
    """What a look took in. A change in anything but `newest_seq` may move any result or its weight."""

    newest_seq: int = 0  # of annotations, or of all rows if the history is read whole each time
    backfills: int = 0
    shed_s: float = 0
    set_back_s: int | None = None  # the bucket in which the clock came back, while `seq` is still ahead of it


class RecentResults:
    """With `of_errors`, a target counts as 1 if its evaluation failed and 0 if it was scored."""

    def __init__(
        self, reader: Reader, state: State, evaluator: MonitorEvaluator, *, length_s: float, of_errors: bool
    ) -> None:
        self._reader, self._state, self._evaluator = reader, state, evaluator
        self._length_s, self._of_errors = length_s, of_errors
        # Feedback, and the results that a filter reads, may change any target's part at any time. Such a history is
        # read whole each time, from the rows of only those targets that have a result.
        self._is_reread = evaluator.is_outside or bool(evaluator.filter.results)
        self._buckets: dict[int, Sums] = {}
        self._last_scored_s = 0.0
        self._seen, self._now_s = _Seen(), 0.0

    def buckets(self) -> dict[int, Sums]:
        changed_s, seen = self._changes()
        if changed_s is not None:
            grouping = Grouping(f"floor({self._time_s(seen)} / {BUCKET_S})::BIGINT * {BUCKET_S}")
            kept = {start: sums for start, sums in self._buckets.items() if start < changed_s}
            self._buckets = kept | self._sums(grouping, seen, changed_s)
        self._seen, oldest_s = seen, self._oldest_s()
        self._buckets = {start: sums for start, sums in self._buckets.items() if start >= oldest_s}
        return self._buckets

    def last_scored_s(self) -> float:
        """When the newest score was stored, or 0."""
        changed_s, seen = self._changes()
        if changed_s is not None:
            sql = f"""SELECT max(epoch(created_at0)) AS at_s FROM ({self._target_status()})
                      WHERE live AND stage0 = 'scored' AND epoch(created_at0) <= {self._now_s + CLOCK_SLACK_S}"""
            found = [self._reader.rows(sql, within=part)[0]["at_s"] or 0 for part in self._parts(changed_s)]
            self._last_scored_s = max([self._last_scored_s, *found])
        self._seen = seen
        return self._last_scored_s

    def examples(self, since_s: int, *, worse: int) -> list[ExampleTarget]:
        """The worst targets since then, the newest first among equals. `worse` is 1 if higher is worse, else -1."""
        sql = f"""SELECT trace_id, span_id, session_id, score0 AS score FROM ({self._target_status()})
                  WHERE live AND stage0 = '{"failed" if self._of_errors else "scored"}'
                  AND {self._time_s(self._seen)} >= {since_s:d}
                  QUALIFY row_number() OVER (PARTITION BY sample_hash ORDER BY {worse:d} * score0 DESC) = 1
                  ORDER BY {worse:d} * score0 DESC, target_seq DESC LIMIT {EXAMPLES}"""
        found = [ExampleTarget(**row) for part in self._parts(since_s) for row in self._reader.rows(sql, within=part)]
        return sorted(found, key=lambda example: -worse * (example.score or 0))[:EXAMPLES]

    def movers(self, since_s: int, *, expected: float, worse: int) -> list[Mover]:
        """The model and the release that add most to the shortfall since then, where the spans name them."""
        movers = []
        for by in ("model", "release"):
            grouping = by_name(by, self._evaluator.spec.scope)
            recent = self._sums(grouping, self._seen, since_s)
            excess = {value: worse * (sums.y - sums.w * expected) for value, sums in recent.items()}
            value = max(excess, key=excess.__getitem__, default=None)
            if value is not None and excess[value] > 0:
                earlier = self._sums(grouping, self._seen, self._oldest_s(), since_s).get(value)
                before = earlier.mean if earlier else None
                movers.append(Mover(by, value[:MAX_VALUE_CHARS], recent[value].n, recent[value].mean, before))
        return movers

    def _changes(self) -> tuple[int | None, _Seen]:
        """The first bucket that results since the last look belong to, if any, and how far that takes in."""
        evaluator, state = self._evaluator, self._state
        looked_s, self._now_s = self._now_s, state.folder.inbox.clock()
        if self._now_s < looked_s - CLOCK_SLACK_S:
            self._seen, self._last_scored_s = _Seen(), 0
        before = self._seen
        future_seq, shed = int((self._now_s + CLOCK_SLACK_S) * 1e6), state.shed.get(evaluator.coverage_id)
        is_ahead = state.folder.inbox.progress().last_seq > future_seq
        stored = state.folder.tables["annotations"].newest_seq()
        seen = _Seen(
            state.folder.inbox.progress().written_seq if self._is_reread else stored,
            sum(not part.live for part in state.coverage.of(evaluator)),
            shed.at_s if shed else 0,
            bucket(arrived_s(self._reader, future_seq)) if is_ahead else None,
        )
        if seen == before:
            return None, seen
        if self._is_reread or not before.newest_seq or seen[1:] != before[1:]:
            return self._oldest_s(), seen
        (row,) = self._reader.rows(
            "SELECT min(target_seq) AS seq FROM annotation_rows WHERE name = ? AND version = ?",
            [evaluator.name, evaluator.version],
            within={"annotations": Between(before.newest_seq + 1)},
        )
        if row["seq"] is None:
            return None, seen
        began_s = arrived_s(self._reader, row["seq"]) if row["seq"] >= self._oldest_s() * 10**6 else 0
        return max(bucket(began_s), self._oldest_s()), seen

    def _time_s(self, seen: _Seen) -> str:
        """SQL for a result's time: when its target had gone quiet, or when it was made if the target has gone on.

        So a long session counts when it turns bad, and a backlog or a backfill does not pass for the present.
        """
        time_s = f"least(last_s + {self._evaluator.spec.quiet_s}, epoch(created_at0))"
        if seen.set_back_s is None:
            return time_s
        return f"if({time_s} > {self._now_s + CLOCK_SLACK_S}, {seen.set_back_s}, {time_s})"

    def _parts(self, since_s: int) -> list[Within]:
        """The rows of the targets whose time may be since then: those that began lately, and those that went on."""
        evaluator, scope = self._evaluator, self._evaluator.spec.scope
        seq, results = int((since_s - evaluator.spec.quiet_s) * 1e6), Between(since_s * 10**6)
        if self._is_reread:
            part = around_results(self._reader, results, [evaluator.name], sessions=scope == "session")
            return [part] if part else []
        # A target that began earlier has spans here too, but no result, and so does not count.
        recent: Within = {
            "spans": Between(seq),
            "logs": Between(seq - LOOK_BACK_SEQ),
            "annotations": Between(seq, column="target_seq"),
        }
        if scope not in ("trace", "session"):
            return [recent]
        older = self._reader.table(
            f"""SELECT DISTINCT {scope}_id FROM annotation_rows WHERE name = ? AND version = ? AND scope = ?
                AND target_seq < ? AND {scope}_id IN (SELECT {scope}_id FROM span_rows)""",
            [evaluator.name, evaluator.version, scope, seq],
            within={"spans": Between(seq), "annotations": results},
        )[0].to_pylist()
        if not older:
            return [recent]
        return [recent, {"spans": Among(members(self._reader, scope, older)), "annotations": results}]

    def _sums(self, grouping: Grouping, seen: _Seen, since_s: int, until_s: int = 2**62) -> dict[Any, Sums]:
        grouping, time_s = replace(grouping, values={**grouping.values, **_VALUES}), self._time_s(seen)
        condition = f"live AND {time_s} >= {since_s:d} AND {time_s} < {until_s:d}"
        found: dict[Any, Sums] = {}
        for part in self._parts(since_s):
            (groups,) = tallies(
                self._reader, self._state, [self._evaluator], grouping, condition=condition, within=part
            )
            for group, tally in groups.items():
                if (sums := self._measure(tally)).n:
                    found[group] = found.get(group, Sums()) + sums
        return found

    def _measure(self, tally: Tally) -> Sums:
        return Sums.of_counts(tally.failed, tally.failed + tally.scored) if self._of_errors else tally.scores

    def _target_status(self) -> str:
        return target_status(self._state, [self._evaluator], _VALUES)

    def _oldest_s(self) -> int:
        return bucket(max(self._now_s - self._length_s, 0))


def bucket(time_s: float) -> int:
    return int(time_s // BUCKET_S) * BUCKET_S
