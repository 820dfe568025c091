"""The workspace of the pages and the API. It shares its process with the receivers, so it spares that process."""

import copy
import threading
import time
from collections.abc import Callable, Hashable, Sequence
from functools import cached_property, partial
from typing import Any, TypeVar

from anyio import from_thread

from spanjudge.server.backfills import BackfillProcesses
from spanjudge.server.front import Front
from spanjudge.server.worker import call_method
from spanjudge.server.workers import Workers
from spanjudge.server.workspace import ServedWorkspace, TimedReader
from spanjudge.storage.lookup import members
from spanjudge.storage.parts import PART_BYTES, large_bytes
from spanjudge.storage.reader import Row
from spanjudge.workspace import Workspace

TIMEOUT_S = 15
SLOW_S = 0.15
KEPT_FOR_S = 10
MAX_KEPT = 256
SMALL_EXPERIMENTS_BYTES = 256 << 10  # about a thousand short runs

T = TypeVar("T")


class FrontWorkspace(ServedWorkspace):
    def __init__(self, front: Front) -> None:
        super().__init__(front.store, front.monitoring)
        self.store = copy.copy(front.store)  # whose functions, such as `get_experiment`, then come here too
        self.store.workspace = self
        self.state, self.monitoring = front.state, front.monitoring
        self.workers = Workers(front.store.folder.path, front.monitoring)
        self._kept: dict[Hashable, tuple[float, Any]] = {}
        self._keeping = threading.Lock()

    @cached_property
    def reader(self) -> TimedReader:
        return TimedReader(self.store.folder, timeout_s=TIMEOUT_S)

    @property
    def background_backfills(self) -> BackfillProcesses:
        return self.monitoring.backfills

    def catch_up(self) -> None:
        """A page shows what is stored, and does not wait for the writer."""

    def total(self, key: Hashable, work_out: Callable[[], T]) -> T:
        """One that was slow to work out is kept for a few seconds. Quick ones are always fresh."""
        kept, started = self._kept, time.monotonic()
        if (known := kept.get(key)) and started < known[0]:
            value: T = known[1]
            return value
        value = work_out()
        if (now := time.monotonic()) - started >= SLOW_S:
            with self._keeping:
                kept[key] = (now + KEPT_FOR_S, value)
                if len(kept) > MAX_KEPT:
                    del kept[next(iter(kept))]
        return value

    def forget_totals(self) -> None:
        """After a change that someone will look for at once. What is being worked out just now is forgotten too."""
        self._kept = {}

    async def in_worker(self, method: Callable[..., T], *arguments: object, **named: object) -> T:
        """Call one of a service's methods in a worker process, for which no page has to wait."""
        service = method.__module__.rpartition(".")[2]
        result: T = await self.workers.call(service, partial(call_method, service, method.__name__, arguments, named))
        return result

    def with_whole_spans(self, targets: Sequence[Row] | None, work: Callable[[Workspace], T]) -> T:
        """In a route's thread, do work that reads these targets, or with None any. Large ones go to a worker."""
        if large_bytes(self.reader, None if targets is None else self._spans_of(targets)) > PART_BYTES:
            return from_thread.run(self.workers.call, "pages", work)
        return work(self)

    def with_experiments(self, ids: Sequence[str], work: Callable[[Workspace], T]) -> T:
        """The same for work that loads these experiments."""
        if sum(map(self.experiments.stored_bytes, ids)) > SMALL_EXPERIMENTS_BYTES:
            return from_thread.run(self.workers.call, "pages", work)
        return work(self)

    def _spans_of(self, targets: Sequence[Row]) -> list[int]:
        traces = list({row["trace_id"] for row in targets if row.get("trace_id")})
        sessions = list({row["session_id"] for row in targets if row.get("session_id") and not row.get("trace_id")})
        seqs = members(self.reader, "trace", traces) if traces else []
        return seqs + (members(self.reader, "session", sessions) if sessions else [])
