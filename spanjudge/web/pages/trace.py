"""One trace, and one span of it."""

from functools import partial
from typing import Annotated, Any, Literal

from fastapi import APIRouter, Query, Response
from fastapi.responses import HTMLResponse
from pydantic import NonNegativeInt

from spanjudge.analysis.why import why
from spanjudge.errors import NotFound
from spanjudge.execution.assess import bind, show
from spanjudge.scheduler.monitor_evaluator import MonitorEvaluator
from spanjudge.scheduler.redaction import redact_for_judge
from spanjudge.scheduler.targets import Target, TargetGroup, load
from spanjudge.storage.annotations import IDS
from spanjudge.storage.browse import lists as browse
from spanjudge.storage.browse.search import read_box
from spanjudge.storage.filters import Filter, FilterError
from spanjudge.storage.lookup import members
from spanjudge.storage.reader import Reader, Row
from spanjudge.text import normal_id
from spanjudge.web.listing import Offset
from spanjudge.web.pages.images import image_file, image_links, images_in
from spanjudge.web.pages.reading import PART_CHARS, below, whole_text
from spanjudge.web.pages.rendering import directions, render, url
from spanjudge.web.pages.waterfall import neighbour, visible, waterfall, where_the_matter_is
from spanjudge.web.routing import Querying, Route
from spanjudge.web.workspace import FrontWorkspace
from spanjudge.workspace import Workspace
from spanjudge.workspace.browse import MAX_ANNOTATIONS, Spans

STEPS_SHOWN = 300

Move = Literal["first-match", "next-match", "previous-match", "next-error", "previous-error"]

router = APIRouter(route_class=Route)


@router.get("/traces/{trace_id}")
def trace(
    workspace: Querying,
    trace_id: str,
    span: str = "",
    q: str = "",
    go: Move | None = None,
    fold: bool = False,
    toggled: str = "",
) -> HTMLResponse:
    """`q` is a search or a filter, `go` a move from `span`, and `toggled` the spans that are not as `fold` says."""
    browse = workspace.browse
    spans = browse.spans_of("trace", trace_id)
    steps, problem, matching = waterfall(browse.outline(spans.seqs)), None, set[int]()
    try:
        matching = browse.matching(spans, browse.filter(*read_box(q))) if q.strip() else matching
    except FilterError as error:
        problem = str(error)
    matches, errors = [step for step in steps if step.span["seq"] in matching], [step for step in steps if step.failed]
    chosen = next((step for step in steps if step.span["span_id"] == span), None) if (span := normal_id(span)) else None
    if chosen is None:
        chosen = where_the_matter_is(steps, matches, partial(browse.with_input, spans.seqs))
    elif go == "first-match":
        chosen = (matches or [chosen])[0]
    elif go:
        chosen = neighbour(chosen, errors if go.endswith("error") else matches, forwards=go.startswith("next"))
    shown = visible(steps, chosen, folded=fold, toggled=set(toggled.split(",")))
    first = next(place for place, step in enumerate(shown) if step is chosen) // STEPS_SHOWN * STEPS_SHOWN
    return render(
        "trace.html",
        trace=browse.traces(spans.seqs, 0)[0],
        earlier=shown[:first],
        steps=shown[first : first + STEPS_SHOWN],
        later=shown[first + STEPS_SHOWN :],
        q=q,
        problem=problem,
        matches=matching,
        errors=len(errors),
        folded=fold,
        can_fold=any(step.depth > 1 for step in steps),
        results=browse.verdicts(spans, "span"),
        label_names=browse.label_names(),
        **_pane(workspace, spans, chosen.span["span_id"]),
    )


@router.get("/parts/span")
def span_part(workspace: Querying, trace_id: str, span_id: str) -> HTMLResponse:
    return render("parts/span.html", **_pane(workspace, workspace.browse.spans_of("trace", trace_id), span_id))


@router.get("/parts/span_list")
def span_list_part(
    workspace: Querying,
    trace_id: str,
    span_id: str,
    name: Literal["messages", "tool_calls", "documents", "attributes", "resource"],
    start: Offset,
    stop: Offset,
) -> HTMLResponse:
    values = _pane(workspace, workspace.browse.spans_of("trace", trace_id), span_id)
    return render("parts/span_list.html", name=name, start=start, stop=stop, **values)


@router.get("/parts/text")
def text_part(
    workspace: Querying, trace_id: str, span_id: str, path: Annotated[list[str], Query()], start: NonNegativeInt = 0
) -> HTMLResponse:
    """More of the value at a path into a span."""
    value: Any = _span(workspace, workspace.browse.seqs_of("trace", trace_id), span_id)
    try:
        for key in path:
            value = value[int(key) if isinstance(value, list) else key]
    except (LookupError, TypeError, ValueError):
        raise NotFound("the span has no such value") from None
    text, end = whole_text(value), start + PART_CHARS
    more = below(url("parts", "text", trace_id=trace_id, span_id=span_id, start=end), *path)
    return render("parts/text.html", text=text[start:end], more=len(text) > end and more, in_trace=None)


@router.get("/parts/image")
def image_part(workspace: Querying, trace_id: str, span_id: str, number: Offset) -> Response:
    image, media_type = image_file(_span(workspace, workspace.browse.seqs_of("trace", trace_id), span_id), number)
    return Response(image, media_type=media_type)


@router.get("/parts/why")
def why_part(workspace: Querying, id: str, scope: str | None = None) -> HTMLResponse:
    monitors = workspace.all_as_run()
    monitors = {name: evaluators for name, evaluators in monitors.items() if scope in (None, evaluators[0].spec.scope)}
    explanations = why(workspace.reader, workspace.state, monitors, id) if monitors else []
    return render("parts/why.html", explanations=explanations[:MAX_ANNOTATIONS])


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


def load_targets(
    reader: Reader, evaluator: MonitorEvaluator, ids: list[Row], also: frozenset[str] = frozenset()
) -> list[tuple[TargetGroup, Target]]:
    """Those of these targets that are stored, in the same order, with records that have the evaluator's fields."""
    scope = evaluator.spec.scope
    if evaluator.unit == "span":
        traces = {row.get("trace_id") for row in ids}
        among = members(reader, "trace", traces) if all(traces) else None  # spares a pass over the store
        keys: list[int] | list[str] = browse.seqs_of_spans(reader, [row["span_id"] for row in ids], among)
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


def _span(workspace: Workspace, trace_seqs: list[int], span_id: str) -> Row:
    span = workspace.browse.span(trace_seqs, span_id)
    return span | {"messages": (span["input_messages"] or []) + (span["output_messages"] or [])}


def _pane(workspace: FrontWorkspace, spans: Spans, span_id: str) -> Row:
    span = _span(workspace, spans.seqs, span_id)
    is_unexplained = span["status"] == "ERROR" and not span["status_message"]
    return {
        "span": span,
        "failure": is_unexplained and workspace.browse.failures([span["seq"]])[span["trace_id"]]["reason"],
        "images": len(images_in(span)),
        "image_links": image_links(span),
        "annotations": workspace.browse.annotations(spans, span["span_id"]),
        "most_annotations": MAX_ANNOTATIONS,
        "directions": directions(workspace),
    }
