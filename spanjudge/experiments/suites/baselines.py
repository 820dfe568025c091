"""The earlier runs that `max_drop` holds a suite to.

A suite's baselines are its runs that passed, less those that a later one equalled or beat on all their cases and
metrics. So the bar never sinks, whether by small steps or by a run of fewer cases. Usually there are one or two.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from spanjudge.errors import UsageError
from spanjudge.evaluators.evaluator import Evaluator
from spanjudge.experiments.database import StoreLike, open_store
from spanjudge.experiments.pairing import MIN_PAIRED, ROUNDING, Pairing, mean
from spanjudge.experiments.stored import Experiment, get_experiment

if TYPE_CHECKING:
    from spanjudge.store import Store

MIN_COVERED = 0.5  # the share of a run's cases that some baseline must have


@dataclass(frozen=True)
class Drop:
    """How one metric moved from one baseline, on the cases that both judged against the same expected value."""

    baseline: str
    cases: int = 0
    before: float | None = None
    after: float | None = None
    size: float = 0.0  # negative for a gain
    worse: Sequence[str] = ()
    hidden: float = 0.0  # the size that the cases left out may make it
    is_whole: bool = False  # none of the baseline's cases is left out
    obstacle: str | None = None  # why the two cannot be compared

    @property
    def is_matched(self) -> bool:
        return self.obstacle is None and self.is_whole and self.size <= ROUNDING


def measure_drop(baseline: Experiment, experiment: Experiment, metric: Evaluator) -> Drop:
    pairing = Pairing(baseline, experiment, metric.name)
    old, new = pairing.old, pairing.new
    # A built-in check that was corrected is still the user's same metric.
    if old.versions - {metric.version, *metric.former_versions, *getattr(metric, "earlier_revisions", ())}:
        return Drop(baseline.id, obstacle="the metric has changed since")
    if baseline.directions[metric.name] != metric.direction:
        return Drop(baseline.id, obstacle="the metric's direction has changed since")
    paired = [id for id in pairing.paired if id not in pairing.expected_changed]
    known = old.scores.keys() & old.judged.keys()
    left_out = known.difference(paired)
    if not paired or len(left_out) > (1 - MIN_PAIRED) * len(known) + ROUNDING:
        obstacle = f"only {len(known) - len(left_out)} of its {len(known)} cases are unchanged and have a score now"
        return Drop(baseline.id, obstacle=obstacle)

    def fall(before: Sequence[float], after: Sequence[float]) -> float:
        return -pairing.gain(sum(after) / len(after) - sum(before) / len(before))

    before, after = [old.scores[id] for id in paired], [new.scores[id] for id in paired]
    # A judge's errors are chance, which `max_invalid` allows for. Code fails or skips because of the output.
    left_out -= new.failed if metric.kind == "llm" else set()
    evaded = left_out & (new.skipped | new.failed)
    hidden = fall([*before, *(old.scores[id] for id in evaded)], [*after, *[pairing.worst or 0] * len(evaded)])
    if any(id not in new.examples or id in pairing.expected_changed for id in left_out):
        # Reworded cases have new ids, so only the means of all cases show how they did.
        hidden = max(hidden, fall([*old.scores.values()], [*new.scores.values()]))
    worse = [id for id in paired if pairing.gain(new.scores[id] - old.scores[id]) < -ROUNDING]
    return Drop(baseline.id, len(paired), mean(before), mean(after), fall(before, after), worse, hidden, not left_out)


def find_baselines(store: "Store", suite: str, pinned: str | None = None) -> list[Experiment]:
    """The one that is pinned by its id or name, or else the suite's own, the newest first."""
    # By its own name a suite would get its last run, even one that failed.
    if pinned and pinned != suite:
        return [get_experiment(pinned, store=store)]
    return [get_experiment(id, store=store) for id in store.workspace.experiments.baselines(suite)]


def replaced_by(experiment: Experiment, metrics: Sequence[Evaluator], store: "Store") -> list[str] | None:
    """The ids of the baselines that a run which passed makes needless. None if it cannot stand beside them."""
    by_name, replaced = {metric.name: metric for metric in metrics}, []
    for baseline in find_baselines(store, experiment.name):
        if baseline.id == experiment.id:  # another reporter has stored it
            continue
        drops = _drops(baseline, experiment, by_name)
        if any(drop and drop.obstacle for drop in drops):
            return None
        if all(drop and drop.is_matched for drop in drops):
            replaced.append(baseline.id)
    return replaced


def _drops(baseline: Experiment, experiment: Experiment, metrics: Mapping[str, Evaluator]) -> list[Drop | None]:
    """None for a metric that the run lacks."""
    names = [
        name for name, direction in baseline.directions.items() if direction != "neutral" and baseline.scores(name)
    ]
    return [measure_drop(baseline, experiment, metrics[name]) if name in metrics else None for name in names]


def set_baseline(experiment: Experiment | str, *, store: StoreLike = None) -> Experiment:
    """Make a stored run its suite's only baseline, to accept a drop or a change of the cases or metrics."""
    found = get_experiment(experiment, store=store)
    if not any(found.scores(name) for name in found.directions):
        raise UsageError(f"{found.id} has no scores, so nothing could be compared with it")
    open_store(found.store).workspace.experiments.set_baseline(found.name, found.id)
    return found
