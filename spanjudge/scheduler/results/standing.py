"""Where each stored target stands with a monitor, worked out from the data. The ledger, `why` and reports read this.

Nothing is counted as it happens, so no crash, resend or backfill can make the figures disagree.
"""

from collections.abc import Mapping, Sequence

from spanjudge.scheduler.lanes import Lane
from spanjudge.scheduler.selection import Covered, per_target, rate_in_force
from spanjudge.scheduler.state import State
from spanjudge.storage.views import CURRENT_FIRST, literal

# In the order in which they decide a target's stage for the monitor as a whole, if its evaluators differ.
STAGES = ("waiting", "failed", "scored", "skipped", "not_sampled", "filtered_out")


_RESULT = ("status", "score", "label", "explanation")


def standing(state: State, lanes: Sequence[Lane], values: Mapping[str, str] | None = None) -> str:
    """SQL with a row for every stored target of one monitor's scope.

    It has the columns of `per_target`. For lane number N it has `rateN`, the sample rate in force for the target, and
    `stageN`, both null if the lane has not seen it; and `statusN`, `scoreN`, `labelN`, `explanationN` and
    `created_atN` from its current annotation.
    """
    scope, where = lanes[0].spec.scope, lanes[0].filter
    covered = [ranges(state, lane) for lane in lanes]
    rates = {f"rate{n}": rate_in_force(own) for n, own in enumerate(covered)}
    targets = per_target(scope, where.source, {**rates, **(values or {})}, matching=where.sql)
    stages = ", ".join(_stage(n, own) for n, own in enumerate(covered))
    return f"SELECT *, {stages} FROM ({targets}) {' '.join(_joined_result(n, lane) for n, lane in enumerate(lanes))}"


def ranges(state: State, lane: Lane) -> list[Covered]:
    """What the lane has covered, and what it will when it gets to the spans past its cursor."""
    cursor = state.cursor(lane)  # read first: if the lane moves on meanwhile, the ranges overlap and leave no gap
    covered = state.coverage(lane)
    if cursor is None:
        return covered
    start = max([cursor, *(part.high for part in covered if part.live)])
    rate = 0 if state.note("paused", lane.monitor) else lane.spec.sample
    return [*covered, Covered(start, 2**63 - 1, rate, live=True)]


def _stage(n: int, covered: Sequence[Covered]) -> str:
    # Where all or none are sampled, no id has to be read and hashed.
    left_out = f"rate{n} = 0" if all(part.rate in (0, 1) for part in covered) else f"draw >= rate{n}"
    return f"""CASE WHEN rate{n} IS NULL THEN NULL WHEN NOT matches THEN 'filtered_out'
                    WHEN {left_out} THEN 'not_sampled' WHEN status{n} IS NULL THEN 'waiting'
                    WHEN status{n} = 'ok' THEN 'scored' WHEN status{n} = 'error' THEN 'failed' ELSE 'skipped'
               END AS stage{n}"""


def _joined_result(n: int, lane: Lane) -> str:
    """The lane's part of `current_annotations`. That view sorts by nine columns, at four times the cost."""
    scope = lane.spec.scope
    # Within a span, the number joins faster than the ids.
    ids = {"span": "target_seq", "document": "target_seq, position"}.get(scope, f"{scope}_id")
    result = ", ".join(f"{name} AS {name}{n}" for name in _RESULT)
    return f"""LEFT JOIN (
        SELECT {ids}, {result}, received_at AS created_at{n} FROM annotation_rows
        WHERE scope = '{scope}' AND name = {literal(lane.name)} AND version = {literal(lane.version)}
        AND annotator = '{lane.signature.kind}'
        QUALIFY row_number() OVER (PARTITION BY {ids} ORDER BY {CURRENT_FIRST}) = 1
    ) USING ({ids})"""
