"""Processes that decode a backlog for the writer. Each turns a stretch of the inbox into files, and commits nothing."""

import math
import subprocess
import time
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from multiprocessing.connection import Connection
from queue import SimpleQueue
from typing import cast

from spanjudge.collector.decoding import Staged
from spanjudge.collector.limits import MAX_DECODERS, fixed_decoders
from spanjudge.processes import spawn
from spanjudge.storage.folder import Folder
from spanjudge.storage.inbox import Stretch

BACKLOG_BYTES = 96 << 20  # takes about as long to decode as a process does to start
GROW_EVERY_S = 1
HELPED_UP_TO = 2  # with more decoders, the writer has enough to do committing their files
STOP_AFTER_S = 10


def cores() -> int:
    from joblib import cpu_count  # unlike the standard library's, it knows a container's quota

    return int(cpu_count())


class DecodePool:
    """Empty until there is a backlog. It then doubles for as long as that lasts, and leaves one core to the writer."""

    def __init__(self, folder: Folder) -> None:
        self.ready: list[Connection] = []
        self._folder = folder
        self._processes: list[tuple[subprocess.Popen[bytes], Connection]] = []
        self._idle: SimpleQueue[Connection] = SimpleQueue()
        self._callers = ThreadPoolExecutor(MAX_DECODERS, "decoder")
        self._jobs: list[Future[Staged | None]] = []
        self._behind_at = self._grown_at = -math.inf

    def fit(self, waiting_bytes: int) -> None:
        """Start the processes that this backlog calls for, and take on those that have started."""
        with suppress(OSError, EOFError):  # the writer decodes what no other process can
            for _ in range(self._wanted(waiting_bytes) - len(self._processes)):
                self._processes.append(spawn("spanjudge.collector.decoder", str(self._folder.path)))
            for _, line in self._processes:
                if line not in self.ready and line.poll() and line.recv():
                    self.ready.append(line)
                    self._idle.put(line)

    def offer(self, stretch: Stretch) -> Future[Staged | None] | None:
        """Declines if the writer would do better to decode the stretch itself, as each decoder has its next one.

        The job gives None if its decoder failed or died. The writer then decodes the stretch, and finds the cause.
        """
        self._jobs = [job for job in self._jobs if not job.done()]
        if len(self.ready) <= HELPED_UP_TO and len(self._jobs) >= 2 * len(self.ready):
            return None
        self._jobs.append(self._callers.submit(self._call, self._idle, stretch))
        return self._jobs[-1]

    def stop_if_idle(self) -> None:
        has_died = any(process.poll() is not None for process, _ in self._processes)
        if has_died or (not fixed_decoders() and time.monotonic() - self._behind_at > STOP_AFTER_S):
            self.stop()

    def stop(self) -> None:
        """Once this returns, no decoder writes a file. The pool can be used again."""
        if not self._processes:
            return
        for process, _ in self._processes:
            process.kill()
            process.wait()
        self._callers.shutdown()
        for _, line in self._processes:
            line.close()
        self.ready, self._processes, self._idle = [], [], SimpleQueue()
        self._callers = ThreadPoolExecutor(MAX_DECODERS, "decoder")

    def _wanted(self, waiting_bytes: int) -> int:
        if (fixed := fixed_decoders()) is not None:
            return fixed
        if waiting_bytes < BACKLOG_BYTES:
            return 0
        self._behind_at = now = time.monotonic()
        if now - self._grown_at < GROW_EVERY_S:
            return 0
        self._grown_at = now
        return min(2 * len(self._processes) or 1, cores() - 1, MAX_DECODERS)

    @staticmethod
    def _call(idle: SimpleQueue[Connection], stretch: Stretch) -> Staged | None:
        line = idle.get()
        try:
            line.send(stretch)
            return cast(Staged | None, line.recv())
        except (OSError, EOFError):
            return None
        finally:
            idle.put(line)
