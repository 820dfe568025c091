"""What the pages and the API may use of the running server."""

from dataclasses import dataclass, field
from functools import cached_property

from spanjudge.errors import NotFound, suggestion
from spanjudge.scheduler.monitor_evaluator import MonitorEvaluator
from spanjudge.scheduler.state import State
from spanjudge.server.monitoring import Monitoring
from spanjudge.store import Store
from spanjudge.web.queries import Recent, TimedReader


@dataclass(frozen=True)
class Services:
    store: Store
    state: State
    monitoring: Monitoring
    recent: Recent = field(default_factory=Recent)

    @cached_property
    def reader(self) -> TimedReader:
        return TimedReader(self.store.folder)

    def evaluators_of(self, monitor: str) -> list[MonitorEvaluator]:
        monitors = self.monitoring.monitors
        if monitor not in monitors:
            raise NotFound(f"there is no monitor {monitor!r:.80}{suggestion(monitor[:80], monitors)}")
        return monitors[monitor]
