"""What passes between a worker and its parent: pickles, each behind a header with its number and size.

The parent makes one call at a time. While it runs, the worker may ask questions. An answer has its question's number.
"""

import itertools
import os
import pickle
import socket
import struct
import threading
from concurrent.futures import Future
from contextlib import suppress
from queue import SimpleQueue
from typing import Any

from spanjudge.errors import SpanjudgeError
from spanjudge.evaluators.runner import described

HEADER = struct.Struct("!QQ")
CALL = 0  # the number of every call, and of its result


def framed(number: int, body: bytes) -> bytes:
    return HEADER.pack(number, len(body)) + body


def result(value: object) -> bytes:
    return pickle.dumps((value, None))


def failure(error: Exception) -> bytes:
    """Only our own errors travel as they are: the other side may be unable to import any other."""
    return pickle.dumps((None, error if isinstance(error, SpanjudgeError) else SpanjudgeError(described(error))))


def unwrap(body: bytes) -> Any:
    """Return the value of a `result`, or raise the error of a `failure`."""
    value, error = pickle.loads(body)
    if error is not None:
        raise error
    return value


class Parent:
    """A worker's end of the socket. Threads do the reading and writing, so an alarm never cuts a message short."""

    def __init__(self, descriptor: int) -> None:
        self._socket = socket.socket(fileno=descriptor)
        self._socket.set_inheritable(False)
        self._calls: SimpleQueue[bytes] = SimpleQueue()
        self._outbox: SimpleQueue[bytes] = SimpleQueue()
        self._asked: dict[int, Future[bytes]] = {}
        self._numbers = itertools.count(CALL + 1)
        for loop in (self._read, self._write):
            threading.Thread(target=loop, name="parent", daemon=True).start()

    def next_call(self) -> bytes:
        return self._calls.get()

    def end_call(self, body: bytes) -> None:
        self._outbox.put(framed(CALL, body))

    def ask(self, question: object) -> Future[bytes]:
        """The answer, to `unwrap`."""
        number = next(self._numbers)
        self._asked[number] = answer = Future[bytes]()
        answer.set_running_or_notify_cancel()  # a question cannot be taken back
        self._outbox.put(framed(number, pickle.dumps(question)))
        return answer

    def _read(self) -> None:
        with suppress(ConnectionError), self._socket.makefile("rb") as stream:
            while len(header := stream.read(HEADER.size)) == HEADER.size:
                number, size = HEADER.unpack(header)
                deliver = self._calls.put if number == CALL else self._asked.pop(number).set_result
                deliver(stream.read(size))
        os._exit(1)  # the parent has gone

    def _write(self) -> None:
        with suppress(ConnectionError):
            while True:
                self._socket.sendall(self._outbox.get())
