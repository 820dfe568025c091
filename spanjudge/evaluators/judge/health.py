"""Whose fault a failed request is, the record's or the judge's, and the pause of a judge that cannot work.

Providers word a spent budget, a missing key and a blocked prompt alike, so the evidence is whether another request
succeeds. One `JudgeHealth` serves every thread and event loop that uses its judge.
"""

import asyncio
import math
import random
import threading
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from concurrent.futures import Future
from contextlib import asynccontextmanager, contextmanager

from spanjudge.evaluators.judge.faults import TRANSIENT, Cause, Fault
from spanjudge.evaluators.result import EvaluationError

FIRST_COOL_DOWN_S, MAX_COOL_DOWN_S = 2, 60
MAX_PAUSE_S = 3_600
FAILURES_UNTIL_DOWN = 5
TRAFFIC_WAIT_S, POLL_S = 5, 0.02


class JudgeHealth:
    def __init__(self, name: str, *, key_hint: str) -> None:
        self._name, self._key_hint = name, key_hint
        self.paused: str | None = None
        self._probe, self._test = _OneAtATime(), _OneAtATime()
        self._probe_at, self._cool_down_s = 0.0, FIRST_COOL_DOWN_S
        self._paused_at = self._worked_at = -math.inf
        self._failed_test: tuple[float, str] = (-math.inf, "")  # when it was sent, and how it failed
        self._failures = 0  # since the last success
        self._under_way: set[object] = set()

    @asynccontextmanager
    async def admitted(self) -> AsyncIterator[bool]:
        """Let a record in, unless the judge is paused. After the cool-down one goes first, and gets True."""
        while self.paused:
            if time.monotonic() < self._probe_at:
                raise self.waiting()
            await asyncio.sleep(random.uniform(0, POLL_S))  # so that the probe is not the same record every time
            if self.paused and time.monotonic() >= self._probe_at:
                async with self._probe.lead_or_wait() as is_probe:
                    if is_probe:
                        yield True
                        return
        yield False

    @contextmanager
    def under_way(self) -> Iterator[None]:
        """Mark a record's request, whose success would show that the judge works."""
        self._under_way.add(token := object())
        try:
            yield
        finally:
            self._under_way.remove(token)

    def worked(self, sent_at: float) -> None:
        self._worked_at, self._failures = max(self._worked_at, sent_at), 0
        if sent_at > self._paused_at:
            self.paused, self._cool_down_s = None, FIRST_COOL_DOWN_S

    async def require_working(self, test: Callable[[], Awaitable[object]], *, is_probe: bool) -> None:
        """After a failure, return once a request that was sent later has succeeded. Otherwise raise that work waits.

        Other records' requests cost nothing more, so `test` is run only if they are missing or fail too.
        """
        since = time.monotonic()
        self._failures += 1
        while self._worked_at < since:
            if self.paused and not is_probe:
                raise self.waiting()
            if self._failed_test[0] >= since:
                raise EvaluationError(self._failed_test[1], waiting=True)
            is_patient = self._failures < FAILURES_UNTIL_DOWN and time.monotonic() - since < TRAFFIC_WAIT_S
            if self._under_way and is_patient and not is_probe:
                await asyncio.sleep(POLL_S)
                continue
            async with self._test.lead_or_wait() as is_leader:
                if is_leader:
                    await self._run(test, is_probe=is_probe)

    def pause(self, fault: Fault, *, is_probe: bool) -> EvaluationError:
        if is_probe or not self.paused:
            self._paused_at = time.monotonic()
            self._probe_at = self._paused_at + max(self._cool_down_s, min(fault.retry_after_s or 0, MAX_PAUSE_S))
            self._cool_down_s = min(MAX_COOL_DOWN_S, self._cool_down_s * 2)
            self.paused = f"{fault}{self._key_hint if fault.cause is Cause.KEY else ''}"
        error = self.waiting()
        error.metadata = {"reply": fault.reply}
        return error

    def waiting(self) -> EvaluationError:
        return EvaluationError(f"judge {self._name!r} is paused: {self.paused}", waiting=True)

    async def _run(self, test: Callable[[], Awaitable[object]], *, is_probe: bool) -> None:
        sent_at = time.monotonic()
        try:
            await test()
        except Fault as fault:
            if fault.is_about_the_record:  # the model got as far as reading it
                self.worked(sent_at)
            elif self._worked_at < sent_at:
                self._failures += 1
                if is_probe or fault.cause not in TRANSIENT or self._failures >= FAILURES_UNTIL_DOWN:
                    raise self.pause(fault, is_probe=is_probe) from None
                self._failed_test = sent_at, str(fault)


class _OneAtATime:
    """Something that one caller does on behalf of all, in whichever thread or loop they are."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._done: Future[None] | None = None

    @asynccontextmanager
    async def lead_or_wait(self) -> AsyncIterator[bool]:
        """True for the caller that is to do it. The others get False, once that one has left the block."""
        with self._lock:
            done, is_leader = self._done or Future(), self._done is None
            if is_leader:
                done.set_running_or_notify_cancel()  # so that a waiter's cancellation leaves it alone
                self._done = done
        if not is_leader:
            await asyncio.wrap_future(done)
        try:
            yield is_leader
        finally:
            if is_leader:
                self._done = None
                done.set_result(None)
