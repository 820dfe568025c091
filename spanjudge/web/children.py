"""The server's other processes: the writer and the evaluation process. Each is started again if it dies."""

import asyncio
import logging
import signal
import threading
from collections.abc import Callable
from multiprocessing.connection import Connection
from multiprocessing.process import BaseProcess
from pathlib import Path
from typing import TYPE_CHECKING

from spanjudge.processes import SPAWN, follow_parent, log_to_stderr

if TYPE_CHECKING:
    from spanjudge.scheduler.service import Plan

RESTART_AFTER_S = 0.5
STOP_WITHIN_S = 4

log = logging.getLogger(__name__)


class Child:
    """Runs `main(*arguments)` in a process until stopped. It is asked to stop by SIGTERM, and killed if it is slow."""

    def __init__(self, name: str, main: Callable[..., None], *arguments: object) -> None:
        self.name = name
        self.ready = asyncio.Event()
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
            await _readable(self._news.fileno())
            try:
                self._news.recv()
                self.ready.set()
            except EOFError:  # it died while starting
                pass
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


# Each process imports only what it needs, to start quickly and stay small.


def write(news: Connection, data: Path) -> None:
    follow_parent()
    log_to_stderr()
    from spanjudge.collector.writer import Writer
    from spanjudge.storage.folder import Folder

    stop = threading.Event()
    writer = Writer(Folder(data))
    signal.signal(signal.SIGTERM, lambda *_: stop.set())
    news.send("ready")
    writer.run(stop)


def evaluate(news: Connection, data: Path, plan: "Plan") -> None:
    follow_parent()
    log_to_stderr()
    import uvloop

    from spanjudge.scheduler.service import run_plan
    from spanjudge.store import Store

    async def main() -> None:
        store, stop = Store(data), asyncio.Event()
        asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, stop.set)
        news.send("ready")
        await run_plan(store, plan, stop)

    uvloop.run(main())
