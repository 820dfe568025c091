"""Compares two versions of an evaluator, or two evaluators, on the same stored targets."""

import asyncio
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from statistics import fmean

import pyarrow as pa

from spanjudge.analysis.agreement import label_confusion
from spanjudge.analysis.catching_up import with_rules_caught_up
from spanjudge.analysis.statistics import Estimate, Sums, paired_difference
from spanjudge.analysis.tallies import Review
from spanjudge.analysis.target_status import target_status
from spanjudge.analysis.votes import label_weight, standing_verdicts
from spanjudge.errors import UsageError
from spanjudge.evaluators.pass_mark import PassMark
from spanjudge.scheduler.adoption import earlier_versions, note_trial
from spanjudge.scheduler.monitor_evaluator import Key, MonitorEvaluator
from spanjudge.scheduler.pipeline import Pipeline, running
from spanjudge.scheduler.state import State
from spanjudge.storage.annotations import IDS
from spanjudge.storage.reader import Reader, Row
from spanjudge.storage.sampling import target_column, weight
from spanjudge.store import Store

EXAMPLES = 3


@dataclass(frozen=True)
class Side:
    name: str
    version: str
    mean: float | None
    usd_per_target: float | None  # of the results that a judge was paid for
    labelled: int  # of the compared targets, by people
    accuracy: Estimate | None  # against those labels
    kappa: float | None


@dataclass(frozen=True)
class Flip:
    before: str
    after: str
    count: int
    examples: list[str]  # of traces or sessions, for `spanjudge why`


@dataclass(frozen=True)
class Diff:
    n: int  # targets that both scored; all else here is about those
    before: Side
    after: Side
    difference: Estimate | None  # after - before; weighted as in a report, and clustered by sampled unit
    flips: list[Flip]
    failed: int  # these three: targets that only `before` scored
    skipped: int
    not_run: int
    cost_usd: float | None  # of this run, if it is known
    stopped: str | None  # why it ended early: a spent budget, or a paused judge
    last_error: str | None


def stored_version(reader: Reader, evaluator: MonitorEvaluator, version: str | None) -> MonitorEvaluator:
    """The evaluator at a version that has stored results, given by a prefix. By default, the one adopted before it."""
    rows = reader.rows(
        """SELECT version FROM annotation_rows WHERE name = ? AND scope = ? AND version IS NOT NULL
           AND annotator <> 'human' GROUP BY ALL ORDER BY max(seq) DESC""",
        [evaluator.name, evaluator.spec.scope],
    )
    adopted = _comparable(reader, evaluator)
    by_version = {old.version: old for old in reversed(adopted)}
    stored = [
        by_version.get(row["version"]) or replace(evaluator, stored_version=row["version"], stored_coverage_id=None)
        for row in rows
    ]
    if version is None:
        if found := [old for old in adopted if old.version != evaluator.version and old in stored]:
            return found[0]
        raise UsageError(
            f"{evaluator.name} has no stored results of an earlier version: edit it in the config first, "
            "or name another evaluator with --candidate"
        )
    found = [old for old in stored if old.version == version] or [
        old for old in stored if old.version.startswith(version)
    ]
    if len(found) != 1:
        versions = ", ".join(old.version for old in stored) or "none"
        raise UsageError(f"{version!r} does not name one stored version of {evaluator.name}; it has {versions}")
    return found[0]


def _comparable(reader: Reader, evaluator: MonitorEvaluator) -> list[MonitorEvaluator]:
    """Its monitor's other versions at the same scope: first those with the same filter, and the newest of those."""
    earlier = [old for old in earlier_versions(reader.folder, evaluator) if old.spec.scope == evaluator.spec.scope]
    return sorted(earlier, key=lambda old: old.filter.meaning != evaluator.filter.meaning)


async def diff(
    store: Store, before: MonitorEvaluator, after: MonitorEvaluator, *, limit: int, max_usd: float | None = None
) -> Diff:
    """Run `after` on a fair sample of what `before` has scored. Stored results are used.

    New ones are kept, and count for nothing until a monitor adopts `after`.
    """
    if (before.name, before.version) == (after.name, after.version):
        raise UsageError(f"both sides are {after.name} at version {after.version}, so there is nothing to compare")
    state = State(store.folder)
    chosen = [
        row[after.key_column] for row in await asyncio.to_thread(_pairs, store.reader, state, before, after, limit)
    ]
    if not chosen:
        raise UsageError(
            f"{before.name} at version {before.version} has scored no target of this monitor; "
            f"run `spanjudge backfill {before.monitor}` with it first"
        )
    note_trial(store.folder, after)
    async with running(store, allowance_usd=max_usd) as engine:
        pipeline = Pipeline(engine, after)
        stopped = await _evaluate(pipeline, list(dict.fromkeys(chosen)))
    await asyncio.to_thread(store.writer.catch_up)
    rows = await asyncio.to_thread(_pairs, store.reader, state, before, after, limit)
    statuses, both = Counter(row["status1"] for row in rows), [row for row in rows if row["status1"] == "ok"]
    *scores, weights = _unit_scores(both)
    return Diff(
        n=len(both),
        before=_side(store.reader, before, 0, both, Sums.of(scores[0], weights)),
        after=_side(store.reader, after, 1, both, Sums.of(scores[1], weights)),
        difference=paired_difference(scores[0], scores[1], weights),
        flips=_flips(both, (before.info.pass_mark, after.info.pass_mark)),
        failed=statuses["error"],
        skipped=statuses["skipped"],
        not_run=statuses[None],
        cost_usd=pipeline.cost_usd,
        stopped=stopped,
        last_error=pipeline.last_error,
    )


async def _evaluate(pipeline: Pipeline, keys: Sequence[Key]) -> str | None:
    """Returns why it stopped early, if it did."""
    for start in range(0, len(keys), pipeline.batch):
        async for _, units in pipeline.parts(keys[start : start + pipeline.batch]):
            again = await pipeline.evaluate(units)
            if stopped := next((failed.error for failed in again.values() if failed.waiting), None):
                return stopped
    return None


def _pairs(reader: Reader, state: State, before: MonitorEvaluator, after: MonitorEvaluator, limit: int) -> list[Row]:
    """The scored targets of the monitor's own sample, as a report has it, that also match the filter of `after`.

    In order of hash, so that wherever a run stops, what is done is a fair sample.
    """
    sampler = next((each for each in (before, *_comparable(reader, before)) if state.coverage.of(each)), before)
    ids = ", ".join(IDS[before.spec.scope])
    sides = [replace(before, spec=sampler.spec), after, sampler]
    statuses = target_status(state, sides, {"wanted": after.filter.sql}, beside=after.filter)
    # Where the limit cuts the sample short, no target's chance of being in it is above the hash at the cut.
    sampled = reader.table(
        f"""WITH sampled AS MATERIALIZED (
                SELECT trace_id, span_id, position, session_id, sample_hash, target_seq, rate2,
                       COLUMNS('^(status|score|label)[01]$'), human_label, human_score, human_chance
                FROM ({statuses}) LEFT JOIN ({standing_verdicts(before, "human")}) USING ({ids})
                WHERE wanted AND sample_hash < rate2),
            cut AS (SELECT sample_hash AS cut FROM sampled WHERE status0 = 'ok' ORDER BY 1 LIMIT 1 OFFSET {limit:d})
            SELECT sampled.* REPLACE (least(rate2, cut) AS rate2), {target_column(before.spec.scope)} AS target,
                   if(status0 IS NULL, 'waiting', 'scored') AS stage2, NULL::TEXT AS "group"
            FROM sampled LEFT JOIN cut ON true WHERE sample_hash <= coalesce(cut, 1)"""
    )
    return reader.rows(
        f"""SELECT *, {weight("rate2")} AS weight, {label_weight("weight", "human_chance")} AS human_weight
            FROM sampled WHERE status0 = 'ok' ORDER BY sample_hash, {ids} LIMIT {limit:d}""",
        given={"sampled": with_rules_caught_up(reader, state, sampler, sampled, 2)[0]},
    )


def _unit_scores(rows: Sequence[Row]) -> tuple[list[float], list[float], list[float]]:
    """Each sampled unit's mean before and after, and its weight."""
    units = defaultdict(list)
    for row in rows:
        if row["score0"] is not None and row["score1"] is not None:
            units[row["sample_hash"]].append(row)
    weights = [[row["weight"] for row in own] for own in units.values()]
    before, after = (
        [fmean([row[score] for row in own], w) for own, w in zip(units.values(), weights, strict=True)]
        for score in ("score0", "score1")
    )
    return before, after, [sum(own) for own in weights]


def _side(reader: Reader, evaluator: MonitorEvaluator, n: int, rows: Sequence[Row], scores: Sums) -> Side:
    label, score = f"label{n}", f"score{n}"
    reviewed = [
        Review((row["human_label"], row["human_score"]), (row[label], row[score]), 1, w := row["human_weight"], w * w)
        for row in rows
        if row["human_label"] is not None or row["human_score"] is not None
    ]
    label_scores = {row[label]: row[score] for row in rows if row[label] is not None}
    people = label_confusion(reviewed, {**evaluator.info.choices, **label_scores}, evaluator.info.pass_mark)
    mean = scores.mean if scores.n else None
    return Side(
        evaluator.name,
        evaluator.version,
        mean,
        _usd_per_target(reader, evaluator, rows),
        people.n,
        people.accuracy,
        people.kappa,
    )


def _usd_per_target(reader: Reader, evaluator: MonitorEvaluator, rows: Sequence[Row]) -> float | None:
    ids = IDS[evaluator.spec.scope]
    (found,) = reader.rows(
        f"""SELECT avg(try_cast(metadata->>'cost_usd' AS DOUBLE)) AS usd
            FROM annotation_rows SEMI JOIN compared USING ({", ".join(ids)})
            WHERE name = ? AND version = ? AND status = 'ok' AND (metadata->>'cached') IS DISTINCT FROM 'true'""",
        [evaluator.name, evaluator.version],
        given={"compared": pa.table({id: [row[id] for row in rows] for id in ids})},
    )
    return None if found["usd"] is None else float(found["usd"])


def _flips(rows: Sequence[Row], marks: tuple[PassMark, PassMark]) -> list[Flip]:
    """Where both sides use the same labels, or give no scores, by label. Else by the side of the pass mark."""
    before, after = ({row[label] for row in rows} for label in ("label0", "label1"))
    flipped = defaultdict(list)
    for row in rows:
        labels, scores = (row["label0"], row["label1"]), (row["score0"], row["score1"])
        if None in scores or (None not in labels and not before.isdisjoint(after)):
            changed = labels[0] != labels[1]
        else:
            changed = (scores[0] >= marks[0].at) != (scores[1] >= marks[1].at)
        if changed:
            flipped[tuple(map(_verdict, labels, scores, marks))].append(row["trace_id"] or row["session_id"])
    flips = [Flip(said[0], said[1], len(ids), [*dict.fromkeys(ids)][:EXAMPLES]) for said, ids in flipped.items()]
    return sorted(flips, key=lambda flip: -flip.count)


def _verdict(label: str | None, score: float | None, mark: PassMark) -> str:
    if label is not None or score is None:
        return label or "no label"
    return f"{score:g}" if score in (0, 1) else f"{mark.at:g} or more" if score >= mark.at else f"under {mark.at:g}"
