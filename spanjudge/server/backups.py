"""Backs the folder up to the config's bucket on a schedule, in a process of its own."""

import asyncio
import logging
import math
import time
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import Connection
from pathlib import Path

from spanjudge.errors import SpanjudgeError
from spanjudge.privacy.spec import BackupSpec
from spanjudge.server.supervisor import send_arguments, spawn
from spanjudge.storage.backup_log import note_failure, outcome_of

LOOK_EVERY_S = 1
RETRY_S = 300

log = logging.getLogger(__name__)


async def keep_backing_up(data: Path, configured: Callable[[], BackupSpec | None]) -> None:
    """A restart keeps the schedule, since it goes by the last success that the folder records."""
    tried, tried_at = None, -math.inf
    while True:
        await asyncio.sleep(LOOK_EVERY_S)
        if (spec := configured()) is None or (spec == tried and time.monotonic() - tried_at < min(spec.every, RETRY_S)):
            continue
        try:
            last_s = (await asyncio.to_thread(outcome_of, data, spec.to)).succeeded_s
            if last_s is None or abs(time.time() - last_s) >= spec.every:  # the clock may have been set back
                tried, tried_at = spec, time.monotonic()
                await _run(data, spec.to)
        except (SpanjudgeError, OSError) as error:
            tried, tried_at = spec, time.monotonic()
            log.error("the backup failed, and will be tried again: %s", error)
            with suppress(SpanjudgeError, OSError):
                await asyncio.to_thread(note_failure, data, spec.to, time.time(), str(error))


async def _run(data: Path, url: str) -> None:
    process, line = spawn("backup")
    try:
        error = await asyncio.to_thread(_follow, line, data, url)
    finally:  # also when the server stops, which leaves the previous backup whole
        process.kill()
        process.wait()
    if error is None:
        raise SpanjudgeError(f"its process ended with code {process.returncode}")
    if error:
        raise SpanjudgeError(error)


def _follow(line: Connection, data: Path, url: str) -> str | None:
    """The process's last word: an error, or "" for none. None if it died without one."""
    with line, suppress(EOFError, OSError):
        send_arguments(line, data, url)
        while (word := line.recv()) is None:  # a beat
            pass
        return str(word)
    return None
