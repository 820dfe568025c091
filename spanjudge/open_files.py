"""The limit on open files and sockets, which on macOS is 256 unless a process raises it."""

from contextlib import suppress
from functools import cache

WANTED = 10_240  # the most that macOS grants


@cache
def raise_limit() -> int:
    """Raise this process's limit as far as it may, and return it. Children inherit it."""
    try:
        import resource
    except ImportError:  # on Windows, which sets no such limit on sockets
        return WANTED

    soft, hard = (
        WANTED if each == resource.RLIM_INFINITY else each for each in resource.getrlimit(resource.RLIMIT_NOFILE)
    )
    if soft < (wanted := min(WANTED, hard)):
        with suppress(ValueError, OSError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, resource.getrlimit(resource.RLIMIT_NOFILE)[1]))
            return wanted
    return soft
