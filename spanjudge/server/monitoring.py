"""Keeps the evaluation process running the config file and the saved monitors. A bad edit changes nothing."""

import asyncio
import logging
from contextlib import suppress
from pathlib import Path

from spanjudge.config import DEFAULT_PATH, Config, Monitors, load_config
from spanjudge.errors import SpanjudgeError, UsageError
from spanjudge.privacy.spec import keep_policy
from spanjudge.scheduler.saved import MAX_SAVED, SavedMonitor, read_saved, write_saved
from spanjudge.scheduler.state import State
from spanjudge.server import children
from spanjudge.server.backfills import Backfills
from spanjudge.server.evaluation import Plan
from spanjudge.server.on_demand import OnDemand

WATCH_EVERY_S = 1

log = logging.getLogger(__name__)


class Monitoring:
    """Making one reads the config, and raises if it is bad."""

    def __init__(self, state: State, config_path: Path | None) -> None:
        self._state, self._path = state, config_path
        self._stamp = self._stamp_files()
        self.config, self.monitors = self._read()
        self.process: children.Child | None = None
        self.backfills, self.on_demand = Backfills(state.folder.path), OnDemand(state.folder)
        self._changing = asyncio.Lock()

    @property
    def live(self) -> Monitors:
        """The monitors that run on new spans."""
        saved = self.config.saved
        return {name: evaluators for name, evaluators in self.monitors.items() if name not in saved or saved[name].live}

    def keep_policy(self) -> None:
        keep_policy(self._state.folder, self.config.retention, self.config.redact)

    def start(self) -> None:
        """From here on, no span that arrives is missed by a monitor."""
        evaluators = [evaluator for own in self.live.values() for evaluator in own]
        self._state.start(evaluators)
        if evaluators:
            plan = Plan(evaluators, self.config.alerts, self.config.forward)
            self.process = children.Child("evaluation", self._state.folder.path, plan)
        for name, own in self.live.items():
            log.info(
                "monitor %s: %s",
                name,
                ", ".join(f"{evaluator.name} (version {evaluator.version})" for evaluator in own),
            )
        for cap in sorted({str(cap) for evaluator in evaluators for cap in evaluator.caps}):
            log.info("budget: %s", cap)
        for name, judge in self.config.judges.items():
            if any(evaluator.judge == name for evaluator in evaluators) and judge.lacks_key():
                log.warning(
                    "the judge %s has no API key, so its evaluators will wait: set %s and restart the server",
                    name,
                    judge.key_variable,
                )

    async def stop(self) -> None:
        await asyncio.gather(self._stop_process(), asyncio.to_thread(self.backfills.close), self.on_demand.close())

    async def watch(self) -> None:
        self._state.config_error.set(None)
        while True:
            await asyncio.sleep(WATCH_EVERY_S)
            if (stamp := self._stamp_files()) != self._stamp:
                self._stamp = stamp
                try:
                    await self.reload()
                except (SpanjudgeError, OSError) as error:
                    log.error("the config was not changed, and the old one still runs: %s", error)
                    self._state.config_error.set(str(error))

    async def reload(self) -> None:
        async with self._changing:
            if await self._adopt(*await asyncio.to_thread(self._read)):
                log.info("the config was reloaded")
            self._state.config_error.set(None)

    async def save(self, name: str, monitor: SavedMonitor | None) -> None:
        """Add or replace a monitor made in the UI, or with None remove it. It returns once the change is in force."""
        async with self._changing:
            await self._adopt(*await asyncio.to_thread(self._write, name, monitor))

    async def _adopt(self, config: Config, monitors: Monitors) -> bool:
        """Start the evaluation process anew if what it runs has changed, and say whether it has."""

        def in_force() -> object:
            return self.config.model_dump(exclude={"evaluators", "monitors"}), self.live

        before = in_force()
        self.config, self.monitors = config, monitors
        if changed := in_force() != before:
            await self._stop_process()
            self.keep_policy()
            self.start()
        return changed

    async def _stop_process(self) -> None:
        if self.process:
            await self.process.stop()
            self.process = None

    def _read(self) -> tuple[Config, Monitors]:
        config = load_config(self._path, self._state.folder.path)
        for name, reason in config.unusable.items():
            log.warning("the saved monitor %s is left out: %s", name, reason)
        return config, config.all_monitors()

    def _write(self, name: str, monitor: SavedMonitor | None) -> tuple[Config, Monitors]:
        saved = {each.name: each for each in read_saved(self._state.folder.path)}
        if monitor is None:
            saved.pop(name, None)
            self._state.paused.set(None, name)
        else:
            saved[name] = monitor
        if len(saved) > MAX_SAVED:
            raise UsageError(f"at most {MAX_SAVED} monitors can be saved; delete one, or use the config file")
        config = self.config.with_saved(saved.values())
        if name in config.unusable:
            raise UsageError(config.unusable[name])
        write_saved(self._state.folder.path, saved.values())
        return config, config.all_monitors()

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
