"""Writing and reading annotations."""

import asyncio
import time
from collections.abc import Sequence
from typing import Annotated, Any, Generic, Literal, Self

from fastapi import APIRouter, Path, Query
from pydantic import AfterValidator, BaseModel, ConfigDict, Field, model_validator

from spanjudge.errors import NotFound
from spanjudge.storage.annotations import IDS, Annotator, Scope
from spanjudge.storage.browse.annotations import annotation_page
from spanjudge.text import normal_id
from spanjudge.web.api.rows import AnnotationRow, ResultRow, Rows, T
from spanjudge.web.listing import MAX_LIMIT
from spanjudge.web.routing import Json, Querying, Route, Using
from spanjudge.web.workspace import FrontWorkspace

MAX_ANNOTATIONS = 10_000
WAIT_FOR_WRITER_S = 5

router = APIRouter(route_class=Route, tags=["Annotations"])

SpanId = Annotated[str, Field(pattern=r"^(0x)?[0-9a-fA-F]{16}$"), AfterValidator(normal_id)]
TraceId = Annotated[str, Field(pattern=r"^(0x)?[0-9a-fA-F]{32}$"), AfterValidator(normal_id)]
Name = Annotated[str, Field(min_length=1, max_length=256)]
Identifier = Annotated[str, Field(max_length=256, description="Keeps several people's labels apart.")]


class Result(BaseModel):
    score: float | None = Field(default=None, allow_inf_nan=False)
    label: str | None = None
    explanation: str | None = None

    @model_validator(mode="after")
    def _says_something(self) -> Self:
        if self.score is None and self.label is None and self.explanation is None:
            raise ValueError("give a score, a label or an explanation")
        return self


class NewAnnotation(Result):
    """A result for one target. Without a `scope`, it is the smallest that the ids name."""

    model_config = ConfigDict(extra="forbid")

    name: Name
    scope: Scope | None = None
    trace_id: TraceId | None = None
    span_id: SpanId | None = None
    position: int | None = Field(default=None, ge=0, lt=2**31, description="Of a retrieved document, from 0.")
    session_id: str | None = Field(default=None, min_length=1)
    annotator: Annotator = "code"
    identifier: Identifier = ""
    metadata: dict[str, Any] | None = None

    @model_validator(mode="after")
    def _names_a_target(self) -> Self:
        named: dict[Scope, object] = {"document": self.position, "span": self.span_id, "trace": self.trace_id}
        self.scope = self.scope or next((scope for scope, id in named.items() if id is not None), None)
        if self.scope is None and self.session_id is None:
            raise ValueError("give a span_id, a trace_id or a session_id")
        self.scope = self.scope or "session"
        for id in ("trace_id", "span_id", "position", "session_id"):
            if id not in IDS[self.scope] and id != "session_id":
                setattr(self, id, None)
            elif id in IDS[self.scope] and getattr(self, id) is None and (id != "trace_id" or self.scope == "trace"):
                raise ValueError(f"an annotation of a {self.scope} needs a {id}")
        return self


class NewAnnotations(BaseModel):
    data: list[NewAnnotation] = Field(max_length=MAX_ANNOTATIONS)


class Receipt(BaseModel):
    id: str


class Receipts(BaseModel):
    data: list[Receipt]


class Wanted(BaseModel):
    name: str | None = None
    scope: Scope | None = None
    trace_id: TraceId | None = None
    span_id: SpanId | None = None
    session_id: str | None = None
    annotator: Annotator | None = None
    status: Literal["ok", "skipped", "error"] | None = None
    limit: int = Field(default=100, ge=1, le=MAX_LIMIT)
    cursor: int | None = Field(default=None, ge=0, lt=2**63)


class Unwanted(BaseModel):
    name: Name
    trace_id: TraceId | None = None
    span_id: SpanId | None = None
    position: int | None = Field(default=None, ge=0, lt=2**31)
    session_id: str | None = None
    annotator: Annotator | None = None
    identifier: str | None = None


class Deleted(BaseModel):
    deleted: int


class AnnotationPage(Rows[T], Generic[T]):
    next_cursor: str | None = Field(description="The `cursor` of the next page. A page may be short and have one.")


@router.get("/annotations", response_model=AnnotationPage[AnnotationRow])
def list_annotations(workspace: Querying, wanted: Annotated[Wanted, Query()]) -> Json:
    """Rows of the `annotations` view, newest first."""
    return _page(workspace, wanted, only_results=False)


@router.get("/results", response_model=AnnotationPage[ResultRow])
def list_results(workspace: Querying, wanted: Annotated[Wanted, Query()]) -> Json:
    """Rows of the `results` view, newest first: for each target and name, the one that counts."""
    return _page(workspace, wanted, only_results=True)


@router.post("/annotations", response_model=Receipts)
async def add_annotations(workspace: Using, body: NewAnnotations) -> Json:
    """Store results for spans, documents, traces or sessions, which need not have arrived yet."""
    return Json({"data": await receipts(workspace, [vars(each) for each in body.data])})


@router.delete("/annotations", response_model=Deleted)
async def delete_annotations(workspace: Using, unwanted: Annotated[Unwanted, Query()]) -> Json:
    """Delete one target's annotations of a name, or only one annotator's. A monitor's own results stay."""
    return Json({"deleted": await workspace.in_worker(workspace.annotations.delete, **unwanted.model_dump())})


@router.delete("/annotations/{id}", response_model=Deleted)
async def delete_annotation(workspace: Using, id: Annotated[int, Path(ge=0, lt=2**63)]) -> Json:
    """Delete the annotation that was given this id when it was written."""
    if deleted := await workspace.in_worker(workspace.annotations.delete_by_id, id):
        return Json({"deleted": deleted})
    raise NotFound(f"there is no annotation with the id {id}")


def _page(workspace: FrontWorkspace, wanted: Wanted, *, only_results: bool) -> Json:
    equal = wanted.model_dump(exclude_none=True, exclude={"limit", "cursor"})
    rows, cursor = annotation_page(
        workspace.reader, equal, before=wanted.cursor, limit=wanted.limit, only_results=only_results
    )
    return Json({"data": rows, "next_cursor": None if cursor is None else str(cursor)})


async def receipts(workspace: FrontWorkspace, annotations: Sequence[Any]) -> list[dict[str, str]]:
    """Store them, and return once they are safe and, unless the writer is far behind, can be read back."""
    if not annotations:
        return []
    inbox, deadline = workspace.store.folder.inbox, time.monotonic() + WAIT_FOR_WRITER_S
    ids = await asyncio.to_thread(workspace.annotations.add, annotations)
    while (await asyncio.to_thread(inbox.progress)).written_seq < ids[-1] and time.monotonic() < deadline:
        await asyncio.sleep(0.02)
    return [{"id": str(id)} for id in ids]
