"""Backfills that the server runs, each in a process of its own so that it cannot delay ingest."""

import asyncio
import secrets
import signal
import threading
import time
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import UTC, datetime
from multiprocessing.connection import Connection
from pathlib import Path
from subprocess import Popen
from typing import Literal

from spanjudge.errors import SpanjudgeError
from spanjudge.scheduler.backfill import AlreadyRunning, Backfill, EvaluatorProgress, sole_backfill
from spanjudge.scheduler.monitor_evaluator import MonitorEvaluator
from spanjudge.scheduler.selection import Window
from spanjudge.server.supervisor import STOP_WITHIN_S, send_arguments, spawn
from spanjudge.storage.folder import Folder
from spanjudge.store import Store

AT_ONCE = 3
REMEMBERED = 100
REPORT_EVERY_S = 0.2
CANCELLED = 128 + signal.SIGTERM  # its exit code, so that a SIGTERM from elsewhere is not taken for the end

RunState = Literal["running", "done", "stopped", "cancelled", "failed"]


class TooManyBackfills(SpanjudgeError):
    """As many are running as may."""


@dataclass(frozen=True)
class Progress:
    """One evaluator's part. `done` and `total` count spans, traces or sessions, and the rest count targets."""

    name: str
    total: int | None = None
    done: int = 0
    scored: int = 0
    skipped: int = 0
    failed: int = 0
    already_done: int = 0
    cost_usd: float | None = 0
    last_error: str | None = None
    stopped: str | None = None


@dataclass
class BackfillRun:
    monitor: str
    where: str | None
    evaluators: list[Progress]
    id: str = field(default_factory=lambda: secrets.token_hex(6))
    state: RunState = "running"
    cancelled: bool = False  # it goes on running until its calls under way have ended
    error: str | None = None
    started_at: datetime = field(default_factory=lambda: datetime.now(UTC))


@dataclass(frozen=True)
class BackfillRequest:
    evaluators: Sequence[MonitorEvaluator]
    window: Window
    sample: float | None
    max_usd: float | None


class Backfills:
    """Safe to share between threads. Runs are forgotten when the server stops; their results are not."""

    def __init__(self, folder: Folder) -> None:
        self._folder = folder
        self._runs: dict[str, BackfillRun] = {}
        self._running: dict[str, tuple[Popen[bytes], threading.Thread]] = {}
        self._lock = threading.Lock()

    def runs(self) -> list[BackfillRun]:
        """Newest first."""
        with self._lock:
            return list(reversed(self._runs.values()))

    def start(self, order: BackfillRequest, where: str | None) -> BackfillRun:
        monitor = order.evaluators[0].monitor
        run = BackfillRun(monitor, where, [Progress(evaluator.name) for evaluator in order.evaluators])
        with self._lock, sole_backfill(self._folder, monitor):  # which its process takes again once it has started
            if any(self._runs[id].monitor == monitor for id in self._running):
                raise AlreadyRunning(monitor)
            if len(self._running) >= AT_ONCE:
                raise TooManyBackfills(f"{AT_ONCE} backfills are running; wait for one, or cancel it")
            process, line = spawn("backfill")
            follower = threading.Thread(target=self._follow, args=(run, order, process, line), daemon=True)
            self._runs[run.id], self._running[run.id] = run, (process, follower)
            for old in [id for id in self._runs if id not in self._running][:-REMEMBERED]:
                del self._runs[old]
            follower.start()
        return run

    def cancel(self, runs: Iterable[BackfillRun], *, wait_s: float) -> None:
        """Each starts no further call, and ends once those under way have. This waits at most `wait_s` for that."""
        deadline = time.monotonic() + wait_s
        with self._lock:
            ending = [(run, *self._running[run.id]) for run in runs if run.id in self._running]
            for run, process, _ in ending:
                run.cancelled = True
                process.terminate()
        for _, _, follower in ending:
            follower.join(deadline - time.monotonic())

    def close(self) -> None:
        self.cancel(self.runs(), wait_s=STOP_WITHIN_S)
        with self._lock:
            left = list(self._running.values())
        for process, follower in left:
            process.kill()
            follower.join()

    def _follow(self, run: BackfillRun, order: BackfillRequest, process: Popen[bytes], line: Connection) -> None:
        with line, suppress(EOFError, OSError):
            send_arguments(line, self._folder.path, order)
            while True:
                if news := line.recv():  # else a beat
                    run.evaluators, run.error = news
        code = process.wait()
        with self._lock:
            del self._running[run.id]
            if run.cancelled:
                run.state = "cancelled"
            elif run.error or code:
                run.error, run.state = run.error or f"its process ended with code {code}", "failed"
            else:
                run.state = "stopped" if any(each.stopped for each in run.evaluators) else "done"


def carry_out(data: Path, order: BackfillRequest, *, tell: Callable[[object], None]) -> None:
    """Run in the backfill's own process, until the end or SIGTERM."""
    backfill = Backfill(Store(data), order.evaluators, window=order.window, sample=order.sample, max_usd=order.max_usd)

    def report(error: str | None = None) -> None:
        tell(([_progress(each) for each in backfill.progress], error))

    async def run() -> None:
        running = asyncio.create_task(backfill.run())
        # Only once: a double click on Cancel must not drop the calls under way.
        asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, lambda: running.cancelling() or running.cancel())
        while not running.done():
            await asyncio.wait([running], timeout=REPORT_EVERY_S)
            report()
        if running.cancelled():
            raise SystemExit(CANCELLED)
        running.result()

    try:
        asyncio.run(run())
    except SpanjudgeError as error:
        report(str(error))
    else:
        failed = [each.evaluator.name for each in backfill.progress if each.all_failed]
        if failed and not any(each.stopped for each in backfill.progress):
            report(f"every target of {', '.join(failed)} failed")


def _progress(evaluator: EvaluatorProgress) -> Progress:
    return Progress(
        evaluator.evaluator.name,
        evaluator.total,
        evaluator.done,
        **evaluator.summary(),
        last_error=evaluator.last_error,
        stopped=evaluator.stopped,
    )
