"""Finds the slices in which failures concentrate: a beam search over conditions, with a price on each condition.

A condition's price is the logarithm of the number of conditions that could have stood in its place. A slice counts only
if its evidence pays for all of its conditions, which allows for the size of the search and prefers the simplest slice.
"""

import math
from collections import Counter
from collections.abc import Sequence

import numpy as np
from scipy import sparse

from spanjudge.analysis.explain.conditions import MIN_TRACES, Condition
from spanjudge.analysis.explain.evidence import COUNT, Floats, Mask, Scores, evidence, evidence_for
from spanjudge.analysis.explain.traits import RELEASE

MAX_CONDITIONS = 3
MAX_SLICES = 6
BEAM = 30
BEAM_PER_TRAIT = 3  # or the thresholds of one number would fill the beam
# Of evidence over price. Set by simulation: about 1% of calm runs give a slice, and as few gain a second by chance.
MARGIN, FURTHER_MARGIN = 1.5, 4.0
NEGATION_PRICE = 1.0  # so that `plan = 'free'` is preferred to `NOT plan = 'paid'`
PERIOD_PRICE = 7.0  # more than a release costs, so that a release that began at the time is named instead
SIDE_PRICE = 12.0  # more than any attribute costs, so that the one that is being compared is named
MAJORITY_PRICE = 3.0  # for a slice that holds most traces, which only says that a few others were lucky
PERIODS = 24
KEEP_EVIDENCE = 6.0
NEARLY = 0.75


Slice = tuple[Condition, ...]
Terms = frozenset[int]  # places among the conditions, followed by the periods and then by the negations of both


def find_slices(scores: Scores, conditions: Sequence[Condition], holds: sparse.csr_array) -> list[Slice]:
    """The slices that fail more often than chance allows, strongest first.

    `holds` has a row for each trace and a column for each condition. Each slice is sought among the traces that the
    earlier ones left, or within one of them, so no cause comes up again under another name.
    """
    search = _Search(scores, conditions, holds)
    found = _cover(search, with_effects=True)
    best = set(search.slice(found[0])) if found else set()
    if any(condition.trait.is_effect for condition in best):
        # Short answers may single out the failures better than the release that brought them.
        others = _cover(search, with_effects=False)
        if others and search.is_new(others[0]) and not best >= set(search.slice(others[0])):
            found = others
    by_shape: dict[frozenset[Condition], Slice] = {}  # one cause may be found again with a threshold nearby
    for each in map(search.slice, found):
        by_shape.setdefault(frozenset(condition.shape for condition in each), each)
    return [*by_shape.values()]


def _cover(search: "_Search", *, with_effects: bool) -> list[Terms]:
    found: list[Terms] = []
    kept: list[Terms] = []
    for prices in search.prices_by_stage(with_effects=with_effects):
        regions: list[Terms] = [frozenset()]
        earlier = len(found)
        while regions and len(found) < MAX_SLICES:
            parent = regions[-1]
            rows = search.rows(parent)
            for terms in found:
                if not terms <= parent:
                    rows = rows & ~search.rows(terms)
            if (best := search.best(parent, rows, prices, found)) is None:
                regions.pop()
            else:
                found.append(best)
                regions.append(best)
        kept += [terms for terms in search.distinct(found) if terms in found[earlier:]]
    return kept


class _Search:
    def __init__(self, scores: Scores, conditions: Sequence[Condition], holds: sparse.csr_array) -> None:
        self._scores, self._moments, self._conditions = scores, scores.moments(), conditions
        starts = np.unique(np.quantile(scores.time, np.arange(1, PERIODS) / PERIODS, method="higher"))
        self._period_price = PERIOD_PRICE
        if len(starts) < 3:  # two values are being compared
            starts, self._period_price = np.array([scores.time.max()]), SIDE_PRICE
        self._holds = sparse.hstack([holds, sparse.csr_array(scores.time[:, None] >= starts)], "csr", dtype=np.float64)
        self._columns, self._width = self._holds.tocsc(), self._holds.shape[1]
        self._is_period = np.tile(np.arange(self._width) >= len(conditions), 2)
        traits = [condition.trait.sql for condition in conditions] + [""] * len(starts)
        self._traits = np.tile(np.unique(traits, return_inverse=True)[1], 2)

    def prices_by_stage(self, *, with_effects: bool) -> list[Floats]:
        """Half of the belief goes to the well-known traits and half to the rest, evenly by trait and then by value."""
        traits = [condition.trait for condition in self._conditions]
        values = Counter(traits)
        alike = Counter(trait.well_known for trait in values)
        alike[False] += alike[True]  # so that `model` costs less than the attribute that it was read from
        prices = np.array([math.log(2 * alike[trait.well_known] * values[trait]) for trait in traits])
        prices[np.array([trait.is_effect and not with_effects for trait in traits], bool)] = math.inf
        periods = np.full(self._width - len(prices), self._period_price)
        symptoms = np.array([trait.is_symptom for trait in traits], bool)
        stages = [np.where(symptoms, math.inf, prices), prices] if symptoms.any() else [prices]
        return [np.concatenate([own, periods, own + NEGATION_PRICE, periods]) for own in stages]

    def rows(self, terms: Terms) -> Mask:
        rows = np.ones(len(self._moments), bool)
        for term in terms:
            negated, column = divmod(term, self._width)
            holds = np.zeros_like(rows)
            holds[self._columns.indices[self._columns.indptr[column] : self._columns.indptr[column + 1]]] = True
            rows &= ~holds if negated else holds
        return rows

    def is_new(self, terms: Terms) -> bool:
        """Whether the slice was all but absent from the first tenth of the traffic."""
        rows = self.rows(frozenset(term for term in terms if not self._is_period[term]))
        return bool(rows[self._scores.time <= np.quantile(self._scores.time, 0.1)].mean() < rows.mean() / 20)

    def best(self, parent: Terms, region: Mask, prices: Floats, found: Sequence[Terms]) -> Terms | None:
        """The best slice of the region that adds to the parent's terms, if there is one beyond chance."""
        scores = self._scores[region]
        if len(scores.time) < 2 * MIN_TRACES:
            return None
        dispersion, margin = scores.dispersion(), FURTHER_MARGIN if found else MARGIN
        terms = self._beam(parent, region, prices, dispersion, margin)
        # A moment is no explanation, if something else does nearly as well.
        if terms and self._is_period[[*terms]].all():
            named = self._beam(parent, region, np.where(self._is_period, math.inf, prices), dispersion, margin)
            if named and self._evidence(named, region) >= NEARLY * self._evidence(terms, region):
                terms = named
        return None if terms in found else terms

    def distinct(self, found: list[Terms]) -> list[Terms]:
        """Without each slice that only looked bad for the slices within it, and strongest first."""

        def own_evidence(terms: Terms) -> float:
            others = [self.rows(other) for other in found if not other <= terms]
            rest = ~np.logical_or.reduce([np.zeros(len(self._moments), bool), *others])
            return self._evidence(terms, rest) / dispersion

        dispersion = self._scores.dispersion()
        strengths = {terms: own_evidence(terms) for terms in found}
        kept = [terms for terms in found if strengths[terms] >= KEEP_EVIDENCE and not self._is_period[[*terms]].all()]
        return sorted(kept, key=lambda terms: -strengths[terms])

    def slice(self, terms: Terms) -> Slice:
        own = sorted((term for term in terms if not self._is_period[term]), key=lambda term: term % self._width)
        for term in own.copy():  # a slice within another may imply one of that one's conditions
            if len(own) > 1 and not (self.rows(frozenset(own) - {term}) & ~self.rows(frozenset([term]))).any():
                own.remove(term)
        if len(own) < MAX_CONDITIONS and self.is_new(terms):
            own = self._with_release(own)
        conditions = [self._conditions[term % self._width] for term in own]
        return tuple(each if term < self._width else each.negated() for term, each in zip(own, conditions, strict=True))

    def _with_release(self, terms: list[int]) -> list[int]:
        """Name the new release that a new slice came with, and nothing else if the slice is all of it."""
        rows = self.rows(frozenset(terms))
        for term, condition in enumerate(self._conditions):
            release = frozenset([term])
            if condition.trait == RELEASE and self.rows(release)[rows].mean() > 0.95 and self.is_new(release):
                return [term] if rows[self.rows(release)].mean() > 0.95 else [*dict.fromkeys([term, *terms])]
        return terms

    def _evidence(self, terms: Terms, region: Mask) -> float:
        return evidence_for(self.rows(terms), self._moments, region)

    def _beam(self, parent: Terms, region: Mask, prices: Floats, dispersion: float, margin: float) -> Terms | None:
        whole = self._moments[region].sum(axis=0)
        gains: dict[Terms, float] = {}
        extended: set[Terms] = set()

        def extend(terms: Terms) -> list[Terms]:
            """Note the gain of the best slices that have one more term."""
            if terms in extended:
                return []
            extended.add(terms)
            added = [*(terms - parent)]
            # Conditions in another order are the same slice, so there are fewer slices than their prices add up to.
            paid = prices[added].sum() - math.lgamma(len(added) + 2)
            gain = self._evidence_with_each(terms, region, whole) / dispersion - prices - paid
            best = self._best_terms(gain)
            gains.update((terms | {term}, float(gain[term])) for term in best)
            return [terms | {term} for term in best]

        beam = [parent]
        while beam:
            longer = {each for terms in beam for each in extend(terms)}
            beam = sorted(longer, key=lambda terms: (-gains[terms], sorted(terms)))[:BEAM]
        best = None
        # Then swap one term at a time, which finds the right threshold once the other terms are right.
        while gains and (leader := max(gains, key=gains.__getitem__)) != best:
            best = leader
            for term in best - parent:
                extend(best - {term})
        return best if best and gains[best] >= margin else None

    def _evidence_with_each(self, terms: Terms, region: Mask, whole: Floats) -> Floats:
        """For each term, the evidence for the slice that it makes with these. Minus infinity where it cannot join."""
        periods = int(self._is_period[[*terms]].sum())
        allowed = np.where(self._is_period, periods < 2, len(terms) - periods < MAX_CONDITIONS)
        if not allowed.any():
            return np.full(len(allowed), -math.inf)
        rows = np.flatnonzero(self.rows(terms) & region)
        moments = self._moments[rows]
        holding = self._holds[rows].T @ moments
        sums = np.maximum(np.concatenate([holding, moments.sum(axis=0) - holding]), 0)
        allowed &= (sums[:, COUNT] >= MIN_TRACES) & (sums[:, COUNT] < len(rows))
        return np.where(
            allowed, evidence(sums, whole) - MAJORITY_PRICE * (sums[:, COUNT] > whole[COUNT] / 2), -math.inf
        )

    def _best_terms(self, gain: Floats) -> list[int]:
        taken: Counter[int] = Counter()
        best = []
        for term in np.argsort(-gain, kind="stable")[: 10 * BEAM].tolist():
            if gain[term] > -math.inf and taken[self._traits[term]] < BEAM_PER_TRAIT:
                taken[self._traits[term]] += 1
                best.append(term)
        return best[:BEAM]
