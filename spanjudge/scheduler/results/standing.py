"""Where each stored target stands with a monitor, worked out from the data. The ledger, `why` and reports read this.

Nothing is counted as it happens, so no crash, resend or backfill can make the figures disagree.
"""

from collections.abc import Mapping, Sequence

from spanjudge.scheduler.lanes import Lane
from spanjudge.scheduler.selection import draw, per_target
from spanjudge.scheduler.state import Covered, State
from spanjudge.storage.views import literal

# In the order in which they decide a target's stage for the monitor as a whole, if its evaluators differ.
STAGES = ("waiting", "failed", "scored", "skipped", "not_sampled", "filtered_out")

IDS = {
    "span": ("trace_id", "span_id"),
    "document": ("trace_id", "span_id", "position"),
    "trace": ("trace_id",),
    "session": ("session_id",),
}

_RESULT = ("status", "score", "label", "explanation")


def standing(state: State, lanes: Sequence[Lane], values: Mapping[str, str] | None = None) -> str:
    """SQL with a row for every stored target of one monitor's scope.

    It has the target's ids, `matches`, `draw` if it matches, and the highest of each of `values` among its spans. For
    lane number N it has `rateN`, the sample rate in force for it, and `stageN`, both null if the lane has not seen it;
    and `statusN`, `scoreN`, `labelN`, `explanationN` and `created_atN` from its current annotation.
    """
    scope, where = lanes[0].spec.scope, lanes[0].filter
    rates = {f"rate{n}": _rate(ranges(state, lane)) for n, lane in enumerate(lanes)}
    targets = per_target(
        scope,
        where.source,
        {"matches": f"coalesce({where.sql}, false)", "target_seq": "seq", **rates, **(values or {})},
    )
    unit = "session_id" if scope == "session" else "trace_id"
    targets = f"SELECT * REPLACE (CASE WHEN matches THEN {draw(unit)} END AS draw) FROM ({targets})"  # it is costly
    # Within a span, the number joins faster than the ids.
    ids = {"span": "target_seq", "document": "target_seq, position"}.get(scope, unit)
    stages, joins = [], []
    for n, lane in enumerate(lanes):
        stages.append(f"""
            CASE WHEN rate{n} IS NULL THEN NULL WHEN NOT matches THEN 'filtered_out'
                 WHEN draw >= rate{n} THEN 'not_sampled' WHEN status{n} IS NULL THEN 'waiting'
                 WHEN status{n} = 'ok' THEN 'scored' WHEN status{n} = 'error' THEN 'failed' ELSE 'skipped'
            END AS stage{n}""")
        result = ", ".join(f"{name} AS {name}{n}" for name in _RESULT)
        joins.append(f"""
            LEFT JOIN (SELECT {ids}, {result}, received_at AS created_at{n}
                       FROM current_annotations WHERE scope = '{scope}' AND name = {literal(lane.name)}
                       AND version = {literal(lane.version)} AND annotator = '{lane.signature.kind}') USING ({ids})""")
    return f"SELECT *, {', '.join(stages)} FROM ({targets}) {''.join(joins)}"


def ranges(state: State, lane: Lane) -> list[Covered]:
    """What the lane has covered, and what it will when it gets to the spans past its cursor."""
    cursor = state.cursor(lane)  # read first: if the lane moves on meanwhile, the ranges overlap and leave no gap
    covered = state.coverage(lane)
    if cursor is None:
        return covered
    start = max([cursor, *(part.high for part in covered if part.live)])
    rate = 0 if state.note("paused", lane.monitor) else lane.spec.sample
    return [*covered, Covered(start, 2**63 - 1, rate, live=True)]


def _rate(covered: Sequence[Covered]) -> str:
    """SQL for a span's rate. Samples nest, so where ranges overlap the highest rate is the one in force."""
    live = _search([part for part in covered if part.live])
    backfills = (
        f"CASE WHEN seq <= {part.high} AND {part.window.sql} THEN {part.rate:.17e} END"
        for part in covered
        if not part.live
    )
    return f"greatest({', '.join([f'CASE WHEN NOT imported THEN {live} END', *backfills])})"


def _search(ordered: Sequence[Covered]) -> str:
    """A binary search, as a year of pacing leaves thousands of ranges."""
    if not ordered:
        return "NULL::DOUBLE"
    middle = len(ordered) // 2
    part, before, after = ordered[middle], _search(ordered[:middle]), _search(ordered[middle + 1 :])
    return f"CASE WHEN seq <= {part.low} THEN {before} WHEN seq <= {part.high} THEN {part.rate:.17e} ELSE {after} END"
