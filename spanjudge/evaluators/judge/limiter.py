"""Finds a provider's rate and keeps to it. One limiter serves every thread and event loop that uses its judge."""

import asyncio
import math
import threading
import time
from collections import deque
from contextlib import suppress

from spanjudge import open_files
from spanjudge.evaluators.judge.chance import ChanceRefusals
from spanjudge.evaluators.judge.settings import Limits

FIRST_WINDOW = 16
MAX_BACKOFF_S = 30

_busy: set["Limiter"] = set()  # those with calls in flight


class _Line:
    """Tasks of one loop that wake in the order in which they came. Timers for the same moment ring in any order."""

    def __init__(self, key: object) -> None:
        self.key = key
        self._sleepers: deque[asyncio.Future[None]] = deque()

    async def sleep(self, seconds: float) -> None:
        """No sleeper may be due before an earlier one."""
        if seconds > 0 or self._sleepers:
            loop = asyncio.get_running_loop()
            self._sleepers.append(own := loop.create_future())
            timer = loop.call_later(seconds, self._wake_through, own)
            try:
                await own
            finally:
                timer.cancel()

    def _wake_through(self, last: asyncio.Future[None]) -> None:
        while not last.done():
            if not (first := self._sleepers.popleft()).done():
                first.set_result(None)


class Limiter:
    """A window of calls in flight, entered in order of arrival, and a clock that spaces their requests.

    The window doubles with each round trip, and shrinks when the server is slow or overloaded. A 429 sets a pace. What
    was accepted between two 429s is the provider's rate, since its allowance was used up at both ends. The pace starts
    there and quickens, slowly at first, so that a limit that has been raised is soon forgotten. A 429 that seems
    to have come by chance sets no pace, and holds back only its own request.
    """

    def __init__(self, limits: Limits, *, slow_s: float) -> None:
        self._limits, self._slow_s = limits, slow_s
        self._lock = threading.RLock()
        self._window: float = min(FIRST_WINDOW, limits.concurrency)
        self._active = 0
        self._queue: deque[asyncio.Future[None]] = deque()
        self._latency_s = 0.0
        self._next_start = 0.0
        self._line = _Line(None)
        self._pace = math.inf
        self._refused_at = self._overloaded_at = -math.inf
        self._accepted = 0
        self._chance = ChanceRefusals()
        self.refusals = 0
        """Rounds of 429s since the last success."""

    async def __aenter__(self) -> None:
        with self._lock:
            _busy.add(self)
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
        """Wait until a request of about this size may be sent. Turns come in order, which a backfill relies on."""
        loop = asyncio.get_running_loop()
        while True:
            with self._lock:
                now, refused_at = time.monotonic(), self._refused_at
                start = max(now, self._next_start)
                self._next_start = start + self._gap_s(start, tokens)
                line = self._line = self._line if self._line.key == (loop, refused_at) else _Line((loop, refused_at))
            await line.sleep(start - now)
            with self._lock:
                if refused_at == self._refused_at:  # Otherwise a 429 came meanwhile, and the turn is void.
                    self._accepted += 1
                    self._chance.sent()
                    return

    def succeeded(self, latency_s: float, *, unforeseen_tokens: int) -> None:
        with self._lock:
            self.refusals, now = 0, time.monotonic()
            self._chance.succeeded()
            self._latency_s += (latency_s - self._latency_s) * (0.1 if self._latency_s else 1)
            if self._limits.tokens_per_minute:
                self._next_start += max(0, unforeseen_tokens) * 60 / self._limits.tokens_per_minute
            if latency_s > self._slow_s:
                # A server that queues instead of refusing shows its limit as latency.
                self._window = max(1, self._window - 0.5)
            elif self._queue:
                is_wary = now - self._overloaded_at < MAX_BACKOFF_S
                self._window = min(self._window + (1 / self._window if is_wary else 1), self._useful_window(now))

    def refused(self, sent_at: float, retry_after_s: float | None) -> float:
        """Hold every request back after a 429, or else return the seconds that this one must wait alone.

        One burst of 429s is one signal.
        """
        with self._lock:
            now = time.monotonic()
            if sent_at < self._refused_at:
                self._next_start = max(self._next_start, now + (retry_after_s or 0))
                return 0
            wait_s = min(MAX_BACKOFF_S, 0.5 * 2 ** min(self.refusals, 10)) if retry_after_s is None else retry_after_s
            if self._chance.begins_trial(now, self._pace):
                self._pace = math.inf
            if self._chance.excuse():
                return wait_s
            self.refusals += 1
            sending = min(self._pace_at(now), self._window / (self._latency_s or wait_s or 1))
            since_s = max(now - self._refused_at, 1e-3)
            # A long stretch may hold idle time, which makes the measure too low, so it can only halve the pace.
            floor = sending / 2 if since_s > 3 * wait_s else 0
            rate = (self._accepted - 1) / since_s
            self._chance.held_back(now + wait_s, rate)
            # A few requests always fit in the time of one wait, and more while it may be chance, to find that out.
            fewest = 2 if self._chance.is_ruled_out(now) else 4
            self._pace = max(rate, floor, fewest / max(wait_s, 1e-3))
            self._refused_at, self._accepted, self._next_start = now, 0, now + wait_s
            self._window = min(self._window, self._useful_window(now))
            return 0

    def overloaded(self, sent_at: float) -> None:
        """Halve the window after a timeout or a 503, once for all the requests that were in flight together."""
        with self._lock:
            if sent_at >= self._overloaded_at:
                self._window, self._overloaded_at = max(1, self._window / 2), time.monotonic()

    def _pace_at(self, now: float) -> float:
        since_s = now - self._refused_at
        return self._pace * (1 + since_s / 100 + (since_s / 20) ** 3)

    def _useful_window(self, now: float) -> float:
        """Slots beyond what the pace can fill would only book turns far ahead."""
        pace = min(self._pace_at(now), (self._limits.requests_per_minute or math.inf) / 60)
        # Each call holds a socket. Judges share half of the files that this process may open.
        sockets = max(open_files.raise_limit() // 2 // max(len(_busy), 1), 1)
        return min(self._limits.concurrency, sockets, 2 + 1.5 * pace * (self._latency_s or 1))

    def _gap_s(self, start: float, tokens: int) -> float:
        limits = self._limits
        return max(
            1 / self._pace_at(start),
            # Spread over a round trip, requests meet a limit one at a time and not in a burst.
            0.5 * self._latency_s / self._window if self._latency_s > 0.05 else 0,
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
            if not self._active:
                _busy.discard(self)

    def _grant(self, slot: asyncio.Future[None]) -> None:
        if slot.cancelled():
            self._release()
        else:
            slot.set_result(None)
