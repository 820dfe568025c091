"""Datasets, experiments, and two of them side by side."""

from fastapi import APIRouter
from fastapi.responses import HTMLResponse

from spanjudge.experiments.comparison import compare_experiments
from spanjudge.experiments.stored import get_experiment
from spanjudge.web.listing import Offset
from spanjudge.web.pages.rendering import render
from spanjudge.web.routing import Querying, Route

PAGE_SIZE = 50
EXPERIMENTS_SHOWN = 200

router = APIRouter(route_class=Route)


@router.get("/datasets")
def datasets(workspace: Querying) -> HTMLResponse:
    return render("datasets.html", datasets=workspace.datasets.latest())


@router.get("/datasets/{name:path}")
def dataset(workspace: Querying, name: str, version: int | None = None, offset: Offset = 0) -> HTMLResponse:
    shown = workspace.datasets.version(name, version)
    return render(
        "dataset.html",
        dataset=shown,
        versions=workspace.datasets.versions(name),
        examples=[
            row.example() for row in workspace.datasets.examples(name, shown["version"], limit=PAGE_SIZE, offset=offset)
        ],
        offset=offset,
        page_size=PAGE_SIZE,
    )


@router.get("/experiments")
def experiments(workspace: Querying, dataset: str | None = None) -> HTMLResponse:
    found = workspace.experiments.recent(dataset, limit=EXPERIMENTS_SHOWN)
    return render("experiments.html", experiments=found, dataset=dataset)


@router.get("/experiments/{id}")
def experiment(workspace: Querying, id: str, offset: Offset = 0) -> HTMLResponse:
    found = get_experiment(id, store=workspace.store)
    runs = list(found.runs.values())
    return render("experiment.html", experiment=found, runs=runs, offset=offset, page_size=PAGE_SIZE)


@router.get("/compare")
def compare(workspace: Querying, before: str, after: str, flipped: bool = False, offset: Offset = 0) -> HTMLResponse:
    old, new = get_experiment(before, store=workspace.store), get_experiment(after, store=workspace.store)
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
