"""Datasets and experiments."""

from functools import partial
from typing import Annotated, Any

from fastapi import APIRouter, Query
from pydantic import BaseModel, ConfigDict, Field

from spanjudge.experiments.comparison import Comparison, compare_experiments
from spanjudge.experiments.datasets.examples import Example
from spanjudge.experiments.datasets.versions import Addition
from spanjudge.experiments.stored import get_experiment
from spanjudge.web.api.annotations import TraceId
from spanjudge.web.api.rows import RowPage, Rows
from spanjudge.web.listing import MAX_LIMIT, Limit, Offset, next_offset
from spanjudge.web.routing import Json, Querying, Route, Using
from spanjudge.workspace import Workspace
from spanjudge.workspace.datasets import DatasetVersion
from spanjudge.workspace.experiments import ListedExperiment

router = APIRouter(route_class=Route, tags=["Datasets and experiments"])


class Traces(BaseModel):
    model_config = ConfigDict(extra="forbid")

    trace_ids: list[TraceId] = Field(min_length=1, max_length=MAX_LIMIT)


class EvaluatorSummary(BaseModel):
    name: str
    n: int
    mean: float | None
    low: float | None
    high: float | None
    skipped: int
    errors: int


class ExperimentRun(BaseModel):
    """It also has `eval.<name>.score`, `.label`, `.explanation` and `.status` for each evaluator."""

    model_config = ConfigDict(extra="allow")

    example_id: str
    repetition: int
    input: Any
    expected: Any
    output: Any
    error: str | None
    metadata: dict[str, Any]
    duration_ms: float | None
    trace_id: str | None


class ExperimentPage(BaseModel):
    id: str
    name: str
    dataset: str
    dataset_version: int
    metadata: dict[str, Any]
    created_at: str
    summary: list[EvaluatorSummary]
    runs: list[ExperimentRun]
    next_offset: int | None


@router.get("/datasets", response_model=Rows[DatasetVersion])
def datasets(workspace: Querying) -> Json:
    """The latest version of each dataset."""
    return Json({"data": workspace.datasets.latest()})


@router.get("/datasets/{name:path}/examples", response_model=RowPage[Example])
def examples(
    workspace: Querying,
    name: str,
    version: Annotated[int | None, Query()] = None,
    limit: Limit = 100,
    offset: Offset = 0,
) -> Json:
    """The examples of a version, by default the latest."""
    shown = workspace.datasets.version(name, version)
    found = [row.example() for row in workspace.datasets.examples(name, shown["version"], limit=limit, offset=offset)]
    return Json({"data": found, "next_offset": next_offset(offset, limit, shown["examples"])})


@router.post("/datasets/{name:path}/traces", response_model=Addition)
async def add_traces(workspace: Using, name: str, body: Traces) -> Json:
    """Add an example for each trace, making the dataset if need be."""
    return Json(await workspace.in_worker(workspace.datasets.add_trace_ids, name, body.trace_ids))


@router.get("/experiments", response_model=Rows[ListedExperiment])
def experiments(workspace: Querying, dataset: str | None = None, limit: Limit = 100) -> Json:
    """Newest first."""
    return Json({"data": workspace.experiments.recent(dataset, limit=limit)})


@router.get("/experiments/{id}", response_model=ExperimentPage)
def experiment(workspace: Querying, id: str, limit: Limit = 100, offset: Offset = 0) -> Json:
    """Each evaluator's mean with its interval, and a page of the runs."""
    return Json(workspace.with_experiments([id], partial(_experiment, id, limit, offset)))


def _experiment(id: str, limit: int, offset: int, workspace: Workspace) -> dict[str, Any]:
    found = get_experiment(id, store=workspace.store)
    about = {key: getattr(found, key) for key in ("id", "name", "dataset", "dataset_version", "metadata", "created_at")}
    runs = found.rows()[offset : offset + limit]
    following = next_offset(offset, limit, len(found.runs))
    return about | {"summary": found.summary(), "runs": runs, "next_offset": following}


@router.get("/experiments/{id}/compare/{other}", response_model=Comparison)
def compare(workspace: Querying, id: str, other: str) -> Json:
    """For each evaluator, the paired difference from the first experiment to the second, and the flipped examples."""
    return Json(workspace.with_experiments([id, other], partial(_comparison, id, other)))


def _comparison(before: str, after: str, workspace: Workspace) -> Comparison:
    return compare_experiments(before, after, store=workspace.store)
