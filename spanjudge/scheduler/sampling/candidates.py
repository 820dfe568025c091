"""What the store says about the targets that a monitor could sample, without loading their records."""

from collections.abc import Sequence

import msgspec

from spanjudge.evaluators.learning.features import FOLDS
from spanjudge.scheduler.monitor_evaluator import Key, MonitorEvaluator
from spanjudge.scheduler.selection import has_targets, spans_in
from spanjudge.scheduler.targets import Target, TargetGroup
from spanjudge.storage.browse.annotations import concerning
from spanjudge.storage.filters import Filter, parse_filter
from spanjudge.storage.lookup import members
from spanjudge.storage.reader import Reader
from spanjudge.storage.sampling import Covered, per_target, rate_in_force, target_column
from spanjudge.storage.within import Among, Within

# Features beside those of the text. Each is the highest among a target's spans, on a scale that tames outliers.
_SIGNALS = (
    "(status = 'ERROR')::INT",
    "(status = 'ERROR' AND kind = 'TOOL')::INT",
    "(tool_calls IS NOT NULL)::INT",
    "duration_ms",
    "prompt_tokens",
    "completion_tokens",
    "try_cast(documents->>'$[0].score' AS DOUBLE)",
)


class Candidate(msgspec.Struct, gc=False):
    """One target, or the documents of one span."""

    key: Key  # of its unit
    target: Key
    first_seq: int
    last_seq: int
    sample_hash: float
    base_rate: float  # of the ranges that cover it; 0 if none does
    rule: int | None  # the place in `spec.rules` of the last one that it matches
    signals: list[float]

    @property
    def fold(self) -> int:
        """From the lowest bits of its hash, which say nothing of whether it is sampled."""
        return int(self.sample_hash * 2**53) % FOLDS


def target_key(evaluator: MonitorEvaluator, unit: TargetGroup, target: Target) -> Key:
    return unit.key if evaluator.spec.scope in ("trace", "session") else target.seq


def candidates_sql(evaluator: MonitorEvaluator, covered: Sequence[Covered], *, wanted: str = "true") -> str:
    """The fields of `Candidate`, for the matching targets that have a `wanted` span."""
    spec = evaluator.spec
    rules = "".join(f", CASE WHEN {parse_filter(rule.where).sql} THEN {n} END" for n, rule in enumerate(spec.rules))
    signals = {f"signal{n}": sql for n, sql in enumerate(_SIGNALS if spec.adaptive else ())}
    values = {
        "wanted": wanted,
        "minus_seq": "-seq",
        "base_rate": rate_in_force(covered, evaluator.filter.results),
        "rule": f"greatest(NULL::INT{rules})",
    }
    scope = "span" if spec.scope == "document" else spec.scope
    targets = per_target(scope, _all_filters(evaluator).source, values | signals, matching=has_targets(evaluator))
    tamed = ", ".join(f"if(isfinite({name}::DOUBLE), asinh({name}::DOUBLE), 0)" for name in signals)
    return f"""SELECT {evaluator.key_column} AS key, {target_column(scope)} AS target, -minus_seq AS first_seq,
                      target_seq AS last_seq, sample_hash, coalesce(base_rate, 0) AS base_rate, rule,
                      [{tamed}]::DOUBLE[] AS signals
               FROM ({targets}) WHERE matches AND wanted"""


def candidates_in(
    reader: Reader, evaluator: MonitorEvaluator, units: Sequence[TargetGroup], covered: Sequence[Covered]
) -> list[Candidate]:
    """Those of these units, in order of arrival."""
    keys, where = dict.fromkeys(unit.key for unit in units), _all_filters(evaluator)
    if evaluator.unit == "span" and (where.reads_trace or where.results):
        seqs = members(reader, "trace", {id for unit in units for id in unit.trace_ids})
    else:
        seqs = spans_in(reader, evaluator.unit, list(keys))
    within: Within = concerning(reader, seqs) if where.results else {"spans": Among(seqs)}
    rows = reader.rows(f"{candidates_sql(evaluator, covered)} ORDER BY first_seq", within=within)
    return [Candidate(**row) for row in rows if row["key"] in keys]


def _all_filters(evaluator: MonitorEvaluator) -> Filter:
    where = evaluator.filter
    for rule in evaluator.spec.rules:
        where = where.beside(parse_filter(rule.where))
    return where
