"""Running a monitor on stored spans: in this process on a folder, or in the background on a server."""

import secrets
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from datetime import UTC, datetime
from typing import Annotated, Literal, Protocol

from pydantic import Field

from spanjudge.errors import NotFound
from spanjudge.evaluators.runner import run_sync
from spanjudge.execution.processes import LocalProcesses, StartProcesses
from spanjudge.scheduler.backfill import Backfill, EvaluatorProgress
from spanjudge.scheduler.forecast import Forecast, forecast
from spanjudge.scheduler.monitor_evaluator import MonitorEvaluator
from spanjudge.scheduler.spec import Rate
from spanjudge.storage.sampling import Window
from spanjudge.store import Store
from spanjudge.workspace.operations import Service, local_only, operation

CANCEL_WAIT_S = 10

RunState = Literal["running", "done", "stopped", "cancelled", "failed"]
Allowance = Annotated[float, Field(ge=0)]  # in USD, in place of the daily budget


@dataclass(frozen=True)
class Progress:
    """One evaluator's part. `done` and `total` count spans, traces or sessions, and the rest count targets."""

    name: str
    version: str
    total: int | None = None
    done: int = 0
    scored: int = 0
    skipped: int = 0
    failed: int = 0
    already_done: int = 0
    cost_usd: float | None = 0
    last_error: str | None = None
    stopped: str | None = None

    @classmethod
    def of(cls, now: EvaluatorProgress) -> "Progress":
        about = (now.evaluator.name, now.evaluator.version, now.total, now.done)
        return cls(*about, **now.summary(), last_error=now.last_error, stopped=now.stopped)


@dataclass
class BackfillRun:
    monitor: str
    where: str | None
    evaluators: list[Progress]
    since: str | None = None  # these four: as it was asked for, so that it can be resumed
    until: str | None = None
    sample: float | None = None
    max_usd: float | None = None
    id: str = field(default_factory=lambda: secrets.token_hex(6))
    state: RunState = "running"
    cancelled: bool = False  # it goes on running until its calls under way have ended
    error: str | None = None
    started_at: datetime = field(default_factory=lambda: datetime.now(UTC))

    def end(self, error: str | None) -> None:
        if self.cancelled:
            self.state = "cancelled"
        elif error:
            self.error, self.state = error, "failed"
        else:
            self.state = "stopped" if any(each.stopped for each in self.evaluators) else "done"


def final_error(backfill: Backfill) -> str | None:
    """Why one that ran to its end counts as failed."""
    failed = [each.evaluator.name for each in backfill.progress if each.all_failed]
    if failed and not any(each.stopped for each in backfill.progress):
        return f"every target of {', '.join(failed)} failed"
    return None


@dataclass(frozen=True)
class BackfillRequest:
    evaluators: Sequence[MonitorEvaluator]
    window: Window
    sample: float | None
    max_usd: float | None

    def backfill(self, store: Store, processes: StartProcesses = LocalProcesses) -> Backfill:
        return Backfill(
            store, self.evaluators, window=self.window, sample=self.sample, max_usd=self.max_usd, processes=processes
        )


class BackgroundBackfills(Protocol):
    """What a server has for running them."""

    def runs(self) -> list[BackfillRun]: ...
    def start(self, request: BackfillRequest, run: BackfillRun) -> None: ...
    def cancel(self, runs: Iterable[BackfillRun], *, wait_s: float) -> None: ...


class BackfillService(Service):
    @operation("admin")
    def forecast(
        self,
        monitor: str,
        *,
        since: str | None = None,
        until: str | None = None,
        where: str | None = None,
        sample: Rate | None = None,
    ) -> list[Forecast]:
        """What a backfill would evaluate and cost. It calls no judge."""
        request = self.request(monitor, since, until, where, sample, None)
        return run_sync(forecast(self.workspace.store, request.evaluators, window=request.window, sample=sample))

    @operation("admin", in_front=True)
    def start(
        self,
        monitor: str,
        *,
        since: str | None = None,
        until: str | None = None,
        where: str | None = None,
        sample: Rate | None = None,
        max_usd: Allowance | None = None,
    ) -> BackfillRun:
        """Have the server run one. What has a result is not evaluated again, so the same request resumes."""
        request = self.request(monitor, since, until, where, sample, max_usd)
        progress = [Progress(evaluator.name, evaluator.version) for evaluator in request.evaluators]
        run = BackfillRun(monitor, where, progress, since, until, sample, max_usd)
        self.workspace.background_backfills.start(request, run)
        return run

    @operation("read", in_front=True)
    def recent(self) -> list[BackfillRun]:
        """Those that the server has run since it started, newest first."""
        return self.workspace.background_backfills.runs()

    @operation("read", in_front=True)
    def get(self, id: str) -> BackfillRun:
        if run := next((run for run in self.recent() if run.id == id), None):
            return run
        raise NotFound("this server has run no such backfill since it started; any results of it are stored")

    @operation("admin", in_front=True)
    def cancel(self, id: str) -> BackfillRun:
        """It starts no further call, and keeps those under way. Until they end, it is `cancelled` and still running."""
        self.workspace.background_backfills.cancel([run := self.get(id)], wait_s=CANCEL_WAIT_S)
        return run

    @local_only("a server runs a backfill in a process of its own; for --ray, run the command there with --data")
    def request(
        self,
        monitor: str,
        since: str | None,
        until: str | None,
        where: str | None,
        sample: float | None,
        max_usd: float | None,
    ) -> BackfillRequest:
        window = Window.parse(since, until)
        return BackfillRequest(self.workspace.to_run(monitor, where), window, sample, max_usd)
