"""The form that adds or edits an evaluator, and its preview."""

from fastapi import APIRouter
from fastapi.responses import HTMLResponse
from starlette.concurrency import run_in_threadpool

from spanjudge.errors import NotFound
from spanjudge.evaluators.catalogue import catalogue
from spanjudge.scheduler.records import ALL_FIELDS
from spanjudge.scheduler.saved import FILE_ONLY_KEYS
from spanjudge.storage.annotations import Scope
from spanjudge.storage.filters import quoted
from spanjudge.web.pages.rendering import render
from spanjudge.web.routing import Route, Using
from spanjudge.workspace.trials import Trial

router = APIRouter(route_class=Route)


@router.get("/evaluators/new")
def form(
    workspace: Using,
    project: str | None = None,
    scope: Scope = "trace",
    where: str | None = None,
    selection: str | None = None,
    selected: int = 0,
    edit: str | None = None,
) -> HTMLResponse:
    """`where` is a table's filter, and `selection` the one that picks out its `selected` rows."""
    config = workspace.config
    if edit is not None and edit not in config.saved:
        raise NotFound(f"no monitor named {edit!r:.80} was made in the UI")
    return render(
        "add_evaluator.html",
        project=project,
        scope=scope,
        where=" AND ".join(filter(None, [project and f"project = {quoted(project)}", where and f"({where})"])),
        selection=selection,
        selected=selected,
        saved=config.saved[edit].model_dump() if edit else None,
        taken=[*config.monitors, *config.evaluators],
        judges={name: spec.model for name, spec in config.judges.items()},
        built_ins={
            name: each
            for name, each in catalogue().items()
            if FILE_ONLY_KEYS.isdisjoint(each.options_schema.get("required", ()))
        },
        hidden_options=FILE_ONLY_KEYS,
        fields=sorted(ALL_FIELDS),
    )


@router.post("/parts/preview")
async def preview(workspace: Using, trial: Trial) -> HTMLResponse:
    evaluator = await run_in_threadpool(workspace.config.saved_evaluator, trial.monitor)
    shown = await workspace.in_worker(workspace.trials.try_out, trial)
    return await run_in_threadpool(render, "parts/preview.html", preview=shown, trial=trial, evaluator=evaluator)
