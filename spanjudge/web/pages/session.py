"""A session, as a conversation."""

from typing import Literal

from fastapi import APIRouter
from fastapi.responses import HTMLResponse

from spanjudge.web.listing import Offset
from spanjudge.web.pages.reading import PART_CHARS
from spanjudge.web.pages.rendering import directions, render, url
from spanjudge.web.routing import Querying, Route

TURNS_SHOWN = 50
TURN_CHARS = 4_000

router = APIRouter(route_class=Route)


@router.get("/sessions/{session_id:path}")
def session(workspace: Querying, session_id: str, id: str = "", offset: Offset = 0) -> HTMLResponse:
    browse = workspace.browse
    spans = browse.spans_of("session", session_id := session_id or id)
    turns = browse.traces(spans.seqs, TURN_CHARS + 1)
    stored = workspace.reader.stored_forms(session_id)
    return render(
        "session.html",
        session_id=next((turn["session_id"] for turn in turns if turn["session_id"] in stored), session_id),
        turns=turns,
        offset=min(offset, (len(turns) - 1) // TURNS_SHOWN * TURNS_SHOWN),
        page_size=TURNS_SHOWN,
        turn_chars=TURN_CHARS,
        failures=browse.failures(spans.seqs) if any(turn["status"] == "ERROR" for turn in turns) else {},
        results=browse.verdicts(spans, "trace"),
        annotations=[row for row in browse.annotations(spans, None) if row["session_id"] in stored],
        label_names=browse.label_names(),
        directions=directions(workspace),
    )


@router.get("/parts/turn")
def turn_part(workspace: Querying, trace_id: str, side: Literal["input", "output"]) -> HTMLResponse:
    text = workspace.browse.trace_text(trace_id, side, PART_CHARS + 1)
    rest = url("traces", trace_id) if len(text) > PART_CHARS else None
    return render("parts/text.html", text=text[:PART_CHARS], more=None, in_trace=rest)
