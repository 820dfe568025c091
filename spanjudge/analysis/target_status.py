"""Where each stored target stands with a monitor, worked out from the data. The ledger, `why` and reports read this.

Nothing is counted as it happens, so no crash, resend or backfill can make the figures disagree.
"""

from collections.abc import Mapping, Sequence
from itertools import product

from spanjudge.analysis.shards import in_each_folder
from spanjudge.scheduler.monitor_evaluator import MonitorEvaluator
from spanjudge.scheduler.state import State
from spanjudge.storage.annotations import IDS, SHORT_KEYS, Scope
from spanjudge.storage.cascades import Cascade
from spanjudge.storage.filters import Filter
from spanjudge.storage.samples import Samples, own_spans
from spanjudge.storage.sampling import Covered, per_target, rate_in_force, with_raised
from spanjudge.storage.views import literal, of_version

# In the order in which they decide a target's stage for the monitor as a whole, if its evaluators differ.
STAGES = ("waiting", "failed", "scored", "skipped", "not_sampled", "filtered_out")


_RESULT = ("status", "score", "label", "explanation", "as_of")
_NO_FILTER = Filter()


def target_status(
    state: State,
    evaluators: Sequence[MonitorEvaluator],
    values: Mapping[str, str] | None = None,
    *,
    beside: Filter = _NO_FILTER,
    cascades: Sequence[Cascade] = (),
    counted: bool = False,
) -> str:
    """SQL with a row for every stored target of one monitor's scope.

    It has the columns of `per_target`. For evaluator N it has `rateN`, the target's probability of being sampled, and
    `stageN`, both null if the evaluator has not seen it; and `statusN`, `scoreN`, `labelN`, `explanationN`,
    `as_ofN` and `created_atN` from its own result, whatever people have said.
    `values` may use the condition of `beside`. `cascades` are for a caller that selects targets by further results.
    Of several folders, `target_seq` is a folder's own `seq` times the number of folders, plus that folder's number.

    For annotations from outside, a target that has one is seen at a rate of 1, with the result that counts.

    With `counted`, only the stages and the results of sampled targets hold, and a row stands for `targets` of them.
    """
    scope, where = evaluators[0].spec.scope, evaluators[0].filter.beside(beside)
    cascades = cascades or cascades_before(state, evaluators)
    folders = list(zip(*(in_each_folder(state, each) for each in evaluators), strict=True))
    covered = [[ranges(*each) for each in folder] for folder in folders]

    def with_rates(number: int, where: Filter, values: Mapping[str, str]) -> str:
        own, cascade = folders[number], cascades[number]
        rates = {
            f"rate{n}": rate_in_force(each, evaluators[n].filter.results) for n, each in enumerate(covered[number])
        }
        where = where.beside(cascade.filter)
        source = where.hashed_source + own_spans(number, len(folders))
        targets = per_target(scope, source, {**rates, **cascade.values, **values}, matching=where.sql, hashed=True)
        raised = {f"rate{n}": each.coverage_id for n, (its, each) in enumerate(own) if its.probabilities.any(each)}
        return cascade.capped(with_raised(targets, scope, raised, folder=number), rates)

    if len(folders) == 1:
        targets = with_rates(0, where, values or {})
    else:
        whole = per_target(scope, where.source, values or {}, matching=where.sql)
        own = [with_rates(number, evaluators[0].filter, {}) for number in range(len(folders))]
        targets = _at_highest_rates(whole, own, scope, len(evaluators))
    ranges_of = [[part for folder in covered for part in folder[n]] for n in range(len(evaluators))]
    key = SHORT_KEYS[scope] if len(folders) == 1 else ", ".join(IDS[scope])
    if counted:
        targets = _counted(targets, key, ranges_of)
    stages = ", ".join(_stage(n, ranges_of[n], is_outside=each.is_outside) for n, each in enumerate(evaluators))
    results = " ".join(_joined_result(n, each, key) for n, each in enumerate(evaluators))
    return f"SELECT *, {stages} FROM ({targets}) {results}"


def cascades_before(state: State, evaluators: Sequence[MonitorEvaluator], *selections: Filter) -> list[Cascade]:
    """In each folder, the sampled results that the monitor's filter reads, or any of these others."""
    scope, where, names = evaluators[0].spec.scope, evaluators[0].filter, [each.name for each in evaluators]
    folders = [own.folder for own in (state, *state.others)]
    samples = [Samples(folders, number) for number in range(len(folders))]
    for own, selection in product(samples, selections):
        own.require_known_chances(scope, selection, names)
    return [each.cascade(scope, [where, *selections], names) for each in samples]


def _at_highest_rates(whole: str, own: Sequence[str], scope: Scope, evaluators: int) -> str:
    """Samples nest, so a target that several folders have was sampled at the highest of their rates."""
    ids, rates = ", ".join(IDS[scope]), [f"rate{n}" for n in range(evaluators)]
    parts = (
        f"SELECT {ids}, target_seq * {len(own)} + {number} AS target_seq, sample_hash, {', '.join(rates)} FROM ({sql})"
        for number, sql in enumerate(own)
    )
    highest = ", ".join(f"max({rate}) AS {rate}" for rate in rates)
    # A cascade may have scaled a hash together with its rates.
    return f"""SELECT * EXCLUDE (scaled_hash) REPLACE (coalesce(scaled_hash, sample_hash) AS sample_hash)
               FROM (SELECT * EXCLUDE (target_seq) FROM ({whole}))
               JOIN (SELECT {ids}, min(target_seq) AS target_seq, min(sample_hash) AS scaled_hash, {highest}
                     FROM ({" UNION ALL ".join(parts)}) GROUP BY {ids}) USING ({ids})"""


def ranges(state: State, evaluator: MonitorEvaluator) -> list[Covered]:
    """What the evaluator has covered, and what it will when it gets to the spans past its cursor."""
    if evaluator.is_outside:
        return [Covered(0, 2**63 - 1, 1, live=False)]
    cursor = state.queue(evaluator).cursor()  # first, so that if it moves on meanwhile the ranges leave no gap
    covered = state.coverage.of(evaluator)
    if cursor is None:
        return covered
    start = max([cursor, *(part.high for part in covered if part.live)])
    rate = 0 if state.paused.get(evaluator.monitor) else evaluator.spec.base_rate(evaluator.spec.sample)
    return [*covered, Covered(start, 2**63 - 1, rate, live=True)]


def _counted(targets: str, key: str, ranges_of: Sequence[Sequence[Covered]]) -> str:
    """Where most targets are in no sample, those are counted first, which spares them the join with the results."""
    if not 0 < max((part.rate for own in ranges_of for part in own), default=0) <= 0.5:
        return f"SELECT *, 1 AS targets FROM ({targets})"
    # Each rate becomes 0 or 1, so that targets which were left out at different rates are alike.
    taken = [f"(NOT {_left_out(n, covered, 'coalesce(sample_hash, 1)')})" for n, covered in enumerate(ranges_of)]
    rates = ", ".join(f"{test}::TINYINT AS rate{n}" for n, test in enumerate(taken))
    ids = ", ".join(f"CASE WHEN matches AND ({' OR '.join(taken)}) THEN {id} END AS {id}" for id in key.split(", "))
    return f"""SELECT *, count(*) AS targets, 0 AS sample_hash
               FROM (SELECT matches, {ids}, {rates} FROM ({targets})) GROUP BY ALL"""


def _left_out(n: int, covered: Sequence[Covered], sample_hash: str = "sample_hash") -> str:
    """Where all or none are sampled, no id has to be read and hashed."""
    return f"rate{n} = 0" if all(part.rate in (0, 1) for part in covered) else f"{sample_hash} >= rate{n}"


def _stage(n: int, covered: Sequence[Covered], *, is_outside: bool) -> str:
    unseen = f"status{n} IS NULL" if is_outside else f"rate{n} IS NULL"
    return f"""CASE WHEN {unseen} THEN NULL WHEN NOT matches THEN 'filtered_out'
                    WHEN {_left_out(n, covered)} THEN 'not_sampled' WHEN status{n} IS NULL THEN 'waiting'
                    WHEN status{n} = 'ok' THEN 'scored' WHEN status{n} = 'error' THEN 'failed' ELSE 'skipped'
               END AS stage{n}"""


def _from_outside(evaluator: MonitorEvaluator) -> str:
    """One of its `choices` gives a label with no score its score. A bare comment is no result."""
    worths = [f"WHEN {literal(label)} THEN {score}" for label, score in evaluator.info.choices.items()]
    score = f"coalesce(score, CASE lower(trim(label)) {' '.join(worths)} END)" if worths else "score"
    return f"""SELECT * REPLACE ({score} AS score) FROM chosen_results
               WHERE name = {literal(evaluator.name)} AND scope = '{evaluator.spec.scope}'
               AND coalesce(version, '') = {literal(evaluator.version)}
               AND (status <> 'ok' OR score IS NOT NULL OR label IS NOT NULL)"""


def _joined_result(n: int, evaluator: MonitorEvaluator, ids: str) -> str:
    scope = evaluator.spec.scope
    result = ", ".join(f"{name} AS {name}{n}" for name in _RESULT)
    rows = of_version(evaluator.name, scope, evaluator.version, key=ids)
    if evaluator.is_outside:
        ids, rows = ", ".join(IDS[scope]), _from_outside(evaluator)
    return f"LEFT JOIN (SELECT {ids}, {result}, received_at AS created_at{n} FROM ({rows})) USING ({ids})"
