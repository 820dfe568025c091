"""Locks that readers use, which need no right to write."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


def has_server(folder: Path) -> bool:
    return is_locked(folder / "server.lock")


def is_locked(path: Path, *, exclusive: bool = False) -> bool:
    try:
        with flock(path, exclusive=exclusive, wait=False):
            return False
    except FileNotFoundError:
        return False
    except BlockingIOError:
        return True


@contextmanager
def flock(path: Path, *, exclusive: bool = False, wait: bool = True) -> Iterator[None]:
    """Unlike a `FileLock`, this can be shared."""
    import fcntl  # Windows has none, and runs a client

    descriptor = os.open(path, os.O_RDONLY)
    try:
        fcntl.flock(descriptor, (fcntl.LOCK_EX if exclusive else fcntl.LOCK_SH) | (0 if wait else fcntl.LOCK_NB))
        yield
    finally:
        os.close(descriptor)
