"""The routes to which Langfuse's SDKs write scores. Their traces come as OTLP."""

import logging
import uuid
from typing import Any

from fastapi import APIRouter, HTTPException
from pydantic import BaseModel, Field, RootModel
from starlette.concurrency import run_in_threadpool

from spanjudge.collector.formats.batch import checked_result
from spanjudge.collector.formats.langfuse import score
from spanjudge.web.api.annotations import MAX_ANNOTATIONS
from spanjudge.web.routing import Json, Route, Using
from spanjudge.web.workspace import FrontWorkspace

MAX_NAME_CHARS = 800  # of a name or an id, as in Langfuse

log = logging.getLogger(__name__)
router = APIRouter(route_class=Route, prefix="/api/public", include_in_schema=False)


class Scores(RootModel[dict[str, Any] | list[Any]]):
    """One score, or a list of them."""


class Event(BaseModel):
    id: str
    type: str
    body: Any = None


class Events(BaseModel):
    batch: list[Event] = Field(max_length=MAX_ANNOTATIONS)


@router.get("/projects")
async def langfuse_projects() -> Json:
    """What `auth_check()` asks for."""
    named = {"id": "spanjudge", "name": "spanjudge"}
    return Json({"data": [named | {"organization": named, "metadata": {}}]})


@router.post("/scores")
async def add_langfuse_scores(workspace: Using, body: Scores) -> Json:
    """Store scores in the form that Langfuse takes. If some of a list are refused, the status is 207."""
    if isinstance(body.root, dict):
        stated = _with_id(body.root)
        if refused := await _store(workspace, [stated]):
            raise HTTPException(400, refused[0])
        return Json({"id": stated["id"]})
    if len(body.root) > MAX_ANNOTATIONS:
        raise HTTPException(413, f"a request may have at most {MAX_ANNOTATIONS:,} scores")
    if refused := await _store(workspace, body.root):
        errors = [{"message": f"score {place}: {reason}"} for place, reason in refused.items()]
        return Json({"accepted": len(body.root) - len(refused), "rejected": len(refused), "errors": errors}, 207)
    return Json({"message": "Accepted"}, 202)


@router.post("/ingestion", status_code=207)
async def add_langfuse_events(workspace: Using, body: Events) -> Json:
    """Store the `score-create` events of a batch, in the form that Langfuse takes. Each other is listed in `errors`."""
    refused = await _store(workspace, body.batch)
    ids = [event.id for event in body.batch]
    successes = [{"id": id, "status": 201} for place, id in enumerate(ids) if place not in refused]
    errors = [{"id": ids[place], "status": 400, "message": why} for place, why in refused.items()]
    return Json({"successes": successes, "errors": errors}, 207)


async def _store(workspace: FrontWorkspace, stated: list[Any]) -> dict[int, str]:
    """Store those that can be, and give the reason for each other by its place."""

    def store() -> dict[int, str]:
        results, refused = [], {}
        for place, each in enumerate(stated):
            try:
                results.append(checked_result(_annotation(each)))
            except ValueError as error:
                refused[place] = str(error)
        workspace.annotations.add(results)
        return refused

    if refused := await run_in_threadpool(store):
        reason = next(iter(refused.values()))  # older SDKs log only that there was an error
        log.warning("%d of %d items from a Langfuse client were refused: %s", len(refused), len(stated), reason)
    return refused


def _annotation(stated: Any) -> dict[str, Any]:
    """Never a person's: the ingest token may send these, and a score with the source ANNOTATION is only a proposal."""
    if isinstance(stated, Event):
        if stated.type != "score-create":
            raise ValueError(f"{stated.type!r:.50} is not stored: send traces as OTLP, as the Python SDK does from 3.0")
        stated = stated.body
    if not isinstance(stated, dict):
        raise ValueError("a score must be an object")
    stated = _with_id(stated)
    if any(len(str(stated.get(key))) > MAX_NAME_CHARS for key in ("id", "name")):
        raise ValueError(f"a score's id and name may have at most {MAX_NAME_CHARS} characters")
    return score(stated | {"subject": None}) | {"annotator": "code"}


def _with_id(stated: dict[str, Any]) -> dict[str, Any]:
    return stated if stated.get("id") else stated | {"id": str(uuid.uuid4())}
