"""Fits a model to labelled examples, and measures it on examples that it did not see."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from spanjudge.errors import UsageError
from spanjudge.evaluators.evaluator import Direction
from spanjudge.evaluators.learning import logistic
from spanjudge.evaluators.learning.features import FOLDS, features
from spanjudge.evaluators.learning.learned import FORMAT, LearnedModel, ModelInput, ModelLabel
from spanjudge.evaluators.learning.logistic import Array
from spanjudge.evaluators.words import prose

MAX_LABELS = 20
MIN_PER_LABEL = 5
MIN_GROUPS = 20


@dataclass(frozen=True)
class Examples:
    inputs: Sequence[Mapping[str, Any]]
    labels: Sequence[str]
    weights: Sequence[float]  # how many targets each stands for
    sources: Mapping[str, str]  # each input, the judged one first, and where a record has it
    scores: Mapping[str, float | None]  # of each label
    direction: Direction


def fit_model(examples: Examples) -> tuple[LearnedModel, list[str]]:
    """The model, and for each example the label that a model gives which saw none like it."""
    labels, names = _checked_labels(examples.labels), list(examples.sources)
    rows = logistic.matrix([features(inputs, names) for inputs in examples.inputs])
    given, weights, folds = np.array(examples.labels), np.array(examples.weights), _folds(examples.inputs, names)
    # Of two labels, the first is the other's opposite, and needs no model of its own.
    coefficients, odds = np.zeros((len(labels), rows.shape[1])), np.zeros((len(labels), len(given)))
    for n in range(len(labels) == 2, len(labels)):
        is_it = given == labels[n]
        coefficients[n] = logistic.fit(rows, is_it)
        odds[n] = logistic.held_out_odds(rows, logistic.fits_without(rows, is_it, folds), folds)
    if len(labels) == 2:
        # The likelier label would understate a rare one. At this cut each is given as often as it is true.
        cut = _quantile(odds[1], weights, np.average(given == labels[0], weights=weights))
        coefficients[1, 0] -= cut
        odds[1] -= cut
    model = LearnedModel(
        FORMAT,
        examples.direction,
        [
            ModelInput(name, source, required=all(name in inputs for inputs in examples.inputs))
            for name, source in examples.sources.items()
        ],
        [
            ModelLabel(label, examples.scores.get(label), own.round(5).tolist())
            for label, own in zip(labels, coefficients, strict=True)
        ],
    )
    return model, [labels[n] for n in odds.argmax(0)]


def _checked_labels(labels: Sequence[str]) -> list[str]:
    counts = Counter(labels)
    if len(counts) > MAX_LABELS:
        raise UsageError(f"the examples have {len(counts):,} different labels, and a model may have {MAX_LABELS}")
    if len(counts) < 2:
        raise UsageError(f"every example has the label {labels[0]!r:.80}, so there is nothing to tell apart")
    label, fewest = counts.most_common()[-1]
    if fewest < MIN_PER_LABEL:
        raise UsageError(f"each label needs at least {MIN_PER_LABEL} examples, and {label!r:.80} has {fewest}")
    return sorted(counts)


def _folds(inputs: Sequence[Mapping[str, Any]], names: Sequence[str]) -> Array:
    """Examples that share a question or a reference share a fold, or the model would be tested on what it has seen."""
    groupings = [np.arange(len(inputs))]
    for name in names:
        numbers: dict[str, int] = {}
        groups = np.array([numbers.setdefault(prose(each.get(name)), len(numbers)) for each in inputs])
        if len(numbers) >= MIN_GROUPS and np.bincount(groups).max() <= len(inputs) / FOLDS:
            groupings.append(groups)
    groups = min(groupings, key=np.max)
    return np.asarray(np.random.default_rng(0).permutation(groups.max() + 1)[groups] % FOLDS)


def _quantile(values: Array, weights: Array, share: float) -> float:
    """A cut with this share of the weight below it, halfway between two values."""
    order = values.argsort()
    last = int(np.abs(weights[order].cumsum()[:-1] / weights.sum() - share).argmin())
    return float(values[order[last : last + 2]].mean())
