"""Adds up a monitor's results by group. Each counts for 1 / its probability, and clusters by sampled unit."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import pyarrow as pa

from spanjudge.analysis.catching_up import with_rules_caught_up
from spanjudge.analysis.grouping import START_NS, Grouping, start_values
from spanjudge.analysis.shards import in_each_folder
from spanjudge.analysis.statistics import Design, Sums
from spanjudge.analysis.target_status import cascades_before, target_status
from spanjudge.analysis.votes import label_weight, standing_verdicts
from spanjudge.scheduler.monitor_evaluator import MonitorEvaluator
from spanjudge.scheduler.state import State
from spanjudge.storage.annotations import IDS
from spanjudge.storage.filters import Filter
from spanjudge.storage.reader import Reader
from spanjudge.storage.sampling import target_column, weight
from spanjudge.storage.within import Within

MAX_LABELS = 50  # per group, the commonest; free text is no label

Verdict = tuple[str | None, float | None]  # a label and a score


class Review(NamedTuple):
    """Targets on which people gave one verdict and the evaluator another, or the same."""

    people: Verdict
    evaluator: Verdict
    n: int
    w: float  # these two: the sums of their weights, and of the weights' squares
    ww: float


@dataclass
class Tally:
    """One evaluator's targets in one group."""

    scored: int = 0
    failed: int = 0
    skipped: int = 0
    waiting: int = 0
    scores: Sums = field(default_factory=Sums)
    labels: dict[str, Sums] = field(default_factory=dict)
    label_scores: dict[str, float] = field(default_factory=dict)  # for labels that always come with one score
    reviewed: list[Review] = field(default_factory=list)
    disputed: int = 0  # of those, the targets on which reviewers differ


def tallies(
    reader: Reader,
    state: State,
    evaluators: Sequence[MonitorEvaluator],
    grouping: Grouping,
    *,
    condition: str = "true",
    within: Within | None = None,
    with_people: bool = False,
    selections: Sequence[Filter] = (),
) -> list[dict[Any, Tally]]:
    """Each evaluator's tallies by group, from one pass over the spans.

    `condition` picks targets by `start_ns` and by the grouping's values. `selections` are the filters behind that
    choice and the groups: where one needs a sampled result, a target counts for that sample's weight too.
    """
    columns, joins = [], [grouping.join]
    for n, evaluator in enumerate(evaluators):
        columns += [f"stage{n}::ENUM('scored', 'failed', 'skipped', 'waiting', 'not_sampled') AS stage{n}"]
        columns += [f"rate{n}", f"score{n}", f"label{n}"]
        if with_people:
            columns += [f"human{n}_{name}" for name in ("label", "score", "disputed", "chance")]
            verdicts = standing_verdicts(evaluator, f"human{n}")
            joins.append(f"LEFT JOIN ({verdicts}) USING ({', '.join(IDS[evaluator.spec.scope])})")
    highest_rate = f"greatest({', '.join(f'rate{n}' for n in range(len(evaluators)))})"
    cascades = cascades_before(state, evaluators, *selections)
    folders = [in_each_folder(state, each) for each in evaluators]
    raised = [any(own.probabilities.any(each) for own, each in its) for its in folders]
    # Where each target has a probability of its own, those that were left out tell what the sample lacks.
    # Behind another sample, they are not known.
    with_left_out = any(raised) and not any(each.steps for each in cascades)
    needed = f"{0 if with_left_out else 'sample_hash'} < {highest_rate}"
    may_lag = [is_raised or bool(each.filter.results) for is_raised, each in zip(raised, evaluators, strict=True)]
    if any(may_lag):
        columns += [f"{target_column(evaluators[0].spec.scope)} AS target", "target_seq"]
    values = start_values(evaluators[0].spec.scope) | {**grouping.values}
    statuses = target_status(state, evaluators, values, beside=grouping.filter, cascades=cascades)
    targets = reader.table(
        f"""SELECT {grouping.sql} AS "group", sample_hash, {", ".join(columns)}
            FROM (SELECT *, {START_NS} AS start_ns FROM ({statuses}))
            {" ".join(joins)} WHERE matches AND {needed} AND {condition}""",
        within=within,
    )
    found = []
    for n, evaluator in enumerate(evaluators):
        own, lagging = with_rules_caught_up(reader, state, evaluator, targets, n) if may_lag[n] else (targets, set())
        found.append(groups := _tally(reader, own, n, with_people=with_people))
        if raised[n] and with_left_out:
            # Calibration goes by who was sampled, which says little of a group whose scores are still to come.
            is_adaptive = any(its.probabilities.is_adaptive(each) for its, each in folders[n])
            calibrate = set(groups) - lagging if is_adaptive else set()
            _add_design(reader, own, n, groups, calibrate=calibrate)
    return found


def _add_design(reader: Reader, targets: pa.Table, n: int, groups: dict[Any, Tally], *, calibrate: set[Any]) -> None:
    own = f"""SELECT "group", rate{n} AS p, {weight(f"rate{n}")} AS w, stage{n} <> 'not_sampled' AS taken,
                     score{n} AS score, label{n} AS label FROM targets WHERE rate{n} > 0"""
    sql = f"""SELECT "group", count(*), sum(w), sum(p), count(*) FILTER (taken), sum(w) FILTER (taken),
                     sum(w * w) FILTER (taken), sum(p) FILTER (taken),
                     coalesce(sum(score) FILTER (taken), 0), histogram(label) FILTER (taken)
              FROM ({own}) GROUP BY 1 HAVING bool_or(taken)"""

    def completed(group: Any, sums: Sums, design: Design, total: float) -> Sums:
        return sums.among(design).calibrated(design, total) if group in calibrate else sums.among(design)

    for row in reader.rows(sql, given={"targets": targets}):
        group, *sums, total, labels = row.values()
        tally, design, counts = groups[group], Design(*sums), dict(labels or ())
        tally.scores = completed(group, tally.scores, design, total)
        tally.labels = {label: completed(group, own, design, counts[label]) for label, own in tally.labels.items()}


def _tally(reader: Reader, targets: pa.Table, n: int, *, with_people: bool) -> dict[Any, Tally]:
    def query(sql: str) -> list[tuple[Any, ...]]:
        # A hash is a hash of the sampled unit, so it names the cluster.
        own = f"""SELECT *, stage{n} AS stage, {weight(f"rate{n}")} AS weight, score{n} AS score, label{n} AS label
                  FROM targets WHERE stage{n} <> 'not_sampled'"""
        found = reader.rows(f"WITH own AS NOT MATERIALIZED ({own}) {sql}", given={"targets": targets})
        return [tuple(row.values()) for row in found]

    counts = ", ".join(f"count(*) FILTER (stage = '{stage}')" for stage in ("scored", "failed", "skipped", "waiting"))
    groups = {group: Tally(*row) for group, *row in query(f'SELECT "group", {counts} FROM own GROUP BY 1')}
    for group, *sums in query(SCORE_SUMS):
        groups[group].scores = Sums(*sums)
    if targets[f"label{n}"].null_count < targets.num_rows:
        for group, label, score, *sums in query(_LABELS):
            groups[group].labels[label] = Sums(*sums)
            if score is not None:
                groups[group].label_scores[label] = score
    if with_people:
        stands_for = label_weight("weight", f"human{n}_chance")
        for group, *said, count, w, ww, disputed in query(
            f"""SELECT "group", human{n}_label, human{n}_score, label, score, count(*), sum({stands_for}),
                       sum({stands_for} ** 2), count(*) FILTER (human{n}_disputed) FROM own
                WHERE stage = 'scored' AND (human{n}_label IS NOT NULL OR human{n}_score IS NOT NULL) GROUP BY ALL"""
        ):
            groups[group].reviewed.append(Review((said[0], said[1]), (said[2], said[3]), count, w, ww))
            groups[group].disputed += disputed
    return groups


# Each group's `Sums`, with the fields in order.
SCORE_SUMS = """
    SELECT "group", sum(n), count(*), sum(w), sum(y), sum(w * w), sum(w * y), sum(y * y), sum(row_ww),
           min(lowest), max(highest), bool_and(zero_one)
    FROM (SELECT "group", count(*) AS n, sum(weight) AS w, sum(weight * score) AS y, sum(weight * weight) AS row_ww,
                 min(score) AS lowest, max(score) AS highest, bool_and(score IN (0, 1)) AS zero_one
          FROM own WHERE score IS NOT NULL GROUP BY "group", sample_hash)
    GROUP BY 1
"""

# The same sums, for a score that is 1 where a row has the label. Clusters that lack it add only to the totals.
_LABELS = f"""
    , parts AS MATERIALIZED (
        SELECT "group", sample_hash, label, count(*) AS n, sum(weight) AS y, sum(weight * weight) AS row_ww,
               min(score) AS lowest, max(score) AS highest
        FROM own WHERE label IS NOT NULL GROUP BY ALL),
    clusters AS MATERIALIZED (
        SELECT "group", sample_hash, sum(n) AS n, sum(y) AS w, sum(row_ww) AS row_ww FROM parts GROUP BY ALL),
    totals AS (
        SELECT "group", sum(n) AS n, count(*) AS clusters, sum(w) AS w, sum(w * w) AS ww, sum(row_ww) AS row_ww
        FROM clusters GROUP BY 1),
    shares AS (
        SELECT p."group", label, CASE WHEN min(lowest) = max(highest) THEN min(lowest) END AS score,
               sum(p.n) AS n, sum(y) AS y, sum(w * y) AS wy, sum(y * y) AS yy
        FROM parts p JOIN clusters c ON p.sample_hash = c.sample_hash AND p."group" IS NOT DISTINCT FROM c."group"
        GROUP BY 1, 2)
    SELECT s."group", label, score, t.n, clusters, w, y, ww, wy, yy, row_ww, (s.n = t.n)::DOUBLE, 1::DOUBLE, true
    FROM shares s JOIN totals t ON s."group" IS NOT DISTINCT FROM t."group"
    QUALIFY row_number() OVER (PARTITION BY s."group" ORDER BY y DESC, label) <= {MAX_LABELS} ORDER BY label
"""
