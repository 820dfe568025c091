"""Where an evaluator runs: in this process if it is ours and cannot hang, else in workers that can be killed."""

import asyncio
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Protocol, TypeVar

from pebble import ProcessExpired, ProcessPool

from spanjudge.errors import UsageError
from spanjudge.evaluators.evaluator import Evaluator
from spanjudge.evaluators.result import Failed
from spanjudge.evaluators.runner import run_each
from spanjudge.processes import SPAWN
from spanjudge.scheduler import worker
from spanjudge.scheduler.assess import Assessment, Case, Shown, assess, assess_now, show
from spanjudge.scheduler.recipes import Recipe, Signature

LOAD_TIMEOUT_S = 300  # for importing a user's module, which may load a model
KILL_AFTER_S = 1  # past an evaluator's own timeout

T = TypeVar("T")
Deliver = Callable[[int, Assessment], None]  # takes a case's index
Surround = Callable[[int], AbstractContextManager[object]]  # wraps the judge calls of the case with that index


class Pool(Protocol):
    async def assess(self, cases: Sequence[Case], deliver: Deliver, surround: Surround) -> None:
        """Deliver each case's assessment as soon as it is known."""

    async def show(self, cases: Sequence[Case]) -> list[Shown | None]: ...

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

    async def show(self, cases: Sequence[Case]) -> list[Shown | None]:
        return [show(self._evaluator, case) for case in cases]

    def close(self) -> None:
        pass


class WorkerDied(Exception):
    """A worker's process ended in the middle of a call."""


class Workers:
    """Long-lived processes, started on first use. One that dies is replaced."""

    def __init__(self, recipe: Recipe, version: str) -> None:
        self._recipe, self._version = recipe, version
        self._processes = ProcessPool(recipe.spec.workers, initializer=worker.start, initargs=[recipe], context=SPAWN)
        self._batch = 256

    async def assess(self, cases: Sequence[Case], deliver: Deliver, surround: Surround = nullcontext) -> None:
        count = self._recipe.spec.workers
        shares = [range(first, len(cases), count) for first in range(count)]
        await run_each(shares, lambda share: self._work_through(share, cases, deliver), concurrency=count)

    async def show(self, cases: Sequence[Case]) -> list[Shown | None]:
        return await self._call(worker.show_all, self._recipe, cases, timeout_s=LOAD_TIMEOUT_S)

    def close(self) -> None:
        self._processes.stop()  # type: ignore[no-untyped-call]
        self._processes.join()

    async def _work_through(self, left: range, cases: Sequence[Case], deliver: Deliver) -> None:
        suspects = 0  # after a death, the cases of that call go one at a time until the culprit shows
        while left:
            some = left[: 1 if suspects else self._batch]
            try:
                done = await self._work([cases[index] for index in some])
                suspects, self._batch = max(suspects - 1, 0), self._batch if suspects else max(2 * len(done), 64)
            except (WorkerDied, TimeoutError) as error:
                if len(some) > 1:
                    suspects = len(some)
                    continue
                hung = isinstance(error, TimeoutError)
                done, suspects = (
                    [(0, worker.timed_out(worker.time_limit_s(self._recipe)) if hung else Failed(str(error)))],
                    0,
                )
            for index, assessment in zip(some, done, strict=False):
                deliver(index, assessment)
            left = left[len(done) :]

    async def _work(self, cases: Sequence[Case]) -> list[Assessment]:
        timeout_s = worker.SLICE_S + worker.time_limit_s(self._recipe) + KILL_AFTER_S
        return await self._call(worker.work, self._recipe, self._version, cases, timeout_s=timeout_s)

    async def _call(self, function: Callable[..., T], *arguments: object, timeout_s: float) -> T:
        try:
            return await asyncio.wrap_future(self._processes.schedule(function, [*arguments], timeout=timeout_s))
        except ProcessExpired as error:
            cause = (
                "it used half the machine's memory"
                if error.exitcode == worker.OUT_OF_MEMORY
                else f"code {error.exitcode}"
            )
            raise WorkerDied(f"the evaluator's process exited ({cause})") from None


def signature(recipe: Recipe) -> Signature:
    """Build the evaluator to learn its version and inputs; a user's, in a process of its own."""
    if not recipe.spec.python:
        return Signature.of(recipe.build())
    with ProcessPool(1, initializer=worker.start, context=SPAWN) as pool:
        try:
            return pool.schedule(worker.describe, [recipe], timeout=LOAD_TIMEOUT_S).result()
        except (ProcessExpired, TimeoutError):
            raise UsageError(f"importing {recipe.spec.python} hung or ended the process") from None
