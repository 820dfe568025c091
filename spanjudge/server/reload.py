"""Reads the config again when one of its files changes. A bad edit changes nothing."""

import asyncio
import logging
import math
import time
from contextlib import suppress
from pathlib import Path

from spanjudge.config import DEFAULT_PATH, Config, load_config
from spanjudge.errors import SpanjudgeError, StorageUnavailable, UsageError
from spanjudge.server.monitoring import Monitoring

WATCH_EVERY_S = 0.5
# A failure may end with no change to a file that we know: a lock is freed, a library installed, a new module mended.
FIRST_RETRY_S, LAST_RETRY_S = 2, 30

log = logging.getLogger(__name__)

Stamps = dict[Path, tuple[int, int, int]]  # each file's time of change, size and inode


class Reloader:
    def __init__(self, path: Path | None) -> None:
        self._path = path
        self._known: set[Path] = set()  # the files that evaluators have been built from
        self._as_read: Stamps = {}
        self._read_at_ns = 0
        self._has_settings = False
        self._error: str | None = None

    def read(self) -> Config:
        """The config file, with its monitors' evaluators built. Raises if it is bad."""
        if self._path is None and DEFAULT_PATH.exists():
            self._path = DEFAULT_PATH  # from here on, its absence is an error and not an empty config
        self._read_at_ns, self._as_read = time.time_ns(), self._stamps()
        if self._path and self._has_settings and self._path.is_file() and not self._path.read_bytes().strip():
            raise UsageError(f"{self._path} is empty, as if it were being written; to configure nothing, write {{}}")
        config = load_config(self._path)
        config.all_monitors()
        self._has_settings = bool(config.model_fields_set)
        return config

    async def watch(self, monitoring: Monitoring) -> None:
        await self._report(monitoring, None)
        before, pause_s, retry_at = self._as_read, FIRST_RETRY_S, math.inf
        while True:
            await asyncio.sleep(WATCH_EVERY_S)
            stamps = await asyncio.to_thread(self._look, monitoring.config)
            if stamps != before:  # wait until they are still: a deploy writes several files, and an editor one in parts
                before, pause_s = stamps, FIRST_RETRY_S
            elif stamps != self._as_read or time.monotonic() >= retry_at:
                retry_at = math.inf if await self._reload(monitoring) else time.monotonic() + pause_s
                pause_s = min(2 * pause_s, LAST_RETRY_S)

    async def _reload(self, monitoring: Monitoring) -> bool:
        try:
            if await monitoring.adopt(await asyncio.to_thread(self.read)) or self._error:
                log.info("the config was reloaded")
        except Exception as error:
            if (reason := str(error) or repr(error)) != self._error:
                unforeseen = not isinstance(error, SpanjudgeError | OSError)
                log.error("the config was not changed, and the old one still runs: %s", reason, exc_info=unforeseen)
            await self._report(monitoring, reason)
            return False
        return await self._report(monitoring, None)

    async def _report(self, monitoring: Monitoring, error: str | None) -> bool:
        """Tell `status` and the UI. Returns whether that could be stored."""
        self._error = error
        try:
            await asyncio.to_thread(monitoring.state.config_error.set, error)
        except StorageUnavailable:
            return False
        return True

    def _look(self, running: Config) -> Stamps:
        """A file that only the last reading made known counts as read, unless it has been written since."""
        new = running.files - self._known
        self._known |= new
        stamps = self._stamps()
        self._as_read |= {file: stamps[file] for file in new & stamps.keys() if stamps[file][0] < self._read_at_ns}
        return stamps

    def _stamps(self) -> Stamps:
        """Of the config, the evaluators' files, and the YAML beside the config, which their code may read."""
        files, stamps = [self._path or DEFAULT_PATH, *self._known], {}
        if self._path:
            with suppress(OSError):
                files += [file for kind in ("yaml", "yml") for file in self._path.parent.glob(f"*.{kind}")]
        for file in files:
            with suppress(OSError):
                stamps[file] = ((stat := file.stat()).st_mtime_ns, stat.st_size, stat.st_ino)
        return stamps
