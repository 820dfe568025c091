"""From a target's rules and predicted risk to its probability, the same for live evaluators and backfills."""

from collections.abc import Collection, Mapping, Sequence

import msgspec

from spanjudge.scheduler.monitor_evaluator import Key, MonitorEvaluator
from spanjudge.scheduler.sampling.candidates import Candidate, target_key
from spanjudge.scheduler.spec import MonitorSpec
from spanjudge.scheduler.state.probabilities import Decision
from spanjudge.scheduler.targets import TargetGroup


def decision(
    spec: MonitorSpec,
    candidate: Candidate,
    *,
    rule_share: float = 1,
    rate: float = 0,
    probability: float = 0,
    risk: float | None = None,
) -> Decision | None:
    """The higher of its rule's probability and the adaptive one at this mean `rate`. None if it has neither."""
    rule = None if candidate.rule is None else spec.rules[candidate.rule]
    ids = (candidate.target, candidate.first_seq, candidate.last_seq)
    if rule and rule.sample * rule_share > probability:
        return Decision(*ids, rule.sample * rule_share, rule.where, rate, risk, candidate.base_rate)
    return Decision(*ids, probability, None, rate, risk) if rate else None


def probability_of(candidate: Candidate, *decisions: Mapping[Key, Decision]) -> float:
    """What `storage.sampling.with_raised` gives for it, once these are stored."""
    own = (each[candidate.target].probability for each in decisions if candidate.target in each)
    return max([candidate.base_rate, *own]) if candidate.base_rate else 0


def with_only(
    evaluator: MonitorEvaluator, units: Sequence[TargetGroup], targets: Collection[Key] | None
) -> Sequence[TargetGroup]:
    """Copies of the units that have any of these targets, without their others. None keeps all."""
    if targets is None:
        return units
    kept = ((unit, [each for each in unit.targets if target_key(evaluator, unit, each) in targets]) for unit in units)
    return [msgspec.structs.replace(unit, targets=own) for unit, own in kept if own]
