"""How an evaluator's results compare with people's labels."""

import math
import operator
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from spanjudge.analysis.statistics import (
    CannotCorrect,
    Confusion,
    Estimate,
    Sums,
    corrected_rate,
    weighted_mean,
)
from spanjudge.analysis.tallies import Review, Tally, Verdict
from spanjudge.analysis.votes import labels_by_score
from spanjudge.evaluators.pass_mark import PassMark
from spanjudge.execution.definition import EvaluatorInfo

Reviewed = Sequence[Review]


@dataclass(frozen=True)
class Cell:
    people: str
    judge: str
    count: int


@dataclass(frozen=True)
class Agreement:
    n: int  # scored targets that a person has labelled, and did not pick
    accuracy: Estimate | None
    kappa: float | None
    confusion: list[Cell]
    corrected: Estimate | None  # the mean of a 0/1 score, had people given every score
    corrected_labels: dict[str, Estimate]  # the same for each label's share
    declined: str | None  # why there is no corrected rate
    disputed: int  # targets on which reviewers differ
    is_weighted: bool = False  # whether their weights differ, so that the figures are not those of `confusion`


def agreement_of(tally: Tally, info: EvaluatorInfo) -> Agreement | None:
    """None if people have labelled none of the scored targets."""
    if not tally.reviewed:
        return None
    scores = {**info.choices, **{label: tally.label_scores.get(label) for label in tally.labels}}
    labels = label_confusion(tally.reviewed, scores, info.pass_mark)
    reasons = []

    def correct(sums: Sums, confusion: Confusion[str], label: str) -> Estimate | None:
        try:
            judged = weighted_mean(sums)
            return judged and corrected_rate(judged, confusion, label)
        except CannotCorrect as error:
            reasons.append(str(error))
            return None

    mean, shares = None, {}
    strange = sorted({people for people, _ in labels.counts} - {*(scores or ("0", "1"))})
    if not tally.labels and not tally.scores.zero_one:
        reasons.append("only a label's share or a score that is 0 or 1 can be corrected")
    elif strange and not any(people == judge for people, judge in labels.counts):
        reasons.append(f"people gave labels that the evaluator does not, such as {strange[0]!r}")
    else:
        shares = {label: rate for label, sums in tally.labels.items() if (rate := correct(sums, labels, label))}
        if tally.scores.zero_one:
            mean = correct(tally.scores, _score_confusion(labels, scores), "1")
    cells = [Cell(*pair, count) for pair, count in sorted(labels.counts.items())]
    declined = reasons[0] if reasons and not mean else None
    is_weighted = not math.isclose(labels.share(operator.eq).effective_clusters, labels.n)
    return Agreement(
        labels.n, labels.accuracy, labels.kappa, cells, mean, shares, declined, tally.disputed, is_weighted
    )


def label_confusion(reviewed: Reviewed, scores: Mapping[str, float | None], mark: PassMark) -> Confusion[str]:
    """People's verdicts against the evaluator's, in the evaluator's words. `scores` has its labels' scores."""
    words = wording(reviewed, scores, mark)
    return Confusion.summed((words(people, own), n, w, ww) for people, own, n, w, ww in reviewed)


def wording(
    reviewed: Reviewed, scores: Mapping[str, float | None], mark: PassMark
) -> Callable[[Verdict, Verdict], tuple[str, str]]:
    """What to call a person's verdict and the evaluator's, so that they are equal where they agree.

    A person's label counts whatever its letter case. Where it is none of the evaluator's, their score picks one. Scores
    that name no label agree if they are on the same side of the pass mark.
    """
    spelled = {label.casefold(): label for label in scores}
    by_score, sides = labels_by_score(scores), _sides(reviewed, scores, mark)

    def word(label: str | None, score: float | None, is_high: bool | None) -> str:
        if label is not None and (known := spelled.get(label.strip().casefold())):
            return known
        if score is not None and score in by_score:
            return by_score[score]
        if is_high in sides and (label is None or score is not None or not scores):
            return sides[is_high]
        return f"{score:g}" if score is not None and (label is None or not scores) else label or ""

    return lambda people, own: (word(*people, _said_high(people, mark)), word(*own, mark.is_high(own[1], None)))


def _sides(reviewed: Reviewed, scores: Mapping[str, float | None], mark: PassMark) -> dict[bool | None, str]:
    """What to call a score that reaches the pass mark, and one that does not: the evaluator's one label for it."""
    verdicts = {each.evaluator for each in reviewed} | set(scores.items())
    if not scores:
        if {score for _, score in verdicts} <= {0, 1}:
            return {True: "1", False: "0"}
        high, low = {"maximize": ("pass", "fail"), "minimize": ("fail", "pass")}.get(mark.direction, ("high", "low"))
        return {True: high, False: low}
    labels = {
        side: {label for label, score in verdicts if label is not None and mark.is_high(score, None) is side}
        for side in (True, False)
    }
    return {side: min(own) for side, own in labels.items() if len(own) == 1 and not own & labels[not side]}


def _said_high(verdict: Verdict, mark: PassMark) -> bool | None:
    """A person's 1 or 0 is a yes or a no, whatever the threshold, unless the evaluator's choices set another scale."""
    label, score = verdict
    if score is None:
        return {"true": True, "false": False}.get((label or "").strip().lower())
    return bool(score) if score in (0, 1) and (mark.low, mark.high) == (0, 1) else mark.is_high(score, None)


def _score_confusion(labels: Confusion[str], scores: Mapping[str, float | None]) -> Confusion[str]:
    as_score = {label: f"{score:g}" for label, score in scores.items() if score is not None}
    return Confusion.summed(
        ((as_score.get(people, people), as_score.get(judge, judge)), n, *labels.weights[people, judge])
        for (people, judge), n in labels.counts.items()
    )
