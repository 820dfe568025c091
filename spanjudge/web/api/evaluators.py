"""Listing evaluators, trying one out on stored spans, and evaluating a record."""

from functools import partial
from typing import Annotated, Any, Literal

from fastapi import APIRouter, Body, Request
from pydantic import BaseModel, Field, ValidationError
from starlette.concurrency import run_in_threadpool

from spanjudge.config import Config
from spanjudge.errors import NotFound, UsageError, suggestion
from spanjudge.evaluators.catalogue import catalogue
from spanjudge.evaluators.result import Failed, FlatOutcome, flatten
from spanjudge.scheduler.monitor_evaluator import MonitorEvaluator
from spanjudge.scheduler.saved import FILE_ONLY_KEYS, SavedMonitor
from spanjudge.scheduler.spec import MonitorSpec
from spanjudge.web.api.rows import Rows
from spanjudge.web.routing import Json, Route, Using, worded
from spanjudge.web.waiting import while_wanted
from spanjudge.workspace.trials import Trial, TrialPreview

CALLER = "api"  # stands for the monitor in the record of what was spent

router = APIRouter(route_class=Route, tags=["Evaluators"])


class ListedEvaluator(BaseModel):
    """A built-in has the last five fields, and any other has `judge`."""

    name: str
    source: Literal["config", "saved", "built_in"]
    judge: str | None = None
    description: str | None = None
    kind: str | None = None
    direction: str | None = None
    inputs: Any = None
    options: dict[str, Any] | None = Field(default=None, description="A JSON Schema.")


@router.get("/evaluators", response_model=Rows[ListedEvaluator])
def list_evaluators(workspace: Using) -> Json:
    """The names that can be evaluated: the config's, those saved on the server, and the built-ins."""
    config = workspace.config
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
    workspace: Using, name: str, record: Annotated[dict[str, Any], Body(examples=[{"output": "Hello."}])]
) -> Json:
    """Evaluate one record, and store nothing. A built-in takes its options, such as `keyword`, from the record."""
    evaluator = await run_in_threadpool(_evaluator, workspace.config, name, record)
    outcome = await workspace.monitoring.on_demand.evaluate(evaluator, record)
    flat = flatten(outcome)
    if isinstance(outcome, Failed):
        flat.metadata = flat.metadata | {"retryable": outcome.retryable}
    return Json(flat)


@router.post("/previews", response_model=TrialPreview)
async def preview_monitor(workspace: Using, request: Request, trial: Trial) -> Json:
    """What a monitor that need not be saved would read and send for a few stored targets, and what all would cost."""
    call = partial(while_wanted, request) if trial.run else workspace.in_worker
    return Json(await call(workspace.trials.try_out, trial))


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
