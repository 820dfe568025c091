"""Finds a provider's rate and keeps to it. One limiter serves every thread and event loop that uses its judge."""

import asyncio
import threading
import time
from collections import deque
from contextlib import suppress

from spanjudge.evaluators.judge.settings import Limits

FIRST_WINDOW = 8
SHRINK = 0.7
MAX_BACKOFF_S = 30


class Limiter:
    """A window of calls in flight, entered in order of arrival, and a clock that spaces their requests.

    The window doubles with each round trip until the provider first pushes back. From then on it shrinks at each push
    back and grows slowly, and requests are spread over a round trip, so that the next limit is met by one request and
    not by a burst.
    """

    def __init__(self, limits: Limits, *, slow_s: float) -> None:
        self._limits, self._slow_s = limits, slow_s
        self._lock = threading.RLock()
        self._window: float = min(FIRST_WINDOW, limits.concurrency)
        self._active = 0
        self._queue: deque[asyncio.Future[None]] = deque()
        self._latency_s = 0.0
        self._next_start = 0.0
        self._shrunk_at: float | None = None
        self.refusals = 0
        """Rounds of 429s since the last success."""

    async def __aenter__(self) -> None:
        with self._lock:
            if not self._queue and self._active + 1 <= self._window:
                self._active += 1
                return
            self._queue.append(slot := asyncio.get_running_loop().create_future())
        try:
            await slot
        except asyncio.CancelledError:
            if slot.done() and not slot.cancelled():
                self._release()
            raise

    async def __aexit__(self, *_: object) -> None:
        self._release()

    async def turn(self, tokens: int) -> None:
        """Wait until a request of about this size may be sent."""
        while True:
            with self._lock:
                now, shrunk_at = time.monotonic(), self._shrunk_at
                start = max(now, self._next_start)
                self._next_start = start + self._gap_s(tokens)
            if start <= now:
                return
            await asyncio.sleep(start - now)
            if shrunk_at == self._shrunk_at:  # Otherwise the provider pushed back meanwhile, and the turn is void.
                return

    def succeeded(self, latency_s: float, *, unforeseen_tokens: int) -> None:
        with self._lock:
            self.refusals = 0
            self._latency_s += (latency_s - self._latency_s) * (0.1 if self._latency_s else 1)
            if self._limits.tokens_per_minute:
                self._next_start += max(0, unforeseen_tokens) * 60 / self._limits.tokens_per_minute
            if latency_s > self._slow_s:
                # A server that queues instead of refusing shows its limit as latency.
                self._window = max(1, self._window - 0.5)
            elif self._queue:
                per_round = max(1, self._window / 20) * min(1, self._latency_s)
                step = 1 if self._shrunk_at is None else per_round / self._window
                self._window = min(self._limits.concurrency, self._window + step)

    def refused(self, sent_at: float, retry_after_s: float | None) -> None:
        """Hold every request back after a 429."""
        with self._lock:
            now = time.monotonic()
            if self.overloaded(sent_at):
                self.refusals += 1
                backoff_s = min(MAX_BACKOFF_S, 0.25 * 2 ** min(self.refusals, 10))
                self._next_start = now + (backoff_s if retry_after_s is None else retry_after_s)
            elif retry_after_s:
                self._next_start = max(self._next_start, now + retry_after_s)

    def overloaded(self, sent_at: float) -> bool:
        """Shrink the window, unless it has shrunk since this request was sent: one burst is one signal."""
        with self._lock:
            if self._shrunk_at is not None and sent_at < self._shrunk_at:
                return False
            self._window, self._shrunk_at = max(1, self._window * SHRINK), time.monotonic()
            return True

    def _gap_s(self, tokens: int) -> float:
        limits = self._limits
        return max(
            0 if self._shrunk_at is None else 0.9 * self._latency_s / self._window,
            60 / limits.requests_per_minute if limits.requests_per_minute else 0,
            60 * tokens / limits.tokens_per_minute if limits.tokens_per_minute else 0,
        )

    def _release(self) -> None:
        with self._lock:
            self._active -= 1
            while self._queue and self._active + 1 <= self._window:
                slot = self._queue.popleft()
                if not slot.cancelled():
                    with suppress(RuntimeError):  # Its loop has closed.
                        slot.get_loop().call_soon_threadsafe(self._grant, slot)
                        self._active += 1

    def _grant(self, slot: asyncio.Future[None]) -> None:
        if slot.cancelled():
            self._release()
        else:
            slot.set_result(None)
