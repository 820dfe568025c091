"""Projects, spans, traces and sessions."""

import tempfile
from functools import partial
from pathlib import Path
from typing import Annotated, Literal

from fastapi import APIRouter, Query
from fastapi.responses import FileResponse
from pydantic import BaseModel
from starlette.background import BackgroundTask

from spanjudge.analysis.why import Explanation, why
from spanjudge.errors import UsageError
from spanjudge.storage.browse import lists as browse
from spanjudge.storage.browse import totals as browse_totals
from spanjudge.storage.export import export
from spanjudge.storage.filters import Filter
from spanjudge.storage.joined import joined_spans
from spanjudge.storage.reader import Row
from spanjudge.store import Store
from spanjudge.web.listing import (
    Limit,
    Listing,
    Offset,
    RowPage,
    Rows,
    Selection,
    next_offset,
    seq_of_span,
    seqs_of,
    span_page,
    trace_page,
)
from spanjudge.web.offloading import with_whole_spans
from spanjudge.web.routing import Json, Querying, Route

MAX_EXPORTED_SPANS = 20_000

router = APIRouter(route_class=Route, tags=["Traces"])


class Trace(BaseModel):
    trace: Row
    spans: list[Row]
    next_offset: int | None


class Export(Selection):
    format: Literal["jsonl", "csv", "parquet"] = "jsonl"


@router.get("/projects", response_model=Rows)
def list_projects(services: Querying) -> Json:
    """The projects, most recently active first."""
    return Json({"data": browse_totals.projects(services.reader)})


@router.get("/spans", response_model=RowPage)
def list_spans(services: Querying, listing: Annotated[Listing, Query()]) -> Json:
    """Rows of the `spans` view. A row whose long texts were cut names their columns in `cut`."""
    page = span_page(services.reader, listing, brief=False)
    return Json({"data": page.rows, "next_offset": page.next_offset})


@router.get("/traces", response_model=RowPage)
def list_traces(services: Querying, listing: Annotated[Listing, Query()]) -> Json:
    """Rows of the `traces` view, for the traces that have a matching span."""
    page = trace_page(services.reader, listing, brief=False)
    return Json({"data": page.rows, "next_offset": page.next_offset})


@router.get("/traces/{trace_id}", response_model=Trace)
def get_trace(services: Querying, trace_id: str, limit: Limit = 200, offset: Offset = 0) -> Json:
    """One trace, with a page of its spans in order of start."""
    seqs = seqs_of(services.reader, "trace", trace_id)
    ordered = [span["seq"] for span in browse.outline(services.reader, seqs)]
    spans, count = browse.cut_spans(services.reader, ordered[offset : offset + limit])
    return Json(
        {
            "trace": browse.traces(services.reader, seqs)[0],
            "spans": spans,
            "next_offset": next_offset(offset, count, len(seqs)),
        }
    )


@router.get("/traces/{trace_id}/spans/{span_id}", response_model=Row)
def get_span(services: Querying, trace_id: str, span_id: str) -> Json:
    """One span, whole."""
    seq = seq_of_span(services.reader, seqs_of(services.reader, "trace", trace_id), span_id)
    return Json(browse.spans(services.reader, [seq])[0])


@router.get("/sessions/{session_id:path}", response_model=RowPage)
def get_session(services: Querying, session_id: str, limit: Limit = 200, offset: Offset = 0) -> Json:
    """A session's traces, oldest first."""
    turns = browse.traces(services.reader, seqs_of(services.reader, "session", session_id))
    return Json({"data": turns[offset : offset + limit], "next_offset": next_offset(offset, limit, len(turns))})


class Explanations(BaseModel):
    data: list[Explanation]


@router.get("/why/{id:path}", response_model=Explanations)
def explain(services: Querying, id: str) -> Json:
    """What each monitor did with one trace, span or session, and why."""
    return Json({"data": why(services.reader, services.state, services.monitoring.monitors, id)})


@router.get("/export", response_class=FileResponse)
def export_spans(services: Querying, wanted: Annotated[Export, Query()]) -> FileResponse:
    """The matching spans with their results as `eval.<name>.*` columns, as a file."""
    where = wanted.filter
    if (count := browse.count_spans(services.reader, where)) > MAX_EXPORTED_SPANS:
        raise UsageError(
            f"{count:,} spans match, and a download may have {MAX_EXPORTED_SPANS:,}. "
            "Narrow the filter, or run `spanjudge export`, which has no limit"
        )
    folder = tempfile.TemporaryDirectory(prefix="spanjudge-")
    path = Path(folder.name, f"spans.{wanted.format}")
    with_whole_spans(services, None, partial(_export, where, path))
    return FileResponse(
        path, filename=path.name, media_type="application/octet-stream", background=BackgroundTask(folder.cleanup)
    )


def _export(where: Filter, path: Path, store: Store) -> None:
    export(joined_spans(store.reader, where), path)
