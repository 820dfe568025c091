"""The server's other processes: the writer and the evaluation process. Each is started again if it dies."""

import asyncio
import logging
import pickle
import signal
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import Connection
from multiprocessing.process import BaseProcess
from pathlib import Path

from spanjudge.errors import SpanjudgeError
from spanjudge.processes import SPAWN, follow_parent, log_to_stderr, run_lean

RESTART_AFTER_S = 0.5
STOP_WITHIN_S = 4
BEAT_EVERY_S = 2

log = logging.getLogger(__name__)


class Child:
    """Runs `main(*arguments)` in a process until stopped. It is asked to stop by SIGTERM, and killed if it is slow."""

    def __init__(self, name: str, main: Callable[..., None], *arguments: object) -> None:
        self.name = name
        self.ready = asyncio.Event()
        self.heard_at = time.monotonic()
        self._main, self._arguments = main, arguments
        self._spawn()
        self._keeper = asyncio.create_task(self._keep_running())

    async def stop(self) -> None:
        self._keeper.cancel()
        await asyncio.wait([self._keeper])
        self._process.terminate()
        try:
            await asyncio.wait_for(_readable(self._process.sentinel), STOP_WITHIN_S)
        except TimeoutError:
            self._process.kill()
        self._reap()

    def _spawn(self) -> None:
        self._news, theirs = SPAWN.Pipe(duplex=False)
        self._process: BaseProcess = SPAWN.Process(target=self._main, args=(theirs, *self._arguments), name=self.name)
        self._process.start()
        theirs.close()

    def _reap(self) -> None:
        self._process.join()
        self._news.close()
        self.ready.clear()

    async def _keep_running(self) -> None:
        while True:
            with suppress(EOFError):
                while True:
                    await _readable(self._news.fileno())
                    self._news.recv_bytes()
                    self.heard_at = time.monotonic()
                    self.ready.set()
            await _readable(self._process.sentinel)
            self._reap()
            log.error("the %s process ended with code %s, and will be started again", self.name, self._process.exitcode)
            await asyncio.sleep(RESTART_AFTER_S)
            self._spawn()


async def _readable(descriptor: int) -> None:
    loop, readable = asyncio.get_running_loop(), asyncio.Event()
    loop.add_reader(descriptor, readable.set)
    try:
        await readable.wait()
    finally:
        loop.remove_reader(descriptor)


def _beat(news: Connection) -> None:
    """Tell the server that this process is ready and, from then on, that it still runs."""

    def beat() -> None:
        with suppress(OSError):
            while True:
                news.send_bytes(b".")
                time.sleep(BEAT_EVERY_S)

    threading.Thread(target=beat, name="beat", daemon=True).start()


# Each process imports only what it needs, to start quickly and stay small.


def write(news: Connection, data: Path) -> None:
    follow_parent()
    log_to_stderr()
    run_lean()
    from spanjudge.collector.writer import Writer
    from spanjudge.storage.folder import Folder

    stop = threading.Event()
    writer = Writer(Folder(data))
    signal.signal(signal.SIGTERM, lambda *_: stop.set())
    _beat(news)
    writer.run(stop)
    with suppress(SpanjudgeError, OSError):  # what is not written, or not in time, stays safe in the inbox
        writer.catch_up()


def evaluate(news: Connection, data: Path, plan: bytes) -> None:
    """`plan` comes pickled, so that nothing is imported for it before `run_lean`."""
    follow_parent()
    log_to_stderr()
    run_lean()
    import uvloop

    from spanjudge.scheduler.service import run_plan
    from spanjudge.store import Store

    async def main() -> None:
        store, stop = Store(data), asyncio.Event()
        asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, stop.set)
        _beat(news)
        await run_plan(store, pickle.loads(plan), stop)

    uvloop.run(main())
