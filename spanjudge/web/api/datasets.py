"""Datasets and experiments."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Annotated

from fastapi import APIRouter, Query
from pydantic import BaseModel, ConfigDict, Field

from spanjudge.errors import NotFound, UsageError
from spanjudge.experiments.comparison import Comparison, compare_experiments
from spanjudge.experiments.datasets.from_traces import add_trace_ids
from spanjudge.experiments.datasets.versions import Addition, list_datasets, list_examples, list_versions
from spanjudge.experiments.stored import Experiment, get_experiment, list_experiments
from spanjudge.storage.reader import Row
from spanjudge.store import Store
from spanjudge.web.api.annotations import TraceId
from spanjudge.web.listing import MAX_LIMIT, Limit, Offset, RowPage, Rows, next_offset
from spanjudge.web.routing import Json, Querying, Route
from spanjudge.workspace import Workspace

router = APIRouter(route_class=Route, tags=["Datasets and experiments"])


class Traces(BaseModel):
    model_config = ConfigDict(extra="forbid")

    trace_ids: list[TraceId] = Field(min_length=1, max_length=MAX_LIMIT)


@router.get("/datasets", response_model=Rows)
def datasets(workspace: Querying) -> Json:
    """The latest version of each dataset."""
    return Json({"data": list_datasets(workspace.store)})


@router.get("/datasets/{name:path}/examples", response_model=RowPage)
def examples(
    workspace: Querying,
    name: str,
    version: Annotated[int | None, Query()] = None,
    limit: Limit = 100,
    offset: Offset = 0,
) -> Json:
    """The examples of a version, by default the latest."""
    shown = find_version(workspace.store, name, version)
    found = list_examples(workspace.store, name, shown["version"], limit=limit, offset=offset)
    return Json({"data": found, "next_offset": next_offset(offset, limit, shown["examples"])})


@router.post("/datasets/{name:path}/traces", response_model=Addition)
def add_traces(workspace: Querying, name: str, body: Traces) -> Json:
    """Add an example for each trace, making the dataset if need be."""
    add = partial(_add, name, body.trace_ids)
    return Json(workspace.with_whole_spans([{"trace_id": id} for id in body.trace_ids], add))


@router.get("/experiments", response_model=Rows)
def experiments(workspace: Querying, dataset: str | None = None, limit: Limit = 100) -> Json:
    """Newest first."""
    return Json({"data": list_experiments(workspace.store, dataset, limit=limit)})


@router.get("/experiments/{id}", response_model=Row)
def experiment(workspace: Querying, id: str, limit: Limit = 100, offset: Offset = 0) -> Json:
    """Each evaluator's mean with its interval, and a page of the runs."""
    found = find_experiment(workspace.store, id)
    about = {key: getattr(found, key) for key in ("id", "name", "dataset", "dataset_version", "metadata", "created_at")}
    runs = found.rows()[offset : offset + limit]
    following = next_offset(offset, limit, len(found.runs))
    return Json(about | {"summary": found.summary(), "runs": runs, "next_offset": following})


@router.get("/experiments/{id}/compare/{other}", response_model=Comparison)
def compare(workspace: Querying, id: str, other: str) -> Json:
    """For each evaluator, the paired difference from the first experiment to the second, and the flipped examples."""
    return Json(compare_experiments(find_experiment(workspace.store, id), find_experiment(workspace.store, other)))


def _add(name: str, trace_ids: list[str], workspace: Workspace) -> Addition:
    return add_trace_ids(workspace.store, name, trace_ids)


def find_experiment(store: Store, id: str) -> Experiment:
    with _or_not_found(f"there is no experiment {id!r:.80}"):
        return get_experiment(id, store=store)


def find_version(store: Store, name: str, version: int | None) -> Row:
    with _or_not_found(f"there is no dataset {name!r:.80}"):
        versions = list_versions(store, name)
    if found := next((each for each in versions if version in (None, each["version"])), None):
        return found
    raise NotFound(f"the dataset has versions 1 to {versions[0]['version']}")


@contextmanager
def _or_not_found(message: str) -> Iterator[None]:
    """The command line's message would name the server's folder."""
    try:
        yield
    except UsageError:
        raise NotFound(message) from None
