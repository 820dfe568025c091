"""The evaluator that runs a trained model, and the model's file."""

import hashlib
import math
import operator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec

from spanjudge.errors import UsageError
from spanjudge.evaluators.binding import Binding, Need
from spanjudge.evaluators.evaluator import Direction, Evaluator
from spanjudge.evaluators.learning.features import BUCKETS, MAX_INPUTS, features
from spanjudge.evaluators.result import EvaluationResult

FORMAT = 1  # stands for the features too: raise it when they change
MAX_FILE_BYTES = 8 << 20


@dataclass(frozen=True)
class ModelInput:
    name: str
    source: str  # where a record has it
    required: bool


@dataclass(frozen=True)
class ModelLabel:
    name: str
    score: float | None
    coefficients: list[float]  # for 1, each measure and each bucket. The label with the highest sum is given.


@dataclass(frozen=True)
class LearnedModel:
    """All that is in a model's file. It has no word of the examples but their labels."""

    format: int
    direction: Direction
    inputs: list[ModelInput]
    labels: list[ModelLabel]


def read_learned(path: Path) -> LearnedModel:
    """Read and check a model's file."""
    if not path.is_file():
        raise UsageError(f"there is no file {path}; `spanjudge train` makes one")
    if path.stat().st_size > MAX_FILE_BYTES:
        raise UsageError(f"{path} is not a model from `spanjudge train`: it is over {MAX_FILE_BYTES >> 20} MiB")
    try:
        model = msgspec.json.decode(path.read_text(encoding="utf-8-sig"), type=LearnedModel)
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise UsageError(f"{path} is not a model from `spanjudge train`: {error}") from None
    if model.format != FORMAT:
        raise UsageError(f"{path} has format {model.format}, and this release reads {FORMAT}; train it again")
    names = [each.name for each in model.inputs]
    size = 1 + len(features({}, names).measures) + BUCKETS if 0 < len(names) <= MAX_INPUTS else None
    if len(model.labels) < 2 or any(len(label.coefficients) != size for label in model.labels):
        raise UsageError(f"{path} is damaged: its numbers do not fit its inputs and labels; train it again")
    return model


class Learned(Evaluator):
    """Gives the label that a model from `spanjudge train` predicts. It needs no key."""

    NAME = "learned"

    def __init__(self, model: LearnedModel | Path | str, name: str | None = None) -> None:
        model = model if isinstance(model, LearnedModel) else read_learned(Path(model))
        self.choices = {label.name: label.score for label in model.labels}
        self._labels, self._names = model.labels, [each.name for each in model.inputs]
        self._of_buckets = [label.coefficients[-BUCKETS:] for label in model.labels]
        super().__init__(
            self._predict,
            name=name or self.NAME,
            direction=model.direction,
            inputs={each.name: Need.VALUE if each.required else Need.OPTIONAL for each in model.inputs},
            identity=[self.NAME, hashlib.sha256(msgspec.json.encode(model)).hexdigest()],
        )
        self.input_mapping = {each.name: each.source for each in model.inputs if each.source != each.name}
        self._binding = Binding(self.inputs, self.input_mapping, takes_any=False)

    def _predict(self, /, **inputs: Any) -> EvaluationResult:
        measures, buckets = features(inputs, self._names)
        row, scale = [1.0, *measures], math.sqrt(len(buckets) or 1)
        sums = [
            sum(map(operator.mul, row, label.coefficients)) + sum(map(of_bucket.__getitem__, buckets)) / scale
            for label, of_bucket in zip(self._labels, self._of_buckets, strict=True)
        ]
        highest = max(sums)
        label = self._labels[sums.index(highest)]
        confidence = 1 / sum(math.exp(each - highest) for each in sums)
        return EvaluationResult(label.score, label.name, metadata={"confidence": round(confidence, 3)})
