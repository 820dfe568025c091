"""The routes to which Phoenix's clients write annotations and notes."""

import hashlib
from collections.abc import Sequence
from typing import Any, Generic, Literal, TypeVar

from fastapi import APIRouter
from fastapi.responses import PlainTextResponse
from pydantic import BaseModel, Field

from spanjudge.collector.formats.phoenix import annotation
from spanjudge.web.api.annotations import (
    MAX_ANNOTATIONS,
    Identifier,
    Name,
    Receipt,
    Receipts,
    Result,
    SpanId,
    TraceId,
    receipts,
)
from spanjudge.web.routing import Json, Route, Using
from spanjudge.web.workspace import FrontWorkspace

VERSION_PATH = "/arize_phoenix_version"
VERSION = "12.0.0"  # the first with annotations of sessions; a client refuses by itself what needs a later one

router = APIRouter(route_class=Route, tags=["Annotations"])


class PhoenixAnnotation(BaseModel):
    name: Name
    annotator_kind: Literal["LLM", "CODE", "HUMAN"] = "HUMAN"
    result: Result
    metadata: dict[str, Any] | None = None
    identifier: Identifier | None = None


class SpanAnnotation(PhoenixAnnotation):
    span_id: SpanId


class DocumentAnnotation(SpanAnnotation):
    document_position: int = Field(ge=0, lt=2**31)


class TraceAnnotation(PhoenixAnnotation):
    trace_id: TraceId


class SessionAnnotation(PhoenixAnnotation):
    session_id: str = Field(min_length=1)


class Note(BaseModel):
    note: str = Field(min_length=1)
    identifier: Identifier | None = None


class SpanNote(Note):
    span_id: SpanId


class TraceNote(Note):
    trace_id: TraceId


class SessionNote(Note):
    session_id: str = Field(min_length=1)


Item = TypeVar("Item", bound=BaseModel)


class Several(BaseModel, Generic[Item]):
    data: list[Item] = Field(max_length=MAX_ANNOTATIONS)


class One(BaseModel, Generic[Item]):
    data: Item


@router.get(VERSION_PATH, include_in_schema=False)
async def phoenix_version() -> PlainTextResponse:
    return PlainTextResponse(VERSION)


@router.post("/v1/span_annotations", response_model=Receipts)
async def add_span_annotations(workspace: Using, body: Several[SpanAnnotation]) -> Json:
    """Store results for spans, in the form that Phoenix takes."""
    return await _store(workspace, body.data)


@router.post("/v1/document_annotations", response_model=Receipts)
async def add_document_annotations(workspace: Using, body: Several[DocumentAnnotation]) -> Json:
    """Store results for retrieved documents, in the form that Phoenix takes."""
    return await _store(workspace, body.data)


@router.post("/v1/trace_annotations", response_model=Receipts)
async def add_trace_annotations(workspace: Using, body: Several[TraceAnnotation]) -> Json:
    """Store results for traces, in the form that Phoenix takes."""
    return await _store(workspace, body.data)


@router.post("/v1/session_annotations", response_model=Receipts)
async def add_session_annotations(workspace: Using, body: Several[SessionAnnotation]) -> Json:
    """Store results for sessions, in the form that Phoenix takes."""
    return await _store(workspace, body.data)


@router.post("/v1/span_notes", response_model=One[Receipt])
async def add_span_note(workspace: Using, body: One[SpanNote]) -> Json:
    """Store a person's comment on a span, as an annotation named `note`."""
    return await _store_note(workspace, body.data)


@router.post("/v1/trace_notes", response_model=One[Receipt])
async def add_trace_note(workspace: Using, body: One[TraceNote]) -> Json:
    """Store a person's comment on a trace, as an annotation named `note`."""
    return await _store_note(workspace, body.data)


@router.post("/v1/session_notes", response_model=One[Receipt])
async def add_session_note(workspace: Using, body: One[SessionNote]) -> Json:
    """Store a person's comment on a session, as an annotation named `note`."""
    return await _store_note(workspace, body.data)


async def _store(workspace: FrontWorkspace, stated: Sequence[PhoenixAnnotation]) -> Json:
    return Json({"data": await receipts(workspace, [_ours(each.model_dump()) for each in stated])})


async def _store_note(workspace: FrontWorkspace, note: Note) -> Json:
    """Notes add up, so each has an identifier of its own."""
    identifier = note.identifier or f"note:{hashlib.sha256(note.note.encode()).hexdigest()[:16]}"
    stated = note.model_dump() | {"name": "note", "explanation": note.note, "identifier": identifier}
    (receipt,) = await receipts(workspace, [_ours(stated)])
    return Json({"data": receipt})


def _ours(stated: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in annotation(stated).items() if value is not None}
