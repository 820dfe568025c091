"""Keeps the evaluation process running the config that is on disk. A bad edit leaves the old one running."""

import asyncio
import logging
from contextlib import suppress
from pathlib import Path

from spanjudge.collector.policy import keep_policy
from spanjudge.config import DEFAULT_PATH, Config, Monitors, load_config
from spanjudge.errors import SpanjudgeError
from spanjudge.scheduler.service import Plan
from spanjudge.scheduler.state import State
from spanjudge.web import children

WATCH_EVERY_S = 1

log = logging.getLogger(__name__)


class Monitoring:
    """Making one reads the config, and raises if it is bad."""

    def __init__(self, state: State, config_path: Path | None) -> None:
        self._state, self._path = state, config_path
        self._stamp = self._stamp_files()
        self.config, self.monitors = self._read()
        self.process: children.Child | None = None
        self._changing = asyncio.Lock()

    def start(self) -> None:
        """From here on, no span that arrives is missed by a monitor."""
        lanes = [lane for own in self.monitors.values() for lane in own]
        keep_policy(self._state.folder, self.config.retention, self.config.redact)
        self._state.start(lanes)
        self._state.set_note("config_error", "", None)
        if lanes:
            plan = Plan(lanes, self.config.alerts, self.config.forward)
            self.process = children.Child("evaluation", children.evaluate, self._state.folder.path, plan)
        for name, own in self.monitors.items():
            log.info("monitor %s: %s", name, ", ".join(f"{lane.name} (version {lane.version})" for lane in own))
        for cap in sorted({str(cap) for lane in lanes for cap in lane.caps}):
            log.info("budget: %s", cap)

    async def stop(self) -> None:
        if self.process:
            await self.process.stop()
            self.process = None

    async def watch(self) -> None:
        while True:
            await asyncio.sleep(WATCH_EVERY_S)
            if (stamp := self._stamp_files()) != self._stamp:
                self._stamp = stamp
                try:
                    await self.reload()
                except (SpanjudgeError, OSError) as error:
                    log.error("the config was not changed, and the old one still runs: %s", error)
                    self._state.set_note("config_error", "", str(error))

    async def reload(self) -> None:
        async with self._changing:
            config, monitors = await asyncio.to_thread(self._read)
            changed = (config.model_dump(), monitors) != (self.config.model_dump(), self.monitors)
            self.config, self.monitors = config, monitors
            self._state.set_note("config_error", "", None)
            if changed:
                await self.stop()
                self.start()
                log.info("the config was reloaded")

    def _read(self) -> tuple[Config, Monitors]:
        config = load_config(self._path)
        return config, config.all_lanes()

    def _stamp_files(self) -> dict[Path, tuple[int, int]]:
        """The config, and whatever beside it may be an evaluator's code or metric."""
        path = self._path or DEFAULT_PATH
        if not path.exists():
            return {}
        files = [path, *(file for kind in ("py", "yaml", "yml") for file in path.parent.glob(f"*.{kind}"))]
        stamps = {}
        for file in files:
            with suppress(FileNotFoundError):  # editors save by renaming
                stamps[file] = ((stat := file.stat()).st_mtime_ns, stat.st_size)
        return stamps
