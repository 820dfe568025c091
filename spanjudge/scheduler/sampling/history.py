"""Decides which stored targets a backfill samples, in rounds, so that each can learn from the results of the last."""

import asyncio
from collections.abc import AsyncGenerator, Iterator, Sequence
from dataclasses import dataclass, replace

import msgspec
import numpy as np
import pyarrow as pa

from spanjudge.scheduler.monitor_evaluator import Key
from spanjudge.scheduler.pipeline import Pipeline
from spanjudge.scheduler.sampling.candidates import Candidate, candidates_sql
from spanjudge.scheduler.sampling.decisions import decision
from spanjudge.scheduler.sampling.learner import Learner
from spanjudge.scheduler.sampling.risk import probabilities
from spanjudge.scheduler.state.probabilities import Decision
from spanjudge.storage.plain_values import plain_rows
from spanjudge.storage.sampling import Covered
from spanjudge.storage.within import Between

MIN_ROUND, MAX_ROUND = 200, 50_000  # targets to choose among; between these, an eighth of all and then doubling
UNITS_AT_ONCE = 2_000


@dataclass(frozen=True)
class SamplingRound:
    """Units to evaluate in this order. Wherever that stops, what is done is a sample at a share of each probability."""

    keys: list[Key]
    shares: list[float]  # the share that is complete when each unit is next
    targets: set[Key]  # those of the units that are sampled
    decisions: list[Decision]
    covers: Covered | None


class HistorySampler:
    """`covers` has the stored spans to sample, and the mean rate."""

    def __init__(self, pipeline: Pipeline, covers: Covered) -> None:
        self._pipeline, self._evaluator, self._state = pipeline, pipeline.evaluator, pipeline.engine.state
        self._covers, self._base_rate = covers, self._evaluator.spec.base_rate(covers.rate)
        self._candidates = self._read_candidates()

    @property
    def mean_size(self) -> int:
        """About how many targets adaptive sampling will take."""
        return round(self._candidates.num_rows * self._covers.rate) if self._evaluator.spec.adaptive else 0

    def expected(self) -> SamplingRound:
        """About what all rounds will take, and exactly that if nothing is left to predict. It changes nothing."""
        rounds = [self._base(), *(self._adapted(self._undecided(part), {}) for part in self._parts())]
        keys = list(dict.fromkeys(key for each in rounds for key in each.keys))
        return SamplingRound(keys, [], {target for each in rounds for target in each.targets}, [], None)

    async def rounds(self) -> AsyncGenerator[SamplingRound]:
        """First the base rate and the rules, which need no model. Record each before asking for the next."""
        yield await asyncio.to_thread(self._base)
        learner, store = Learner(self._pipeline), self._pipeline.engine.store
        for part in self._parts():
            if undecided := await asyncio.to_thread(self._undecided, part):
                await asyncio.to_thread(store.writer.catch_up)
                await learner.fit()
                risks = await self._risks(learner, [each for each, _ in undecided])
                yield await asyncio.to_thread(self._adapted, undecided, risks)

    def record(self, done: SamplingRound, share: float) -> None:
        """Make its results count. The base rate goes last, as a probability counts for nothing without one."""
        lowered = (
            msgspec.structs.replace(each, probability=each.probability * share, rate=each.rate * share)
            for each in done.decisions
        )
        self._state.probabilities.add(self._evaluator, lowered)
        if done.covers:
            self._state.coverage.add(self._evaluator, replace(done.covers, rate=done.covers.rate * share))

    def _read_candidates(self) -> pa.Table:
        """All that adaptive sampling chooses among, or else only those that a rule or the base rate can take."""
        evaluator, covers = self._evaluator, self._covers
        sql = candidates_sql(evaluator, self._state.coverage.of(evaluator), wanted=covers.window.sql)
        return self._pipeline.engine.store.reader.table(
            f"FROM ({sql}) WHERE rule IS NOT NULL OR sample_hash < $rate ORDER BY first_seq",
            {"rate": 1 if evaluator.spec.adaptive else covers.rate},
            within={"spans": Between(0, covers.high)},
        )

    def _parts(self) -> Iterator[pa.Table]:
        start, total = 0, self._candidates.num_rows if self._evaluator.spec.adaptive else 0
        while start < total:
            size = min(max(MIN_ROUND, total // 8, start), MAX_ROUND)
            yield self._candidates[start : start + size]
            start += size

    def _base(self) -> SamplingRound:
        """It also takes what earlier decisions sampled, in case some of that has no result."""
        chosen, decisions = [], []
        for start in range(0, self._candidates.num_rows, MAX_ROUND):
            found, stored = self._with_stored(self._candidates[start : start + MAX_ROUND])
            for each in found:
                chance = self._base_rate
                if made := decision(self._evaluator.spec, each):
                    decisions.append(made)
                    chance = max(chance, made.probability)
                if each.sample_hash < chance:
                    chosen.append((each.sample_hash / chance, each))
                elif each.sample_hash < self._earlier(each, stored.get(each.target)):
                    chosen.append((1, each))
        return _round(chosen, decisions, replace(self._covers, rate=self._base_rate))

    def _earlier(self, candidate: Candidate, stored: Decision | None) -> float:
        """The probability that it has already, scaled down if that came from a higher rate than this backfill's."""
        rate = self._covers.rate
        own = 0 if stored is None else stored.probability * (rate / stored.rate if stored.rate > rate else 1)
        return max(own, min(candidate.base_rate, rate))

    def _with_stored(self, part: pa.Table) -> tuple[list[Candidate], dict[Key, Decision]]:
        found = [Candidate(**row) for row in plain_rows(part)]
        return found, self._state.probabilities.of(self._evaluator, [each.target for each in found])

    def _undecided(self, part: pa.Table) -> list[tuple[Candidate, float]]:
        """The targets not yet considered at this rate, each with the probability that it has, rules apart."""
        found, stored = self._with_stored(part)
        undecided = []
        for each in found:
            known, least = stored.get(each.target), max(self._base_rate, each.base_rate)
            if max(each.base_rate, known.rate if known else 0) < self._covers.rate:
                undecided.append((each, max(least, known.probability) if known and not known.rule else least))
        return undecided

    async def _risks(self, learner: Learner, candidates: Sequence[Candidate]) -> dict[Key, float]:
        risks: dict[Key, float] = {}
        for start in range(0, len(candidates) if learner.model else 0, UNITS_AT_ONCE):
            some = candidates[start : start + UNITS_AT_ONCE]
            async for _, units in self._pipeline.parts(list(dict.fromkeys(each.key for each in some))):
                risks |= await asyncio.to_thread(learner.risks, units, some)
        return risks

    def _adapted(self, undecided: Sequence[tuple[Candidate, float]], risks: dict[Key, float]) -> SamplingRound:
        if not undecided:
            return _round([], [], None)
        rate, spec = self._covers.rate, self._evaluator.spec
        predicted = np.array([risks.get(each.target, 0) for each, _ in undecided])
        chances = probabilities(predicted, np.array([least for _, least in undecided]), rate).tolist()
        chosen, decisions = [], []
        for (each, least), chance in zip(undecided, chances, strict=True):
            ids = (each.target, each.first_seq, each.last_seq)
            decisions.append(Decision(*ids, chance, None, rate, risks.get(each.target)))
            by_rule = decision(spec, each)
            taken = max(least, by_rule.probability if by_rule else 0)  # in the first round
            if taken <= each.sample_hash < chance:
                chosen.append((each.sample_hash / chance, each))
        return _round(chosen, decisions, None)


def _round(chosen: list[tuple[float, Candidate]], decisions: list[Decision], covers: Covered | None) -> SamplingRound:
    """Each of `chosen` has its hash as a share of its probability."""
    shares: dict[Key, float] = {}
    for share, each in sorted(chosen, key=lambda pair: pair[0]):
        shares.setdefault(each.key, share * (1 - 1e-9))  # or rounding could leave the next unit inside the sample
    return SamplingRound(list(shares), list(shares.values()), {each.target for _, each in chosen}, decisions, covers)
