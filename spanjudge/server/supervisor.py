"""Starts the server's other processes, and keeps them running. `roles.py` has what they do."""

import asyncio
import logging
import subprocess
import time
from contextlib import suppress
from multiprocessing.connection import Connection
from typing import Literal

from spanjudge import processes

RESTART_AFTER_S = 0.5
STOP_WITHIN_S = 4

log = logging.getLogger(__name__)


def spawn(role: str) -> tuple[subprocess.Popen[bytes], Connection]:
    return processes.spawn("spanjudge.server.roles", role)


def send_arguments(line: Connection, *arguments: object) -> None:
    """Large ones wait until the new process reads them."""
    with suppress(OSError):  # it has died already, which whoever listens will find
        line.send(arguments)


class Child:
    """Runs a role in a process, again if it dies. It is asked to stop by SIGTERM, and killed if it is slow."""

    def __init__(self, role: Literal["writer", "evaluation"], *arguments: object) -> None:
        self.name = role
        self.ready = asyncio.Event()
        self.heard_at = time.monotonic()
        self._arguments = arguments
        self._keeper = asyncio.create_task(self._keep_running())

    async def stop(self) -> None:
        self._keeper.cancel()
        await asyncio.wait([self._keeper])

    async def _keep_running(self) -> None:
        while True:
            try:
                process, line = spawn(self.name)
            except OSError as error:  # such as no memory, which may be what ended it
                log.error("the %s process cannot be started, and will be tried again: %s", self.name, error)
            else:
                await self._run(process, line)
                if code := process.returncode:  # 0 is after SIGTERM, which systemd sends to the server's whole group
                    log.error("the %s process ended with code %s, and will be started again", self.name, code)
            await asyncio.sleep(RESTART_AFTER_S)

    async def _run(self, process: subprocess.Popen[bytes], line: Connection) -> None:
        try:
            await asyncio.to_thread(send_arguments, line, *self._arguments)
            await self._listen(line)
        except asyncio.CancelledError:
            process.terminate()
            with suppress(TimeoutError):
                await asyncio.wait_for(self._listen(line), STOP_WITHIN_S)
            raise
        finally:
            process.kill()
            process.wait()
            line.close()
            self.ready.clear()

    async def _listen(self, line: Connection) -> None:
        """Return when the process has ended."""
        with suppress(EOFError, OSError):
            while True:
                await _readable(line.fileno())
                line.recv_bytes()
                self.heard_at = time.monotonic()
                self.ready.set()


async def _readable(descriptor: int) -> None:
    loop, readable = asyncio.get_running_loop(), asyncio.Event()
    loop.add_reader(descriptor, readable.set)
    try:
        await readable.wait()
    finally:
        loop.remove_reader(descriptor)
