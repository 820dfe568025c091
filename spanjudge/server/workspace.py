"""The workspace as a server has it: with the monitors that are in force, and a time limit on each query."""

from typing import TYPE_CHECKING, Any, Protocol

import pyarrow as pa

from spanjudge.errors import UnknownName, suggestion
from spanjudge.storage.folder import Folder
from spanjudge.storage.reader import Reader, Values
from spanjudge.store import Store
from spanjudge.workspace import Workspace

if TYPE_CHECKING:
    from spanjudge.config import Config, Monitors
    from spanjudge.scheduler.monitor_evaluator import MonitorEvaluator


class InForce(Protocol):
    """What the server runs just now."""

    @property
    def config(self) -> "Config": ...
    @property
    def monitors(self) -> "Monitors": ...


class ServedWorkspace(Workspace):
    is_served = True

    def __init__(self, store: Store, in_force: InForce) -> None:
        super().__init__(store)
        self._in_force = in_force

    @property
    def config(self) -> "Config":
        return self._in_force.config

    def all_as_run(self) -> "Monitors":
        return self._in_force.monitors

    def as_run(self, monitor: str) -> "list[MonitorEvaluator]":
        if monitor not in (monitors := self._in_force.monitors):
            raise UnknownName(f"there is no monitor {monitor!r:.80}{suggestion(monitor[:80], monitors)}")
        return monitors[monitor]

    _built = as_run


class TimedReader(Reader):
    """Stops any query that runs too long, whichever function asks it."""

    # The first two would gather the rows of many row groups in memory, however large their content.
    # With no reading ahead, a query only spins while another thread reads for it, about a millisecond for each file.
    SETTINGS = """SET GLOBAL read_ahead_depth = 0; SET GLOBAL enable_caching_operators = false;
                  SET GLOBAL async_threads = 0;"""

    def __init__(self, folder: Folder, *, timeout_s: float) -> None:
        super().__init__(folder)
        self._timeout_s = timeout_s

    def table(self, sql: str, values: Values = (), **options: Any) -> pa.Table:
        options.setdefault("timeout_s", self._timeout_s)
        return super().table(sql, values, **options)
