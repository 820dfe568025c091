"""Starts the server's other processes, and keeps them running. `roles.py` has what they do."""

import asyncio
import logging
import multiprocessing
import subprocess
import sys
import time
from contextlib import suppress
from multiprocessing.connection import Connection
from typing import Literal

RESTART_AFTER_S = 0.5
STOP_WITHIN_S = 4

log = logging.getLogger(__name__)


def spawn(role: str, *arguments: object) -> tuple[subprocess.Popen[bytes], Connection]:
    """A role's process, and the line to it. Not through multiprocessing, whose resource tracker would be one more."""
    line, theirs = multiprocessing.Pipe()
    with theirs:
        # -P: a user's file in the current folder must not stand in for a library.
        command = [sys.executable, "-P", "-m", "spanjudge.server.roles", role, str(theirs.fileno())]
        process = subprocess.Popen(command, stdin=subprocess.DEVNULL, pass_fds=[theirs.fileno()])
    with suppress(ConnectionError):  # it has died already, which whoever listens will find
        line.send(arguments)
    return process, line


class Child:
    """Runs a role in a process, again if it dies. It is asked to stop by SIGTERM, and killed if it is slow."""

    def __init__(self, role: Literal["writer", "evaluation"], *arguments: object) -> None:
        self.name = role
        self.ready = asyncio.Event()
        self.heard_at = time.monotonic()
        self._arguments = arguments
        self._process, self._line = spawn(role, *arguments)
        self._keeper = asyncio.create_task(self._keep_running())

    async def stop(self) -> None:
        self._keeper.cancel()
        await asyncio.wait([self._keeper])
        self._process.terminate()
        with suppress(TimeoutError):
            await asyncio.wait_for(self._listen(), STOP_WITHIN_S)
        self._reap()

    async def _listen(self) -> None:
        """Return when the process has ended."""
        with suppress(EOFError, OSError):
            while True:
                await _readable(self._line.fileno())
                self._line.recv_bytes()
                self.heard_at = time.monotonic()
                self.ready.set()

    def _reap(self) -> None:
        self._process.kill()
        self._process.wait()
        self._line.close()
        self.ready.clear()

    async def _keep_running(self) -> None:
        while True:
            await self._listen()
            self._reap()
            if code := self._process.returncode:  # 0 is after SIGTERM, which systemd sends to the server's whole group
                log.error("the %s process ended with code %s, and will be started again", self.name, code)
            await self._restart()

    async def _restart(self) -> None:
        while True:
            await asyncio.sleep(RESTART_AFTER_S)
            try:
                self._process, self._line = spawn(self.name, *self._arguments)
                return
            except OSError as error:  # such as no memory, which may be what ended it
                log.error("the %s process cannot be started, and will be tried again: %s", self.name, error)


async def _readable(descriptor: int) -> None:
    loop, readable = asyncio.get_running_loop(), asyncio.Event()
    loop.add_reader(descriptor, readable.set)
    try:
        await readable.wait()
    finally:
        loop.remove_reader(descriptor)
