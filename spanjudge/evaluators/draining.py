"""Stops work without wasting what is being paid for: the calls under way end, and no other begins."""

import asyncio
from collections.abc import AsyncIterator, Coroutine
from contextlib import AbstractAsyncContextManager, asynccontextmanager, nullcontext
from contextvars import ContextVar, copy_context
from typing import Any, TypeVar

T = TypeVar("T")


class Drain:
    """Knows the calls under way in the tasks that it has started."""

    def __init__(self) -> None:
        self.calls = 0
        self._is_closed = False
        self._idle = asyncio.Event()

    def start(self, work: Coroutine[Any, Any, T]) -> asyncio.Task[T]:
        context = copy_context()
        context.run(_drain.set, self)
        return asyncio.create_task(work, context=context)

    def close(self) -> None:
        """From here on, a task that comes to a call waits there until it is cancelled."""
        self._is_closed = True

    async def idle(self) -> None:
        while self.calls:
            self._idle.clear()
            await self._idle.wait()

    @asynccontextmanager
    async def _call(self) -> AsyncIterator[None]:
        if self._is_closed:
            await asyncio.Event().wait()
        self.calls += 1
        token = _drain.set(None)  # a call within this one is part of it
        try:
            yield
        finally:
            _drain.reset(token)
            self.calls -= 1
            self._idle.set()


_drain: ContextVar[Drain | None] = ContextVar("drain", default=None)


def paid_call() -> AbstractAsyncContextManager[None]:
    """Surrounds a request to a judge or a worker. Its result must be delivered with no further wait."""
    drain = _drain.get()
    return drain._call() if drain else nullcontext()
