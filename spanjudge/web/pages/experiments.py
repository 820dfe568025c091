"""Experiments, and two of them side by side."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import zip_longest
from typing import Any, Literal

from fastapi import APIRouter
from fastapi.responses import HTMLResponse

from spanjudge.errors import NotFound
from spanjudge.experiments.changes import ExampleChange, preference_name, runs_by_example
from spanjudge.experiments.comparison import compare_experiments
from spanjudge.experiments.datasets.examples import Example
from spanjudge.experiments.preference import stored_preference
from spanjudge.experiments.repetitions import Chance, all_pass, any_passes, flaky, verdicts_of
from spanjudge.experiments.runs import Run
from spanjudge.experiments.stored import Experiment, get_experiment
from spanjudge.web.listing import Offset
from spanjudge.web.pages import formats
from spanjudge.web.pages.changes import Piece, marked
from spanjudge.web.pages.rendering import render
from spanjudge.web.routing import Querying, Route
from spanjudge.workspace import Workspace
from spanjudge.workspace.experiments import ListedExperiment

PAGE_SIZE = 25
EXPERIMENTS_SHOWN = 200
CHARS_IN_A_LIST = 2_000  # of each text. An example's own page has all of it.

Shown = Literal["worse", "better", "changed", "all"]
Outcome = Literal["all", "failed", "crashed"]

router = APIRouter(route_class=Route)


@dataclass(frozen=True)
class Reliability:
    name: str
    every: Chance  # pass^k
    some: Chance  # pass@k
    flaky: int


@dataclass(frozen=True)
class Pair:
    """One repetition of an example in two experiments."""

    before: Run | None
    after: Run | None
    pieces: list[Piece] | None  # of the outputs, if both have one


@dataclass(frozen=True)
class Row:
    example: Example
    earlier: Example | None  # as the first experiment had it, if that differs
    change: ExampleChange | None
    pairs: list[Pair]


@router.get("/experiments")
def experiments(workspace: Querying, dataset: str | None = None) -> HTMLResponse:
    found = workspace.experiments.recent(dataset, limit=EXPERIMENTS_SHOWN)
    return render("experiments.html", experiments=found, dataset=dataset, chosen=_newest_pair(found))


@router.get("/experiments/{id}")
def experiment(
    workspace: Querying, id: str, show: Outcome = "all", example: str | None = None, offset: Offset = 0
) -> HTMLResponse:
    values = workspace.with_experiments([id], partial(_experiment, id, show, example, offset))
    return render("experiment.html", **values)


def _experiment(id: str, show: Outcome, example: str | None, offset: int, workspace: Workspace) -> dict[str, Any]:
    found = get_experiment(id, store=workspace.store)
    runs = runs_by_example(found)
    by_outcome = {
        "all": list(runs),
        "failed": [id for id, own in runs.items() if any(map(_has_failed, own))],
        "crashed": [id for id, own in runs.items() if any(run.error for run in own)],
    }
    ids = _one_or_all(example, by_outcome[show])
    return {
        "experiment": _without_runs(found),
        "summary": found.summary(),
        "runs": len(found.runs),
        "crashes": sum(bool(run.error) for run in found.runs.values()),
        "counts": {outcome: len(own) for outcome, own in by_outcome.items()},
        "show": show,
        "reliability": _reliability(found),
        "examples": [runs[each] for each in ids[offset : offset + PAGE_SIZE]],
        "total": len(ids),
        "most": CHARS_IN_A_LIST if example is None else None,
        "offset": offset,
        "page_size": PAGE_SIZE,
    }


@router.get("/compare")
def compare(
    workspace: Querying,
    before: str,
    after: str,
    show: Shown | None = None,
    example: str | None = None,
    offset: Offset = 0,
) -> HTMLResponse:
    """By default it opens on what got worse, or else on the first kind of change that there is."""
    values = workspace.with_experiments([before, after], partial(_comparison, before, after, show, example, offset))
    return render("compare.html", **values)


def _comparison(
    before: str, after: str, show: Shown | None, example: str | None, offset: int, workspace: Workspace
) -> dict[str, Any]:
    old, new = get_experiment(before, store=workspace.store), get_experiment(after, store=workspace.store)
    comparison, old_runs, new_runs = compare_experiments(old, new), runs_by_example(old), runs_by_example(new)
    changes = {change.example_id: change for change in comparison.changes}
    kind = show or (comparison.changes[0].kind if changes else "all")
    everything = list({**changes, **new_runs, **old_runs})
    if kind == "all" or example is not None:
        ids = _one_or_all(example, everything)
    else:
        ids = [id for id, change in changes.items() if change.kind == kind]
    most = CHARS_IN_A_LIST if example is None else None
    judged = [(a, b) for a, b in ((old, new), (new, old)) if preference_name(a) in b.directions]
    page = ids[offset : offset + PAGE_SIZE]
    return {
        "before": _without_runs(old),
        "after": _without_runs(new),
        "differences": list(comparison.differences.values()),
        "preferences": [stored_preference(*pair) for pair in judged],
        "reliability": {"Before": _reliability(old), "After": _reliability(new)},
        "counts": Counter(change.kind for change in comparison.changes) | Counter(all=len(everything)),
        "shared": len(old_runs.keys() & new_runs.keys()),
        "rows": [_row(old_runs.get(id, []), new_runs.get(id, []), changes.get(id), most) for id in page],
        "total": len(ids),
        "show": kind,
        "most": most,
        "offset": offset,
        "page_size": PAGE_SIZE,
    }


def _without_runs(experiment: Experiment) -> Experiment:
    """What a page says about it, small enough to come back from a worker."""
    return replace(experiment, runs={}, store=None)


def _has_failed(run: Run) -> bool:
    return any(result.passed is False for result in run.results.values())


def _newest_pair(found: Sequence[ListedExperiment]) -> dict[str, str]:
    """The newest experiment that has an earlier one on its dataset, and that one."""
    for place, newer in enumerate(found):
        if older := next((each for each in found[place + 1 :] if each["dataset"] == newer["dataset"]), None):
            return {"before": older["id"], "after": newer["id"]}
    return {side: each["id"] for side, each in zip(("after", "before"), found, strict=False)}


def _one_or_all(example: str | None, ids: list[str]) -> list[str]:
    if example is not None and example not in ids:
        raise NotFound(f"no run is of the example {example!r:.80}")
    return ids if example is None else [example]


def _reliability(experiment: Experiment) -> list[Reliability]:
    found, k = [], experiment.repetitions
    for name in experiment.directions if k > 1 else ():
        verdicts = verdicts_of(experiment.runs.values(), name)
        every, some = all_pass(verdicts, k), any_passes(verdicts, k)
        if every is not None and some is not None:
            found.append(Reliability(name, every, some, len(flaky(verdicts))))
    return found


def _row(before: list[Run], after: list[Run], change: ExampleChange | None, most: int | None) -> Row:
    def pair(old: Run | None, new: Run | None) -> Pair:
        if old is None or new is None or old.error or new.error:
            return Pair(old, new, None)
        return Pair(old, new, [*marked(formats.text(old.output)[:most], formats.text(new.output)[:most])])

    now, then = (after or before)[0].example, (before or after)[0].example
    differs = (now.input, now.expected) != (then.input, then.expected)
    return Row(now, then if differs else None, change, [pair(*each) for each in zip_longest(before, after)])
