"""Experiments as they are stored: saving them, reading them back and listing them."""

import json
import secrets
import sqlite3
from collections.abc import Callable, Collection, Sequence
from contextlib import closing
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from spanjudge.errors import UsageError, suggestion
from spanjudge.evaluators.evaluator import Direction, Evaluator
from spanjudge.experiments.database import StoreLike, erased_among, now, open_database, open_store, to_json
from spanjudge.experiments.datasets.versions import list_examples
from spanjudge.experiments.display import frame, table
from spanjudge.experiments.repetitions import Chance, Verdicts, all_pass, any_passes, check_k, flaky, verdicts_of
from spanjudge.experiments.runs import OTHER_TRACE, Run, RunResult
from spanjudge.text import plural, well_formed

if TYPE_CHECKING:
    import pandas as pd

    from spanjudge.store import Store

_LISTED = ("id", "name", "dataset", "dataset_version", "runs", "errors", "verdict", "created_at")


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
    if found := _load(store, experiment_id):
        return found
    raise UsageError(
        f"there is no experiment {experiment_id!r} in {store.folder.path}; see `spanjudge experiment list`"
    )


def list_experiments(store: "Store", dataset: str | None = None, *, limit: int = -1) -> list[dict[str, Any]]:
    """Newest first: `id, name, dataset, dataset_version, runs, errors, verdict, created_at`. Suites have a verdict."""
    with closing(open_database(store)) as database:
        rows = database.rows(
            """SELECT id, name, dataset, version, (SELECT count(*) FROM runs WHERE experiment = id),
                      (SELECT count(error) FROM runs WHERE experiment = id), verdict, created_at
               FROM experiments WHERE ?1 IS NULL OR dataset = ?1 ORDER BY seq DESC LIMIT ?2""",
            (dataset, limit),
        )
    return [dict(zip(_LISTED, row, strict=True)) for row in rows]


def save_experiment(
    db: sqlite3.Connection, experiment: Experiment, *, verdict: str | None = None, is_baseline: bool = False
) -> None:
    """Store all but its runs. Of one that is stored already, only the evaluators can change."""
    e = experiment
    source = (e.id, e.name, e.dataset, e.dataset_version, e.repetitions, e.description)
    db.execute(
        """INSERT INTO experiments VALUES (NULL, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?)
           ON CONFLICT (id) DO UPDATE SET evaluators = json_patch(evaluators, excluded.evaluators)""",
        (*source, to_json(e.metadata), to_json(e.directions), verdict, is_baseline, e.created_at),
    )


def save_runs(db: sqlite3.Connection, experiment_id: str, runs: Collection[Run]) -> list[Run]:
    """Store the runs, less any that come from an erased trace, and return those stored.

    Results join those that a run has already, so evaluations from two processes do not undo each other.
    """
    erased = erased_among(db, (trace_id for run in runs for trace_id in (run.trace_id, run.example.trace_id)))
    kept = [run for run in runs if run.trace_id not in erased and run.example.trace_id not in erased]
    db.executemany(
        """INSERT INTO runs VALUES (?, ?, ?, ?, ?, ?, ?, ?) ON CONFLICT DO UPDATE SET
               output = excluded.output, error = excluded.error, duration_ms = excluded.duration_ms,
               trace_id = excluded.trace_id, results = json_patch(results, excluded.results)""",
        [(experiment_id, *_row(run)) for run in kept],
    )
    links = [(source, run.trace_id) for run in kept for source in _sources(run) if source and run.trace_id]
    db.executemany("INSERT OR IGNORE INTO task_traces VALUES (?, ?)", links)
    return kept


def _sources(run: Run) -> list[str | None]:
    return [run.example.trace_id, *(result.metadata.get(OTHER_TRACE) for result in run.results.copy().values())]


def _row(run: Run) -> tuple[object, ...]:
    results = {
        name: (r.status, r.version, r.explanation, r.score, r.label, r.passed, to_json(r.metadata))
        for name, r in run.results.copy().items()  # A thread may be adding one.
    }
    outcome = (to_json(run.output), run.error and well_formed(run.error), run.duration_ms, run.trace_id)
    return run.example.id, run.repetition, *outcome, to_json(results)


def _load(store: "Store", id_or_name: str) -> Experiment | None:
    with closing(open_database(store)) as database:
        found = database.rows(
            """SELECT id, name, dataset, version, repetitions, description, metadata, evaluators, created_at
               FROM experiments WHERE ?1 IN (id, name) ORDER BY id = ?1 DESC, seq DESC LIMIT 1""",
            (id_or_name,),
        )
        if not found:
            return None
        id, name, dataset, version, repetitions, description, metadata, directions, created_at = found[0]
        stored = {row[1:3]: row[3:] for row in database.rows("SELECT * FROM runs WHERE experiment = ?", (id,))}
    runs = [
        _run(Run(example, repetition), *stored[example.id, repetition])
        for example in list_examples(store, dataset, version)
        for repetition in range(1, repetitions + 1)
        if (example.id, repetition) in stored
    ]
    return Experiment(
        id=id,
        name=name,
        dataset=dataset,
        dataset_version=version,
        repetitions=repetitions,
        description=description,
        metadata=json.loads(metadata),
        directions=json.loads(directions),
        created_at=created_at,
        runs={run.id: run for run in runs},
        store=store,
    )


def _run(run: Run, output: str, error: str | None, duration_ms: float, trace_id: str | None, results: str) -> Run:
    run.output, run.error, run.duration_ms, run.trace_id = json.loads(output), error, duration_ms, trace_id
    for name, (*fields, metadata) in json.loads(results).items():
        run.results[name] = RunResult(*fields)
        run.results[name].metadata = json.loads(metadata)
    return run
