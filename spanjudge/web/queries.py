"""What keeps queries from burdening the process that acknowledges OTLP: a time limit, and a short memory."""

import threading
import time
from collections.abc import Callable, Hashable
from typing import Any, TypeVar

import pyarrow as pa

from spanjudge.storage.folder import Folder
from spanjudge.storage.reader import Reader, Values

TIMEOUT_S = 15
SLOW_S = 0.15
KEPT_FOR_S = 10
MAX_KEPT = 256

T = TypeVar("T")


class TimedReader(Reader):
    """Stops any query that runs too long, whichever function asks it."""

    # Both would gather the rows of many row groups in memory, however large their content.
    SETTINGS = "SET GLOBAL read_ahead_depth = 0; SET GLOBAL enable_caching_operators = false;"

    def __init__(self, folder: Folder, *, timeout_s: float = TIMEOUT_S) -> None:
        super().__init__(folder)
        self._timeout_s = timeout_s

    def table(self, sql: str, values: Values = (), **options: Any) -> pa.Table:
        options.setdefault("timeout_s", self._timeout_s)
        return super().table(sql, values, **options)


class Recent:
    """Totals that were slow to work out, kept for a few seconds. Quick ones are always fresh."""

    def __init__(self) -> None:
        self._kept: dict[Hashable, tuple[float, Any]] = {}
        self._lock = threading.Lock()

    def get(self, key: Hashable, work_out: Callable[[], T]) -> T:
        kept, started = self._kept, time.monotonic()
        if (known := kept.get(key)) and started < known[0]:
            value: T = known[1]
            return value
        value = work_out()
        if (now := time.monotonic()) - started >= SLOW_S:
            with self._lock:
                kept[key] = (now + KEPT_FOR_S, value)
                if len(kept) > MAX_KEPT:
                    del kept[next(iter(kept))]
        return value

    def forget(self) -> None:
        """After a change that someone will look for at once. What is being worked out just now is forgotten too."""
        self._kept = {}
