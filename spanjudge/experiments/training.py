"""`spanjudge train`: examples from a file or from stored results, and how good the model that they give is."""

from collections import Counter, defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean
from typing import Any

from spanjudge.analysis.outside import BAD_LABELS, GOOD_LABELS
from spanjudge.analysis.statistics import Estimate, Sums, paired_difference, weighted_mean
from spanjudge.errors import UsageError, suggestion
from spanjudge.evaluators.binding import Binding, Need
from spanjudge.evaluators.evaluator import Direction
from spanjudge.evaluators.learning.features import MAX_INPUTS, USUAL_INPUTS, input_order, inputs_of
from spanjudge.evaluators.learning.learned import LearnedModel
from spanjudge.evaluators.learning.training import Examples, fit_model
from spanjudge.evaluators.metric import BUILT_IN_METRICS, built_in_metric
from spanjudge.evaluators.pass_mark import PassMark
from spanjudge.experiments.benchmark.measure import plain_label, read_labelled
from spanjudge.experiments.benchmark.stored import SAYS_SOMETHING, label_of, peoples_verdicts, target_of, with_targets
from spanjudge.experiments.datasets.files import column_key
from spanjudge.storage.annotations import Scope
from spanjudge.storage.browse.annotations import stored_names
from spanjudge.storage.history import read_history
from spanjudge.storage.reader import Reader, Row

MAX_EXAMPLES = 20_000  # more add little to so small a model

_CONTENT = (*USUAL_INPUTS, "documents", "conversation", "trajectory", "tool_calls", "available_tools", "tools")
_ABOUT_THE_ROW = ("id", "source", "by", "label", "score", "explanation", "metadata", "notes")  # a column's last word
_IS_GOOD = dict.fromkeys((*GOOD_LABELS, "1"), True) | dict.fromkeys((*BAD_LABELS, "0"), False)


@dataclass(frozen=True)
class Trained:
    """The figures are cross-validated, and weighted as the examples were sampled."""

    model: LearnedModel
    examples: int
    accuracy: Estimate
    majority_label: str
    majority_accuracy: float  # of always giving that label
    is_better: bool  # than that, beyond chance
    recall: dict[str, float]  # of each label


def train(examples: Examples) -> Trained:
    model, predicted = fit_model(examples)
    totals: dict[str, float] = defaultdict(float)
    found: dict[str, float] = defaultdict(float)
    right = [float(label == said) for label, said in zip(examples.labels, predicted, strict=True)]
    for label, weight, is_right in zip(examples.labels, examples.weights, right, strict=True):
        totals[label] += weight
        found[label] += weight * is_right
    majority = max(totals, key=totals.__getitem__)
    accuracy = weighted_mean(Sums.of(right, examples.weights))
    gain = paired_difference([float(label == majority) for label in examples.labels], right, examples.weights)
    assert accuracy is not None
    return Trained(
        model,
        len(right),
        accuracy,
        majority,
        totals[majority] / sum(totals.values()),
        bool(gain and gain.low is not None and gain.low > 0),
        {label: found[label] / totals[label] for label in sorted(totals)},
    )


def file_examples(path: Path, *, mapping: Mapping[str, str], positive: str | None) -> Examples:
    """From a file in the form that `benchmark` takes. The model reads each input from the field of its name."""
    labelled = read_labelled(path, limit=MAX_EXAMPLES)
    records = [{column_key(name): value for name, value in each.record.items()} | each.record for each in labelled]
    columns = {column_key(name) for each in labelled for name in each.record}
    names = {*mapping, *columns.intersection(_CONTENT).difference(mapping.values())}
    if "output" not in names:
        names |= columns.difference(mapping.values())
    names = {name for name in names if name in mapping or name.rpartition("_")[2] not in _ABOUT_THE_ROW}
    if not names:
        raise UsageError(f"{path} has no column to learn from; name one with --map output=COLUMN")
    bind = Binding(dict.fromkeys(_checked(names, mapping), Need.OPTIONAL), mapping, takes_any=False)
    inputs, labels = [*map(bind, records)], [each.label for each in labelled]
    _require_mapped(mapping, inputs)
    sources = {name: name for name in bind.sources}
    return Examples(inputs, labels, [1.0] * len(labels), sources, *_scale(set(labels), positive))


def stored_examples(reader: Reader, name: str, *, mapping: Mapping[str, str], positive: str | None) -> Examples:
    """From the results that count under this name: people's, where there are any, and else the current version's."""
    adoption = read_history(reader.folder.path).newest().get(name)
    scope, results = _verdicts(reader, name, adoption.scope if adoption else None)
    results = _as_people_settled(reader, name, scope, results, adoption.choices if adoption else {})
    own = ((adoption and adoption.evaluator_spec) or {}).get("input_mapping", {}) | dict(mapping)
    usual = ("document", "query") if scope == "document" else ("conversation",) if scope == "session" else None
    bind = inputs_of(adoption.fields if adoption else usual, own)
    found = [(row, bind(target.record)) for row, _, target in with_targets(reader, name, scope, results, bind.fields)]
    if not (found := [(row, inputs) for row, inputs in found if inputs]):
        raise UsageError(f"no target of {name!r} is still stored with any of {', '.join(bind.sources)}")
    rows, inputs = [row for row, _ in found], [each for _, each in found]
    _require_mapped(mapping, inputs)
    mark = PassMark(**adoption.pass_mark) if adoption else PassMark()
    labels = [plain_label(row["label"]) or plain_label(row["score"] >= mark.at) for row in rows]
    scores, direction = _scale(set(labels), positive)
    given = defaultdict(list)
    for row, label in zip(rows, labels, strict=True):
        if row["score"] is not None:
            given[label].append(row["score"])
    if positive is None and len(given) == len(scores):
        scores, direction = {label: fmean(each) for label, each in given.items()}, mark.direction
    sources = {key: str(path) for key, path in bind.sources.items() if any(key in each for each in inputs)}
    return Examples(inputs, labels, [row["weight"] or 1.0 for row in rows], sources, scores, direction)


def _as_people_settled(
    reader: Reader, name: str, scope: Scope, results: list[Row], choices: Mapping[str, float | None]
) -> list[Row]:
    """`results` has the newest person's verdict. Where reviewers differ, a model learns the one that stands."""
    worths = {plain_label(label): score for label, score in choices.items()}
    settled = {}
    for row in peoples_verdicts(reader, name, scope, choices):
        label, score = row["label"], row["score"]
        if score is None:
            score = worths.get(plain_label(label))
        elif plain_label(label) not in worths and label_of(score, choices) in worths:
            label = label_of(score, choices)
        settled[target_of(row, scope)] = {"label": label, "score": score}
    return [row | settled[key] if (key := target_of(row, scope)) in settled else row for row in results]


def _checked(names: Collection[str], mapping: Mapping[str, str]) -> list[str]:
    kept = input_order(names)
    if left_out := [name for name in mapping if name not in kept]:
        raise UsageError(f"a model reads at most {MAX_INPUTS} inputs, which leaves no room for {left_out[0]}")
    return kept


def _require_mapped(mapping: Mapping[str, str], inputs: Sequence[Mapping[str, Any]]) -> None:
    for name, path in mapping.items():
        if not any(name in each for each in inputs):
            raise UsageError(f"{name} is mapped to {path!r}, where no example has anything")


def _scale(labels: Collection[str], positive: str | None) -> tuple[dict[str, float | None], Direction]:
    """The labels' scores, where their words tell: those of a built-in judge, or such as `pass` and `fail`."""
    if positive is not None:
        if (positive := plain_label(positive)) not in labels:
            raise UsageError(f"--positive must be one of the labels: {', '.join(sorted(labels)):.200}")
        return {label: float(label == positive) for label in labels}, "maximize"
    for metric in (built_in_metric(path.stem) for path in sorted(BUILT_IN_METRICS.glob("*.yaml"))):
        if set(labels) == set(metric.choices):
            return dict(metric.choices), metric.optimization_direction
    sides = {label: _IS_GOOD.get(label, PassMark().is_high(None, label)) for label in labels}
    if None in sides.values():
        return dict.fromkeys(labels), "neutral"
    return {label: float(bool(is_high)) for label, is_high in sides.items()}, "maximize"


def _verdicts(reader: Reader, name: str, scope: Scope | None) -> tuple[Scope, list[Row]]:
    """The newest, at this scope or else at the one that has most."""
    rows = reader.rows(
        f"""SELECT scope, trace_id, span_id, position, session_id, label, score, weight FROM results
            WHERE name = $name AND current AND status = 'ok' AND {SAYS_SOMETHING}
            AND scope = coalesce($scope, scope)
            ORDER BY annotator <> 'human', created_at DESC, trace_id, span_id, position, session_id
            LIMIT {MAX_EXAMPLES}""",
        {"name": name, "scope": scope},
    )
    if not rows:
        known = stored_names(reader)
        hint = "" if name in known else suggestion(name, known)
        raise UsageError(f"there are no current scores or labels named {name!r}{hint}")
    ((commonest, _),) = Counter(row["scope"] for row in rows).most_common(1)
    return commonest, [row for row in rows if row["scope"] == commonest]
