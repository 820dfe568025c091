"""Where an evaluator runs: in this process if it is ours and cannot hang, else in workers that can be killed."""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from contextlib import AbstractContextManager, closing, nullcontext, suppress
from functools import partial
from typing import Any, Protocol

from spanjudge.errors import UsageError
from spanjudge.evaluators.evaluator import Evaluator
from spanjudge.evaluators.judge.client import Judge
from spanjudge.evaluators.judge.hooks import Hooks, current_hooks
from spanjudge.evaluators.result import Failed, Outcome
from spanjudge.evaluators.runner import run_each, run_sync, timed_out
from spanjudge.evaluators.spec import DEFAULT_CODE_TIMEOUT_S
from spanjudge.execution import memory, worker
from spanjudge.execution.assess import Assessment, Case, Preview, assess, assess_now, show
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

Deliver = Callable[[int, Assessment], None]  # takes a case's index
Surround = Callable[[int], AbstractContextManager[object]]  # wraps the judge calls of the case with that index
_Work = Callable[[Sequence[int]], Awaitable[list[Assessment]]]  # assesses the first few of the cases at these indexes


class Pool(Protocol):
    has_unmetered_calls: bool  # whether the evaluator has used the network other than through our judges

    async def assess(self, cases: Sequence[Case], deliver: Deliver, surround: Surround) -> None:
        """Deliver each case's assessment as soon as it is known."""

    async def show(self, cases: Sequence[Case]) -> list[Preview | None]: ...

    def close(self) -> None: ...


class InProcessPool:
    has_unmetered_calls = False

    def __init__(self, evaluator: Evaluator, timeout_s: float | None) -> None:
        self._evaluator, self._timeout_s = evaluator, timeout_s

    async def assess(self, cases: Sequence[Case], deliver: Deliver, surround: Surround = nullcontext) -> None:
        async def one(index: int) -> None:
            with surround(index):
                deliver(index, await assess(self._evaluator, cases[index], timeout_s=self._timeout_s))

        if self._evaluator.is_async:  # the judge's limiter decides how many are really under way
            try:
                async with asyncio.TaskGroup() as group:  # all at once, so that they line up ahead of a later batch
                    for index in range(len(cases)):
                        group.create_task(one(index))
            except ExceptionGroup as errors:
                raise errors.exceptions[0] from None
        else:
            for index, case in enumerate(cases):
                deliver(index, assess_now(self._evaluator, case))

    async def show(self, cases: Sequence[Case]) -> list[Preview | None]:
        return [show(self._evaluator, case) for case in cases]

    def close(self) -> None:
        pass


class WorkerPool:
    """Gives cases to processes in batches, and finds the case that hangs or kills one."""

    def __init__(self, processes: Processes, timeout_s: float) -> None:
        self._processes, self._timeout_s = processes, timeout_s
        self._batch = 256
        self.has_unmetered_calls = False

    async def assess(self, cases: Sequence[Case], deliver: Deliver, surround: Surround = nullcontext) -> None:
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
            except (WorkerDied, TimeoutError):
                left = left[await self._find_culprit(some, work, deliver) :]
            else:
                for index, assessment in zip(some, done, strict=False):
                    deliver(index, assessment)
                left, self._batch = left[len(done) :], max(2 * len(done), 64)

    async def _find_culprit(self, suspects: range, work: _Work, deliver: Deliver) -> int:
        """Assess cases one at a time, until one of them hangs or kills its worker. Returns how many are done."""

        async def alone(index: int) -> Assessment:
            with suppress(WorkerDied):  # one death may be no fault of the case: a kill, a leak
                return (await work([index]))[0]
            return (await work([index]))[0]

        for done, index in enumerate(suspects, 1):
            try:
                deliver(index, await alone(index))
            except WorkerDied as error:
                deliver(index, (0, Failed(str(error))))
                return done
            except TimeoutError:
                deliver(index, (0, timed_out(self._timeout_s, was_blocking=True)))
                return done
        return len(suspects)

    async def _work(self, cases: Sequence[Case], surround: Surround, indexes: Sequence[int]) -> list[Assessment]:
        def hooks_of(position: int) -> Hooks:
            with surround(indexes[position]):
                return current_hooks()

        async def call() -> list[Assessment]:
            calls = JudgeCalls(hooks_of)
            try:
                return await self._processes.call(work, some, calls.answer, timeout_s=limit_s)
            finally:
                self.has_unmetered_calls |= calls.has_unmetered
                calls.close()

        work, some = partial(worker.work, timeout_s=self._timeout_s), [cases[index] for index in indexes]
        limit_s = worker.SLICE_S + self._timeout_s + KILL_AFTER_S
        for _ in range(LOSSES_PER_CALL):
            with suppress(WorkerLost):
                return await call()
        return await call()


def open_pool(
    definition: EvaluatorDefinition,
    version: str,
    *,
    built: Evaluator | None = None,
    judges: dict[str, Judge] | None = None,
    processes: StartProcesses = LocalProcesses,
) -> Pool:
    """The place for a config's evaluator to run. Those that run here with the same `judges` share their clients.

    `built` is for a caller that runs users' code itself. It needs a worker only to stop code that blocks.
    """
    spec = definition.spec
    if spec.isolated and not (built and built.is_async):
        return WorkerPool(processes(definition, version), spec.timeout_s or DEFAULT_CODE_TIMEOUT_S)
    return InProcessPool(built or definition.build(judges), spec.timeout_s)


async def outcomes(pool: Pool, records: Sequence[dict[str, Any]], surround: Surround = nullcontext) -> list[Outcome]:
    """Evaluate records that are no stored target's, and so have no result to compare with."""
    found: dict[int, Outcome] = {}

    def deliver(index: int, assessment: Assessment) -> None:
        assert assessment is not None
        found[index] = assessment[1]

    await pool.assess([Case(record, partial=False, known=None) for record in records], deliver, surround)
    return [found[index] for index in range(len(records))]


def inspect_evaluator(definition: EvaluatorDefinition) -> EvaluatorInfo:
    """Build the evaluator to learn its version and inputs; a user's, in a process of its own."""
    memory.limit_bytes()  # a bad setting is reported here, and not by workers that die as they start
    if not definition.spec.python:
        return EvaluatorInfo.of(definition)
    with closing(WorkerProcess()) as process:
        try:
            return run_sync(process.call(partial(EvaluatorInfo.of, definition), timeout_s=LOAD_TIMEOUT_S))
        except (WorkerDied, TimeoutError):
            raise UsageError(f"importing {definition.spec.python} hung or ended the process") from None
