"""Worker processes for requests that may be slow or large. They can be killed, and the front only relays bytes."""

import asyncio
import os
import pickle
import shutil
import socket
import tempfile
import time
from collections import defaultdict
from collections.abc import AsyncGenerator, Callable
from contextlib import aclosing, asynccontextmanager, suppress
from functools import partial
from pathlib import Path
from typing import TypeVar

from spanjudge.errors import SpanjudgeError, StorageUnavailable
from spanjudge.execution import memory
from spanjudge.progress import stage
from spanjudge.server.supervisor import spawn
from spanjudge.server.worker import DATA, FAILED, STAGE, Job, pickled
from spanjudge.server.workspace import InForce
from spanjudge.workspace import Workspace, protocol

AT_ONCE = 3  # for each service, so that slow judges keep no query waiting, nor slow queries an upload
WAIT_FOR_TURN_S = 20
KEPT_IDLE, IDLE_FOR_S = AT_ONCE, 60  # with fewer, a client that asks that many at once would keep starting new ones

T = TypeVar("T")


class Workers:
    """They start on demand, and end when idle. Use it from the front's loop alone."""

    def __init__(self, data: Path, in_force: InForce) -> None:
        self._data, self._in_force = data, in_force
        self._timeout_s = in_force.config.server.query_timeout_s
        self._turns: dict[str, asyncio.Semaphore] = defaultdict(lambda: asyncio.Semaphore(AT_ONCE))
        self._idle: dict[_Worker, asyncio.TimerHandle] = {}
        self._all: set[_Worker] = set()
        self._packed: tuple[object, bytes] = (None, b"")

    async def call(self, service: str, function: Callable[[Workspace], T]) -> T:
        """What the function returns. It and its result must be picklable."""
        async with aclosing(self.stream(service, partial(pickled, function))) as chunks:
            result: T = await asyncio.to_thread(pickle.loads, b"".join([chunk async for chunk in chunks]))
        return result

    async def stream(self, service: str, job: Job, *, time_limit: bool = False) -> AsyncGenerator[bytes, None]:
        """The job's bytes, no faster than they are taken. Closing this before its end kills the worker."""
        async with self._turn(service):
            worker, is_free = None, False
            try:
                worker = self._take()
                await worker.send((job, await self._packed_in_force()))
                left_s = self._timeout_s
                while True:
                    asked = time.monotonic()  # the time that the client takes to read does not count
                    async with asyncio.timeout(left_s if time_limit else None):
                        message = await worker.receive()
                    left_s -= time.monotonic() - asked
                    if message.startswith(STAGE):
                        stage(message[1:].decode())
                    elif message.startswith(DATA):
                        yield message[1:]
                    else:
                        break
                is_free = True
            except TimeoutError:
                raise SpanjudgeError(
                    f"the query was stopped after {self._timeout_s:g} s; narrow it, or raise server.query_timeout_s"
                ) from None
            except (asyncio.IncompleteReadError, OSError) as error:
                if worker is None:
                    raise StorageUnavailable(f"the server cannot start a process: {error}") from None
                raise SpanjudgeError(f"the request was stopped: {await worker.cause_of_death()}") from None
            finally:
                if worker:
                    self._give_back(worker, is_free=is_free)
        if message.startswith(FAILED):
            raise protocol.error_of(message[1:]) or SpanjudgeError("the request failed")

    async def close(self) -> None:
        await asyncio.gather(*(self._end(worker) for worker in list(self._all)))

    @asynccontextmanager
    async def _turn(self, service: str) -> AsyncGenerator[None, None]:
        try:
            await asyncio.wait_for(self._turns[service].acquire(), WAIT_FOR_TURN_S)
        except TimeoutError:
            raise StorageUnavailable("the server is busy with other requests like this one; try again") from None
        try:
            yield
        finally:
            self._turns[service].release()

    async def _packed_in_force(self) -> bytes:
        config, monitors = self._in_force.config, self._in_force.monitors
        if self._packed[0] is not config:
            self._packed = (config, await asyncio.to_thread(pickle.dumps, (config, monitors)))
        return self._packed[1]

    def _take(self) -> "_Worker":
        while self._idle:
            worker, ending = self._idle.popitem()
            ending.cancel()
            if worker.is_alive:
                return worker
            self._end(worker)
        self._all.add(worker := _Worker(self._data, self._timeout_s))
        return worker

    def _give_back(self, worker: "_Worker", *, is_free: bool) -> None:
        if is_free and len(self._idle) < KEPT_IDLE:
            self._idle[worker] = asyncio.get_running_loop().call_later(IDLE_FOR_S, self._end, worker)
        else:
            self._end(worker)

    def _end(self, worker: "_Worker") -> "asyncio.Future[None]":
        self._all.discard(worker)
        if ending := self._idle.pop(worker, None):
            ending.cancel()
        return worker.kill()


class _Worker:
    """Messages have the framing of `multiprocessing.connection`, which the process uses."""

    def __init__(self, data: Path, timeout_s: float) -> None:
        self._process, line = spawn("worker")
        with line:
            self._socket = socket.socket(fileno=os.dup(line.fileno()))
        self._scratch = tempfile.mkdtemp(prefix="spanjudge-worker-")
        self._arguments = (data, self._scratch, timeout_s)
        self._streams: tuple[asyncio.StreamReader, asyncio.StreamWriter] | None = None

    @property
    def is_alive(self) -> bool:
        return self._process.poll() is None

    async def send(self, message: object) -> None:
        if self._streams is None:
            self._streams = await asyncio.open_unix_connection(sock=self._socket, limit=1 << 20)
            await self.send(self._arguments)
            await self.receive()  # it is ready, so its start counts against no time limit
        body, writer = pickle.dumps(message), self._streams[1]
        writer.writelines([len(body).to_bytes(4), body])
        await writer.drain()

    async def receive(self) -> bytes:
        assert self._streams is not None
        reader = self._streams[0]
        return await reader.readexactly(int.from_bytes(await reader.readexactly(4)))

    async def cause_of_death(self) -> str:
        code = await asyncio.to_thread(self._process.wait)
        return memory.explanation() if code == memory.EXIT_CODE else f"its process ended with code {code}"

    def kill(self) -> "asyncio.Future[None]":
        def clean_up() -> None:
            self._process.wait()
            shutil.rmtree(self._scratch, ignore_errors=True)

        self._process.kill()
        with suppress(OSError):
            (self._streams[1] if self._streams else self._socket).close()
        return asyncio.get_running_loop().run_in_executor(None, clean_up)
