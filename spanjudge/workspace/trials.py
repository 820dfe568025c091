"""Trying evaluators out on stored spans, without adopting them."""

from dataclasses import dataclass
from typing import Annotated

from pydantic import BaseModel, ConfigDict, Field

from spanjudge.analysis.diff import Diff, diff, stored_version
from spanjudge.errors import UsageError
from spanjudge.evaluators.runner import run_sync
from spanjudge.scheduler.forecast import Forecast, forecast
from spanjudge.scheduler.preview import TargetPreview, preview
from spanjudge.scheduler.saved import SavedMonitor, as_yaml
from spanjudge.storage.sampling import Window
from spanjudge.workspace.backfills import Allowance
from spanjudge.workspace.operations import Service, operation

FORECAST_UNITS = 10_000  # a page cannot wait for a survey of everything
PREVIEWED = 3


class Trial(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True)

    monitor: SavedMonitor
    where: str | None = Field(default=None, description="Narrows it to a selection, all of which is evaluated.")
    since: str | None = Field(default=None, description="For the forecast, as `until` is.")
    until: str | None = None
    run: bool = Field(default=False, description="Evaluate the targets shown, within the budget.")


@dataclass(frozen=True)
class TrialPreview:
    targets: list[TargetPreview]
    forecast: Forecast
    yaml: str


class TrialService(Service):
    @operation("admin")
    def preview(
        self,
        monitor: str,
        *,
        where: str | None = None,
        limit: Annotated[int, Field(ge=1, le=1_000)] = PREVIEWED,
        run: bool = False,
    ) -> list[TargetPreview]:
        """The inputs and prompts of a monitor's newest targets. `run` evaluates them too, and stores nothing."""
        return run_sync(preview(self.workspace.store, self.workspace.to_run(monitor, where), limit=limit, run=run))

    @operation("admin")
    def try_out(self, trial: Trial) -> TrialPreview:
        """What a monitor that need not be saved would read and send for a few targets, and what all would cost."""
        store, saved = self.workspace.store, trial.monitor
        window = Window.parse(trial.since or None, trial.until or None)
        evaluators = [self.workspace.config.saved_evaluator(saved).narrowed(trial.where)]
        return TrialPreview(
            run_sync(preview(store, evaluators, limit=PREVIEWED, run=trial.run)),
            run_sync(forecast(store, evaluators, window=window, sample=None, max_units=FORECAST_UNITS))[0],
            as_yaml(
                saved.name,
                saved.monitor_spec,
                {saved.name: saved.evaluator_spec},
                self.workspace.config.alerts_of(saved),
            ),
        )

    @operation("admin")
    def diff(
        self,
        monitor: str,
        evaluator: str | None = None,
        *,
        against: str | None = None,
        candidate: str | None = None,
        limit: Annotated[int, Field(ge=1, le=1_000_000)] = 500,
        max_usd: Allowance | None = None,
    ) -> Diff:
        """Compare an evaluator with a stored version, or with a `candidate`, which is another one in the config."""
        workspace, evaluators = self.workspace, self.workspace.to_run(monitor)
        named = [each for each in evaluators if evaluator in (None, each.name)]
        if len(named) != 1:
            raise UsageError(f"name one evaluator of {monitor}: {', '.join(each.name for each in evaluators)}")
        before = after = named[0]
        if candidate:
            after = workspace.config.monitor_evaluator(monitor, before.spec, workspace.config.definition(candidate))
        if against or not candidate:
            before = stored_version(workspace.reader, before, against)
        return run_sync(diff(workspace.store, before, after, limit=limit, max_usd=max_usd))
