"""Where an evaluator runs: in this process if it is ours and cannot hang, else in workers that can be killed."""

import asyncio
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from contextlib import AbstractContextManager, nullcontext, suppress
from functools import partial
from typing import Any, Protocol, TypeVar

from pebble import CONSTS, ProcessExpired, ProcessPool

from spanjudge.errors import SpanjudgeError, UsageError
from spanjudge.evaluators.evaluator import Evaluator
from spanjudge.evaluators.result import Failed, Outcome
from spanjudge.evaluators.runner import run_each, timed_out
from spanjudge.execution import memory, worker
from spanjudge.execution.assess import Assessment, Case, Preview, assess, assess_now, show
from spanjudge.execution.definition import EvaluatorDefinition, EvaluatorInfo
from spanjudge.processes import SPAWN

LOAD_TIMEOUT_S = 300  # for importing a user's module, which may load a model
MAX_STARTS = 5
KILL_AFTER_S = 1  # past an evaluator's own timeout

# Between SIGTERM and SIGKILL. A worker holds nothing to save, and one that hangs in C code never hears the first.
CONSTS.term_timeout = 0.5

T = TypeVar("T")
Work = Callable[[EvaluatorDefinition, Sequence[Case]], T]  # runs in a worker
Deliver = Callable[[int, Assessment], None]  # takes a case's index
Surround = Callable[[int], AbstractContextManager[object]]  # wraps the judge calls of the case with that index


class Pool(Protocol):
    async def assess(self, cases: Sequence[Case], deliver: Deliver, surround: Surround) -> None:
        """Deliver each case's assessment as soon as it is known."""

    async def show(self, cases: Sequence[Case]) -> list[Preview | None]: ...

    def close(self) -> None: ...


class InProcess:
    def __init__(self, evaluator: Evaluator, timeout_s: float | None) -> None:
        self._evaluator, self._timeout_s = evaluator, timeout_s

    async def assess(self, cases: Sequence[Case], deliver: Deliver, surround: Surround = nullcontext) -> None:
        async def one(index: int) -> None:
            with surround(index):
                deliver(index, await assess(self._evaluator, cases[index], timeout_s=self._timeout_s))

        if self._evaluator.is_async:  # the judge's limiter decides how many are really under way
            await run_each(range(len(cases)), one, concurrency=max(len(cases), 1))
        else:
            for index, case in enumerate(cases):
                deliver(index, assess_now(self._evaluator, case))

    async def show(self, cases: Sequence[Case]) -> list[Preview | None]:
        return [show(self._evaluator, case) for case in cases]

    def close(self) -> None:
        pass


class WorkerDied(Exception):
    """A worker's process ended in the middle of a call."""


class Processes(Protocol):
    """The worker processes of one definition, here or on other machines. One that dies is replaced."""

    @property
    def count(self) -> int: ...

    async def call(self, function: Work[T], cases: Sequence[Case], *, timeout_s: float) -> T:
        """Run `function(definition, cases)` in one of them. Raises WorkerDied, or TimeoutError after killing it."""

    def close(self) -> None: ...


StartProcesses = Callable[[EvaluatorDefinition], Processes]


class LocalProcesses:
    """Long-lived, and started on first use.

    Each has a pool to itself, which is dropped when it dies: a pebble pool does not survive a worker that is killed
    while idle or in the middle of a message.
    """

    def __init__(self, definition: EvaluatorDefinition, count: int | None = None) -> None:
        self._definition, self.count = definition, count or definition.spec.workers
        self._pools = [self._new_pool() for _ in range(self.count)]
        self._free: asyncio.LifoQueue[int] = asyncio.LifoQueue()
        for slot in range(self.count):
            self._free.put_nowait(slot)

    async def call(self, function: Work[T], cases: Sequence[Case], *, timeout_s: float) -> T:
        slot = await self._free.get()
        try:
            for _ in range(MAX_STARTS):
                with suppress(BrokenProcessPool):  # it died before it took the call, so the call is not to blame
                    if (pool := self._pools[slot]).active:
                        called = pool.schedule(function, [self._definition, cases], timeout=timeout_s)
                        # pebble's own limit counts only from when the worker takes the call.
                        async with asyncio.timeout(LOAD_TIMEOUT_S + timeout_s):
                            return await asyncio.wrap_future(called)
                await self._replace(slot)
            raise SpanjudgeError(
                f"the process of {self._definition.name} ended {MAX_STARTS} times while it was starting"
            )
        except ProcessExpired as error:
            await self._replace(slot)
            cause = memory.explanation() if error.exitcode == memory.EXIT_CODE else f"code {error.exitcode}"
            raise WorkerDied(f"the evaluator's process exited ({cause})") from None
        finally:
            self._free.put_nowait(slot)

    def close(self) -> None:
        _stop(*self._pools)

    def _new_pool(self) -> ProcessPool:
        return ProcessPool(1, initializer=worker.start, initargs=[self._definition], context=SPAWN)

    async def _replace(self, slot: int) -> None:
        old, self._pools[slot] = self._pools[slot], self._new_pool()
        await asyncio.to_thread(_stop, old)


def _stop(*pools: ProcessPool) -> None:
    for pool in pools:
        pool.stop()  # type: ignore[no-untyped-call]
    with ThreadPoolExecutor(len(pools)) as threads:  # or the waits for hung workers would add up
        list(threads.map(ProcessPool.join, pools))


class Workers:
    """Gives cases to processes in batches, and finds the case that hangs or kills one."""

    def __init__(self, definition: EvaluatorDefinition, version: str, start: StartProcesses = LocalProcesses) -> None:
        self._definition, self._version = definition, version
        self._processes = start(definition)
        self._batch = 256

    async def assess(self, cases: Sequence[Case], deliver: Deliver, surround: Surround = nullcontext) -> None:
        count = self._processes.count
        shares = [range(first, len(cases), count) for first in range(count)]
        await run_each(shares, lambda share: self._work_through(share, cases, deliver), concurrency=count)

    async def show(self, cases: Sequence[Case]) -> list[Preview | None]:
        return await self._processes.call(worker.show_all, cases, timeout_s=LOAD_TIMEOUT_S)

    def close(self) -> None:
        self._processes.close()

    async def _work_through(self, left: range, cases: Sequence[Case], deliver: Deliver) -> None:
        while left:
            some = left[: self._batch]
            try:
                done = await self._work([cases[index] for index in some])
            except (WorkerDied, TimeoutError):
                left = left[await self._find_culprit(some, cases, deliver) :]
            else:
                for index, assessment in zip(some, done, strict=False):
                    deliver(index, assessment)
                left, self._batch = left[len(done) :], max(2 * len(done), 64)

    async def _find_culprit(self, suspects: range, cases: Sequence[Case], deliver: Deliver) -> int:
        """Assess cases one at a time, until one of them hangs or kills its worker. Returns how many are done."""
        for done, index in enumerate(suspects, 1):
            try:
                deliver(index, await self._work_alone(cases[index]))
            except WorkerDied as error:
                deliver(index, (0, Failed(str(error))))
                return done
            except TimeoutError:
                deliver(index, (0, timed_out(worker.time_limit_s(self._definition), was_blocking=True)))
                return done
        return len(suspects)

    async def _work_alone(self, case: Case) -> Assessment:
        with suppress(WorkerDied):  # one death may be no fault of the case: a kill, a leak
            return (await self._work([case]))[0]
        return (await self._work([case]))[0]

    async def _work(self, cases: Sequence[Case]) -> list[Assessment]:
        timeout_s = worker.SLICE_S + worker.time_limit_s(self._definition) + KILL_AFTER_S
        return await self._processes.call(partial(worker.work, version=self._version), cases, timeout_s=timeout_s)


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
    with ProcessPool(1, initializer=worker.start, context=SPAWN) as pool:
        try:
            return pool.schedule(worker.describe, [definition], timeout=LOAD_TIMEOUT_S).result()
        except (ProcessExpired, TimeoutError):
            raise UsageError(f"importing {definition.spec.python} hung or ended the process") from None
