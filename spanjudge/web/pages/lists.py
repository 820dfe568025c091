"""The tables of traces, spans and sessions."""

from typing import Annotated, Literal

from fastapi import APIRouter, Query
from fastapi.responses import HTMLResponse

from spanjudge.errors import SpanjudgeError
from spanjudge.storage.browse.annotations import concerning, verdicts
from spanjudge.storage.browse.lists import box_filter
from spanjudge.storage.reader import Row
from spanjudge.web.listing import Listing, Page, session_page, span_page, trace_page
from spanjudge.web.pages.rendering import directions, render
from spanjudge.web.routing import Querying, Route
from spanjudge.web.workspace import FrontWorkspace

router = APIRouter(route_class=Route)


class Table(Listing):
    q: str = ""  # the filter box


Wanted = Annotated[Table, Query()]


@router.get("/traces")
def traces(workspace: Querying, table: Wanted) -> HTMLResponse:
    return _table(workspace, table, "trace")


@router.get("/spans")
def spans(workspace: Querying, table: Wanted) -> HTMLResponse:
    return _table(workspace, table, "span")


@router.get("/sessions")
def sessions(workspace: Querying, table: Wanted) -> HTMLResponse:
    return _table(workspace, table, "session")


def _table(workspace: FrontWorkspace, table: Table, unit: Literal["trace", "span", "session"]) -> HTMLResponse:
    reader, table.where = workspace.reader, box_filter(table.q)
    page, problem, results = Page([], None, []), None, dict[str, list[Row]]()
    try:
        if unit == "session":
            page = session_page(reader, table)
        else:
            page = (trace_page if unit == "trace" else span_page)(reader, table, brief=True)
        if page.rows:
            results = verdicts(reader, concerning(reader, page.seqs), f"{unit}_id")
    except SpanjudgeError as error:  # shown at the filter box, which keeps what was typed
        problem = str(error)
    return render(
        "list.html",
        unit=unit,
        view=table,
        query=table.model_dump(exclude_defaults=True, exclude={"where"}),
        page=page,
        problem=problem,
        results=results,
        directions=directions(workspace),
        monitors={name: evaluators[0].spec for name, evaluators in workspace.all_as_run().items()},
        datasets=[each["name"] for each in workspace.datasets.latest()],
    )
