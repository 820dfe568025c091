"""The form that adds or edits an evaluator, and its preview."""

from functools import partial

from fastapi import APIRouter, Request
from fastapi.responses import HTMLResponse
from starlette.concurrency import run_in_threadpool

from spanjudge.errors import NotFound
from spanjudge.evaluators.catalogue import catalogue
from spanjudge.scheduler.records import ALL_FIELDS
from spanjudge.scheduler.saved import FILE_ONLY_KEYS, SavedMonitor
from spanjudge.scheduler.spec import MonitorSpec
from spanjudge.storage.annotations import Scope
from spanjudge.storage.filters import quoted
from spanjudge.web.pages.changes import changes, settings_of
from spanjudge.web.pages.rendering import render
from spanjudge.web.routing import Route, Using
from spanjudge.web.waiting import while_wanted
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
    since: str | None = None,
    until: str | None = None,
    edit: str | None = None,
) -> HTMLResponse:
    """`where` is a table's filter, and `selection` the one that picks out its `selected` rows."""
    config = workspace.config
    if edit is not None and edit not in config.all_saved:
        raise NotFound(f"no monitor named {edit!r:.80} was made in the UI")
    if selection and not _suits_a_selection(where):
        where = None
    return render(
        "add_evaluator.html",
        project=project,
        scope=scope,
        where=" AND ".join(filter(None, [project and f"project = {quoted(project)}", where and f"({where})"])),
        selection=selection,
        selected=selected,
        since=since,
        until=until,
        saved=config.all_saved[edit].model_dump() if edit else None,
        unusable=config.unusable.get(edit or ""),
        taken=[*config.monitors, *config.evaluators, *config.unusable],
        webhooks=[*config.webhooks],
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
async def preview(workspace: Using, request: Request, trial: Trial) -> HTMLResponse:
    evaluator = await run_in_threadpool(workspace.config.saved_evaluator, trial.monitor)
    call = partial(while_wanted, request) if trial.run else workspace.in_worker
    shown = await call(workspace.trials.try_out, trial)
    return await run_in_threadpool(render, "parts/preview.html", preview=shown, trial=trial, evaluator=evaluator)


@router.post("/parts/conflict")
def conflict(workspace: Using, mine: SavedMonitor) -> HTMLResponse:
    """What saving this would change in the monitor as it is now."""
    if (theirs := workspace.config.all_saved.get(mine.name)) is None:
        raise NotFound(f"someone has deleted {mine.name}")
    return render("parts/conflict.html", theirs=theirs, changes=changes(settings_of(theirs), settings_of(mine)))


def _suits_a_selection(where: str | None) -> bool:
    """One that reads results or the clock has served to find the rows. In the monitor it could lose them again."""
    try:
        return not MonitorSpec(where=where, evaluators=["any"]).triggers
    except ValueError:
        return False
