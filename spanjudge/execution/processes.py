"""Worker processes, as their parent sees them.

A worker is a plain subprocess. One from `multiprocessing` would run the user's main script again as it starts.
"""

import asyncio
import pickle
import socket
import subprocess
import sys
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import Protocol, TypeVar

from spanjudge.errors import SpanjudgeError, require_posix
from spanjudge.evaluators.draining import paid_call
from spanjudge.execution import memory, messages, worker
from spanjudge.execution.assess import Case
from spanjudge.execution.definition import EvaluatorDefinition

LOAD_TIMEOUT_S = 300  # for importing a user's module, which may load a model
MAX_STARTS = 5

_PROGRAM = (
    "import signal, sys; signal.signal(signal.SIGINT, signal.SIG_IGN); "  # Ctrl-C is for the parent
    "sys.path[:] = sys.argv[2:]; from spanjudge.execution.worker import main; main()"
)

T = TypeVar("T")
Work = Callable[[Sequence[Case]], T]  # runs in a worker
Answer = Callable[[bytes], Awaitable[bytes]]  # to a question that the worker asks meanwhile


async def no_answer(question: bytes) -> bytes:
    """For a call in which no code of the user's runs with our hooks."""
    return messages.failure(SpanjudgeError("no judge can be called here"))


class WorkerDied(Exception):
    """A worker's process ended in the middle of a call."""


class WorkerLost(SpanjudgeError):
    """A call was lost with its machine, or on the way. That is never a record's fault."""


class WorkerProcess:
    def __init__(self) -> None:
        require_posix("an evaluator in a worker process", "call it from Python or from a suite with no `timeout`")
        self._socket, theirs = socket.socketpair()
        self._socket.setblocking(False)
        with theirs:
            # -B: cached bytecode would hide an edit of the same size within the same second.
            command = [sys.executable, "-B", "-u", "-c", _PROGRAM, str(theirs.fileno()), *map(str, sys.path)]
            self._process = subprocess.Popen(command, stdin=subprocess.PIPE, pass_fds=[theirs.fileno()])

    @property
    def is_alive(self) -> bool:
        return self._process.poll() is None

    async def call(self, function: Callable[[], T], answer: Answer = no_answer, *, timeout_s: float) -> T:
        """Raises WorkerDied, or TimeoutError. A call that is cut short in any way kills the process."""
        message = messages.framed(messages.CALL, pickle.dumps(function))
        try:
            async with asyncio.timeout(timeout_s):
                body = await self._exchange(message, answer)
        except BaseException as error:
            self.close()
            if not isinstance(error, ConnectionError):
                raise
            code = self._process.returncode
            cause = memory.explanation() if code == memory.EXIT_CODE else f"code {code}"
            raise WorkerDied(f"the evaluator's process exited ({cause})") from None
        returned: T = messages.unwrap(body)
        return returned

    def close(self) -> None:
        """A worker holds nothing to save, and one that hangs in C code would hear no other signal."""
        with self._process, self._socket:
            self._process.kill()

    async def _exchange(self, message: bytes, answer: Answer) -> bytes:
        loop, sending = asyncio.get_running_loop(), asyncio.Lock()
        replies: set[asyncio.Task[None]] = set()

        async def reply(number: int, question: bytes) -> None:
            body = await answer(question)
            async with sending:
                with suppress(ConnectionError):  # the reading side meets it too
                    await loop.sock_sendall(self._socket, messages.framed(number, body))

        await loop.sock_sendall(self._socket, message)
        try:
            while True:
                number, size = messages.HEADER.unpack(await self._receive(messages.HEADER.size))
                body = await self._receive(size)
                if number == messages.CALL:
                    return body
                replies.add(task := asyncio.create_task(reply(number, body)))
                task.add_done_callback(replies.discard)
        finally:
            for task in replies:
                task.cancel()

    async def _receive(self, size: int) -> bytes:
        left = memoryview(received := bytearray(size))
        while left:
            if not (count := await asyncio.get_running_loop().sock_recv_into(self._socket, left)):
                raise ConnectionResetError
            left = left[count:]
        return bytes(received)


class Processes(Protocol):
    """The worker processes of one definition, here or on other machines. One that dies is replaced."""

    @property
    def count(self) -> int: ...

    async def call(self, function: Work[T], cases: Sequence[Case], answer: Answer, *, timeout_s: float) -> T:
        """Run `function(cases)` in one of them. Raises WorkerDied, or TimeoutError after killing it."""

    def close(self) -> None: ...


StartProcesses = Callable[[EvaluatorDefinition, str], Processes]  # takes the version that was planned


class LocalProcesses:
    """Long-lived, and started on first use."""

    def __init__(self, definition: EvaluatorDefinition, version: str, count: int | None = None) -> None:
        self._definition, self._version, self.count = definition, version, count or definition.spec.workers
        self._workers: dict[int, WorkerProcess] = {}
        self._free: asyncio.LifoQueue[int] = asyncio.LifoQueue()
        for slot in range(self.count):
            self._free.put_nowait(slot)

    async def call(self, function: Work[T], cases: Sequence[Case], answer: Answer, *, timeout_s: float) -> T:
        slot = await self._free.get()
        try:
            process = await self._ready(slot)
            async with paid_call():
                return await process.call(partial(function, cases), answer, timeout_s=timeout_s)
        finally:
            self._free.put_nowait(slot)

    def close(self) -> None:
        for process in self._workers.values():
            process.close()

    async def _ready(self, slot: int) -> WorkerProcess:
        """No record is blamed for the time that a worker takes to load, or for its death while idle or starting."""
        if process := self._workers.get(slot):
            if process.is_alive:
                return process
            process.close()
        for _ in range(MAX_STARTS):
            self._workers[slot] = process = WorkerProcess()
            try:
                await process.call(partial(worker.load, self._definition, self._version), timeout_s=LOAD_TIMEOUT_S)
            except WorkerDied:
                continue
            except TimeoutError:
                raise SpanjudgeError(f"{self._definition.name} took over {LOAD_TIMEOUT_S} s to load") from None
            except SpanjudgeError:
                process.close()  # the next call starts afresh, and may find the cause put right
                raise
            return process
        raise SpanjudgeError(f"the process of {self._definition.name} ended {MAX_STARTS} times while it was starting")
