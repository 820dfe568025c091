"""Where an evaluator runs: in this process if it is ours and cannot hang, else in workers that can be killed."""

import asyncio
from collections.abc import Awaitable, Callable, Generator, Iterable, Sequence
from contextlib import AbstractContextManager, ExitStack, closing, nullcontext, suppress
from functools import partial
from itertools import groupby, repeat
from typing import Any, Protocol

import numpy as np

from spanjudge.errors import UsageError
from spanjudge.evaluators.binding import Binding
from spanjudge.evaluators.evaluator import Evaluator
from spanjudge.evaluators.judge.client import Judge
from spanjudge.evaluators.judge.hooks import Hooks, current_hooks
from spanjudge.evaluators.result import Failed, Outcome
from spanjudge.evaluators.runner import run_each, run_sync, timed_out
from spanjudge.evaluators.spec import DEFAULT_CODE_TIMEOUT_S
from spanjudge.execution import memory, worker
from spanjudge.execution.assess import (
    Assessment,
    Bind,
    Case,
    Cases,
    Preview,
    as_bound,
    assess,
    attempt_all,
    bind,
    show,
)
from spanjudge.execution.columns import Assessments, Pending, distinct
from spanjudge.execution.definition import EvaluatorDefinition, EvaluatorInfo
from spanjudge.execution.judge_calls import JudgeCalls
from spanjudge.execution.processes import (
    LOAD_TIMEOUT_S,
    LocalProcesses,
    Processes,
    StartProcesses,
    WorkerDied,
    WorkerLost,
    WorkerProcess,
)

LOSSES_PER_CALL = 10
KILL_AFTER_S = 1  # past an evaluator's own timeout

Deliver = Callable[[Assessments], None]
Surround = Callable[[int], AbstractContextManager[object]]  # wraps the judge calls of the case with that index
_Work = Callable[[Sequence[int]], Awaitable[list[Assessment]]]  # assesses the first few of the cases at these indexes


class Pool(Protocol):
    has_unmetered_calls: bool  # whether the evaluator has used the network other than through our judges

    async def assess(self, cases: Cases, deliver: Deliver, surround: Surround) -> None:
        """Deliver each case's assessment as soon as it is known."""

    async def show(self, cases: Sequence[Case]) -> list[Preview | None]: ...

    def close(self) -> None: ...


class InProcessPool:
    has_unmetered_calls = False

    def __init__(self, evaluator: Evaluator, timeout_s: float | None) -> None:
        self._evaluator, self._timeout_s = evaluator, timeout_s

    async def assess(self, cases: Cases, deliver: Deliver, surround: Surround = nullcontext) -> None:
        async def one(index: int) -> None:
            with surround(index):
                found = await assess(self._evaluator, cases[index], timeout_s=self._timeout_s)
            deliver(Assessments.of([index], [found]))

        if self._evaluator.is_async:  # the judge's limiter decides how many are really under way
            try:
                async with asyncio.TaskGroup() as group:  # all at once, so that they line up ahead of a later batch
                    for index in range(len(cases)):
                        group.create_task(one(index))
            except ExceptionGroup as errors:
                raise errors.exceptions[0] from None
        else:
            pending = Pending(self._evaluator.binding, cases, is_pure=True)
            attempted = distinct(attempt_all(self._evaluator, pending.inputs))
            deliver(Assessments.joined([pending.settled, pending.spread(np.arange(len(pending.inputs)), *attempted)]))

    async def show(self, cases: Sequence[Case]) -> list[Preview | None]:
        return [show(self._evaluator, case) for case in cases]

    def close(self) -> None:
        pass


class WorkerPool:
    """Gives cases to processes in batches, and finds the case that hangs or kills one."""

    def __init__(self, processes: Processes, timeout_s: float, bind: Bind = bind) -> None:
        self._processes, self._timeout_s = processes, timeout_s
        self._in_worker = partial(worker.work, timeout_s=timeout_s, bind=bind)
        self._batch = 256
        self.has_unmetered_calls = False

    async def assess(self, cases: Cases, deliver: Deliver, surround: Surround = nullcontext) -> None:
        count, work = self._processes.count, partial(self._work, cases, surround)
        shares = [range(first, len(cases), count) for first in range(count)]
        await run_each(shares, lambda share: self._work_through(share, work, deliver), concurrency=count)

    async def show(self, cases: Sequence[Case]) -> list[Preview | None]:
        with closing(JudgeCalls(lambda _: current_hooks())) as calls:
            return await self._processes.call(worker.show_all, cases, calls.answer, timeout_s=LOAD_TIMEOUT_S)

    def close(self) -> None:
        self._processes.close()

    async def _work_through(self, left: range, work: _Work, deliver: Deliver) -> None:
        while left:
            some = left[: self._batch]
            try:
                done = await work(some)
            except (WorkerDied, TimeoutError, RecursionError):
                left = left[await self._find_culprit(some, work, deliver) :]
            else:
                deliver(Assessments.of(some[: len(done)], done))
                left, self._batch = left[len(done) :], max(2 * len(done), 64)

    async def _find_culprit(self, suspects: range, work: _Work, deliver: Deliver) -> int:
        """Assess cases one at a time, until one of them hangs or kills its worker. Returns how many are done."""

        async def alone(index: int) -> Assessment:
            with suppress(WorkerDied):  # one death may be no fault of the case: a kill, a leak
                return (await work([index]))[0]
            return (await work([index]))[0]

        for done, index in enumerate(suspects, 1):
            try:
                deliver(Assessments.of([index], [await alone(index)]))
            except WorkerDied as error:
                deliver(Assessments.of([index], [(0, Failed(str(error)))]))
                return done
            except TimeoutError:
                deliver(Assessments.of([index], [(0, timed_out(self._timeout_s, was_blocking=True))]))
                return done
            except RecursionError:
                deliver(Assessments.of([index], [(0, Failed("an input is nested too deeply to send to a worker"))]))
                return done
        return len(suspects)

    async def _work(self, cases: Sequence[Case], surround: Surround, indexes: Sequence[int]) -> list[Assessment]:
        def hooks_of(position: int) -> Hooks:
            with surround(indexes[position]):
                return current_hooks()

        async def call() -> list[Assessment]:
            calls = JudgeCalls(hooks_of)
            try:
                return await self._processes.call(self._in_worker, some, calls.answer, timeout_s=limit_s)
            finally:
                self.has_unmetered_calls |= calls.has_unmetered
                calls.close()

        some = [cases[index] for index in indexes]
        limit_s = worker.SLICE_S + self._timeout_s + KILL_AFTER_S
        for _ in range(LOSSES_PER_CALL):
            with suppress(WorkerLost):
                return await call()
        return await call()


class BindingPool(WorkerPool):
    """Binds here, once for all the evaluators that bind alike. Workers get only the inputs to evaluate."""

    _is_pure = False

    def __init__(self, binding: Binding, processes: Processes, timeout_s: float) -> None:
        super().__init__(processes, timeout_s, as_bound)
        self._binding = binding

    async def assess(self, cases: Cases, deliver: Deliver, surround: Surround = nullcontext) -> None:
        pending = Pending(self._binding, cases, is_pure=self._is_pure)
        deliver(pending.settled)
        await super().assess(
            Cases(map(Case, pending.inputs, repeat(False), repeat(None))),
            lambda found: deliver(pending.spread(found.indexes, found.picks, found.outcomes)),
            lambda place: surround(pending.owners[place]),
        )


class CheckPool(BindingPool):
    """For one of our checks that can hang."""

    _is_pure = True

    def __init__(self, evaluator: Evaluator, processes: Processes, timeout_s: float) -> None:
        super().__init__(evaluator.binding, processes, timeout_s)
        self._evaluator = evaluator

    async def show(self, cases: Sequence[Case]) -> list[Preview | None]:
        return [show(self._evaluator, case) for case in cases]


def open_pool(
    definition: EvaluatorDefinition,
    version: str,
    *,
    built: Evaluator | None = None,
    binding: Binding | None = None,
    judges: dict[str, Judge] | None = None,
    processes: StartProcesses = LocalProcesses,
) -> Pool:
    """The place for a config's evaluator to run. Those that run here with the same `judges` share their clients.

    `built` is for a caller that runs users' code itself. It needs a worker only to stop code that blocks.
    `binding` is that of its `EvaluatorInfo`.
    """
    spec = definition.spec
    if not spec.isolated or (built and built.is_async):
        return InProcessPool(built or definition.build(judges), spec.timeout_s)
    workers, timeout_s = processes(definition, version), spec.timeout_s or DEFAULT_CODE_TIMEOUT_S
    if spec.can_hang:
        return CheckPool(built or definition.build(), workers, timeout_s)
    return BindingPool(binding, workers, timeout_s) if binding else WorkerPool(workers, timeout_s)


async def outcomes(pool: Pool, records: Sequence[dict[str, Any]], surround: Surround = nullcontext) -> list[Outcome]:
    """Evaluate records that are no stored target's, and so have no result to compare with."""
    found: dict[int, Outcome] = {}
    cases = Cases((Case(record, partial=False, known=None) for record in records), stored=False)
    await pool.assess(cases, lambda some: found.update(some.by_index()), surround)
    return [found[index] for index in range(len(records))]


def inspect_evaluator(definition: EvaluatorDefinition) -> EvaluatorInfo:
    (info,) = inspect_evaluators([definition])
    return info


def inspect_evaluators(definitions: Iterable[EvaluatorDefinition]) -> Generator[EvaluatorInfo, None, None]:
    """Build each to learn its version and inputs. Users' are built in a process for each run of one module."""
    for module, alike in groupby(definitions, lambda definition: (definition.spec.python or "").partition(":")[0]):
        memory.chosen_bytes()  # a bad setting is reported here, and not by workers that die as they start
        if not module:
            yield from map(EvaluatorInfo.of, alike)
            continue
        with ExitStack() as processes:
            is_reusable = False
            for definition in alike:
                if not is_reusable:
                    processes.close()
                    process = processes.enter_context(closing(WorkerProcess()))
                try:
                    call = process.call(partial(worker.inspect, definition), timeout_s=LOAD_TIMEOUT_S)
                    info, is_reusable = run_sync(call)
                except (WorkerDied, TimeoutError):
                    raise UsageError(f"importing {definition.spec.python} hung or ended the process") from None
                yield info
