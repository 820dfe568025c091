"""Calls the task and the evaluators for some runs. Suites and experiments both go through here."""

import asyncio
import copy
import inspect
import time
from collections.abc import Awaitable, Callable, Coroutine, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, closing, contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial, wraps
from types import AsyncGeneratorType, GeneratorType
from typing import TYPE_CHECKING, Any, ParamSpec, TypeVar

from spanjudge.errors import UsageError
from spanjudge.evaluators.evaluator import DEFAULT_CONCURRENCY, Evaluator
from spanjudge.evaluators.judge.hooks import Outages, judge_hooks, noting
from spanjudge.evaluators.result import Failed, Outcome
from spanjudge.evaluators.runner import described, failure, run_each, run_sync
from spanjudge.execution.pools import Pool, outcomes
from spanjudge.experiments.datasets.examples import Example
from spanjudge.experiments.rate_limits import paced
from spanjudge.experiments.runs import Run, RunResult
from spanjudge.experiments.threads import Threads
from spanjudge.experiments.trace_fields import Record, Traced, TraceFields

if TYPE_CHECKING:
    from spanjudge.experiments.tracing import Tracing
    from spanjudge.store import Store

Options = ParamSpec("Options")
Result = TypeVar("Result")
AroundRun = Callable[[Run], AbstractContextManager[object]]
TimedTask = Callable[[Run], Any]  # gives the output, and sets the run's duration

# Unless told otherwise. Blocking code may not be safe in several threads.
DEFAULT_BLOCKING_CALLS, DEFAULT_ASYNC_CALLS = 1, 8


@dataclass(frozen=True)
class Task:
    """The user's function, made to take an example."""

    call: Callable[[Example], Any]
    is_async: bool


def blocking(function: Callable[Options, Coroutine[Any, Any, Result]]) -> Callable[Options, Result]:
    """The sync twin of `async_<name>`. It works inside a running loop too."""

    @wraps(function)
    def call(*args: Options.args, **kwargs: Options.kwargs) -> Result:
        return run_sync(function(*args, **kwargs))

    call.__name__ = call.__qualname__ = function.__name__.removeprefix("async_")
    return call


def check_count(name: str, value: object) -> None:
    if value is not None and (not isinstance(value, int) or value < 1):
        raise UsageError(f"{name} must be a whole number from 1, not {value!r:.40}")


async def execute(
    runs: Iterable[Run],
    task: Task | None,
    evaluators: Sequence[Evaluator],
    *,
    concurrency: int | None,
    done: Callable[[Run], Awaitable[None]],
    on_output: Callable[[Run], object] = lambda run: None,
    tracing: "Tracing | None" = None,
    rate_limit_errors: tuple[type[Exception], ...] = (),
    pools: Mapping[str, Pool] | None = None,
    store: "Store | None" = None,
) -> None:
    """Fill in what each run lacks: an output, if there is a task, and then each evaluator's result.

    No exception of theirs escapes. `on_output` is called in the task's thread, before the run is evaluated.
    `store` caches the replies of the evaluators' judges, and never the task's own calls.
    """
    for evaluator in evaluators:
        _ = evaluator.version  # Read the code here and once, before a thread needs it or a call changes its closure.
    cached, flush = _caching(store) if store else (nullcontext, None)

    @contextmanager
    def around_task(run: Run) -> Iterator[None]:
        with tracing.span(run) if tracing else nullcontext():
            yield
        on_output(run)

    traces = TraceFields(evaluators, tracing, store)
    with closing(Threads(concurrency or DEFAULT_BLOCKING_CALLS)) as threads:
        steps = _Steps(
            task, evaluators, threads, concurrency, around_task, rate_limit_errors, pools or {}, cached, traces
        )

        async def complete(run: Run) -> None:
            try:
                await steps.complete(run)
            except KeyboardInterrupt:
                raise _RunInterrupted from None
            if tracing:
                tracing.release(run)
            await done(run)
            if flush:
                await flush()

        try:
            # More runs are begun than may call at once, so that neither the threads nor a judge wait for the loop.
            await run_each(runs, complete, concurrency=(concurrency or 0) + DEFAULT_CONCURRENCY["llm"])
        except _RunInterrupted:
            raise KeyboardInterrupt from None


def _caching(store: "Store") -> tuple[AroundRun, Callable[[], Awaitable[None]] | None]:
    """What to evaluate a run in, and for a server, what then sends it the new replies."""
    from spanjudge.experiments.server_replies import ServerReplies
    from spanjudge.scheduler.spending.reply_cache import CachedReplies, Replies

    remote = ServerReplies(store) if store.url else None
    replies = remote or Replies(store.folder)

    def cached(run: Run) -> AbstractContextManager[None]:
        traces = [trace_id for trace_id in (run.example.trace_id, run.trace_id) if trace_id]
        return judge_hooks(cache=CachedReplies(replies, traces, None, run.repetition))

    return cached, remote.flush if remote else None


class _RunInterrupted(Exception):
    """Carries a KeyboardInterrupt out of users' code. As itself it would stop the loop with the other runs in it."""


class _Steps:
    def __init__(
        self,
        task: Task | None,
        evaluators: Sequence[Evaluator],
        threads: Threads,
        concurrency: int | None,
        around_task: AroundRun,
        rate_limit_errors: tuple[type[Exception], ...],
        pools: Mapping[str, Pool],
        cached: AroundRun,
        traces: TraceFields,
    ) -> None:
        self._threads, self._around_task, self._errors = threads, around_task, rate_limit_errors
        self._at_once = concurrency or DEFAULT_ASYNC_CALLS
        self._tasks, self._evaluations = asyncio.Semaphore(self._at_once), asyncio.Semaphore(self._at_once)
        self._judgements = self._evaluations if concurrency else nullcontext()  # A judge finds its own rate.
        self._task, self._task_is_async = self._timed(task) if task else None, bool(task and task.is_async)
        if rate_limit_errors:
            self._task, self._task_is_async = self._task and self._paced(self._task, self._task_is_async), True
            evaluators = [self._paced_evaluator(each) for each in evaluators]
        self._pools, self._cached, self._traces = pools, cached, traces
        self._blocking = [each for each in evaluators if not each.is_async and each.name not in pools]
        self._awaited = [each for each in evaluators if each not in self._blocking]

    async def complete(self, run: Run) -> None:
        task = None if run.error is None else self._task
        if task and self._task_is_async:
            async with self._tasks:
                with self._around_task(run), _attempt(run):
                    run.output = _whole(await task(run))
            task = None
        traced = Traced()
        if self._traces.may_have(run):
            if task:
                await self._threads.call(partial(self._call_blocking, run, task))
            task, traced = None, await self._traces.of(run) if run.error is None else traced
        if task or self._blocking:  # in one visit to the thread, which costs more than a quick evaluator does
            await self._threads.call(partial(self._complete_blocking, run, task, traced))
        for evaluator in filter(run.lacks, self._awaited):
            async with self._judgements if evaluator.judge else self._evaluations:
                with _evaluating(run, evaluator), self._cached(run):
                    _note(run, evaluator, await self._evaluate(evaluator, self._record(run, evaluator, traced)))

    async def _evaluate(self, evaluator: Evaluator, record: dict[str, Any]) -> Outcome:
        if evaluator.name not in self._pools:
            return await evaluator.attempt(evaluator.bind(record))
        # The pool gets only what it needs, since the rest may not travel to a worker.
        needed = {name: value for name, value in record.items() if evaluator.fields is None or name in evaluator.fields}
        return (await outcomes(self._pools[evaluator.name], [needed]))[0]

    def _record(self, run: Run, evaluator: Evaluator, traced: Traced) -> Record:
        return run.record(traced.redacted if evaluator.kind == "llm" else traced.fields)

    def _timed(self, task: Task) -> TimedTask:
        """Only the call counts, and not the wait for a thread or for the end of a rate limit."""

        def call(run: Run) -> Any:
            began = time.perf_counter()
            try:
                return self._waited_for(task.call, run.example)
            finally:
                run.duration_ms = (time.perf_counter() - began) * 1_000

        async def async_call(run: Run) -> Any:
            began = time.perf_counter()
            try:
                return await task.call(run.example)
            finally:
                run.duration_ms = (time.perf_counter() - began) * 1_000

        return async_call if task.is_async else call

    def _call_blocking(self, run: Run, task: TimedTask) -> None:
        with self._around_task(run), _attempt(run):
            run.output = _whole(task(run))

    def _complete_blocking(self, run: Run, task: TimedTask | None, traced: Traced) -> None:
        if task:
            self._call_blocking(run, task)
        for evaluator in filter(run.lacks, self._blocking):
            with _evaluating(run, evaluator), self._cached(run):
                _note(run, evaluator, evaluator.attempt_now(evaluator.bind(self._record(run, evaluator, traced))))

    def _waited_for(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Call from a thread. A lambda around an async function looks blocking, and its coroutine needs the loop."""
        returned = function(*args, **kwargs)
        if inspect.iscoroutine(returned):
            return asyncio.run_coroutine_threadsafe(returned, self._threads.loop).result()
        return returned

    def _paced(self, function: Callable[..., Any], is_async: bool) -> Callable[..., Any]:
        def in_thread(*args: Any, **kwargs: Any) -> Awaitable[Any]:
            return self._threads.call(partial(self._waited_for, function, *args, **kwargs))

        return paced(function if is_async else in_thread, self._errors, self._at_once)

    def _paced_evaluator(self, evaluator: Evaluator) -> Evaluator:
        if evaluator.judge:
            return evaluator
        other = copy.copy(evaluator)
        other.function, other.is_async = self._paced(evaluator.function, evaluator.is_async), True
        return other


@contextmanager
def _attempt(run: Run) -> Iterator[None]:
    """Keep the task's failure on the run. Even `sys.exit(0)` is one."""
    try:
        yield
    except (Exception, SystemExit) as error:
        run.error = described(error)
    else:
        run.error = None


@contextmanager
def _evaluating(run: Run, evaluator: Evaluator) -> Iterator[None]:
    outages = Outages()
    try:
        with noting(outages):
            yield
        if outage := outages.error:
            _note(run, evaluator, failure(outage))
    except Exception as error:  # from binding
        _note(run, evaluator, failure(error))
    except SystemExit as error:
        _note(run, evaluator, Failed(described(error)))


def _whole(output: Any) -> Any:
    if isinstance(output, GeneratorType | AsyncGeneratorType):
        raise UsageError("it returned a generator; join the stream's parts, and return the whole answer")
    return output


def _note(run: Run, evaluator: Evaluator, outcome: Outcome) -> None:
    run.results[evaluator.name] = RunResult.of(outcome, evaluator)
