"""Blocking calls from the event loop, at a few microseconds each.

`run_in_executor` wakes the loop once for each call, which costs more than a quick task does, and its threads hold up
the exit after Ctrl-C. Here all the calls that have ended share one wake-up, and the threads are daemons.
"""

import asyncio
import threading
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from contextvars import Context, copy_context
from queue import SimpleQueue
from typing import Any, TypeVar

Result = TypeVar("Result")
_Ending = asyncio.Future[tuple[Any, BaseException | None]]


class Threads:
    """Makes at most `size` calls at once, in the order in which they were asked for."""

    def __init__(self, size: int) -> None:
        self.loop = asyncio.get_running_loop()
        self._size, self._started = size, 0
        self._waiting: SimpleQueue[tuple[_Ending, Context, Callable[[], Any]] | None] = SimpleQueue()
        self._ended: deque[tuple[_Ending, Any, BaseException | None]] = deque()
        self._is_waking = self._is_closed = False

    async def call(self, function: Callable[[], Result]) -> Result:
        ending: _Ending = self.loop.create_future()
        self._waiting.put((ending, copy_context(), function))
        if self._started < self._size:
            self._started += 1
            threading.Thread(target=self._serve, name="spanjudge-task", daemon=True).start()
        value, error = await ending
        if error is not None:
            raise error
        return value  # type: ignore[no-any-return]

    def close(self) -> None:
        """Start no more calls. One that is under way cannot be stopped, and is not waited for."""
        self._is_closed = True
        for _ in range(self._started):
            self._waiting.put(None)

    def _serve(self) -> None:
        while (call := self._waiting.get()) and not self._is_closed:
            ending, context, function = call
            try:
                self._ended.append((ending, context.run(function), None))
            except BaseException as error:
                self._ended.append((ending, None, error))
                self._is_closed |= isinstance(error, KeyboardInterrupt)
            if not self._is_waking:
                self._is_waking = True
                with suppress(RuntimeError):  # The loop has closed.
                    self.loop.call_soon_threadsafe(self._deliver)

    def _deliver(self) -> None:
        self._is_waking = False  # Before looking, so that a call which ends meanwhile wakes the loop again.
        while self._ended:
            ending, value, error = self._ended.popleft()
            if not ending.done():
                ending.set_result((value, error))
