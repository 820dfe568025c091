"""From scored targets to the change and the findings, with their figures."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache, partial

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from spanjudge.analysis.explain.change import (
    Contribution,
    Kind,
    contribution,
    find_change,
    on_both_sides,
    share_of_failures,
)
from spanjudge.analysis.explain.conditions import MIN_TRACES, Condition, conditions_of
from spanjudge.analysis.explain.evidence import Mask, Scores
from spanjudge.analysis.explain.search import Slice, find_slices
from spanjudge.analysis.explain.targets import Targets
from spanjudge.analysis.explain.traits import read_traits, restates
from spanjudge.analysis.statistics import Estimate, Sums, weighted_mean
from spanjudge.progress import stage
from spanjudge.storage import lookup
from spanjudge.storage.filters import parse_filter
from spanjudge.storage.reader import Reader
from spanjudge.storage.within import Within
from spanjudge.text import plural

# Slices are sought in a sample of about this size, which keeps the failures first. Their figures are of all targets.
SEARCHED_TRACES = 12_000
SEARCHED_SPANS = 150_000
EXAMPLES = 3


@dataclass(frozen=True)
class Finding:
    """After a change, `n`, `mean` and its interval are of the slice's results since then, unless it is gone."""

    where: str
    kind: Kind
    n: int
    mean: float
    low: float | None
    high: float | None
    share: float
    examples: list[str]  # of traces, or of sessions
    summary: str
    discreet_summary: str  # with no value that could be a user's text

    @property
    def is_discreet(self) -> bool:
        return self.summary == self.discreet_summary


class Population:
    """Scored targets, gathered by the trace or session in which they were sampled."""

    def __init__(self, targets: Targets) -> None:
        rows, self.of_sessions = targets.rows, targets.of_sessions
        self.bounds, self.built_in = targets.bounds, targets.built_in
        encoded = pc.dictionary_encode(rows["unit"].combine_chunks())
        self.ids, self._unit = encoded.dictionary, encoded.indices.to_numpy()
        self._score, self._weight = rows["score"].to_numpy(), rows["weight"].to_numpy()
        self.everything = np.ones(len(self.ids), bool)
        low, high = self._score.min(), self._score.max()
        if low < 0 or high > 1:  # a few extreme scores must not squeeze the rest together
            inner = np.quantile(self._score, [0.005, 0.995])
            low, high = inner if np.ptp(inner) else (low, high)
        else:
            low, high = 0, 1
        scaled = np.clip((self._score - low) / ((high - low) or 1), 0, 1)
        weight = np.bincount(self._unit, self._weight)
        failure = np.bincount(self._unit, self._weight * (1 - scaled if targets.higher_is_better else scaled)) / weight
        first = np.unique(self._unit, return_index=True)[1]
        cluster = pc.dictionary_encode(rows["cluster"].combine_chunks()).indices.to_numpy()[first]
        self.scores = Scores(failure, weight.astype(float), cluster, rows["time"].to_numpy()[first].astype(float))

    def estimate(self, units: Mask) -> Estimate | None:
        rows = units[self._unit]
        return weighted_mean(Sums.of(self._score[rows], self._weight[rows], clusters=self._unit[rows]))

    def mean(self, units: Mask) -> float:
        rows = units[self._unit]
        return float(np.average(self._score[rows], weights=self._weight[rows]))

    def examples(self, units: Mask) -> list[str]:
        """The worst, and of those the newest."""
        rows = np.flatnonzero(units)
        order = np.lexsort((-self.scores.time[rows], -self.scores.failure[rows]))
        return list(self.ids.take(rows[order[:EXAMPLES]]).to_pylist())


def find(
    reader: Reader, population: Population, *, name: str, within: Within | None, sides: tuple[str, str] | None
) -> tuple[Mask | None, list[Finding]]:
    """The units that came after the change, if there was one, and the findings.

    `sides` has the words for the two values that are compared, if any are.
    """
    scores = population.scores
    matching = cache(partial(_matching, reader, population, within))

    def annotated(conditions: Iterable[Condition]) -> Mask:
        present = (Condition(each.trait, "IS NOT NULL") for each in conditions if each.trait.is_result)
        return np.asarray(np.logical_and.reduce([population.everything, *(matching(each.where) for each in present)]))

    found = _search(reader, population, name)
    stage("Step 4 of 4: measuring each slice on all results")
    slices = {conditions: np.logical_and.reduce([matching(each.where) for each in conditions]) for conditions in found}
    # A slice of annotations comes and goes with the labelling, as when topics were last fitted, and that is no change.
    changed_at = find_change(scores, [members for own, members in slices.items() if annotated(own).mean() > 0.99])
    after = None if changed_at is None else scores.time >= changed_at
    background = ~np.logical_or.reduce([np.zeros(len(scores.time), bool), *slices.values()])
    findings = []
    for conditions, members in slices.items():
        if after is not None:
            labelled = annotated(each for each in conditions if not each.trait.is_symptom)
            fewer, more = sorted(labelled[side].mean() for side in (after, ~after))
            part = contribution(scores, members, background, after) if fewer >= more / 2 else None
        elif sides is None and scores.rate(members) > scores.rate(~members):
            part = Contribution("rate", share_of_failures(scores, members))
        else:
            part = None
        if part is not None:
            findings.append(_finding(population, conditions, members, after, part, sides or ("before", "since then")))
    return after, findings


def _search(reader: Reader, population: Population, name: str) -> list[Slice]:
    scores = population.scores
    some = population.ids[:: len(population.ids) // 50 + 1].to_pylist()
    spans_each = len(lookup.members(reader, "session" if population.of_sessions else "trace", some)) / len(some)
    wanted = max(min(SEARCHED_TRACES, SEARCHED_SPANS / max(spans_each, 1)), 1_000)
    failing = scores.failure > scores.failure.mean()
    failures_kept = min(failing.sum(), max(wanted / 3, wanted - (~failing).sum()))
    chance = np.where(
        failing, failures_kept / max(failing.sum(), 1), (wanted - failures_kept) / max((~failing).sum(), 1)
    )
    rows = np.flatnonzero(np.random.default_rng(0).random(len(chance)) < chance)
    sample = scores[rows]
    sample = Scores(sample.failure, sample.weight / np.minimum(chance[rows], 1), sample.cluster, sample.time)
    row_of = {id: row for row, id in enumerate(population.ids.take(rows).to_pylist())}
    stage(f"Step 2 of 4: reading {plural(len(row_of), 'session' if population.of_sessions else 'trace')}")
    traits = read_traits(reader, _traces_of(reader, row_of) if population.of_sessions else row_of, judged=name)
    traits = {trait: values for trait, values in traits.items() if not restates(trait, population.built_in)}
    stage("Step 3 of 4: trying their traits, up to three at a time")
    return find_slices(sample, *conditions_of(traits, sample.time))


def _traces_of(reader: Reader, row_of_session: Mapping[str, int]) -> dict[str, int]:
    wanted = pa.table({"session_id": list(row_of_session)})
    found = reader.rows("FROM session_of_trace SEMI JOIN wanted USING (session_id)", given={"wanted": wanted})
    return {row["trace_id"]: row_of_session[row["session_id"]] for row in found}


def _matching(reader: Reader, population: Population, within: Within | None, where: str) -> Mask:
    """Through the filter itself, so that a finding's figures are those of the traces that its filter opens."""
    spans = parse_filter(where)
    sql = f"SELECT DISTINCT trace_id FROM {spans.source} WHERE {spans.sql}"
    if population.of_sessions:
        sql = f"SELECT DISTINCT session_id FROM session_of_trace WHERE trace_id IN ({sql})"
    found = reader.table(sql, within=within)[0].combine_chunks()
    return np.asarray(pc.is_in(population.ids, found).to_numpy(zero_copy_only=False))


def _finding(
    population: Population,
    conditions: Slice,
    members: Mask,
    after: Mask | None,
    part: Contribution,
    sides: Sequence[str],
) -> Finding:
    shown = members if after is None else members & (~after if _is_gone(members, after) else after)
    estimate = population.estimate(shown)
    assert estimate is not None
    figures = _figures(population, members, after, part, estimate, sides)
    summary, discreet = (
        f"Where {' and '.join(each.words(discreet=discreet) for each in conditions)}, {figures}"
        for discreet in (False, True)
    )
    return Finding(
        where=" AND ".join([*(each.where for each in conditions), *population.bounds]),
        kind=part.kind,
        n=estimate.n,
        mean=estimate.mean,
        low=estimate.low,
        high=estimate.high,
        share=part.share,
        examples=population.examples(shown),
        summary=summary,
        discreet_summary=discreet,
    )


def _is_gone(members: Mask, after: Mask) -> bool:
    """As an old release is. The few results that it has had since say nothing of it."""
    return bool((members & after).sum() < min(MIN_TRACES, (members & ~after).sum()))


def _figures(
    population: Population, members: Mask, after: Mask | None, part: Contribution, now: Estimate, sides: Sequence[str]
) -> str:
    interval = "" if now.low is None else f"95% interval {now.low:.3g} to {now.high:.3g}, "
    verb = "was" if after is not None and _is_gone(members, after) else "is"
    mean = f"the mean {verb} {now.mean:.3g} ({interval}{now.n:,} results)"
    if after is None:
        return f"{mean}, against {population.mean(~members):.3g} elsewhere. That is {part.share:.0%} of all failures."
    weight = population.scores.weight
    sizes = [weight[members & side].sum() / weight[side].sum() for side in (~after, after)]
    if part.kind == "rate" and on_both_sides(members, after):
        detail = f"{mean} {sides[1]}, and was {population.mean(members & ~after):.3g} {sides[0]}"
    else:
        detail = f"{mean}. Such traces are {sizes[1]:.1%} of the traffic {sides[1]}, and were {sizes[0]:.1%} {sides[0]}"
    return f"{detail}. That is {part.share:.0%} of the change."
