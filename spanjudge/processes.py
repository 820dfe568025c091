"""How our processes start and set themselves up."""

import atexit
import ctypes
import gc
import itertools
import logging
import os
import platform
import subprocess
import sys
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from importlib.abc import MetaPathFinder
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from multiprocessing.connection import Connection

_GLIBC = ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None

# glibc's M_TRIM_THRESHOLD and M_MMAP_THRESHOLD. By default it returns each batch's memory and faults it in again, which
# can take a third of the time. `_free_by_the_clock` returns it instead.
_MALLOC_OPTIONS = {-1: 256 << 20, -3: 32 << 20}

_RUST_ALLOCATOR = "_RJEM_MALLOC_CONF"
# Each library brings an allocator, which reads its settings when it is loaded.
_ALLOCATORS = {
    "ARROW_DEFAULT_MEMORY_POOL": "system",  # its own keeps 50 to 150 MB more in each process, and is no faster here
    "DUCKDB_JE_MALLOC_CONF": "background_thread:true,dirty_decay_ms:500",  # else one query's memory outstays the next
    _RUST_ALLOCATOR: "narenas:1,tcache:false",  # deltalake's, whose many threads would each keep a cache
}


class _Without(MetaPathFinder):
    """pyarrow imports pandas and numpy whenever it can. pandas costs each process 50 MB and half a second."""

    def __init__(self, libraries: Sequence[str]) -> None:
        self._libraries = libraries

    def find_spec(self, name: str, *_: object, **__: object) -> None:
        if name in self._libraries:
            raise ModuleNotFoundError(f"this process runs without {name}", name=name)


def spawn(module: str, *arguments: str) -> tuple[subprocess.Popen[bytes], "Connection"]:
    """A module's process, and a line to it, whose descriptor is its last argument.

    Not through multiprocessing, which would run the user's main script again, and add a resource tracker.
    """
    from multiprocessing import Pipe

    line, theirs = Pipe()
    with theirs:
        # -P: a user's file in the current folder must not stand in for a library.
        command = [sys.executable, "-P", "-m", module, *arguments, str(theirs.fileno())]
        return subprocess.Popen(command, stdin=subprocess.DEVNULL, pass_fds=[theirs.fileno()]), line


def run_lean(*, without: Sequence[str] = ("pandas",)) -> None:
    """For a process that moves many rows, and runs none of a user's own code."""
    sys.meta_path.insert(0, _Without(without))
    for variable, value in _ALLOCATORS.items():
        os.environ.setdefault(variable, value)
    if _GLIBC:
        for option in _MALLOC_OPTIONS.items():
            _GLIBC.mallopt(*option)
    # A thread that calls Arrow or DuckDB waits this long for its turn after every call, while another decodes.
    sys.setswitchinterval(0.001)
    # Rows make containers by the million and no cycles. At the default threshold, a third of the time goes to looking.
    gc.set_threshold(200_000, 10, 10)
    atexit.register(gc.freeze)  # the last collections would add 0.1 s
    threading.Thread(target=_free_by_the_clock, name="free", daemon=True).start()


def spare_users_allocator() -> None:
    """For a child that runs a user's code. Polars reads the same variable as deltalake, and our value slows it."""
    if os.environ.get(_RUST_ALLOCATOR) == _ALLOCATORS[_RUST_ALLOCATOR]:
        del os.environ[_RUST_ALLOCATOR]


@contextmanager
def ending_without_teardown() -> Iterator[None]:
    """After this block and the exit handlers that it registers, end the process with the block's exit code.

    The interpreter's teardown can abort a process whose work is done, if a thread of DuckDB or Arrow touches Python.
    """
    code: object = 1

    def end() -> None:
        for stream in (sys.stdout, sys.stderr):
            with suppress(OSError, ValueError):
                stream.flush()
        os._exit(code if isinstance(code, int) else 1)

    atexit.register(end)
    try:
        yield
        code = 0
    except SystemExit as stop:
        code = stop.code or 0
        raise


def _free_by_the_clock() -> None:
    """A few small cycles can hold much of Arrow's memory, and under a trickle the threshold is hours away."""
    for turn in itertools.count(1):
        time.sleep(5)
        gc.collect(1 if turn % 60 else 2)
        if _GLIBC:
            _GLIBC.malloc_trim(0)


def log_to_stderr(data: Path) -> None:
    """Only our own log, as libraries' debug lines may hold prompts and keys, and under the folder's redact rules."""
    from spanjudge.privacy.logs import RedactingFormatter

    handler = logging.StreamHandler()
    handler.setFormatter(RedactingFormatter(data, "%(asctime)s %(levelname)s %(message)s", "%Y-%m-%d %H:%M:%S"))
    ours = logging.getLogger("spanjudge")
    ours.handlers, ours.propagate = [handler], False
    ours.setLevel(logging.INFO)
