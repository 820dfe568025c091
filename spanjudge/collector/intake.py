"""What the receivers share: a request is checked, committed to the inbox, and only then answered."""

import asyncio
import logging
import math
import shutil
import time
from collections import Counter
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

from spanjudge.collector.checking import Checked, check
from spanjudge.collector.limits import MAX_REQUEST_BYTES, BadRequest, TooLarge
from spanjudge.collector.otlp.messages import Signal
from spanjudge.errors import StorageUnavailable
from spanjudge.storage.inbox import Encoding, Entry, Inbox

UPLOAD_TIMEOUT_S = 30  # no stock exporter waits longer for its answer
CHECKED_ON_LOOP_BYTES = 4 << 20  # up to here a check takes a few milliseconds
LOG_EVERY_S = 10
DISK_RESERVE_BYTES = 256 << 20  # or an eighth of a small disk

log = logging.getLogger(__name__)


class Intake:
    """Takes requests on one event loop, holding at most twice `max_request_bytes` of them in memory."""

    def __init__(
        self, inbox: Inbox, *, max_request_bytes: int = MAX_REQUEST_BYTES, upload_timeout_s: float = UPLOAD_TIMEOUT_S
    ) -> None:
        self.max_request_bytes = max_request_bytes
        self.upload_timeout_s = upload_timeout_s
        self._inbox = inbox
        self._free_bytes = 2 * max_request_bytes
        self._waiting: list[tuple[Checked, asyncio.Future[str | None]]] = []
        self._refusals: Counter[str] = Counter()
        self._logged_at: dict[str, float] = {}
        self._committing: asyncio.Task[None] | None = None
        # Threads of its own: a slow page must not hold up a commit, and large requests are decoded one at a time.
        self._committer = ThreadPoolExecutor(1, "commit")
        self._checker = ThreadPoolExecutor(1, "check")

    @contextmanager
    def request(self) -> Iterator[Callable[[int], None]]:
        """Surrounds the whole of one request, and counts it if it fails.

        Yields `hold(size)`, to be called for the bytes of the body as they come. It raises `TooLarge`, or
        `StorageUnavailable` if other requests have taken the memory.
        """
        held = 0

        def hold(size: int) -> None:
            nonlocal held
            self.check_size(held + size)
            if size > self._free_bytes:
                raise StorageUnavailable("the server is busy with other requests; try again")
            held += size
            self._free_bytes -= size

        try:
            yield hold
        except BadRequest as error:
            self._count_refusal("requests_bad", error)
            raise
        except StorageUnavailable as error:
            self._count_refusal("requests_refused", error)
            raise
        finally:
            self._free_bytes += held

    def check_size(self, size: int) -> None:
        if size > self.max_request_bytes:
            limit = f"{self.max_request_bytes / 2**20:g} MiB"
            raise TooLarge(f"the request is larger than {limit} once inflated; send smaller batches")

    async def submit(self, body: bytes, signal: Signal, encoding: Encoding) -> Checked:
        """Returns once the request is on disk. Raises `BadRequest`, or `StorageUnavailable` if a retry may work."""
        loop = asyncio.get_running_loop()
        if len(body) <= CHECKED_ON_LOOP_BYTES:
            checked = check(body, signal, encoding)
        else:
            checked = await loop.run_in_executor(self._checker, check, body, signal, encoding)
        stored = loop.create_future()
        self._waiting.append((checked, stored))
        self._start_committing()
        if failure := await stored:  # text, since an exception in the future would keep the body alive in a cycle
            raise StorageUnavailable(failure)
        if checked.rejected:  # SDKs pass over a partial success in silence
            self._warn("rejected", f"Part of a request was not stored. {checked.message}")
        return checked

    async def close(self) -> None:
        """Finish the commits under way. Call it once the receivers have stopped."""
        if self._committing:
            await self._committing
        self._committer.shutdown()
        self._checker.shutdown(wait=False, cancel_futures=True)

    def _count_refusal(self, counter: str, error: Exception) -> None:
        self._refusals[counter] += 1
        self._warn(counter, f"A request was refused: {error}")
        self._start_committing()

    def _warn(self, topic: str, message: str) -> None:
        now = time.monotonic()
        if now - self._logged_at.get(topic, -math.inf) >= LOG_EVERY_S:
            self._logged_at[topic] = now
            log.warning("%s", message)

    def _start_committing(self) -> None:
        if self._committing is None or self._committing.done():
            self._committing = asyncio.create_task(self._commit_all())

    async def _commit_all(self) -> None:
        """Whatever comes during one commit shares the next. Refusals that cannot be saved wait for a later one."""
        saved = True
        while self._waiting or (self._refusals and saved):
            saved = await self._commit()

    async def _commit(self) -> bool:
        batch = [(checked, stored) for checked, stored in self._waiting if not stored.cancelled()]
        self._waiting = []
        refusals, self._refusals = self._refusals, Counter()
        counts = refusals.copy()
        for checked, _ in batch:
            counts.update(checked.counts)
        entries = [entry for checked, _ in batch for entry in checked.entries]
        failure = None
        try:
            await asyncio.get_running_loop().run_in_executor(self._committer, self._put, entries, counts)
        except Exception as error:  # whatever the cause, nothing was stored and the senders must try again
            failure = str(error) or type(error).__name__
            self._refusals += refusals
        for _, stored in batch:
            if not stored.cancelled():
                stored.set_result(failure)
        return failure is None

    def _put(self, entries: list[Entry], counts: Counter[str]) -> None:
        """Leaves the writer room to work. An inbox that took the last of the disk could never be emptied."""
        disk = shutil.disk_usage(self._inbox.database.path.parent)
        reserve = min(DISK_RESERVE_BYTES, disk.total // 8)
        if entries:
            # A request is on disk three times at worst: in SQLite's log, in the inbox and in a table.
            needed = reserve + self._inbox.progress().waiting_bytes + 3 * sum(entry.size for entry in entries)
        else:
            needed = reserve // 2  # refusals are still counted
        if disk.free < needed:
            raise StorageUnavailable(f"the data folder's disk is nearly full ({disk.free >> 20} MiB free); try again")
        self._inbox.put(entries, counts)
