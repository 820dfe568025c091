"""Fits the risk model to an evaluator's stored results. Nothing of it is stored, so erasure has nothing to reach."""

import asyncio
from collections.abc import Sequence

import numpy as np

from spanjudge.evaluators.learning import logistic
from spanjudge.evaluators.learning.features import Features, features, inputs_of
from spanjudge.evaluators.learning.logistic import Array
from spanjudge.scheduler.monitor_evaluator import Key
from spanjudge.scheduler.pipeline import Pipeline
from spanjudge.scheduler.sampling.candidates import Candidate, candidates_in, target_key
from spanjudge.scheduler.sampling.risk import MIN_OF_EACH, RiskModel
from spanjudge.scheduler.targets import Target, TargetGroup
from spanjudge.storage.views import of_version

MAX_RESULTS = 5_000  # the newest


class Learner:
    def __init__(self, pipeline: Pipeline) -> None:
        self._pipeline, self._evaluator = pipeline, pipeline.evaluator
        self._bind = inputs_of(self._evaluator.info.fields, self._evaluator.definition.spec.input_mapping)
        self._names = list(self._bind.sources)
        self.model: RiskModel | None = None
        self.results = 0  # that the last fit had

    async def fit(self) -> None:
        reader, evaluator = self._pipeline.engine.store.reader, self._evaluator
        verdicts, keys = await asyncio.to_thread(self._verdicts)
        self.results, self.model = len(verdicts), None
        if min(sum(verdicts.values()), len(verdicts) - sum(verdicts.values())) < MIN_OF_EACH:
            return
        examples: list[tuple[Features, bool, int]] = []

        def add(units: Sequence[TargetGroup]) -> None:
            found = {each.target: each for each in candidates_in(reader, evaluator, units, ())}
            examples.extend(
                (self._features(target, candidate), verdicts[target.seq, target.position], candidate.fold)
                for unit in units
                for target in unit.targets
                if (candidate := found.get(target_key(evaluator, unit, target)))
                and (target.seq, target.position) in verdicts
            )

        for start in range(0, len(keys), self._pipeline.at_once):
            async for _, units in self._pipeline.parts(keys[start : start + self._pipeline.at_once]):
                await asyncio.to_thread(add, units)
        if examples:
            rows, failed, folds = zip(*examples, strict=True)
            self.model = await asyncio.to_thread(
                RiskModel.fit, logistic.matrix(rows), np.array(failed), np.array(folds)
            )

    def risks(self, units: Sequence[TargetGroup], candidates: Sequence[Candidate]) -> dict[Key, float]:
        """By target, for the candidates among the units. Nothing while there is no model."""
        by_target = {each.target: each for each in candidates}
        found = [
            (candidate, self._features(target, candidate))
            for unit in (units if self.model else ())
            for target in unit.targets
            if (candidate := by_target.get(target_key(self._evaluator, unit, target)))
        ]
        if not found or self.model is None:
            return {}
        folds: Array = np.array([candidate.fold for candidate, _ in found])
        risks = self.model.risks(logistic.matrix([row for _, row in found]), folds)
        own: dict[Key, list[float]] = {}  # a span has one for each of its documents
        for (candidate, _), risk in zip(found, risks.tolist(), strict=True):
            own.setdefault(candidate.target, []).append(risk)
        return {target: sum(each) / len(each) for target, each in own.items()}

    def _features(self, target: Target, candidate: Candidate) -> Features:
        try:
            inputs = self._bind(target.record)
        except Exception:  # the evaluation will meet the same, and store it as its outcome
            inputs = {}
        measures, buckets = features(inputs, self._names)
        return Features(measures + candidate.signals, buckets)

    def _verdicts(self) -> tuple[dict[tuple[int, int | None], bool], list[Key]]:
        """Whether each of the newest scored targets failed, by its `seq` and position; and their units."""
        evaluator = self._evaluator
        results = of_version(*evaluator.version_key, key="target_seq, position")
        rows = self._pipeline.engine.store.reader.rows(
            f"""SELECT {evaluator.key_column} AS key, target_seq, position, score, label FROM ({results})
                WHERE status = 'ok' ORDER BY target_seq DESC, position LIMIT {MAX_RESULTS}"""
        )
        passes = [(row, evaluator.info.pass_mark.passes(row["score"], row["label"])) for row in reversed(rows)]
        verdicts = {(row["target_seq"], row["position"]): not ok for row, ok in passes if ok is not None}
        return verdicts, list(dict.fromkeys(row["key"] for row, ok in passes if ok is not None))
