"""A worker process, which does one job at a time for the front. `workers.py` is the front's side."""

import logging
import os
import pickle
import tempfile
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from functools import cached_property
from multiprocessing.connection import Connection
from pathlib import Path
from typing import TYPE_CHECKING, Any

from pydantic import ValidationError

from spanjudge.errors import SpanjudgeError, UsageError
from spanjudge.execution import memory
from spanjudge.progress import listener
from spanjudge.server.workspace import ServedWorkspace, TimedReader
from spanjudge.store import Store
from spanjudge.workspace import Workspace, protocol
from spanjudge.workspace.operations import find_operation

if TYPE_CHECKING:
    from spanjudge.config import Config, Monitors

# Each message to the front starts with one of these.
DATA, STAGE, DONE, FAILED = b"d", b"s", b".", b"!"
CHUNK_BYTES = 512 << 10  # the most of a reply that the front holds at once
SPILL_FACTOR = 8  # a query may use this many times its memory on disk

Job = Callable[[Workspace], Iterable[bytes]]

log = logging.getLogger(__name__)


def answer(name: str, body: bytes, workspace: Workspace) -> Iterator[bytes]:
    """The job of a client's call."""
    operation = find_operation(name)
    try:
        arguments = vars(operation.request.model_validate_json(body or b"{}"))
    except ValidationError as invalid:
        first = invalid.errors()[0]
        skew = "; is the server older than this client?" if first["type"] == "extra_forbidden" else ""
        place, problem = ".".join(map(str, first["loc"])) or "body", first["msg"].removeprefix("Value error, ")
        raise UsageError(f"{place:.200}: {problem}{skew}") from None
    result = operation.run(workspace, **arguments)
    if operation.streams:
        yield from protocol.arrow_chunks(result)
    else:
        yield operation.reply.model_construct(data=result).model_dump_json(warnings=False, fallback=str).encode()


def pickled(function: Callable[[Workspace], object], workspace: Workspace) -> Iterator[bytes]:
    """The job of a call from a page."""
    yield pickle.dumps(function(workspace))


def call_method(
    service: str, method: str, arguments: tuple[object, ...], named: dict[str, object], workspace: Workspace
) -> Any:
    return getattr(getattr(workspace, service), method)(*arguments, **named)


def work(line: Connection, data: Path, scratch: str, timeout_s: float) -> None:
    """Until the front closes the line. `scratch` is a folder that the front removes afterwards."""
    tempfile.tempdir = scratch
    os.nice(5)
    memory.refuse_huge_allocations()
    for watch in (memory.exit_when_over_limit, _exit_when_orphaned):
        threading.Thread(target=watch, daemon=True).start()
    store, limit = Store(data), memory.limit_bytes()
    store.reader = TimedReader(store.folder, timeout_s=timeout_s)
    store.reader.SETTINGS += (
        f"SET memory_limit = '{limit // 2}B'; SET max_temp_directory_size = '{limit * SPILL_FACTOR}B';"
    )
    listener.set(lambda words: line.send_bytes(STAGE + words.encode()))
    with suppress(EOFError, OSError):
        line.send_bytes(DONE)
        while True:
            job, in_force = line.recv()
            for message in _messages(job, ServedWorkspace(store, _InForce(in_force))):
                line.send_bytes(message)
            del job


def _messages(job: Job, workspace: Workspace) -> Iterator[bytes]:
    try:
        for chunk in job(workspace):
            for start in range(0, len(chunk), CHUNK_BYTES):
                yield DATA + chunk[start : start + CHUNK_BYTES]
    except MemoryError:
        os._exit(memory.EXIT_CODE)
    except SpanjudgeError as error:
        yield FAILED + protocol.problem(error)
    except Exception as error:
        log.exception("a request failed")
        yield FAILED + protocol.problem(SpanjudgeError(f"the server failed with {type(error).__name__}; see its log"))
    else:
        yield DONE


class _InForce:
    """Unpacked on first use, since a query needs neither part, nor the modules that they load."""

    def __init__(self, packed: bytes) -> None:
        self._packed = packed

    @cached_property
    def _parts(self) -> Any:
        return pickle.loads(self._packed)

    @property
    def config(self) -> "Config":
        config: Config = self._parts[0]
        return config

    @property
    def monitors(self) -> "Monitors":
        monitors: Monitors = self._parts[1]
        return monitors


def _exit_when_orphaned() -> None:
    parent = os.getppid()
    while os.getppid() == parent:
        time.sleep(0.5)
    os._exit(1)
