"""Which of two experiments' outputs a judge prefers. Judges favour a position, so each pair is asked in both orders."""

from collections import Counter
from dataclasses import dataclass, replace
from typing import Any, Literal

from spanjudge.errors import UsageError
from spanjudge.evaluators.classification import ClassificationEvaluator
from spanjudge.evaluators.evaluator import Evaluator
from spanjudge.evaluators.judge.client import Judge
from spanjudge.evaluators.judge.hooks import Meter, current_hooks, judge_hooks
from spanjudge.evaluators.result import EvaluationResult, NotApplicable
from spanjudge.experiments.changes import preference_name
from spanjudge.experiments.database import StoreLike, to_json
from spanjudge.experiments.datasets.examples import Example
from spanjudge.experiments.display import table
from spanjudge.experiments.execution import blocking
from spanjudge.experiments.experiments import async_evaluate_experiment
from spanjudge.experiments.pairing import MIN_PAIRED
from spanjudge.experiments.repetitions import Chance
from spanjudge.experiments.runs import OTHER_TRACE, Run
from spanjudge.experiments.stored import Experiment, get_experiment
from spanjudge.text import as_text

_PROMPT = """Decide which of two answers serves a request better.

<input>
{{input}}
</input>

{{#expected}}
What a good answer holds:
<expected>
{{expected}}
</expected>

{{/expected}}
<first>
{{first}}
</first>

<second>
{{second}}
</second>

Weigh correctness above all, then whether the answer does all that was asked, then clarity.
Length and position are no merit.
- "first" or "second": that answer is better in a way that the person who asked would care about.
- "tie": they are about as good, or as bad."""
_POINTS = {"win": 1.0, "tie": 0.5, "loss": 0.0}


@dataclass(frozen=True)
class Preference:
    """Counts of runs, from the side of `after`. A tie is half a win. `win_rate` is the mean of `n` examples."""

    before: str
    after: str
    name: str  # of the results on the runs of `after`
    verdict: Literal["better", "worse", "no clear difference", "inconclusive"]
    n: int
    win_rate: float | None
    low: float | None
    high: float | None
    wins: int
    ties: int
    losses: int
    inconsistent: int  # ties in which the two orders disagreed
    crashes: int  # pairs that were decided by a crash of the task
    unjudged: int
    reason: str | None  # of the first that was not judged

    def __str__(self) -> str:
        columns = ("verdict", "n", "win_rate", "low", "high", "wins", "ties", "losses")
        notes = {
            f"in {self.inconsistent:,} ties the judge's answer changed with the order": self.inconsistent,
            f"in {self.crashes:,} pairs a task crashed, which counts as its loss": self.crashes,
            f"{self.unjudged:,} runs were not judged; the first: {self.reason}": self.unjudged,
        }
        row = {column: getattr(self, column) for column in columns}
        title = f"the judge's preference for {self.after} over {self.before}"
        return table([row], title=title, notes=[note for note, count in notes.items() if count])


async def async_compare_pairwise(
    before: Experiment | str,
    after: Experiment | str,
    judge: Judge | str,
    *,
    meter: Meter | None = None,
    store: StoreLike = None,
) -> Preference:
    """Ask a judge which output is better, for each example that both ran on with the same input.

    An output wins only if it is preferred in both orders. Each verdict is stored on its run of `after`.
    """
    old, new = (each if isinstance(each, Experiment) else get_experiment(each, store=store) for each in (before, after))
    pairwise = _Pairwise(old, judge, meter)
    if old.id == new.id or not any(_rival(old, run.example, run.repetition) for run in new.runs.values()):
        raise UsageError(f"give two experiments that share examples; {old.id} and {new.id} do not")
    # What was skipped may have a rival by now, if that experiment was resumed.
    runs = {
        id: replace(run, results={n: r for n, r in run.results.items() if n != pairwise.name or r.status == "ok"})
        for id, run in new.runs.items()
    }
    judged = await async_evaluate_experiment(replace(new, runs=runs), [pairwise], print_summary=False)
    return stored_preference(old, judged)


compare_pairwise = blocking(async_compare_pairwise)


class _Pairwise(Evaluator):
    """Gives a label and no score: a mean of those would leave out the crashes, and differ from the win rate."""

    def __init__(self, before: Experiment, judge: Judge | str, meter: Meter | None) -> None:
        self.before, self._meter = before, meter
        self._ask = ClassificationEvaluator("preference", judge, _PROMPT, ("first", "second", "tie"))
        name = preference_name(before)
        super().__init__(
            self._prefer, name=name, kind="llm", direction="neutral", identity=self._ask.version, judge=self._ask.judge
        )

    async def _prefer(self, example: Example, repetition: int, output: Any = None) -> EvaluationResult:
        if not (rival := _rival(self.before, example, repetition)) or rival.crashed:
            raise NotApplicable(f"{self.before.id} has no output for this input")
        old, new = ("" if each is None else as_text(each) for each in (rival.output, output))
        if old == new:
            return EvaluationResult(label="tie", explanation="the outputs are the same")
        shared = {"input": example.input, "expected": example.expected}
        with judge_hooks(cache=current_hooks().cache, meter=self._meter):
            answers = [await self._ask.async_evaluate(shared, first=a, second=b) for a, b in ((old, new), (new, old))]
        labels = tuple(answer.label for answer in answers)
        label = "win" if labels == ("second", "first") else "loss" if labels == ("first", "second") else "tie"
        explanation = f"as second: {answers[0].explanation}\nas first: {answers[1].explanation}"
        metadata = {"inconsistent": label == "tie" and labels != ("tie", "tie"), OTHER_TRACE: rival.trace_id}
        return EvaluationResult(None, label, explanation, metadata)


def _rival(before: Experiment, example: Example, repetition: int) -> Run | None:
    run = before.runs.get(f"{example.id}#{(repetition - 1) % before.repetitions + 1}")
    is_same = run and to_json(run.example.input, sort_keys=True) == to_json(example.input, sort_keys=True)
    return run if run and is_same and (run.error is None or run.crashed) else None


def stored_preference(before: Experiment, after: Experiment) -> Preference:
    """From the verdicts that a judge has given. This asks for none."""
    name = preference_name(before)
    counts: Counter[str] = Counter()
    points: dict[str, list[float]] = {}
    reasons, errors = [], 0
    for run in after.runs.values():
        rival, result = _rival(before, run.example, run.repetition), run.results.get(name)
        if rival and (run.crashed or (rival.crashed and run.error is None)):
            label = "tie" if run.crashed and rival.crashed else "loss" if run.crashed else "win"
            counts["crashes"] += 1
        elif result and result.status == "ok":
            label = str(result.label)
            counts["inconsistent"] += result.metadata.get("inconsistent", False)
        else:
            reasons.append(result.explanation if result else run.error)
            errors += bool(result and result.status == "error")
            continue
        counts[label] += 1
        points.setdefault(run.example.id, []).append(_POINTS[label])
    rate = Chance.of([sum(own) / len(own) for own in points.values()])
    low, high = (None, None) if rate is None else (rate.low, rate.high)
    verdict: Any = "inconclusive"
    # Equal outputs and crashes need no judge, so with one that fails they would be all that is counted.
    decided = sum(map(len, points.values()))
    if low is not None and high is not None and decided >= MIN_PAIRED * (decided + errors):
        verdict = "better" if low > 0.5 else "worse" if high < 0.5 else "no clear difference"
    return Preference(
        before.id,
        after.id,
        name,
        verdict,
        len(points),
        None if rate is None else rate.mean,
        low,
        high,
        wins=counts["win"],
        ties=counts["tie"],
        losses=counts["loss"],
        inconsistent=counts["inconsistent"],
        crashes=counts["crashes"],
        unjudged=len(reasons),
        reason=next(iter(reasons), None),
    )
