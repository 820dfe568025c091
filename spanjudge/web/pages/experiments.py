"""Datasets, experiments, and two of them side by side."""

from fastapi import APIRouter
from fastapi.responses import HTMLResponse

from spanjudge.experiments.comparison import compare_experiments
from spanjudge.experiments.datasets.versions import list_datasets, list_examples, list_versions
from spanjudge.experiments.stored import list_experiments
from spanjudge.web.api.datasets import find_experiment, find_version
from spanjudge.web.listing import Offset
from spanjudge.web.pages.rendering import render
from spanjudge.web.routing import Querying, Route

PAGE_SIZE = 50
EXPERIMENTS_SHOWN = 200

router = APIRouter(route_class=Route)


@router.get("/datasets")
def datasets(workspace: Querying) -> HTMLResponse:
    return render("datasets.html", datasets=list_datasets(workspace.store))


@router.get("/datasets/{name:path}")
def dataset(workspace: Querying, name: str, version: int | None = None, offset: Offset = 0) -> HTMLResponse:
    shown = find_version(workspace.store, name, version)
    return render(
        "dataset.html",
        dataset=shown,
        versions=list_versions(workspace.store, name),
        examples=list_examples(workspace.store, name, shown["version"], limit=PAGE_SIZE, offset=offset),
        offset=offset,
        page_size=PAGE_SIZE,
    )


@router.get("/experiments")
def experiments(workspace: Querying, dataset: str | None = None) -> HTMLResponse:
    found = list_experiments(workspace.store, dataset, limit=EXPERIMENTS_SHOWN)
    return render("experiments.html", experiments=found, dataset=dataset)


@router.get("/experiments/{id}")
def experiment(workspace: Querying, id: str, offset: Offset = 0) -> HTMLResponse:
    found = find_experiment(workspace.store, id)
    runs = list(found.runs.values())
    return render("experiment.html", experiment=found, runs=runs, offset=offset, page_size=PAGE_SIZE)


@router.get("/compare")
def compare(workspace: Querying, before: str, after: str, flipped: bool = False, offset: Offset = 0) -> HTMLResponse:
    old, new = find_experiment(workspace.store, before), find_experiment(workspace.store, after)
    differences = list(compare_experiments(old, new).differences.values())
    changed = {flip.example_id for each in differences for flip in each.flipped}
    pairs = [
        (old.runs.get(id), new.runs.get(id), run.example)
        for id, run in (old.runs | new.runs).items()
        if not flipped or run.example.id in changed
    ]
    return render(
        "compare.html",
        before=old,
        after=new,
        differences=differences,
        pairs=pairs,
        changed=changed,
        flipped=flipped,
        offset=offset,
        page_size=PAGE_SIZE,
    )
