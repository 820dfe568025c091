"""A few requests at a time, since each waits long for a distant bucket."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

AT_ONCE = 4  # each may hold a whole data file in memory

Item = TypeVar("Item")
Result = TypeVar("Result")


def overlapped(transfer: Callable[[Item], Result], items: Iterable[Item]) -> Iterator[Result]:
    """Like `map`. Unlike an executor's own, it runs only a few items ahead."""
    with ThreadPoolExecutor(AT_ONCE, "transfer") as pool:
        started: deque[Future[Result]] = deque()
        for item in items:
            started.append(pool.submit(transfer, item))
            if len(started) == AT_ONCE:
                yield started.popleft().result()
        yield from (each.result() for each in started)
