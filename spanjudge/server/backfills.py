"""Backfills that the server runs, each in a process of its own so that it cannot delay ingest."""

import asyncio
import signal
import threading
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from multiprocessing.connection import Connection
from pathlib import Path
from subprocess import Popen

from spanjudge.errors import SpanjudgeError
from spanjudge.scheduler.backfill import AlreadyRunning, sole_backfill
from spanjudge.server.supervisor import STOP_WITHIN_S, send_arguments, spawn
from spanjudge.storage.folder import Folder
from spanjudge.store import Store
from spanjudge.workspace.backfills import BackfillRequest, BackfillRun, Progress, final_error

AT_ONCE = 3
REMEMBERED = 100
REPORT_EVERY_S = 0.2
CANCELLED = 128 + signal.SIGTERM  # its exit code, so that a SIGTERM from elsewhere is not taken for the end


class TooManyBackfills(SpanjudgeError):
    """As many are running as may."""


class BackfillProcesses:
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

    def start(self, request: BackfillRequest, run: BackfillRun) -> None:
        monitor = run.monitor
        with self._lock, sole_backfill(self._folder, monitor):  # which its process takes again once it has started
            if any(self._runs[id].monitor == monitor for id in self._running):
                raise AlreadyRunning(monitor)
            if len(self._running) >= AT_ONCE:
                raise TooManyBackfills(f"{AT_ONCE} backfills are running; wait for one, or cancel it")
            process, line = spawn("backfill")
            follower = threading.Thread(target=self._follow, args=(run, request, process, line), daemon=True)
            self._runs[run.id], self._running[run.id] = run, (process, follower)
            for old in [id for id in self._runs if id not in self._running][:-REMEMBERED]:
                del self._runs[old]
            follower.start()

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

    def _follow(self, run: BackfillRun, request: BackfillRequest, process: Popen[bytes], line: Connection) -> None:
        with line, suppress(EOFError, OSError):
            send_arguments(line, self._folder.path, request)
            while True:
                if news := line.recv():  # else a beat
                    run.evaluators, run.error = news
        code = process.wait()
        with self._lock:
            del self._running[run.id]
            run.end(run.error or (f"its process ended with code {code}" if code else None))


def carry_out(data: Path, request: BackfillRequest, *, tell: Callable[[object], None]) -> None:
    """Run in the backfill's own process, until the end or SIGTERM."""
    backfill = request.backfill(Store(data))

    def report(error: str | None = None) -> None:
        tell(([Progress.of(each) for each in backfill.progress], error))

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
        report(final_error(backfill))
