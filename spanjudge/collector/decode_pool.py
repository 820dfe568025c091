"""Processes that decode a backlog for the writer. Each turns a stretch of the inbox into files, and commits nothing."""

import math
import os
import signal
import subprocess
import sys
import time
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from multiprocessing.connection import Connection
from pathlib import Path
from queue import SimpleQueue
from typing import NamedTuple

from spanjudge.collector.decoding import decode_batch
from spanjudge.collector.limits import MAX_DECODERS, fixed_decoders
from spanjudge.privacy.screening import PrivacyFilter
from spanjudge.processes import run_lean, spawn
from spanjudge.storage.folder import Folder
from spanjudge.storage.inbox import Stretch
from spanjudge.storage.schema import TableName

BACKLOG_BYTES = 96 << 20  # takes about as long to decode as a process does to start
GROW_EVERY_S = 1
HELPED_UP_TO = 2  # with more decoders, the writer has enough to do committing their files
STOP_AFTER_S = 10


class Staged(NamedTuple):
    files: dict[TableName, Path]
    screened: bool  # the inbox still holds something that the files must not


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
                self._processes.append(spawn(__name__, str(self._folder.path)))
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
        from joblib import cpu_count  # unlike the standard library's, it knows a container's quota

        self._grown_at = now
        return int(min(2 * len(self._processes) or 1, cpu_count() - 1, MAX_DECODERS))

    @staticmethod
    def _call(idle: SimpleQueue[Connection], stretch: Stretch) -> Staged | None:
        line = idle.get()
        try:
            line.send(stretch)
            reply = line.recv()
            return Staged(*reply) if reply else None
        except (OSError, EOFError):
            return None
        finally:
            idle.put(line)


def _stage(folder: Folder, stretch: Stretch) -> Staged:
    privacy, files = PrivacyFilter(folder), {}
    for name, arrived in decode_batch(folder, privacy, folder.inbox.entries(stretch)).items():
        if (rows := privacy.without_erased(arrived)).num_rows:
            files[name] = folder.tables[name].stage([rows])
    return Staged(files, privacy.has_screened)


def _main(data: str, descriptor: str) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is for the writer
    run_lean()
    line, folder, worker = Connection(int(descriptor)), Folder(Path(data)), ThreadPoolExecutor(1)

    def reply(done: Future[Staged]) -> None:
        with suppress(OSError):
            line.send(None if done.exception() else tuple(done.result()))

    with suppress(OSError, EOFError):
        line.send(True)
        while True:  # it listens while it works, so that it writes nothing once the writer has died
            worker.submit(_stage, folder, line.recv()).add_done_callback(reply)
    os._exit(0)


if __name__ == "__main__":
    _main(*sys.argv[1:])
