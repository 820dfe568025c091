"""Each monitor's account of its targets: seen = filtered out + not sampled + waiting + scored + skipped + failed."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import asdict, dataclass

from spanjudge.analysis.target_status import STAGES, ranges, target_status
from spanjudge.scheduler.monitor_evaluator import Cap, MonitorEvaluator
from spanjudge.scheduler.state import State
from spanjudge.scheduler.state.queue import Shed
from spanjudge.storage.arrival import arrived_s
from spanjudge.storage.reader import Reader, Row

REASONS_SHOWN = 3


@dataclass(frozen=True)
class Counts:
    seen: int
    filtered_out: int
    not_sampled: int
    waiting: int
    scored: int
    skipped: int
    failed: int


@dataclass(frozen=True)
class Reason:
    reason: str
    count: int


@dataclass(frozen=True)
class EvaluatorLedger(Counts):
    name: str
    version: str
    sample: float  # the mean rate for new spans, after pacing and rules apart; if never live, its largest backfill's
    lag_s: float
    held: str | None  # why its work waits, if it cannot go on
    shed: Shed | None  # the last time that its backlog was thinned; what went counts as not sampled
    skip_reasons: list[Reason]
    last_error: str | None


@dataclass(frozen=True)
class Ledger(Counts):
    """A target counts once: as waiting if any evaluator has yet to judge it, else as failed if any failed on it."""

    monitor: str
    scope: str
    paused: bool
    not_seen: int  # stored, but imported or older than this filter and these versions: a backfill takes them in
    lag_s: float
    usd_today: float
    calls_today: int
    usd_total: float
    caps: list[str]
    caps_used: dict[str, float]  # the share of each that has gone today, whichever monitor spent it
    last_error: str | None
    evaluators: list[EvaluatorLedger]


def ledger(reader: Reader, state: State, evaluators: Sequence[MonitorEvaluator]) -> Ledger:
    """The ledger of the monitor that has these evaluators."""
    columns = ", ".join(
        f"""stage{n}, CASE WHEN stage{n} = 'skipped' THEN left(explanation{n}, 300) END AS reason{n},
            arg_max(explanation{n}, CASE WHEN stage{n} = 'failed' THEN created_at{n} END) AS error{n},
            epoch(max(CASE WHEN stage{n} = 'failed' THEN created_at{n} END)) AS error_s{n}"""
        for n in range(len(evaluators))
    )
    targets = target_status(state, evaluators, counted=True)
    groups = reader.rows(f"SELECT sum(targets)::BIGINT AS count, {columns} FROM ({targets}) GROUP BY ALL")
    overall: Counter[str | None] = Counter()
    for group in groups:
        stages = {group[f"stage{n}"] for n in range(len(evaluators))}
        overall[next((stage for stage in STAGES if stage in stages), None)] += group["count"]
    parts = [_evaluator_ledger(reader, state, evaluator, n, groups) for n, evaluator in enumerate(evaluators)]
    spend = state.spend.of(evaluators[0].monitor)
    caps = sorted({cap for each in evaluators if _calls_a_judge(state, each) for cap in each.caps}, key=str)
    return Ledger(
        **_counts(overall),
        monitor=evaluators[0].monitor,
        scope=evaluators[0].spec.scope,
        paused=bool(state.paused.get(evaluators[0].monitor)),
        not_seen=overall[None],
        lag_s=max(part.lag_s for part in parts),
        **asdict(spend),
        caps=[str(cap) for cap in caps],
        caps_used={str(cap): state.spend.against(cap) / cap.limit if cap.limit else 1 for cap in caps},
        last_error=next((part.held for part in parts if part.held), None)
        or _last_error(groups, range(len(evaluators))),
        evaluators=parts,
    )


def lag_s(reader: Reader, state: State, evaluator: MonitorEvaluator) -> float:
    """How long the oldest unfinished work has waited since it could first have been done."""
    queue, inbox = state.queue(evaluator), state.folder.inbox
    if (cursor := queue.cursor()) is None or state.paused.get(evaluator.monitor):
        return 0
    since_s = min(inbox.progress().reached_s, arrived_s(reader, cursor + 1), queue.waiting_since_s())
    return round(max(inbox.clock() - since_s, 0), 1)


def _evaluator_ledger(
    reader: Reader, state: State, evaluator: MonitorEvaluator, n: int, groups: Sequence[Row]
) -> EvaluatorLedger:
    stages: Counter[str | None] = Counter()
    reasons: Counter[str] = Counter()
    for group in groups:
        stages[group[f"stage{n}"]] += group["count"]
        if group[f"reason{n}"] is not None:
            reasons[group[f"reason{n}"]] += group["count"]
    covered = ranges(state, evaluator)
    rates = [part.rate for part in covered if part.live][-2:] or sorted(part.rate for part in covered)[-1:]
    return EvaluatorLedger(
        **_counts(stages),
        name=evaluator.name,
        version=evaluator.version,
        sample=evaluator.spec.mean_rate(min(rates)) if rates else evaluator.spec.sample,
        lag_s=lag_s(reader, state, evaluator),
        held=state.held.get(evaluator.queue_id),
        shed=state.shed.get(evaluator.coverage_id),
        skip_reasons=[Reason(*item) for item in reasons.most_common(REASONS_SHOWN)],
        last_error=_last_error(groups, [n]),
    )


def _calls_a_judge(state: State, evaluator: MonitorEvaluator) -> bool:
    """Any code of a user's has caps, but most of it is never under them."""
    own = Cap("calls", 0, monitor=evaluator.monitor, judge=evaluator.definition.account)
    return evaluator.calls_a_model or bool(own.judge and state.spend.against(own))


def _counts(stages: Counter[str | None]) -> dict[str, int]:
    return {"seen": stages.total() - stages[None]} | {stage: stages[stage] for stage in STAGES}


def _last_error(groups: Sequence[Row], evaluators: Sequence[int]) -> str | None:
    errors = [(group[f"error_s{n}"], group[f"error{n}"]) for group in groups for n in evaluators if group[f"error{n}"]]
    return str(max(errors)[1]) if errors else None
