"""One trace, one span of it, and one session."""

from functools import partial
from typing import Annotated

from fastapi import APIRouter, Query
from fastapi.responses import HTMLResponse

from spanjudge.analysis.why import why
from spanjudge.execution.assess import bind, show
from spanjudge.scheduler.monitor_evaluator import MonitorEvaluator
from spanjudge.scheduler.redaction import redact_for_judge
from spanjudge.scheduler.targets import Target, TargetGroup, load
from spanjudge.storage.annotations import IDS
from spanjudge.storage.browse import lists as browse
from spanjudge.storage.browse.annotations import annotations, concerning, verdicts
from spanjudge.storage.filters import Filter
from spanjudge.storage.reader import Reader, Row, Within
from spanjudge.text import normal_id
from spanjudge.web.listing import Offset
from spanjudge.web.pages.rendering import directions, render
from spanjudge.web.pages.waterfall import waterfall
from spanjudge.web.routing import Querying, Route
from spanjudge.web.workspace import FrontWorkspace
from spanjudge.workspace import Workspace

STEPS_SHOWN = 300
TURNS_SHOWN = 100
TURN_CHARS = 4_000
ANNOTATIONS_SHOWN = 200

router = APIRouter(route_class=Route)


@router.get("/traces/{trace_id}")
def trace(
    workspace: Querying, trace_id: str, span: str | None = None, offset: Annotated[int | None, Query(ge=0)] = None
) -> HTMLResponse:
    reader = workspace.reader
    seqs = workspace.browse.seqs_of("trace", trace_id)
    steps, within = waterfall(browse.outline(reader, seqs)), concerning(reader, seqs)
    span = span and normal_id(span)
    chosen = next((index for index, step in enumerate(steps) if step.span["span_id"] == span), offset or 0)
    chosen = min(chosen, len(steps) - 1)
    first = chosen - chosen % STEPS_SHOWN
    return render(
        "trace.html",
        trace=browse.traces(reader, seqs, text_chars=0)[0],
        steps=steps[first : first + STEPS_SHOWN],
        offset=first,
        page_size=STEPS_SHOWN,
        results=verdicts(reader, within, "span"),
        **_span_values(workspace, steps[chosen].span["seq"], within),
    )


@router.get("/parts/span")
def span_part(workspace: Querying, trace_id: str, span_id: str) -> HTMLResponse:
    seqs = workspace.browse.seqs_of("trace", trace_id)
    seq = workspace.browse.span(seqs, span_id)["seq"]
    return render("parts/span.html", **_span_values(workspace, seq, concerning(workspace.reader, seqs)))


@router.get("/parts/why")
def why_part(workspace: Querying, id: str, scope: str | None = None) -> HTMLResponse:
    monitors = workspace.all_as_run()
    monitors = {name: evaluators for name, evaluators in monitors.items() if scope in (None, evaluators[0].spec.scope)}
    explanations = why(workspace.reader, workspace.state, monitors, id) if monitors else []
    return render("parts/why.html", explanations=explanations[:ANNOTATIONS_SHOWN])


@router.get("/parts/prompt")
def prompt_part(
    workspace: Querying,
    name: str,
    version: str,
    scope: str,
    digest: int,
    trace_id: str | None = None,
    span_id: str | None = None,
    position: int | None = None,
    session_id: str | None = None,
) -> HTMLResponse:
    """A judge's prompt is not stored. It is made again, and its inputs' digest says whether it is the same."""
    evaluators = (
        monitored
        for own in workspace.all_as_run().values()
        for monitored in own
        if not monitored.definition.spec.python
    )
    monitored = next(
        (each for each in evaluators if (each.name, each.version, each.spec.scope) == (name, version, scope)), None
    )
    ids = {"trace_id": trace_id, "span_id": span_id, "position": position, "session_id": session_id}
    made = workspace.with_whole_spans([ids], partial(_prompt, monitored, ids, digest)) if monitored else None
    return render("parts/prompt.html", **(made or {"prompt": None}))


def _prompt(monitored: MonitorEvaluator, ids: Row, digest: int, workspace: Workspace) -> Row | None:
    if not (found := load_targets(workspace.reader, monitored, [ids])):
        return None
    ((unit, target),), evaluator = found, monitored.definition.build()
    redact_for_judge(workspace.store.folder, monitored, filter(None, (target.record, target.former)))
    shown = show(evaluator, target.case(unit))
    return {"prompt": shown and shown.prompt, "same": bind(evaluator, target.case(unit, digest)) is None}


@router.get("/sessions/{session_id:path}")
def session(workspace: Querying, session_id: str, offset: Offset = 0) -> HTMLResponse:
    reader = workspace.reader
    seqs = workspace.browse.seqs_of("session", session_id)
    turns, within = browse.traces(reader, seqs, text_chars=TURN_CHARS + 1), concerning(reader, seqs)
    return render(
        "session.html",
        session_id=session_id,
        turns=turns,
        offset=offset,
        page_size=TURNS_SHOWN,
        turn_chars=TURN_CHARS,
        results=verdicts(reader, within, "trace"),
        annotations=[
            row
            for row in annotations(reader, within, span_id="", limit=ANNOTATIONS_SHOWN)
            if row["scope"] == "session" and row["session_id"] == session_id
        ],
        directions=directions(workspace),
    )


def load_targets(
    reader: Reader, evaluator: MonitorEvaluator, ids: list[Row], also: frozenset[str] = frozenset()
) -> list[tuple[TargetGroup, Target]]:
    """Those of these targets that are stored, in the same order, with records that have the evaluator's fields."""
    scope = evaluator.spec.scope
    if evaluator.unit == "span":
        keys: list[int] | list[str] = browse.seqs_of_spans(reader, [row["span_id"] for row in ids])
    else:
        keys = list({row.get(f"{evaluator.unit}_id") or "" for row in ids})
    units = load(
        reader,
        keys,
        unit=evaluator.unit,
        scope=scope,
        where=Filter(),
        fields=evaluator.fields | also,
        own_name=evaluator.name,
    )
    columns = IDS[scope]
    found = {
        tuple(getattr(target, column) for column in columns): (unit, target)
        for unit in units
        for target in unit.targets
    }
    return [found[key] for row in ids if (key := tuple(row[column] for column in columns)) in found]


def _span_values(workspace: FrontWorkspace, seq: int, within: Within) -> Row:
    span = browse.spans(workspace.reader, [seq])[0]
    found = annotations(workspace.reader, within, span_id=span["span_id"], limit=ANNOTATIONS_SHOWN)
    return {"span": span, "annotations": found, "directions": directions(workspace)}
