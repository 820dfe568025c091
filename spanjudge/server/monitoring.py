"""What the server runs of the config and the saved monitors. A change is made whole, or leaves all as it was."""

import asyncio
import logging
from collections.abc import Callable

from spanjudge.collector.spec import keep_reading
from spanjudge.config import Config, Monitors
from spanjudge.errors import Conflict, UnknownName, UsageError, suggestion
from spanjudge.privacy.spec import keep_policy
from spanjudge.scheduler.adoption import adopt_served
from spanjudge.scheduler.monitor_evaluator import MonitorEvaluator
from spanjudge.scheduler.saved import MAX_SAVED, SavedMonitor, read_saved, write_saved
from spanjudge.scheduler.state import State
from spanjudge.server.backfills import BackfillProcesses
from spanjudge.server.evaluation import Plan
from spanjudge.server.on_demand import OnDemand
from spanjudge.server.supervisor import Child
from spanjudge.storage.folder import Folder

Change = Callable[[SavedMonitor | None], SavedMonitor | None]  # from what is stored to what is to be

log = logging.getLogger(__name__)


class Monitoring:
    """It shares its loop with the receivers, so once it has started, all that may wait is done in threads."""

    def __init__(self, folder: Folder, config: Config) -> None:
        self._folder = folder
        self.state = State(folder)  # its own connection, so that no page waits while this waits for a lock
        self.config, self.monitors = self._with_saved(config)
        self.process: Child | None = None
        self.backfills, self.on_demand = BackfillProcesses(folder), OnDemand(folder)
        self._changing = asyncio.Lock()

    @property
    def live(self) -> Monitors:
        """The monitors that run on new spans."""
        return _live(self.config, self.monitors)

    def keep_policy(self, config: Config, *, reloading: bool = False) -> None:
        keep_policy(self._folder, config.retention, config.redact, reloading=reloading)
        keep_reading(self._folder, config.attributes, config.prices)

    def start(self) -> None:
        """From here on, no span that arrives is missed by a monitor."""
        self._record(self.config, self.monitors)
        adopt_served(self._folder, _evaluators(self.monitors))
        self._start_process()

    async def stop(self) -> None:
        await asyncio.gather(self._stop_process(), asyncio.to_thread(self.backfills.close), self.on_demand.close())

    async def adopt(self, config: Config) -> bool:
        """Run this config file, with the saved monitors. Returns whether that changed anything."""
        async with self._changing:
            return await self._change_to(*await asyncio.to_thread(self._with_saved, config))

    async def create(self, monitor: SavedMonitor) -> SavedMonitor:
        """This and the next two return once the change is in force."""

        def change(stored: SavedMonitor | None) -> SavedMonitor:
            if stored is not None or monitor.name in self.monitors:
                raise Conflict(f"there is a monitor named {monitor.name!r} already; choose another name")
            return monitor.revised(None)

        return (await self._save(monitor.name, change)).saved[monitor.name]

    async def replace(self, monitor: SavedMonitor) -> SavedMonitor:
        config = await self._save(monitor.name, lambda stored: monitor.revised(self._existing(monitor.name, stored)))
        return config.saved[monitor.name]

    async def delete(self, name: str, revision: str | None) -> None:
        def change(stored: SavedMonitor | None) -> None:
            stored = self._existing(name, stored)
            if revision is not None:
                stored.require_revision(revision)

        await self._save(name, change)

    def _existing(self, name: str, stored: SavedMonitor | None) -> SavedMonitor:
        if stored is not None:
            return stored
        if name in self.monitors:
            raise Conflict(f"the monitor {name!r} is in the config file; change it there")
        raise UnknownName(f"there is no monitor {name!r:.80}{suggestion(name[:80], self.monitors)}")

    async def _save(self, name: str, change: Change) -> Config:
        async with self._changing:
            await self._change_to(*await asyncio.to_thread(self._write, name, change))
            return self.config

    async def _change_to(self, config: Config, monitors: Monitors) -> bool:
        changed = _in_force(config, monitors) != _in_force(self.config, self.monitors)
        if changed:
            await asyncio.to_thread(self._await_database)
            await asyncio.to_thread(self.keep_policy, config, reloading=True)
            await self._stop_process()
            try:
                await asyncio.to_thread(self._record, config, monitors)
            except Exception:
                self._start_process()
                raise
        self.config, self.monitors = config, monitors
        if changed:
            self._start_process()
        await asyncio.to_thread(adopt_served, self._folder, _evaluators(monitors))
        await asyncio.to_thread(self._cancel_orphans)
        return changed

    def _cancel_orphans(self) -> None:
        self.backfills.cancel([run for run in self.backfills.runs() if run.monitor not in self.monitors], wait_s=0)

    def _await_database(self) -> None:
        """Raises if it stays locked. What runs is not stopped for a change that could not be recorded."""
        with self.state.database.transaction():
            pass

    def _record(self, config: Config, monitors: Monitors) -> None:
        self.state.start(_evaluators(_live(config, monitors)))

    def _start_process(self) -> None:
        if (evaluators := _evaluators(self.live)) or self.config.alerts or self.config.forward:
            plan = Plan(evaluators, self.config.alerts, self.config.forward)
            self.process = Child("evaluation", self._folder.path, plan)
        _log_start(self.config, self.live)

    async def _stop_process(self) -> None:
        if self.process:
            await self.process.stop()
            self.process = None

    def _with_saved(self, config: Config) -> tuple[Config, Monitors]:
        config = config.for_folder(self._folder.path)
        for name, reason in config.unusable.items():
            log.warning("the saved monitor %s is left out: %s", name, reason)
        return config, config.all_monitors()

    def _write(self, name: str, change: Change) -> tuple[Config, Monitors]:
        self._await_database()
        saved = {each.name: each for each in read_saved(self._folder.path)}
        if (monitor := change(saved.get(name))) is None:
            del saved[name]
        else:
            saved[name] = monitor
        if len(saved) > MAX_SAVED:
            raise UsageError(f"at most {MAX_SAVED} monitors can be saved; delete one, or use the config file")
        config = self.config.with_saved(saved.values())
        if name in config.unusable:
            raise UsageError(config.unusable[name])
        for other in config.unusable.keys() - self.config.unusable.keys():
            raise UsageError(f"that would stop the monitor {other}: {config.unusable[other]}")
        write_saved(self._folder.path, saved.values())
        if monitor is None and name not in config.monitors:
            self.state.paused.set(None, name)
        return config, config.all_monitors()


def _live(config: Config, monitors: Monitors) -> Monitors:
    return {name: own for name, own in monitors.items() if name not in config.saved or config.saved[name].live}


def _evaluators(monitors: Monitors) -> list[MonitorEvaluator]:
    return [evaluator for own in monitors.values() for evaluator in own]


def _in_force(config: Config, monitors: Monitors) -> object:
    return config.model_dump(exclude={"evaluators", "monitors", "backup"}), _live(config, monitors)


def _log_start(config: Config, live: Monitors) -> None:
    evaluators = _evaluators(live)
    for name, own in live.items():
        log.info("monitor %s: %s", name, ", ".join(f"{each.name} (version {each.version})" for each in own))
    for cap in sorted({str(cap) for evaluator in evaluators if evaluator.calls_a_model for cap in evaluator.caps}):
        log.info("budget: %s", cap)
    for name, judge in config.judges.items():
        if any(evaluator.judge == name for evaluator in evaluators) and judge.lacks_key():
            log.warning(
                "the judge %s has no API key, so its evaluators will wait: %s and restart the server",
                name,
                judge.key_advice(),
            )
