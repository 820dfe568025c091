"""Listing evaluators, trying one out on stored spans, and evaluating a record."""

import asyncio
from dataclasses import dataclass
from functools import partial
from typing import Annotated, Any

from fastapi import APIRouter, Body
from pydantic import BaseModel, ConfigDict, Field, ValidationError
from starlette.concurrency import run_in_threadpool

from spanjudge.config import Config
from spanjudge.errors import NotFound, UsageError, suggestion
from spanjudge.evaluators.catalogue import catalogue
from spanjudge.evaluators.result import Failed, FlatOutcome, flatten
from spanjudge.scheduler.forecast import Forecast, forecast
from spanjudge.scheduler.monitor_evaluator import MonitorEvaluator
from spanjudge.scheduler.preview import TargetPreview, preview
from spanjudge.scheduler.saved import FILE_ONLY_KEYS, SavedMonitor, as_yaml
from spanjudge.scheduler.selection import Window
from spanjudge.scheduler.spec import MonitorSpec
from spanjudge.store import Store
from spanjudge.web.listing import Rows
from spanjudge.web.offloading import with_whole_spans
from spanjudge.web.routing import Json, Querying, Route, Using, worded
from spanjudge.web.services import Services

CALLER = "api"  # stands for the monitor in the record of what was spent
FORECAST_UNITS = 10_000  # a page cannot wait for a survey of everything
PREVIEWED = 3

router = APIRouter(route_class=Route, tags=["Evaluators"])


class Trial(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True)

    monitor: SavedMonitor
    where: str | None = Field(default=None, description="Narrows it to a selection, all of which is evaluated.")
    since: str | None = Field(default=None, description="For the forecast.")
    run: bool = Field(default=False, description="Evaluate the targets shown, within the budget.")


@dataclass(frozen=True)
class Preview:
    targets: list[TargetPreview]
    forecast: Forecast
    yaml: str


@router.get("/evaluators", response_model=Rows)
def list_evaluators(services: Using) -> Json:
    """The names that can be evaluated: the config's, those saved on the server, and the built-ins."""
    config = services.monitoring.config
    own = [
        {"name": name, "source": "saved" if name in config.saved else "config", "judge": spec.judge_name}
        for name, spec in config.evaluators.items()
    ]
    built_in = [
        {"name": name, "source": "built_in", "description": each.description, "kind": each.kind}
        | {"direction": each.direction, "inputs": each.inputs, "options": each.options_schema}
        for name, each in catalogue().items()
        if name not in config.evaluators
    ]
    return Json({"data": own + built_in})


@router.post("/evaluators/{name}/evaluate", response_model=FlatOutcome)
async def evaluate(
    services: Using, name: str, record: Annotated[dict[str, Any], Body(examples=[{"output": "Hello."}])]
) -> Json:
    """Evaluate one record, and store nothing. A built-in takes its options, such as `keyword`, from the record."""
    evaluator = await run_in_threadpool(_evaluator, services.monitoring.config, name, record)
    outcome = await services.monitoring.on_demand.evaluate(evaluator, record)
    flat = flatten(outcome)
    if isinstance(outcome, Failed):
        flat.metadata = flat.metadata | {"retryable": outcome.retryable}
    return Json(flat)


@router.post("/previews", response_model=Preview)
def preview_monitor(services: Querying, trial: Trial) -> Json:
    """What a monitor that need not be saved would read and send for a few stored targets, and what all would cost."""
    return Json(try_out(services, trial))


def try_out(services: Services, trial: Trial) -> Preview:
    evaluators = [services.monitoring.config.saved_evaluator(trial.monitor).narrowed(trial.where)]
    return with_whole_spans(services, None, partial(_preview, trial, evaluators))


def _preview(trial: Trial, evaluators: list[MonitorEvaluator], store: Store) -> Preview:
    saved = trial.monitor
    window = Window.parse(trial.since or None, None)
    return Preview(
        asyncio.run(preview(store, evaluators, limit=PREVIEWED, run=trial.run)),
        asyncio.run(forecast(store, evaluators, window=window, sample=None, max_units=FORECAST_UNITS))[0],
        as_yaml(saved.name, saved.monitor_spec, {saved.name: saved.evaluator_spec}),
    )


def _evaluator(config: Config, name: str, record: dict[str, Any]) -> MonitorEvaluator:
    if name in config.evaluators:
        monitor = next((key for key, spec in config.monitors.items() if name in spec.evaluators), None)
        spec = config.monitors[monitor] if monitor else MonitorSpec(evaluators=[name])
        return config.monitor_evaluator(monitor or CALLER, spec, config.definition(name))
    if name not in catalogue():
        raise NotFound(f"there is no evaluator {name!r:.80}{suggestion(name[:80], [*config.evaluators, *catalogue()])}")
    options = catalogue()[name].options_schema["properties"].keys() - FILE_ONLY_KEYS
    try:
        saved = SavedMonitor(
            name=CALLER, evaluator={"use": name} | {key: record[key] for key in options & record.keys()}
        )
    except ValidationError as invalid:
        raise UsageError(worded([error | {"loc": error["loc"][1:]} for error in invalid.errors()])) from None
    return config.saved_evaluator(saved)
