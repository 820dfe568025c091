"""How much memory a worker may use, and what stops one that uses more."""

import functools
import mmap
import os
import sys
import time
from contextlib import suppress
from pathlib import Path

from spanjudge.errors import UsageError

VARIABLE = "SPANJUDGE_WORKER_MEMORY_MIB"
DEFAULT_BYTES = 2 << 30
UNTOUCHED_BYTES = 2 << 30  # what threads and allocators may reserve and never use
EXIT_CODE = 86
CHECK_EVERY_S = 0.25

_PAGE_BYTES = mmap.PAGESIZE
_RESIDENT, _DATA = 1, 5  # fields of /proc/self/statm


def chosen_bytes() -> int | None:
    if not (setting := os.environ.get(VARIABLE)):
        return None
    if not setting.isdecimal() or not int(setting):
        raise UsageError(f"{VARIABLE} must be a number of MiB, such as 8192, not {setting!r}")
    return int(setting) << 20


@functools.cache
def limit_bytes() -> int:
    """By default 2 GiB, or half the memory of a smaller machine or container."""
    if chosen := chosen_bytes():
        return chosen
    total = os.sysconf("SC_PHYS_PAGES") * _PAGE_BYTES
    with suppress(OSError, ValueError):  # there is no container, or it has no limit
        total = min(total, int(Path("/sys/fs/cgroup/memory.max").read_text()))
    return min(DEFAULT_BYTES, total // 2)


def explanation() -> str:
    return f"it used more than {limit_bytes() >> 20:,} MiB of memory; {VARIABLE} sets that limit"


def exit_when_over_limit() -> None:
    while _used_bytes() <= limit_bytes():
        time.sleep(CHECK_EVERY_S)
    os._exit(EXIT_CODE)


def refuse_huge_allocations() -> None:
    """One allocation could fill the machine between two checks, or hold the GIL so that none is made."""
    if sys.platform == "linux":
        import resource

        _, hard = resource.getrlimit(resource.RLIMIT_DATA)
        with suppress(ValueError):  # a lower limit is in force
            resource.setrlimit(resource.RLIMIT_DATA, (_own_bytes(_DATA) + limit_bytes() + UNTOUCHED_BYTES, hard))


def _used_bytes() -> int:
    import resource  # Windows has none, and runs a client

    # Linux's ru_maxrss starts at the parent's size, so it would blame the worker for a large parent.
    return _own_bytes(_RESIDENT) if sys.platform == "linux" else resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


def _own_bytes(field: int) -> int:
    return int(Path("/proc/self/statm").read_text().split()[field]) * _PAGE_BYTES
