"""How often an evaluator gives the label that labelled examples expect."""

import operator
import random
import re
import unicodedata
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from spanjudge.analysis.statistics import Confusion, Estimate
from spanjudge.errors import UsageError
from spanjudge.evaluators.binding import compile_source
from spanjudge.evaluators.classification import ClassificationEvaluator
from spanjudge.evaluators.result import EvaluationResult, Failed, Outcome, Scored, Skipped
from spanjudge.evaluators.runner import run_sync
from spanjudge.execution import pools
from spanjudge.execution.definition import EvaluatorDefinition, EvaluatorInfo
from spanjudge.experiments.datasets.files import column_key, read_rows
from spanjudge.experiments.suites.gates import Verdict
from spanjudge.text import as_text

SHIPPED_SETS = Path(__file__).parent / "sets"
NO_CATEGORY = "(none)"

_WITHHELD = ("expected_label", "category")  # a category's name often gives the label away
_TRUTH = {"true": 1.0, "false": 0.0}


@dataclass(frozen=True)
class Labelled:
    place: str  # in its file, or its target's ids
    record: dict[str, Any]
    label: str
    category: str
    note: str | None = None  # the person's reason
    unit: str | None = None  # the session or trace that it shares with others
    trace_ids: list[str] | None = None  # these two: of a stored target, for the cache of replies
    seq: int | None = None
    weight: float = 1.0  # how much traffic it stands for, beside the others


@dataclass(frozen=True)
class LabelRule:
    """Turns results into the file's labels. With no `positive`, the evaluator's own labels are taken to be those."""

    positive: str | None = None  # the label for true, or for a score that reaches the threshold
    threshold: float | None = None

    def labels(self, results: Sequence[EvaluationResult], expected: Collection[str]) -> list[str | None]:
        """A label for each result, or None where it has nothing to make one of."""
        listed = ", ".join(sorted(expected))
        if self.positive is None:
            labels = [None if result.label is None else plain_label(result.label) for result in results]
            given = set(filter(None, labels))
            if results and given.isdisjoint(expected) and (not given or len(expected) > 1):
                raise UsageError(
                    f"the evaluator gives {', '.join(sorted(given)) or 'no label'}, and the file has {listed}. "
                    "Say with --positive which of those stands for true or a high score"
                )
            return labels
        positive = plain_label(self.positive)
        others = [label for label in expected if label != positive] or [f"not {positive}"]
        if len(others) > 1:
            raise UsageError(f"--positive must be one of two labels, and the file has {listed}")
        scores = [_TRUTH.get(plain_label(result.label)) if result.score is None else result.score for result in results]
        if self.threshold is None and set(scores) - {0, 1, None}:
            raise UsageError(
                f"the scores are not all 0 or 1: say with --threshold from which score on it is {positive}"
            )
        least = 1 if self.threshold is None else self.threshold
        return [None if score is None else positive if score >= least else others[0] for score in scores]


@dataclass(frozen=True)
class Miss:
    place: str
    expected: str
    predicted: str
    explanation: str | None


@dataclass(frozen=True)
class Benchmark:
    """Only examples that got a label are in the matrices. The others are counted by their reason."""

    confusion: Confusion[str]
    categories: dict[str, Confusion[str]]
    misses: list[Miss]
    skipped: Counter[str]
    failed: Counter[str]
    weight: float  # of all examples, with a label or without

    @property
    def accuracy(self) -> Estimate | None:
        return self.confusion.accuracy

    @property
    def examples(self) -> int:
        return self.confusion.n + self.skipped.total() + self.failed.total()

    def verdict(self, min_accuracy: float) -> Verdict:
        """Passed or failed only if that would hold whatever labels the examples without one had got."""
        if not self.confusion.n:
            return "inconclusive"
        agreed = self.confusion.share(operator.eq)
        if agreed.y / self.weight >= min_accuracy:
            return "passed"
        return "failed" if (self.weight - agreed.w + agreed.y) / self.weight < min_accuracy else "inconclusive"


def shipped_sets() -> dict[str, Path]:
    """The examples that come with spanjudge, by the built-in that they are for."""
    return {path.stem: path for path in sorted(SHIPPED_SETS.glob("*.jsonl"))}


def read_labelled(path: Path, *, limit: int | None = None) -> list[Labelled]:
    """The file's examples. `limit` takes a fixed random sample, since files are often sorted by label."""
    examples = [_labelled(place, row) for place, row in read_rows(path, {*_WITHHELD, "input", "output"})]
    if not examples:
        raise UsageError(f"{path} has no examples")
    if limit is None or limit >= len(examples):
        return examples
    return [examples[index] for index in sorted(random.Random(0).sample(range(len(examples)), limit))]


def run_benchmark(definition: EvaluatorDefinition, examples: Sequence[Labelled], rule: LabelRule) -> Benchmark:
    """Evaluate as a monitor would."""
    info = pools.inspect_evaluator(definition)
    examples = checked_examples(definition, info, examples, rule)
    with closing(pools.open_pool(definition, info.version)) as pool:
        return benchmark_of(examples, run_sync(pools.outcomes(pool, [each.record for each in examples])), rule)


def checked_examples(
    definition: EvaluatorDefinition, info: EvaluatorInfo, examples: Sequence[Labelled], rule: LabelRule
) -> list[Labelled]:
    """As the evaluator reads them. A mismatch that can be seen beforehand is refused before any judge is called."""
    examples = [replace(each, record=_respelled(each.record, info.fields or ())) for each in examples]
    _check_mapping(definition.spec.input_mapping, {name for each in examples for name in each.record})
    if not definition.spec.isolated and isinstance(evaluator := definition.build(), ClassificationEvaluator):
        _check_choices(evaluator.choices, examples, rule)
    return examples


def benchmark_of(examples: Sequence[Labelled], outcomes: Sequence[Outcome], rule: LabelRule) -> Benchmark:
    if isinstance(first := outcomes[0], Skipped) and all(isinstance(outcome, Skipped) for outcome in outcomes):
        raise UsageError(
            f"every example was skipped ({first.reason}). The evaluator can read {', '.join(examples[0].record)}; "
            "say which is which with --map INPUT=COLUMN"
        )
    return _tally(examples, outcomes, rule)


def _labelled(place: str, row: object) -> Labelled:
    if not isinstance(row, Mapping):
        raise UsageError(f"{place}: an example is an object with an 'expected_label', not {row!r:.60}")
    by_key = {column_key(name): value for name, value in row.items()}
    if not (label := plain_label(by_key.get("expected_label"))):
        cause = ": the cell is empty" if "expected_label" in by_key else f"; its columns are {', '.join(row)}"
        raise UsageError(f"{place} has no expected_label{cause}")
    record = {name: value for name, value in row.items() if column_key(name) not in _WITHHELD}
    return Labelled(place, record, label, plain_label(by_key.get("category")) or NO_CATEGORY)


def plain_label(value: object) -> str:
    """One spelling for `True`, `TRUE ` and JSON's `true`, and for 1 and 1.0."""
    text = "" if value is None else unicodedata.normalize("NFKC", as_text(value)).strip().lower()
    return re.sub(r"^(-?\d+)\.0$", r"\1", text)


def _respelled(record: dict[str, Any], fields: Collection[str]) -> dict[str, Any]:
    """The record, with each column also under the spelling that the evaluator asks for."""
    by_key = {column_key(name): value for name, value in record.items()}
    return {field: by_key[key] for field in fields if (key := column_key(field)) in by_key} | record


def _check_mapping(mapping: Mapping[str, str], columns: Collection[str]) -> None:
    """An optional input that is mapped to no column would be left out without a word."""
    for name, path in mapping.items():
        if path not in columns and compile_source(path)[1] not in (None, *columns):
            raise UsageError(
                f"{name} is mapped to {path!r}, but the evaluator can read only {', '.join(sorted(columns))}; "
                f"choose one with --map {name}=COLUMN"
            )


def _check_choices(choices: Mapping[str, float | None], examples: Sequence[Labelled], rule: LabelRule) -> None:
    results = [EvaluationResult(score, label) for label, score in choices.items()]
    possible = rule.labels(results, {example.label for example in examples})
    for example in examples:
        if example.label not in possible:
            listed = ", ".join(sorted(set(filter(None, possible))))
            raise UsageError(f"{example.place}: the evaluator can never say {example.label!r}, only {listed}")


def _tally(examples: Sequence[Labelled], outcomes: Sequence[Outcome], rule: LabelRule) -> Benchmark:
    expected = {example.label for example in examples}
    scored = [(each, end.result) for each, end in zip(examples, outcomes, strict=True) if isinstance(end, Scored)]
    skipped = Counter(outcome.reason for outcome in outcomes if isinstance(outcome, Skipped))
    failed = Counter(outcome.error for outcome in outcomes if isinstance(outcome, Failed))
    labelled: list[tuple[Labelled, str]] = []
    misses = []
    for (example, result), label in zip(scored, rule.labels([result for _, result in scored], expected), strict=True):
        if label is None:
            failed[f"the evaluator gave no {'label' if rule.positive is None else 'score'}"] += 1
            continue
        labelled.append((example, label))
        if label != example.label:
            misses.append(Miss(example.place, example.label, label, result.explanation))
    by_category: dict[str, list[tuple[Labelled, str]]] = {example.category: [] for example in examples}
    for each in labelled:
        by_category[each[0].category].append(each)
    categories = {name: _confusion(by_category[name]) for name in sorted(by_category)}
    return Benchmark(_confusion(labelled), categories, misses, skipped, failed, sum(each.weight for each in examples))


def _confusion(labelled: Sequence[tuple[Labelled, str]]) -> Confusion[str]:
    return Confusion.summed(((each.label, said), 1, each.weight, each.weight**2) for each, said in labelled)
