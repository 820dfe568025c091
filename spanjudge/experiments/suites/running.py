"""Eval suites: cases, a target and metrics, ending in a verdict that CI can act on."""

import inspect
import sys
import time
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any

from spanjudge.errors import UsageError
from spanjudge.evaluators.evaluator import Evaluator
from spanjudge.evaluators.runner import is_async
from spanjudge.execution.pools import Pool
from spanjudge.experiments.arguments import Arguments, ByName
from spanjudge.experiments.database import StoreLike, open_store
from spanjudge.experiments.datasets.examples import Example, ExampleSource, read_examples
from spanjudge.experiments.datasets.versions import Dataset
from spanjudge.experiments.display import progress_bar
from spanjudge.experiments.execution import Task, blocking, check_count, execute
from spanjudge.experiments.metrics import Evaluators, named_evaluators
from spanjudge.experiments.runs import Run
from spanjudge.experiments.stored import Experiment
from spanjudge.experiments.suites.baselines import find_baselines
from spanjudge.experiments.suites.gates import check_gates, validate_gates
from spanjudge.experiments.suites.reporters import StoreReporter
from spanjudge.experiments.suites.results import CaseResult, SuiteResult
from spanjudge.experiments.suites.spec import Gates
from spanjudge.experiments.task_timeout import with_timeout
from spanjudge.yaml_files import validated

if TYPE_CHECKING:
    from spanjudge.experiments.tracing import Tracing

_AGENT_METHODS = ("run", "ainvoke", "invoke", "prompt")


@dataclass(frozen=True, kw_only=True)
class Suite:
    """The arguments of `run_eval_suite`, for `spanjudge test FILE.py` to find and run."""

    name: str
    cases: "Dataset | ExampleSource"
    target: Callable[..., Any]
    metrics: Evaluators
    repetitions: int = 1
    concurrency: int | None = None
    timeout: float | str | None = None
    reporters: Sequence[Any] = ()
    fail_on_reporter_error: bool = False
    gates: Gates | Mapping[str, Any] | None = None
    tracer_provider: Any = None
    store: StoreLike = None
    pools: Mapping[str, Pool] | None = None

    def run(self) -> SuiteResult:
        return run_eval_suite(**vars(self))


async def async_run_eval_suite(
    name: str,
    cases: "Dataset | ExampleSource",
    target: Callable[..., Any],
    metrics: Evaluators,
    *,
    repetitions: int = 1,
    concurrency: int | None = None,
    timeout: float | str | None = None,
    reporters: Sequence[Any] = (),
    fail_on_reporter_error: bool = False,
    gates: Gates | Mapping[str, Any] | None = None,
    tracer_provider: Any = None,
    store: StoreLike = None,
    pools: Mapping[str, Pool] | None = None,
) -> SuiteResult:
    """Call `target` with each case's input, and judge its output with each metric.

    A case whose target fails, or that lacks what a metric needs, is invalid: neither a pass nor a fail. A reporter is
    a function, or an object with `report`, called for each outcome; its `finish`, if any, is given the result.
    `store` has the baselines and the judges' cache: by default it is that of a `StoreReporter`, or of the dataset.
    A call of the target fails if it outlasts `timeout`, in seconds or as in "2m". `pools` has the place to run
    each metric that has a time limit of its own, by its name. `tracer_provider` is the target's, if not the global one.
    """
    began = time.perf_counter()
    check_count("concurrency", concurrency)
    check_count("repetitions", repetitions)
    evaluators, task, gates = named_evaluators(metrics), with_timeout(_task(target), timeout), as_gates(gates)
    dataset = cases if isinstance(cases, Dataset) else None
    examples = read_examples(cases) if dataset is None else dataset
    runs = [Run(case, number) for case in examples for number in range(1, repetitions + 1)]
    experiment = Experiment(name=name, repetitions=repetitions, runs={run.id: run for run in runs})
    experiment.add_evaluators(evaluators)
    names = list(experiment.directions)
    try:
        validate_gates(gates, evaluators, repetitions)
    except UsageError as error:
        raise UsageError(f"suite {name!r}: {error}") from None
    reporters = as_reporters(reporters)
    store = store or next(
        (each.store for each in (*reporters, dataset) if isinstance(each, StoreReporter | Dataset)), None
    )
    opened = open_store(store) if store or gates.needs_baseline else None
    baselines = find_baselines(opened, name, gates.baseline) if opened and gates.needs_baseline else []
    reporting = _Reporting(name, evaluators, reporters, fail_on_reporter_error)
    tracing = _tracing(experiment, tracer_provider, to_store=bool(opened))
    finished: dict[str, CaseResult] = {}

    with progress_bar(name, len(runs)) as advance:

        async def done(run: Run) -> None:
            finished[run.id] = case = CaseResult.of(run, names, repetitions)
            advance()
            await reporting.report(case)

        await execute(
            runs, task, evaluators, concurrency=concurrency, done=done, tracing=tracing, pools=pools, store=opened
        )

    results = [finished.get(run.id) or CaseResult.of(run, names, repetitions) for run in runs]
    counts = Counter(metric.outcome.status for case in results for metric in case.metrics)
    result = SuiteResult(
        name,
        counts["passed"],
        counts["failed"],
        counts["invalid"],
        duration_ms=(time.perf_counter() - began) * 1_000,
        gates=check_gates(experiment, evaluators, gates, baselines),
        results=results,
        experiment=experiment,
        metrics=evaluators,
        dataset=dataset,
        baselines=baselines,
        tracing=tracing,
    )
    await reporting.finish(result)
    return result


run_eval_suite = blocking(async_run_eval_suite)


def agent_eval_target(agent: Any, *, prompt: Callable[[Any], Any] | None = None, **options: Any) -> Callable[..., Any]:
    """A target that gives each input to an agent's `run`, `ainvoke`, `invoke` or `prompt`, or else calls it.

    The output is the agent's whole response. `prompt` turns an input into what the agent takes, and the options go
    along with each call.
    """
    method = next((each for name in _AGENT_METHODS if callable(each := getattr(agent, name, None))), agent)
    if not callable(method):
        raise UsageError(f"an agent is a function, or has one of {', '.join(_AGENT_METHODS)}; not {agent!r:.80}")

    def ask(input: Any) -> Any:
        return method(prompt(input) if prompt else input, **options)

    async def awaited(response: Any) -> Any:
        return _response(await response)

    def target(input: Any) -> Any:
        response = ask(input)
        return awaited(response) if inspect.iscoroutine(response) else _response(response)

    async def async_target(input: Any) -> Any:
        return await awaited(ask(input))

    return async_target if is_async(method) else target


def _response(response: Any) -> Any:
    """A dict's `output` becomes an attribute, so that metrics read that and not the prompt beside it."""
    return Arguments(response) if type(response) is dict and "output" in response else response


def as_gates(given: Gates | Mapping[str, Any] | None) -> Gates:
    return validated(Gates, given or {}, prefix="gates: ")


def as_reporters(given: Any) -> list[Any]:
    return [given] if isinstance(given, Mapping) or not isinstance(given, Iterable) else [*given]


def _tracing(experiment: Experiment, provider: Any, *, to_store: bool) -> "Tracing | None":
    """A suite has traces only where the application makes some, and otherwise does not load the SDK."""
    if "opentelemetry.sdk.trace" not in sys.modules:
        return None
    from spanjudge.experiments.tracing import Tracing

    tracing = Tracing(experiment.name, experiment.id, provider, to_store=to_store)
    return tracing if tracing.gathers_spans else None


def _task(target: Callable[..., Any]) -> Task:
    """The target gets the input, and the whole case too if it needs a second argument."""
    if not callable(target):
        raise UsageError(f"the target must be a function, not {target!r:.80}; for an agent use agent_eval_target")

    def with_case(case: Example) -> Any:
        return target(case.copied().input, case)

    return Task(with_case if _needs_two(target) else lambda case: target(case.copied().input), is_async(target))


def _needs_two(function: Callable[..., Any]) -> bool:
    try:
        parameters = inspect.signature(function).parameters.values()
    except ValueError:  # Some built-ins, such as str, do not tell.
        return False
    return sum(each.kind <= each.POSITIONAL_OR_KEYWORD and each.default is each.empty for each in parameters) == 2


class _Reporting:
    def __init__(self, suite: str, metrics: list[Evaluator], reporters: Sequence[Any], is_fatal: bool) -> None:
        self._suite, self._metrics, self._is_fatal = suite, metrics, is_fatal
        self._reports: list[ByName] = []
        self._finishes: list[Callable[[SuiteResult], Any]] = []
        for reporter in reporters:
            members = Arguments(reporter) if isinstance(reporter, Mapping) else reporter
            report, finish = getattr(members, "report", reporter), getattr(members, "finish", None)
            if isinstance(reporter, type) or not (callable(report) or finish):
                raise UsageError(f"a reporter is a function, or an object with `report` or `finish`, not {reporter!r}")
            self._reports += [ByName(report, otherwise=Arguments)] if callable(report) else []
            self._finishes += [finish] if finish else []

    async def report(self, case: CaseResult) -> None:
        for report in self._reports:
            shared = {"suite_name": self._suite, "case": case.case, "output": case.output}
            for metric, result in zip(self._metrics, case.metrics, strict=True):
                fields = shared | {"target_error": case.target_error, "metric": metric, "outcome": result.outcome}
                await self._call(partial(report, fields), result.reporter_errors)

    async def finish(self, result: SuiteResult) -> None:
        for finish in self._finishes:
            await self._call(partial(finish, result), result.reporter_errors)

    async def _call(self, function: Callable[[], Any], errors: list[Exception]) -> None:
        try:
            if inspect.isawaitable(returned := function()):
                await returned
        except Exception as error:
            if self._is_fatal:
                raise
            errors.append(error)
