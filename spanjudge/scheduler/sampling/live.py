"""Decides which of a live evaluator's ready targets are sampled."""

import asyncio
from collections import deque
from collections.abc import Collection, Sequence
from typing import Self

import numpy as np

from spanjudge.scheduler.monitor_evaluator import Key
from spanjudge.scheduler.pipeline import Pipeline
from spanjudge.scheduler.sampling.candidates import Candidate, candidates_in
from spanjudge.scheduler.sampling.decisions import decision, probability_of, with_only
from spanjudge.scheduler.sampling.learner import Learner
from spanjudge.scheduler.sampling.risk import probabilities
from spanjudge.scheduler.spec import rule_share
from spanjudge.scheduler.state.probabilities import Decision
from spanjudge.scheduler.state.queue import SAMPLED, Job
from spanjudge.scheduler.state.values import StoredValue
from spanjudge.scheduler.targets import TargetGroup

RECENT, MIN_RECENT = 1_000, 50  # targets, among whose risks a new one is placed
REFIT_GROWTH, MIN_NEW_RESULTS = 0.25, 20


class LiveSampler:
    """Its evaluator queues every unit that it covers, so that each gets the same look, whatever its hash."""

    @classmethod
    def of(cls, pipeline: Pipeline) -> Self | None:
        """None for a plain sample, unless the queue still has units from a time when it was not plain."""
        evaluator, state = pipeline.evaluator, pipeline.engine.state
        stored, queue = StoredValue(state.database, "queues_all_after", int), state.queue(evaluator)
        after = stored.get(evaluator.queue_id)
        if evaluator.spec.is_selective and after is None:
            after = queue.cursor() or 0
        elif not evaluator.spec.is_selective and not queue.size():
            after = None
        stored.set(after, evaluator.queue_id)
        return None if after is None else cls(pipeline, after)

    def __init__(self, pipeline: Pipeline, queues_all_after: int) -> None:
        self._queues_all_after = queues_all_after
        self._pipeline, self._evaluator, self._state = pipeline, pipeline.evaluator, pipeline.engine.state
        self._learner = Learner(pipeline) if self._evaluator.spec.adaptive else None
        self._scored_at_fit: int | None = None
        self._recent: deque[float] = deque(maxlen=RECENT)
        self._looked_at: deque[float] = deque([self._evaluator.spec.sample] * 20, maxlen=RECENT)  # probabilities
        self._deciding = asyncio.Lock()

    @property
    def sampled_share(self) -> float:
        """Of the targets that it has lately looked at."""
        return sum(self._looked_at) / len(self._looked_at)

    async def sampled(self, units: Sequence[TargetGroup], jobs: Sequence[Job], share: float) -> Sequence[TargetGroup]:
        """The units, with only their sampled targets. `share` is the pacer's."""
        if not units:
            return []
        # The others are in the queue because they were sampled, so theirs alone must not be raised.
        fresh = {job.key for job in jobs if job.reason not in SAMPLED and job.last_seq > self._queues_all_after}
        shed, spec = self._state.shed.get(self._evaluator.coverage_id), self._evaluator.spec
        if shed and spec.sample and any(job.last_s <= shed.at_s for job in jobs):
            share = min(share, spec.mean_rate(shed.rate) / spec.sample)
        async with self._deciding:
            if self._learner and self._needs_fit(self._learner):
                scored = self._pipeline.counts["scored"]
                await self._learner.fit()
                self._scored_at_fit = scored
            return await asyncio.to_thread(self._sampled, units, fresh, share)

    def _needs_fit(self, learner: Learner) -> bool:
        if self._scored_at_fit is None:
            return True
        new = self._pipeline.counts["scored"] - self._scored_at_fit
        return new >= max(MIN_NEW_RESULTS, REFIT_GROWTH * learner.results)

    def _sampled(self, units: Sequence[TargetGroup], fresh: Collection[Key], share: float) -> Sequence[TargetGroup]:
        evaluator, state = self._evaluator, self._state
        found = candidates_in(self._pipeline.engine.store.reader, evaluator, units, state.coverage.of(evaluator))
        stored = state.probabilities.of(evaluator, [each.target for each in found])
        open_ = [each for each in found if each.key in fresh and 0 < each.base_rate < 1]
        made = self._adapted(units, open_, stored, share) if self._learner else {}
        for each in (each for each in open_ if each.target not in made):
            if by_rule := decision(evaluator.spec, each, rule_share=self._rule_share(each, share)):
                made[each.target] = by_rule
            elif each.target in stored:  # its `last_seq` moves on, so that it does not expire before its spans
                made[each.target] = Decision(each.target, each.first_seq, each.last_seq, 0)
        if made:
            state.probabilities.add(evaluator, made.values())
        self._looked_at.extend(probability_of(each, stored, made) for each in found if each.key in fresh)
        sampled = {each.target for each in found if each.sample_hash < probability_of(each, stored, made)}
        return with_only(evaluator, units, sampled)

    def _rule_share(self, candidate: Candidate, share: float) -> float:
        """A target that arrived before the pacer slowed down keeps its base rate, and so its rules' rates too."""
        spec = self._evaluator.spec
        return rule_share(max(share, spec.mean_rate(candidate.base_rate) / (spec.sample or 1)))

    def _adapted(
        self, units: Sequence[TargetGroup], found: Sequence[Candidate], stored: dict[Key, Decision], share: float
    ) -> dict[Key, Decision]:
        """A target is considered again only at a higher rate, or every late span would give it another chance."""
        assert self._learner
        spec = self._evaluator.spec
        rates = {each.target: spec.mean_rate(each.base_rate) for each in found}
        new = [
            each
            for each in found
            if rates[each.target] > max(each.base_rate, stored[each.target].rate if each.target in stored else 0)
        ]
        risks = self._learner.risks(units, new)
        reference = np.array([*self._recent, *risks.values()])
        self._recent.extend(risks.values())
        if len(reference) < MIN_RECENT:
            risks = {}
        chances: dict[Key, float] = {}
        for rate in {rates[target] for target in risks}:
            shared_out = probabilities(reference, np.full(len(reference), spec.base_rate(rate)), rate)
            own = zip(risks, shared_out[-len(risks) :].tolist(), strict=True)
            chances |= {target: chance for target, chance in own if rates[target] == rate}
        made = (
            decision(
                spec,
                each,
                rule_share=self._rule_share(each, share),
                rate=rates[each.target],
                probability=chances.get(each.target, rates[each.target]),
                risk=risks.get(each.target),
            )
            for each in new
        )
        return {each.target: each for each in made if each}
