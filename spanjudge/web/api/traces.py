"""Projects, spans, traces and sessions."""

import tempfile
from functools import partial
from pathlib import Path
from typing import Annotated, Literal

from fastapi import APIRouter, Query
from fastapi.responses import FileResponse
from pydantic import BaseModel, Field
from starlette.background import BackgroundTask

from spanjudge.analysis.why import Explanation
from spanjudge.errors import UsageError
from spanjudge.storage.browse import totals as browse_totals
from spanjudge.storage.browse.annotations import Unit
from spanjudge.storage.browse.lists import count_spans
from spanjudge.storage.export import export
from spanjudge.storage.exported import exported_spans
from spanjudge.storage.filters import Filter
from spanjudge.storage.reader import Row
from spanjudge.web.api.rows import Listed, ProjectRow, RowPage, Rows, SpanRow, TraceRow
from spanjudge.web.listing import Limit, Listing, Offset, Selection, next_offset
from spanjudge.web.routing import Json, Querying, Route
from spanjudge.workspace import Workspace
from spanjudge.workspace.browse import ROW_IDS

MAX_EXPORTED_SPANS = 20_000

router = APIRouter(route_class=Route, tags=["Traces"])


class Trace(BaseModel):
    trace: TraceRow
    spans: list[SpanRow]
    next_offset: int | None


class Export(Selection):
    format: Literal["jsonl", "csv", "parquet"] = "jsonl"
    unit: Unit = Field(default="span", description="With `trace` or `session`, all the spans of those that match.")


@router.get("/projects", response_model=Rows[ProjectRow])
def list_projects(workspace: Querying) -> Json:
    """The projects, most recently active first."""
    return Json({"data": browse_totals.projects(workspace.reader)})


@router.get("/spans", response_model=Listed[SpanRow])
def list_spans(workspace: Querying, listing: Annotated[Listing, Query()]) -> Json:
    """Rows of the `spans` view. A row whose long texts were cut names their columns in `cut`."""
    return _page(workspace, listing, "span")


@router.get("/traces", response_model=Listed[TraceRow])
def list_traces(workspace: Querying, listing: Annotated[Listing, Query()]) -> Json:
    """Rows of the `traces` view, for the traces that have a matching span."""
    return _page(workspace, listing, "trace")


@router.get("/sessions", response_model=Listed[Row])
def list_sessions(workspace: Querying, listing: Annotated[Listing, Query()]) -> Json:
    """The sessions that have a matching span: their totals, first input, last output and last turn's start."""
    return _page(workspace, listing, "session")


@router.get("/traces/{trace_id}", response_model=Trace)
def get_trace(workspace: Querying, trace_id: str, limit: Limit = 200, offset: Offset = 0) -> Json:
    """One trace, with a page of its spans in order of start."""
    seqs = workspace.browse.seqs_of("trace", trace_id)
    ordered = [span["seq"] for span in workspace.browse.outline(seqs)]
    spans, count = workspace.browse.cut_spans(ordered[offset : offset + limit])
    trace = workspace.browse.traces(seqs)[0]
    return Json({"trace": trace, "spans": spans, "next_offset": next_offset(offset, count, len(seqs))})


@router.get("/traces/{trace_id}/spans/{span_id}", response_model=SpanRow)
def get_span(workspace: Querying, trace_id: str, span_id: str) -> Json:
    """One span, whole."""
    return Json(workspace.browse.span(workspace.browse.seqs_of("trace", trace_id), span_id))


@router.get("/sessions/{session_id:path}", response_model=RowPage[TraceRow])
def get_session(workspace: Querying, session_id: str, limit: Limit = 200, offset: Offset = 0) -> Json:
    """A session's traces, oldest first."""
    turns = workspace.browse.traces(workspace.browse.seqs_of("session", session_id))
    return Json({"data": turns[offset : offset + limit], "next_offset": next_offset(offset, limit, len(turns))})


class Explanations(BaseModel):
    data: list[Explanation]


@router.get("/why/{id:path}", response_model=Explanations)
def explain(workspace: Querying, id: str) -> Json:
    """What each monitor did with one trace, span or session, and why."""
    return Json({"data": workspace.monitors.why(id)})


@router.get("/export", response_class=FileResponse)
def export_spans(workspace: Querying, wanted: Annotated[Export, Query()]) -> FileResponse:
    """The matching spans with their results as `eval.<name>.*` columns, as a file."""
    where = wanted.wanted(workspace, wanted.unit).span_filter
    if (count := count_spans(workspace.reader, where)) > MAX_EXPORTED_SPANS:
        raise UsageError(
            f"{count:,} spans match, and a download may have {MAX_EXPORTED_SPANS:,}. "
            "Narrow the filter, or run `spanjudge export`, which has no limit"
        )
    folder = tempfile.TemporaryDirectory(prefix="spanjudge-")
    path = Path(folder.name, f"spans.{wanted.format}")
    workspace.with_whole_spans(None, partial(_export, where, path))
    return FileResponse(
        path, filename=path.name, media_type="application/octet-stream", background=BackgroundTask(folder.cleanup)
    )


def _page(workspace: Workspace, listing: Listing, unit: Unit) -> Json:
    page = workspace.browse.page(listing.wanted(workspace, unit), listing.paging, brief=False)
    if listing.score:
        scores = workspace.browse.verdicts(workspace.browse.around(unit, page), unit, [listing.score])
        for row in page.rows:
            row["score"] = next((each["score"] for each in scores.get(row[ROW_IDS[unit]], ())), None)
    after = page.found.next
    return Json({"data": page.rows, "next_cursor": after and str(after), "next_offset": after and after.place})


def _export(where: Filter, path: Path, workspace: Workspace) -> None:
    export(exported_spans(workspace.reader, where), path)
