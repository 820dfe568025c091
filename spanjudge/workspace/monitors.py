"""What the monitors have done: their ledgers, their reports, and the reason for each target's outcome."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Annotated

from pydantic import Field

from spanjudge.alerts.states import AlertStatus, alert_states, with_stand_ins
from spanjudge.analysis.init.survey import Findings, survey
from spanjudge.analysis.ledger import Ledger, ledger
from spanjudge.analysis.reports import ReportRow, report
from spanjudge.analysis.versions import Flips, flips
from spanjudge.analysis.why import Explanation, why
from spanjudge.durations import in_utc
from spanjudge.errors import NotFound
from spanjudge.scheduler.monitor_evaluator import MonitorEvaluator
from spanjudge.storage.annotations import Scope
from spanjudge.storage.backup_log import outcome_of
from spanjudge.storage.history import Adoption, read_history
from spanjudge.storage.layout import dead_letters
from spanjudge.storage.sampling import Window
from spanjudge.workspace.operations import Service, local_only, operation

GroupBy = Annotated[Sequence[Annotated[str, Field(max_length=256)]], Field(max_length=8)]


@dataclass(frozen=True)
class Status:
    spans: int
    has_server: bool
    counters: dict[str, int]  # of what was received and rejected
    ledgers: list[Ledger]
    warnings: list[str]
    backed_up_s: dict[str, float]  # by a bucket's address, when the last good backup to it began


@dataclass(frozen=True)
class Report:
    rows: list[ReportRow]
    warnings: list[str]

    def current(self, evaluator: str) -> ReportRow:
        if row := next((row for row in self.rows if row.current and row.name == evaluator), None):
            return row
        raise NotFound(f"the monitor has no evaluator {evaluator!r:.80}")


@dataclass(frozen=True)
class Monitor:
    """`saved` is set for one that was made in the UI or through the API, where the config file's cannot be changed."""

    name: str
    scope: Scope
    where: str | None
    sample: float
    evaluators: list[str]
    live: bool
    paused: bool
    saved: dict[str, object] | None


@dataclass(frozen=True)
class Step:
    """One entry in the history of one of a monitor's evaluators."""

    number: int  # among the monitor's, from 1
    now: Adoption
    before: Adoption | None  # as it was until then
    version_before: Adoption | None  # the last that had another version


class MonitorService(Service):
    @operation("read")
    def status(self) -> Status:
        """What is stored, each monitor's ledger, and whatever needs attention."""
        folder, monitors = self.workspace.store.folder, self.workspace.all_as_run()
        return Status(
            spans=sum(file.rows for file in folder.tables["spans"].files()),
            has_server=folder.has_server(),
            counters=folder.inbox.counters(),
            ledgers=[self.ledger(name) for name in monitors],
            warnings=[*self._problems(), *self._edits(monitors)],
            backed_up_s=folder.backed_up_s(),
        )

    @operation("read", catch_up=False)
    def ledger(self, monitor: str) -> Ledger:
        """seen = filtered_out + not_sampled + waiting + scored + skipped + failed, with spend and the last error."""
        workspace, evaluators = self.workspace, self.workspace.as_run(monitor)
        return workspace.total(("ledger", monitor), lambda: ledger(workspace.reader, workspace.state, evaluators))

    @operation("read", catch_up=False)
    def alerts(self, monitors: list[str] | None = None) -> list[AlertStatus]:
        """Each alert on these monitors, once for each evaluator that it watches. By default all, also on feedback."""
        workspace, alerts = self.workspace, self.workspace.config.alerts
        names = workspace.all_as_run() if monitors is None else monitors
        evaluators = [evaluator for name in names for evaluator in workspace.as_run(name)]
        if monitors is None:
            evaluators = with_stand_ins(alerts, evaluators)
        return alert_states(workspace.state, alerts, evaluators)

    @operation("read")
    def report(
        self,
        monitor: str,
        *,
        by: GroupBy = (),
        since: str | None = None,
        until: str | None = None,
        where: str | None = None,
    ) -> Report:
        """Means and label shares with 95% intervals, and agreement with people."""
        workspace, window = self.workspace, Window.parse(since or None, until or None)
        evaluators = workspace.results_of(monitor)
        rows = workspace.total(
            ("report", monitor, *by, since, until, where),
            lambda: report(workspace.reader, workspace.state, evaluators, by=by, window=window, where=where),
        )
        return Report(rows, self._edits([monitor]))

    @operation("read")
    def why(self, id: str) -> list[Explanation]:
        """What each monitor did with one trace, span or session, and why."""
        return why(self.workspace.reader, self.workspace.state, self.workspace.all_as_run(), id)

    @operation("read", catch_up=False)
    def describe(self, monitor: str) -> Monitor:
        spec, saved = self.workspace.as_run(monitor)[0].spec, self.workspace.config.saved.get(monitor)
        live, paused = saved is None or saved.live, bool(self.workspace.state.paused.get(monitor))
        return Monitor(
            monitor,
            spec.scope,
            spec.where,
            spec.sample,
            spec.evaluators,
            live,
            paused,
            saved.model_dump() if saved else None,
        )

    @operation("admin", catch_up=False)
    def set_paused(self, monitor: str, paused: bool) -> Monitor:
        """Spans that arrive while it is paused count as not sampled. A backfill can take them in."""
        self.workspace.state.paused.set(paused or None, self.workspace.as_run(monitor)[0].monitor)
        return self.describe(monitor)

    @operation("read")
    def survey(self) -> list[Findings]:
        """What the newest spans of each project hold, from which a first config can be made."""
        return survey(self.workspace.reader)

    @local_only("open the monitor's page")
    def evaluator(self, monitor: str, name: str) -> MonitorEvaluator:
        if found := next((each for each in self.workspace.as_run(monitor) if each.name == name), None):
            return found
        raise NotFound(f"the monitor has no evaluator {name!r:.80}")

    @local_only("open the monitor's page")
    def history(self, monitor: str) -> list[Step]:
        """Oldest first."""
        steps: list[Step] = []
        last: dict[str, Step] = {}
        for now in read_history(self.workspace.store.folder.path).adoptions:
            if now.monitor == monitor:
                before = other = None
                if step := last.get(now.name):
                    before, other = step.now, step.version_before if step.now.version == now.version else step.now
                last[now.name] = Step(len(steps) + 1, now, before, other)
                steps.append(last[now.name])
        return steps

    @local_only("use `spanjudge diff`")
    def flips(self, before: Adoption, after: Adoption, *, offset: int, limit: int) -> Flips:
        return flips(self.workspace.reader, before, after, offset=offset, limit=limit)

    def _problems(self) -> Iterator[str]:
        folder, state = self.workspace.store.folder, self.workspace.state
        for path in dead_letters(folder.path):
            yield f"a request could not be stored, and is kept as the dead letter {path}"
        if folder.has_server() and (error := state.config_error.get()):
            yield f"the server still runs its old config: {error}"
        for alert in self.alerts():
            if alert.firing or alert.problem:
                yield f"alert {alert.alert} on {alert.monitor}/{alert.evaluator}: {alert.problem or 'firing'}"
        if self.workspace.config.forward and (error := state.forward_error.get()):
            yield f"results are not being forwarded: {error}"
        if (backup := self.workspace.config.backup) and (last := outcome_of(folder.path, backup.to)).error:
            yield f"the backup of {in_utc(last.failed_s or 0)} failed: {last.error}"

    def _edits(self, monitors: Iterable[str]) -> list[str]:
        return [
            f"the config or code of {monitor} has changed since it last ran, and this shows what ran; "
            f"`spanjudge serve` or `spanjudge backfill {monitor}` adopts the change"
            for monitor in filter(self.workspace.config.was_edited, () if self.workspace.is_served else monitors)
        ]
