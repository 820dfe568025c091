"""The tables of traces, spans and sessions."""

from contextlib import suppress
from typing import Annotated

from fastapi import APIRouter, Query
from fastapi.responses import HTMLResponse

from spanjudge.errors import SpanjudgeError
from spanjudge.storage.browse.annotations import Unit
from spanjudge.storage.browse.search import read_box, search_filter
from spanjudge.storage.filters import FilterError, parse_filter
from spanjudge.storage.reader import Row
from spanjudge.web.listing import Listing
from spanjudge.web.pages.rendering import directions, render
from spanjudge.web.routing import Querying, Route
from spanjudge.web.workspace import FrontWorkspace
from spanjudge.workspace.browse import ROW_IDS

router = APIRouter(route_class=Route)


class ListQuery(Listing):
    q: str = ""  # the filter box


Wanted = Annotated[ListQuery, Query()]


@router.get("/traces")
def traces(workspace: Querying, table: Wanted) -> HTMLResponse:
    return _table(workspace, table, "trace")


@router.get("/spans")
def spans(workspace: Querying, table: Wanted) -> HTMLResponse:
    return _table(workspace, table, "span")


@router.get("/sessions")
def sessions(workspace: Querying, table: Wanted) -> HTMLResponse:
    return _table(workspace, table, "session")


def _table(workspace: FrontWorkspace, table: ListQuery, unit: Unit) -> HTMLResponse:
    table.where, table.search = read_box(table.q)
    if table.sort == "score" and not table.score:
        table.sort = "time"
    shown: Row = {"page": None, "problem": None, "as_filter": None}
    try:
        shown |= _rows(workspace, table, unit)
    except SpanjudgeError as error:  # shown at the filter box, which keeps what was typed
        shown["problem"] = error
    with suppress(FilterError):
        shown["as_filter"] = search_filter(table.search) if table.search else parse_filter(table.where) and table.where
    return render(
        "list.html",
        unit=unit,
        row_id=ROW_IDS[unit],
        view=table,
        query=table.model_dump(exclude_defaults=True, exclude={"where", "search", "cursor", "offset"}),
        is_bad_filter=isinstance(shown["problem"], FilterError) and table.where,
        names=workspace.browse.result_names(),
        directions=directions(workspace),
        monitors={name: evaluators[0].spec for name, evaluators in workspace.all_as_run().items()},
        datasets=[each["name"] for each in workspace.datasets.latest()],
        **shown,
    )


def _rows(workspace: FrontWorkspace, table: ListQuery, unit: Unit) -> Row:
    """A score that was chosen or filtered on gets a column of its own."""
    browse, wanted = workspace.browse, table.wanted(workspace, unit)
    page = browse.page(wanted, table.paging, brief=True)
    asked = list(dict.fromkeys(filter(None, [table.score, *wanted.where.results])))
    spans = browse.around(unit, page)
    return {
        "page": page,
        "asked": asked,
        "scores": browse.verdicts(spans, unit, asked),
        "results": browse.verdicts(spans, unit),
    }
