"""An experiment, and the rows that the workspace stores of it."""

import json
import secrets
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Annotated, Any, NamedTuple

from spanjudge.errors import UsageError, suggestion
from spanjudge.evaluators.evaluator import Direction, Evaluator
from spanjudge.experiments.database import StoreLike, now, open_store, read_back, to_json
from spanjudge.experiments.datasets.examples import Example
from spanjudge.experiments.datasets.versions import ExampleRow
from spanjudge.experiments.display import frame, table
from spanjudge.experiments.repetitions import Chance, Verdicts, all_pass, any_passes, check_k, flaky, verdicts_of
from spanjudge.experiments.runs import OTHER_TRACE, Run, RunResult
from spanjudge.text import plural, well_formed

if TYPE_CHECKING:
    import pandas as pd

    from spanjudge.store import Store


@dataclass(kw_only=True)
class Experiment:
    """One task, run on one version of a dataset. A dry run has no `store`."""

    id: str = field(default_factory=lambda: secrets.token_hex(6))
    name: str
    dataset: str | None = None
    dataset_version: int | None = None
    repetitions: int = 1
    description: str | None = None
    metadata: dict[str, Any] = field(default_factory=dict)
    directions: dict[str, Direction] = field(default_factory=dict)  # of its evaluators, by name
    created_at: str = field(default_factory=now)
    runs: dict[str, Run] = field(default_factory=dict, repr=False)  # by id, in the dataset's order
    store: "Store | None" = field(default=None, repr=False, compare=False)

    def __str__(self) -> str:
        errors = [run.error for run in self.runs.values() if run.error]
        source = f"{self.dataset} v{self.dataset_version}" if self.store else "nothing stored"
        title = f"{self.name} ({self.id}, {source}): {len(self.runs):,} runs, {len(errors):,} with an error"
        reasons = [f"first task error: {errors[0]}"] if errors else []
        for name in self.directions:
            unscored = (result for result in self._results(name) if result.status != "ok")
            if first := next(unscored, None):
                reasons.append(f"{name}, first {first.status}: {first.explanation}")
        return table(self.summary(), title=title, notes=[*self.reliability(), *reasons])

    def add_evaluators(self, evaluators: Sequence[Evaluator]) -> None:
        self.directions = self.directions | {each.name: each.direction for each in evaluators}

    def summary(self) -> list[dict[str, Any]]:
        """For each evaluator, its mean score with a 95% interval, and how many results were skipped or errors."""
        from spanjudge.analysis.statistics import Sums, weighted_mean

        rows = []
        for name in self.directions:
            statuses = [result.status for result in self._results(name)]
            # Repetitions of one example are not independent, so each example counts once.
            estimate = weighted_mean(Sums.of(list(self.scores(name).values())))
            rows.append(
                {"name": name, "n": statuses.count("ok")}
                | {key: getattr(estimate, key, None) for key in ("mean", "low", "high")}
                | {"skipped": statuses.count("skipped"), "errors": statuses.count("error")}
            )
        return rows

    def judged(self, name: str) -> dict[str, list[RunResult]]:
        """One evaluator's `ok` results, by example id."""
        by_example: dict[str, list[RunResult]] = {}
        for run in self.runs.values():
            if (result := run.results.get(name)) and result.status == "ok":
                by_example.setdefault(run.example.id, []).append(result)
        return by_example

    def scores(self, name: str) -> dict[str, float]:
        """One evaluator's score for each example that has one, averaged over repetitions."""
        scores = ((id, [r.score for r in results if r.score is not None]) for id, results in self.judged(name).items())
        return {id: sum(values) / len(values) for id, values in scores if values}

    def pass_hat_k(self, name: str, k: int) -> Chance:
        """The chance that all of k repetitions pass, over the examples with k verdicts. A crash is a fail."""
        return self._chance(all_pass, name, k)

    def pass_at_k(self, name: str, k: int) -> Chance:
        """The chance that at least one of k repetitions passes."""
        return self._chance(any_passes, name, k)

    def flaky(self, name: str) -> list[str]:
        """The ids of the examples that passed in some repetitions and failed in others."""
        return flaky(self._verdicts(name))

    def reliability(self) -> list[str]:
        """For an experiment that repeats, each evaluator's pass^k, pass@k and flaky examples, as lines of text."""
        k, lines = self.repetitions, []
        for name in self.directions if k > 1 else ():
            verdicts = self._verdicts(name)
            every, some = all_pass(verdicts, k), any_passes(verdicts, k)
            if every is not None and some is not None:
                over = plural(every.n, "example")
                lines.append(f"{name}: pass^{k} {every.described()}, pass@{k} {some.described()}, on {over}")
            if ids := flaky(verdicts):
                lines.append(f"{name} is flaky on {len(ids):,}: {', '.join(ids)}")
        return lines

    def rows(self) -> list[dict[str, Any]]:
        """A flat row for each run, with `eval.<name>.score`, `.label`, `.explanation` and `.status`."""
        columns = [(name, key) for name in self.directions for key in ("score", "label", "explanation", "status")]
        return [
            {"example_id": run.example.id, "repetition": run.repetition}
            | {"input": run.example.input, "expected": run.example.expected, "output": run.output, "error": run.error}
            | {f"eval.{name}.{key}": getattr(run.results.get(name), key, None) for name, key in columns}
            | {"metadata": run.example.metadata, "duration_ms": run.duration_ms, "trace_id": run.trace_id}
            for run in self.runs.values()
        ]

    def to_dataframe(self) -> "pd.DataFrame":
        return frame(self.rows())

    def _verdicts(self, name: str) -> Verdicts:
        if name not in self.directions:
            raise UsageError(f"the experiment has no evaluator {name!r}{suggestion(name, self.directions)}")
        return verdicts_of(self.runs.values(), name)

    def _chance(self, of: Callable[[Verdicts, int], Chance | None], name: str, k: int) -> Chance:
        check_k(k, self.repetitions)
        if (chance := of(self._verdicts(name), k)) is None:
            raise UsageError(f"no example has {plural(k, 'run')} that {name!r} passed or failed")
        return chance

    def _results(self, name: str) -> list[RunResult]:
        return [run.results[name] for run in self.runs.values() if name in run.results]


def get_experiment(experiment_id: Experiment | str, *, store: StoreLike = None) -> Experiment:
    """A stored experiment with its runs, by its id or else as the newest of that name. Outputs come back as JSON."""
    if isinstance(experiment_id, Experiment):
        store, experiment_id = store or experiment_id.store, experiment_id.id
    store = open_store(store)
    stored = store.workspace.experiments.load(experiment_id)
    about, rows = stored.experiment, {(row.example, row.repetition): row for row in stored.runs}
    runs = [
        rows[example.id, repetition].run(example)
        for example in map(ExampleRow.example, stored.examples)
        for repetition in range(1, about.repetitions + 1)
        if (example.id, repetition) in rows
    ]
    return Experiment(
        id=about.id,
        name=about.name,
        dataset=about.dataset,
        dataset_version=about.version,
        repetitions=about.repetitions,
        description=about.description,
        metadata=json.loads(about.metadata),
        directions=json.loads(about.directions),
        created_at=about.created_at,
        runs={run.id: run for run in runs},
        store=store,
    )


class ExperimentRow(NamedTuple):
    """An experiment as it is stored, without its runs."""

    id: str
    name: str
    dataset: str
    version: int
    repetitions: int
    description: str | None
    metadata: Annotated[str, read_back(dict.items)]  # these two are JSON
    directions: Annotated[str, read_back(dict.items)]
    created_at: str

    @classmethod
    def of(cls, e: Experiment) -> "ExperimentRow":
        assert e.dataset is not None
        assert e.dataset_version is not None
        source = (e.id, e.name, e.dataset, e.dataset_version, e.repetitions, e.description)
        return cls(*source, to_json(e.metadata), to_json(e.directions), e.created_at)


def _results(stored: dict[str, Any]) -> dict[str, RunResult]:
    results = {}
    for name, (*fields, metadata) in stored.items():
        results[name] = RunResult(*fields)
        results[name].metadata = json.loads(metadata)
    return results


class RunRow(NamedTuple):
    """A run as it is stored."""

    example: str
    repetition: int
    output: Annotated[str, read_back(type)]  # JSON
    error: str | None
    duration_ms: float | None
    trace_id: str | None
    results: Annotated[str, read_back(_results)]  # JSON
    source_trace_id: str | None = None  # its example's
    other_trace_ids: Sequence[str] = ()  # of runs that its results compare it with

    @classmethod
    def of(cls, run: Run) -> "RunRow":
        results = {
            name: (r.status, r.version, r.explanation, r.score, r.label, r.passed, to_json(r.metadata))
            for name, r in run.results.copy().items()  # A thread may be adding one.
        }
        outcome = (to_json(run.output), run.error and well_formed(run.error), run.duration_ms, run.trace_id)
        others = [id for result in run.results.copy().values() if (id := result.metadata.get(OTHER_TRACE))]
        return cls(run.example.id, run.repetition, *outcome, to_json(results), run.example.trace_id, others)

    def run(self, example: Example) -> Run:
        outcome = (json.loads(self.output), self.error, self.duration_ms, self.trace_id)
        return Run(example, self.repetition, *outcome, _results(json.loads(self.results)))


def not_erased(runs: Collection[Run], erased: Collection[str]) -> list[Run]:
    return [run for run in runs if run.trace_id not in erased and run.example.trace_id not in erased]


@dataclass(frozen=True)
class StoredExperiment:
    experiment: ExperimentRow
    examples: list[ExampleRow]
    runs: list[RunRow]
