"""Datasets, and one example at a time."""

from fastapi import APIRouter
from fastapi.responses import HTMLResponse

from spanjudge.errors import NotFound
from spanjudge.web.listing import Offset
from spanjudge.web.pages.rendering import render
from spanjudge.web.routing import Querying, Route
from spanjudge.workspace.datasets import MAX_UPLOAD_BYTES

PAGE_SIZE = 50

router = APIRouter(route_class=Route)


@router.get("/datasets")
def datasets(workspace: Querying) -> HTMLResponse:
    return render("datasets.html", datasets=workspace.datasets.latest(), max_bytes=MAX_UPLOAD_BYTES)


@router.get("/datasets/{path:path}")
def dataset(
    workspace: Querying, path: str, name: str = "", version: int | None = None, offset: Offset = 0
) -> HTMLResponse:
    """`name` is for one that cannot be part of a path."""
    stored, name = workspace.datasets, path or name
    shown = stored.version(name, version)
    return render(
        "dataset.html",
        dataset=shown,
        versions=stored.versions(name),
        examples=[row.example() for row in stored.examples(name, shown["version"], limit=PAGE_SIZE, offset=offset)],
        experiments=len(workspace.experiments.recent(name)),
        offset=offset,
        page_size=PAGE_SIZE,
        max_bytes=MAX_UPLOAD_BYTES,
    )


@router.get("/example")
def example(
    workspace: Querying, dataset: str, id: str | None = None, version: int | None = None, offset: Offset = 0
) -> HTMLResponse:
    """All of one example, in a form. Without `id`, an empty form."""
    shown, latest = workspace.datasets.version(dataset, version), workspace.datasets.version(dataset)
    found = [] if id is None else workspace.datasets.examples(dataset, shown["version"], id=id)
    if id is not None and not found:
        raise NotFound(f"version {shown['version']} of {dataset!r:.80} has no example {id!r:.80}")
    example = found[0].example() if found else None
    return render("example.html", dataset=shown, latest=latest["version"], example=example, offset=offset)


@router.get("/parts/example")
def latest_example(workspace: Querying, dataset: str, id: str) -> HTMLResponse:
    """What someone else has made of an example, for one whose edit was refused."""
    version = workspace.datasets.version(dataset)["version"]
    found = workspace.datasets.examples(dataset, version, id=id)
    return render("parts/example.html", version=version, example=found[0].example() if found else None)
