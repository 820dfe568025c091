"""Run a task on a dataset, evaluate what it gives, and keep both as they come."""

import asyncio
import logging
import threading
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from contextlib import closing
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from spanjudge.errors import UsageError
from spanjudge.evaluators.evaluator import Evaluator
from spanjudge.evaluators.runner import is_async
from spanjudge.experiments.arguments import ByName
from spanjudge.experiments.database import StoreLike, open_store
from spanjudge.experiments.datasets.examples import Example, ExampleSource, read_examples
from spanjudge.experiments.datasets.versions import Dataset, stored_in
from spanjudge.experiments.display import progress_bar, show
from spanjudge.experiments.execution import Task, blocking, check_count, execute
from spanjudge.experiments.metrics import Evaluators, named_evaluators
from spanjudge.experiments.rate_limits import ErrorTypes, error_types
from spanjudge.experiments.runs import Run
from spanjudge.experiments.stored import Experiment, ExperimentRow, RunRow, get_experiment, not_erased
from spanjudge.experiments.task_timeout import with_timeout

if TYPE_CHECKING:
    from spanjudge.experiments.tracing import Tracing
    from spanjudge.storage.inbox import Entry

SAVE_EVERY_S = 0.2

log = logging.getLogger(__name__)


async def async_run_experiment(
    dataset: "Dataset | ExampleSource",
    task: Callable[..., Any],
    evaluators: Evaluators = None,
    *,
    experiment_name: str | None = None,
    experiment_description: str | None = None,
    experiment_metadata: Mapping[str, Any] | None = None,
    rate_limit_errors: ErrorTypes = None,
    concurrency: int | None = None,
    timeout: float | str | None = None,
    repetitions: int = 1,
    dry_run: bool | int = False,
    resume: Experiment | str | None = None,
    print_summary: bool = True,
    tracer_provider: Any = None,
    store: StoreLike = None,
) -> Experiment:
    """Call `task` on each example, and each evaluator on its output. What either raises is kept on the run.

    The task's parameters are filled by name: `input`, `expected`, `metadata`, `example`, or a key of the input or the
    metadata. `dry_run` runs the first example, or that many, and stores nothing. `resume` takes the id of an
    experiment, and does only what it lacks or failed at. `tracer_provider` is the task's, if not the global one.
    A call of the task that outlasts `timeout`, in seconds or as in "2m", is an error.
    """
    named, errors = named_evaluators(evaluators), error_types(rate_limit_errors)
    for option, count in (("concurrency", concurrency), ("repetitions", repetitions), ("dry_run", dry_run or None)):
        check_count(option, count)
    examples: Dataset | Sequence[Example] = dataset if isinstance(dataset, Dataset) else read_examples(dataset)
    if not len(examples):
        raise UsageError("the dataset has no examples")
    callable_task = with_timeout(_task(task, examples[0]), timeout)
    experiment = Experiment(
        name=experiment_name or getattr(task, "__name__", "task"),
        repetitions=repetitions,
        description=experiment_description,
        metadata=dict(experiment_metadata or {}),
    )
    if dry_run:
        examples = list(examples)[:dry_run]
    else:
        store = dataset.store if store is None and isinstance(dataset, Dataset) else open_store(store)
        examples = stored_in(store, examples)
        experiment = replace(experiment, dataset=examples.name, dataset_version=examples.version, store=store)
        if resume:
            experiment = _resumed(get_experiment(resume, store=store), examples)
    planned = (Run(example, number) for example in examples for number in range(1, experiment.repetitions + 1))
    experiment.runs = {run.id: run for run in planned} | experiment.runs
    await _complete(experiment, callable_task, named, concurrency, errors, tracer_provider)
    if print_summary:
        show(experiment)
    return experiment


async def async_evaluate_experiment(
    experiment: Experiment | str,
    evaluators: Evaluators,
    *,
    concurrency: int | None = None,
    rate_limit_errors: ErrorTypes = None,
    print_summary: bool = True,
    store: StoreLike = None,
) -> Experiment:
    """Evaluate an experiment's outputs, without its task, and return it with these results beside the earlier ones.

    A judge is not asked again for a result that it has given. Code runs again, since it may read what has changed.
    """
    named, errors = named_evaluators(evaluators), error_types(rate_limit_errors)
    check_count("concurrency", concurrency)
    if not isinstance(experiment, Experiment):
        experiment = get_experiment(experiment, store=store)
    again = {each.name for each in named if not each.judge}
    runs = {
        id: replace(run, results={name: result for name, result in run.results.items() if name not in again})
        for id, run in experiment.runs.items()
    }
    earlier, experiment = experiment.runs, replace(experiment, runs=runs)
    await _complete(experiment, None, named, concurrency, errors, None, earlier)
    if print_summary:
        show(experiment)
    return experiment


run_experiment = blocking(async_run_experiment)
evaluate_experiment = blocking(async_evaluate_experiment)


def _task(function: Callable[..., Any], first: Example) -> Task:
    if not callable(function):
        raise UsageError(f"the task must be a function, not {function!r:.80}")
    call = ByName(function, otherwise=lambda fields: fields["input"])
    call.arguments(first.record())  # A misspelt parameter is one error now, not one for each run.
    return Task(lambda example: call(example.copied().record()), is_async(function))


def _resumed(earlier: Experiment, dataset: Dataset) -> Experiment:
    if (earlier.dataset, earlier.dataset_version) != (dataset.name, dataset.version):
        raise UsageError(
            f"experiment {earlier.id} ran on other examples; "
            f"give it get_dataset({earlier.dataset!r}, {earlier.dataset_version})"
        )
    return earlier


async def _complete(
    experiment: Experiment,
    task: Task | None,
    evaluators: list[Evaluator],
    concurrency: int | None,
    errors: tuple[type[Exception], ...],
    tracer_provider: Any,
    earlier: Mapping[str, Run] | None = None,
) -> None:
    from spanjudge.experiments.tracing import Tracing

    experiment.add_evaluators(evaluators)
    to_store = bool(experiment.store)
    tracing = Tracing(experiment.name, experiment.id, tracer_provider, to_store=to_store) if task else None
    todo = [run for run in experiment.runs.values() if (task and run.error) or any(map(run.lacks, evaluators))]
    with closing(_Journal(experiment, tracing)) as journal, progress_bar(experiment.name, len(todo)) as advance:
        saving = asyncio.create_task(journal.keep_saving())

        async def done(run: Run) -> None:
            if earlier:
                _keep_what_cannot_be_redone(run, earlier[run.id])
            journal.changed.append(run)
            advance()
            if saving.done():
                saving.result()  # Nothing more is spent on runs that cannot be kept.

        try:
            await execute(
                todo,
                task,
                evaluators,
                concurrency=concurrency,
                done=done,
                on_output=journal.changed.append,
                tracing=tracing,
                rate_limit_errors=errors,
                store=experiment.store,
            )
            if saving.done():
                saving.result()
        except (asyncio.CancelledError, KeyboardInterrupt):
            if experiment.store and task:
                log.warning("finished runs are stored; to go on, call run_experiment with resume=%r", experiment.id)
            raise
        finally:
            saving.cancel()


def _keep_what_cannot_be_redone(run: Run, earlier: Run) -> None:
    """An input that the same evaluator had before is gone, as when the run's trace has expired."""
    for name, old in earlier.results.items():
        new = run.results.get(name)
        is_lost = new and new.status == "skipped" and (new.explanation or "").startswith("missing input")
        if new and is_lost and (old.status, old.version) == ("ok", new.version):
            run.results[name] = old


class _Journal:
    """Stores runs and their traces in batches. An output is noted as soon as it is there, before it is evaluated."""

    def __init__(self, experiment: Experiment, tracing: "Tracing | None") -> None:
        self.changed: deque[Run] = deque()
        self._unsaved: dict[str, Run] = {}
        self._unsent: list[Entry] = []
        self._saving = threading.Lock()
        self._id, self._store, self._tracing = experiment.id, experiment.store, tracing
        if self._store:
            self._store.workspace.experiments.save(ExperimentRow.of(experiment))

    async def keep_saving(self) -> None:
        while True:
            await asyncio.sleep(SAVE_EVERY_S)
            await asyncio.to_thread(self._save)  # a slow network must not hold up the runs

    def _save(self) -> None:
        """What a failure leaves unsaved stays for the next call."""
        with self._saving:
            changed = [self.changed.popleft() for _ in range(len(self.changed))]
            if not self._store:
                return
            self._unsaved |= {run.id: run for run in changed}
            workspace, runs = self._store.workspace, self._unsaved.values()
            if runs:
                erased = workspace.experiments.save_runs(self._id, [*map(RunRow.of, runs)])
                if self._tracing:
                    self._unsent += self._tracing.take(not_erased(runs, erased))
                self._unsaved = {}
            if self._unsent:
                workspace.lifecycle.store_requests(self._unsent)
                self._unsent = []

    def close(self) -> None:
        self._save()
