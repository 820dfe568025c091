"""Projects, spans, traces and sessions."""

import tempfile
from functools import partial
from pathlib import Path
from typing import Annotated, Literal

from fastapi import APIRouter, Query
from fastapi.responses import FileResponse
from pydantic import BaseModel
from starlette.background import BackgroundTask

from spanjudge.analysis.why import Explanation
from spanjudge.errors import UsageError
from spanjudge.storage.browse import lists as browse
from spanjudge.storage.browse import totals as browse_totals
from spanjudge.storage.export import export
from spanjudge.storage.filters import Filter
from spanjudge.storage.joined import joined_spans
from spanjudge.web.api.rows import ProjectRow, RowPage, Rows, SpanRow, TraceRow
from spanjudge.web.listing import (
    Limit,
    Listing,
    Offset,
    Selection,
    next_offset,
    seq_of_span,
    seqs_of,
    span_page,
    trace_page,
)
from spanjudge.web.routing import Json, Querying, Route
from spanjudge.workspace import Workspace

MAX_EXPORTED_SPANS = 20_000

router = APIRouter(route_class=Route, tags=["Traces"])


class Trace(BaseModel):
    trace: TraceRow
    spans: list[SpanRow]
    next_offset: int | None


class Export(Selection):
    format: Literal["jsonl", "csv", "parquet"] = "jsonl"


@router.get("/projects", response_model=Rows[ProjectRow])
def list_projects(workspace: Querying) -> Json:
    """The projects, most recently active first."""
    return Json({"data": browse_totals.projects(workspace.reader)})


@router.get("/spans", response_model=RowPage[SpanRow])
def list_spans(workspace: Querying, listing: Annotated[Listing, Query()]) -> Json:
    """Rows of the `spans` view. A row whose long texts were cut names their columns in `cut`."""
    page = span_page(workspace.reader, listing, brief=False)
    return Json({"data": page.rows, "next_offset": page.next_offset})


@router.get("/traces", response_model=RowPage[TraceRow])
def list_traces(workspace: Querying, listing: Annotated[Listing, Query()]) -> Json:
    """Rows of the `traces` view, for the traces that have a matching span."""
    page = trace_page(workspace.reader, listing, brief=False)
    return Json({"data": page.rows, "next_offset": page.next_offset})


@router.get("/traces/{trace_id}", response_model=Trace)
def get_trace(workspace: Querying, trace_id: str, limit: Limit = 200, offset: Offset = 0) -> Json:
    """One trace, with a page of its spans in order of start."""
    seqs = seqs_of(workspace.reader, "trace", trace_id)
    ordered = [span["seq"] for span in browse.outline(workspace.reader, seqs)]
    spans, count = browse.cut_spans(workspace.reader, ordered[offset : offset + limit])
    return Json(
        {
            "trace": browse.traces(workspace.reader, seqs)[0],
            "spans": spans,
            "next_offset": next_offset(offset, count, len(seqs)),
        }
    )


@router.get("/traces/{trace_id}/spans/{span_id}", response_model=SpanRow)
def get_span(workspace: Querying, trace_id: str, span_id: str) -> Json:
    """One span, whole."""
    seq = seq_of_span(workspace.reader, seqs_of(workspace.reader, "trace", trace_id), span_id)
    return Json(browse.spans(workspace.reader, [seq])[0])


@router.get("/sessions/{session_id:path}", response_model=RowPage[TraceRow])
def get_session(workspace: Querying, session_id: str, limit: Limit = 200, offset: Offset = 0) -> Json:
    """A session's traces, oldest first."""
    turns = browse.traces(workspace.reader, seqs_of(workspace.reader, "session", session_id))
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
    where = wanted.filter
    if (count := browse.count_spans(workspace.reader, where)) > MAX_EXPORTED_SPANS:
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


def _export(where: Filter, path: Path, workspace: Workspace) -> None:
    export(joined_spans(workspace.reader, where), path)
