"""What running evaluators needs: the outcome of an exception, one bounded map, and one way from sync into async."""

import asyncio
import contextvars
import inspect
import threading
from collections.abc import Awaitable, Callable, Coroutine, Iterable
from concurrent.futures import Future
from contextlib import suppress
from typing import Any, TypeVar

from spanjudge.errors import SpanjudgeError, UsageError
from spanjudge.evaluators.result import EvaluationError, Failed, MissingInput, NotApplicable, Skipped

Item = TypeVar("Item")
Result = TypeVar("Result")

MAX_ERROR_CHARS = 2_000


def failure(error: Exception) -> Skipped | Failed:
    """The outcome that an exception from binding or evaluating stands for."""
    if isinstance(error, NotApplicable):
        return Skipped(str(error), error.place if isinstance(error, MissingInput) else None)
    if isinstance(error, EvaluationError):
        return Failed(str(error)[:MAX_ERROR_CHARS], error.retryable, error.metadata, error.waiting)
    message = str(error) if isinstance(error, SpanjudgeError) else described(error)
    return Failed(message[:MAX_ERROR_CHARS], retryable=isinstance(error, TimeoutError | ConnectionError))


def timed_out(timeout_s: float, *, was_blocking: bool) -> Failed:
    """A coroutine most likely waited for a service, and is worth another try. Blocking code would stall its worker."""
    return Failed(f"timed out after {timeout_s:g}s", retryable=not was_blocking)


def described(error: BaseException) -> str:
    return f"{type(error).__name__}: {error}".removesuffix(": ")[:MAX_ERROR_CHARS]


def is_async(function: Callable[..., Any]) -> bool:
    return inspect.iscoroutinefunction(function) or inspect.iscoroutinefunction(type(function).__call__)


async def run_each(
    items: Iterable[Item], work: Callable[[Item], Awaitable[Result]], *, concurrency: int
) -> list[Result]:
    """Await `work` for each item, at most `concurrency` at once, and return the results in the items' order.

    An item is taken only when there is room for it. The first exception cancels the rest and is raised as it is.
    """
    if concurrency < 1:
        raise UsageError(f"concurrency must be at least 1, not {concurrency}")
    results: list[Any] = []
    pending, workers = iter(items), 0

    async def worker() -> None:
        nonlocal workers
        workers += 1
        is_newest = workers < concurrency
        for item in pending:
            if is_newest:  # Each worker that finds an item starts the next, so few items make few tasks.
                is_newest = False
                group.create_task(worker())
            position = len(results)
            results.append(None)
            try:
                results[position] = await work(item)
            except asyncio.CancelledError as error:
                if is_being_cancelled():
                    raise
                # The group would ignore this, and the results would have a hole.
                raise RuntimeError("the work awaited something that was cancelled") from error
            if position % 64 == 0:
                await asyncio.sleep(0)  # Work that never waits must still let Ctrl-C in.

    try:
        async with asyncio.TaskGroup() as group:
            group.create_task(worker())
    except BaseExceptionGroup as errors:
        first = errors.exceptions[0]
    else:
        return results
    raise first


def is_being_cancelled() -> bool:
    task = asyncio.current_task()
    return task is None or task.cancelling() > 0


def run_sync(coroutine: Coroutine[Any, Any, Result]) -> Result:
    """Run a coroutine to its end from sync code, even inside a running loop. Ctrl-C cancels it and waits for it."""
    try:
        asyncio.get_running_loop()
    except RuntimeError:
        pass
    else:
        return _run_in_thread(coroutine)
    # With a factory, the runner leaves the thread's current loop as the caller set it.
    with asyncio.Runner(loop_factory=asyncio.new_event_loop) as runner:
        return runner.run(coroutine)


def _run_in_thread(coroutine: Coroutine[Any, Any, Result]) -> Result:
    loop = asyncio.new_event_loop()
    task = loop.create_task(coroutine, context=contextvars.copy_context())
    ended: Future[None] = Future()

    def run() -> None:
        # The task keeps whatever it raised, for the calling thread.
        with suppress(BaseException), asyncio.Runner(loop_factory=lambda: loop) as runner:
            runner.run(asyncio.wait([task]))
        ended.set_result(None)

    threading.Thread(target=run, name="spanjudge-run-sync", daemon=True).start()
    try:
        ended.result()
    except BaseException:
        with suppress(RuntimeError):  # The loop has just closed.
            loop.call_soon_threadsafe(task.cancel)
        ended.result()
        raise
    return task.result()
