"""Backfills that the server runs, each in a process of its own so that it cannot delay ingest."""

import asyncio
import secrets
import signal
import threading
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import UTC, datetime
from multiprocessing.connection import Connection
from pathlib import Path
from subprocess import Popen
from typing import Literal

from spanjudge.errors import SpanjudgeError
from spanjudge.scheduler.backfill import Backfill, EvaluatorProgress
from spanjudge.scheduler.monitor_evaluator import MonitorEvaluator
from spanjudge.scheduler.selection import Window
from spanjudge.server.supervisor import STOP_WITHIN_S, send_arguments, spawn
from spanjudge.store import Store

AT_ONCE = 3
REMEMBERED = 100
REPORT_EVERY_S = 0.2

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
    cost_usd: float = 0
    last_error: str | None = None
    stopped: str | None = None


@dataclass
class BackfillRun:
    monitor: str
    where: str | None
    evaluators: list[Progress]
    id: str = field(default_factory=lambda: secrets.token_hex(6))
    state: RunState = "running"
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

    def __init__(self, data: Path) -> None:
        self._data = data
        self._runs: dict[str, BackfillRun] = {}
        self._running: dict[str, tuple[Popen[bytes], threading.Thread]] = {}
        self._cancelled: set[str] = set()
        self._lock = threading.Lock()

    def runs(self) -> list[BackfillRun]:
        """Newest first."""
        with self._lock:
            return list(reversed(self._runs.values()))

    def start(self, order: BackfillRequest, where: str | None) -> BackfillRun:
        run = BackfillRun(
            order.evaluators[0].monitor, where, [Progress(evaluator.name) for evaluator in order.evaluators]
        )
        with self._lock:
            if len(self._running) >= AT_ONCE:
                raise TooManyBackfills(f"{AT_ONCE} backfills are running; wait for one, or cancel it")
            process, line = spawn("backfill")
            send_arguments(line, self._data, order)
            follower = threading.Thread(target=self._follow, args=(run, process, line), daemon=True)
            self._runs[run.id], self._running[run.id] = run, (process, follower)
            for old in [id for id in self._runs if id not in self._running][:-REMEMBERED]:
                del self._runs[old]
            follower.start()
        return run

    def cancel(self, id: str) -> None:
        """Return once it has ended. What it had finished is kept."""
        with self._lock:
            if id not in self._running:
                return
            process, follower = self._running[id]
            self._cancelled.add(id)
        process.terminate()
        follower.join(STOP_WITHIN_S)
        process.kill()
        follower.join()

    def close(self) -> None:
        for run in self.runs():
            self.cancel(run.id)

    def _follow(self, run: BackfillRun, process: Popen[bytes], line: Connection) -> None:
        with line, suppress(EOFError, OSError):
            while True:
                if news := line.recv():  # else a beat
                    run.evaluators, run.error = news
        code = process.wait()
        with self._lock:
            del self._running[run.id]
            if run.id in self._cancelled:
                self._cancelled.remove(run.id)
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
        asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, running.cancel)
        while not running.done():
            await asyncio.wait([running], timeout=REPORT_EVERY_S)
            report()
        if not running.cancelled():
            running.result()

    try:
        asyncio.run(run())
    except SpanjudgeError as error:
        report(str(error))


def _progress(evaluator: EvaluatorProgress) -> Progress:
    return Progress(
        evaluator.evaluator.name,
        evaluator.total,
        evaluator.done,
        **evaluator.summary(),
        last_error=evaluator.last_error,
        stopped=evaluator.stopped,
    )
