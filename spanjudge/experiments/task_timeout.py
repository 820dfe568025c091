"""A time limit on each call of a task. Tasks are often closures, so they cannot go to a process that can be killed."""

import asyncio
import inspect
import threading
import time
from collections.abc import Awaitable, Callable
from concurrent.futures import Future, wait
from contextvars import copy_context
from dataclasses import replace
from typing import Any

from spanjudge.durations import seconds
from spanjudge.errors import UsageError
from spanjudge.experiments.datasets.examples import Example
from spanjudge.experiments.execution import Task


def with_timeout(task: Task, timeout: float | str | None) -> Task:
    """The task, made to raise TimeoutError when a call takes too long. A late answer is never used."""
    if timeout is None:
        return task
    if not 0 < (limit_s := seconds(timeout)) < threading.TIMEOUT_MAX:
        raise UsageError(f"timeout must be a finite time above 0, or None for no limit, not {timeout!r}")
    late = f"timed out after {limit_s:g}s"

    async def awaited(answer: Awaitable[Any], deadline: float) -> Any:
        try:
            async with asyncio.timeout(deadline - time.monotonic()) as limit:
                output = await answer
        except Exception:
            if not limit.expired():
                raise
        # The task may have caught its cancellation, or blocked the loop so that none came.
        if limit.expired() or time.monotonic() > deadline:
            raise TimeoutError(late)
        return output

    def call(example: Example) -> Any:
        deadline = time.monotonic() + limit_s
        if task.is_async:
            return awaited(task.call(example), deadline)
        ending = _in_thread(lambda: task.call(example))
        if not wait([ending], limit_s).done:
            raise TimeoutError(late)
        returned = ending.result()
        return awaited(returned, deadline) if inspect.iscoroutine(returned) else returned

    return replace(task, call=call)


def _in_thread(function: Callable[[], Any]) -> Future[Any]:
    """Start a call that can be left behind. An executor's thread would hold up the exit."""
    ending: Future[Any] = Future()

    def run() -> None:
        try:
            ending.set_result(function())
        except BaseException as error:
            ending.set_exception(error)

    threading.Thread(target=copy_context().run, args=(run,), name="spanjudge-timed-task", daemon=True).start()
    return ending
