"""Labelling a random sample without seeing the judge's verdict, and the agreement that comes of it."""

from collections import Counter
from functools import partial
from typing import Annotated, Any, Literal

from fastapi import APIRouter, Query, Request
from fastapi.responses import HTMLResponse
from pydantic import BaseModel, Field

from spanjudge.analysis.review import LabelledTarget, Pile, known_spelling
from spanjudge.scheduler.monitor_evaluator import MonitorEvaluator
from spanjudge.storage.annotations import IDS
from spanjudge.storage.browse.annotations import labels
from spanjudge.storage.reader import Row
from spanjudge.web.pages.formats import text
from spanjudge.web.pages.images import without_files
from spanjudge.web.pages.rendering import render
from spanjudge.web.pages.trace import load_targets
from spanjudge.web.routing import Querying, Route, Using
from spanjudge.web.waiting import while_wanted
from spanjudge.web.workspace import FrontWorkspace
from spanjudge.workspace import Workspace
from spanjudge.workspace.backfills import Allowance

BATCH = 20
ROUND_CHARS = 100_000  # a round ends early with the card that passes this
EXCERPT_CHARS = 200
REVIEWERS_SHOWN = 50

# A reviewer reads these in this order, with what is to be judged last.
_READING_ORDER = ("conversation", "input", "query", "reference", "available_tools", "document", "tool_calls", "output")
_OPPOSITES = [{"true": 1, "false": 0}, {"passed": 1, "failed": 0}]

router = APIRouter(route_class=Route)

Name = Annotated[str, Query(max_length=256)]


class WantedLabels(BaseModel):
    monitor: str
    evaluator: str
    show: Literal["disagreements", "disputes", "own", "all"] = "all"
    reviewer: str = Field(default="", max_length=256)
    people: str | None = None  # these two: a cell of the confusion table
    judge: str | None = None
    offset: int = Field(default=0, ge=0)

    def takes(self, target: LabelledTarget) -> bool:
        if self.people is not None:
            return target.counts and (target.people, target.judge) == (self.people, self.judge)
        said = [vote.said for vote in target.votes if vote.reviewer.lower() == self.reviewer.lower()]
        if not said and (self.reviewer or self.show == "own"):
            return False
        if self.show == "disagreements":
            return target.judge is not None and {*(said if self.reviewer else [target.people])} != {target.judge}
        return self.show != "disputes" or target.is_disputed


class WantedAlignment(BaseModel):
    evaluator: str
    max_usd: Allowance | None = None


@router.get("/review")
def review(workspace: Using) -> HTMLResponse:
    return render("review.html", evaluators=[each for own in workspace.all_as_run().values() for each in own])


@router.get("/review/agreement")
def agreement(workspace: Using, monitor: str, evaluator: str, reviewer: Name = "") -> HTMLResponse:
    return render("agreement.html", evaluator=workspace.monitors.evaluator(monitor, evaluator), reviewer=reviewer)


@router.get("/parts/agreement")
def agreement_part(workspace: Querying, monitor: str, evaluator: str, brief: bool = False) -> HTMLResponse:
    return render("parts/agreement.html", line=workspace.monitors.report(monitor).current(evaluator), brief=brief)


@router.get("/parts/reviewers")
def reviewers(workspace: Querying, monitor: str, evaluator: str) -> HTMLResponse:
    found = workspace.agreement.labelling(monitor, evaluator)
    cells = Counter((target.people, target.judge or "") for target in found.targets if target.counts)
    return render(
        "parts/reviewers.html",
        evaluator=workspace.monitors.evaluator(monitor, evaluator),
        reviewers=sorted(found.reviewers, key=lambda each: -each.labels)[:REVIEWERS_SHOWN],
        unlisted=max(len(found.reviewers) - REVIEWERS_SHOWN, 0),
        cells=cells,
        words=[*dict.fromkeys(word for pair, _ in cells.most_common() for word in pair)],
    )


@router.get("/review/label")
def label(
    workspace: Querying, monitor: str, evaluator: str, reviewer: Name = "", pile: Pile = "new", after: Name = ""
) -> HTMLResponse:
    monitored = workspace.monitors.evaluator(monitor, evaluator)
    if not reviewer.strip():
        return render("name.html", evaluator=monitored)
    next_round = partial(workspace.agreement.next_round, monitor, evaluator, reviewer)
    found = next_round(pile=pile, after=after, limit=BATCH)
    values: Row = {"evaluator": monitored, "reviewer": found.reviewer, "pile": pile}
    if not found.targets:
        left = next_round(pile="skipped", limit=1).targets or next_round(limit=1).targets
        scored = bool(left) or workspace.monitors.report(monitor).current(evaluator).n > 0
        return render("labelled.html", left=bool(left), scored=scored, **values)
    return render(
        "label.html",
        cards=workspace.with_whole_spans(found.targets, partial(_cards, monitored, found.targets)),
        question=_question(monitored),
        choices=_choices(workspace, monitored),
        **values,
    )


@router.get("/review/labels")
def label_list(workspace: Querying, wanted: Annotated[WantedLabels, Query()]) -> HTMLResponse:
    monitored = workspace.monitors.evaluator(wanted.monitor, wanted.evaluator)
    if wanted.reviewer.strip():
        wanted.reviewer = known_spelling(workspace.reader, wanted.reviewer)
    elif wanted.show == "own":
        return render("name.html", evaluator=monitored)
    found = [*filter(wanted.takes, workspace.agreement.labelling(wanted.monitor, wanted.evaluator).targets)]
    shown = found[wanted.offset : wanted.offset + BATCH]
    ids = [each.ids for each in shown]
    excerpts = workspace.with_whole_spans(ids, partial(_excerpts, monitored, ids)) if ids else []
    return render(
        "review_labels.html",
        evaluator=monitored,
        wanted=wanted,
        rows=[*zip(shown, excerpts, strict=True)],
        total=len(found),
        page_size=BATCH,
        choices=_choices(workspace, monitored),
    )


@router.get("/parts/evidence")
def evidence(
    workspace: Querying,
    monitor: str,
    evaluator: str,
    trace_id: str | None = None,
    span_id: str | None = None,
    position: int | None = None,
    session_id: str | None = None,
) -> HTMLResponse:
    monitored = workspace.monitors.evaluator(monitor, evaluator)
    ids = [{"trace_id": trace_id, "span_id": span_id, "position": position, "session_id": session_id}]
    ((_, fields),) = workspace.with_whole_spans(ids, partial(_cards, monitored, ids))
    return render("parts/evidence.html", fields=fields, scope=monitored.spec.scope)


@router.get("/review/align")
def align(workspace: Using, monitor: str, evaluator: str) -> HTMLResponse:
    return render("align.html", evaluator=workspace.monitors.evaluator(monitor, evaluator))


@router.post("/parts/alignment")
async def alignment(workspace: Using, request: Request, wanted: WantedAlignment) -> HTMLResponse:
    found = await while_wanted(request, workspace.agreement.align, wanted.evaluator, max_usd=wanted.max_usd)
    return render(
        "parts/alignment.html", found=found, name=wanted.evaluator, saved=wanted.evaluator in workspace.config.saved
    )


def _cards(monitored: MonitorEvaluator, ids: list[Row], workspace: Workspace) -> list[tuple[Row, Row | None]]:
    cards: list[tuple[Row, Row | None]] = []
    chars = 0
    for target, fields in zip(ids, _fields(monitored, ids, workspace), strict=True):
        cards.append((target, _readable(fields)))
        if (chars := chars + len(text(cards[-1][1]))) > ROUND_CHARS:
            break
    return cards


def _readable(value: Any) -> Any:
    """Without its inline files, which are too large to bring back from a worker."""
    if isinstance(value, dict):
        return {key: _readable(each) for key, each in value.items()}
    if isinstance(value, list):
        return list(map(_readable, value))
    return without_files(value) if isinstance(value, str) else value


def _excerpts(monitored: MonitorEvaluator, ids: list[Row], workspace: Workspace) -> list[str | None]:
    """The start of the last text that each target has, or None if its spans are gone."""

    def excerpt(fields: Row) -> str:
        values = [*(each.get("content") for each in fields.get("conversation", [])[:1]), *fields.values()]
        return next((each for each in reversed(values) if each and isinstance(each, str)), "")[:EXCERPT_CHARS]

    return [None if fields is None else excerpt(fields) for fields in _fields(monitored, ids, workspace)]


def _fields(monitored: MonitorEvaluator, ids: list[Row], workspace: Workspace) -> list[Row | None]:
    """For each target, the fields that a reviewer reads, or None if its spans are gone."""
    scope = monitored.spec.scope
    usual = {"session": {"conversation"}, "document": {"query", "document"}}.get(scope, {"input", "output"})
    fields = usual | (monitored.info.fields or set()) & monitored.fields
    ordered = [field for field in _READING_ORDER if field in fields] + sorted(fields - {*_READING_ORDER})
    found = {
        tuple(getattr(target, column) for column in IDS[scope]): {
            field: target.record[field] for field in ordered if target.record.get(field) is not None
        }
        for _, target in load_targets(workspace.reader, monitored, ids, frozenset(usual))
    }
    return [found.get(tuple(row[column] for column in IDS[scope])) for row in ids]


def _question(monitored: MonitorEvaluator) -> tuple[str, dict[str, str]]:
    """What the evaluator decides, and the settings that it decides by."""
    spec = monitored.definition.spec
    if spec.python:  # users' code never runs in this process
        return f"What should the function {spec.python} say of this?", {}
    options = {name: text(value) for name, value in spec.options().items() if value not in (None, "", [], ())}
    if spec.use == "criteria":
        return f"Does it meet this criterion? {': '.join(options.values())}", {}
    options.pop("model", None)
    return monitored.definition.build().description, options


def _choices(workspace: FrontWorkspace, monitored: MonitorEvaluator) -> list[tuple[str | None, float | None]]:
    """The labels with their scores that a reviewer chooses from. There is always a way to disagree."""
    if monitored.info.choices:
        return list(monitored.info.choices.items())
    seen = labels(workspace.reader, monitored.name, monitored.version)
    if not seen:
        return [(None, 1), (None, 0)]
    if pair := next((pair for pair in _OPPOSITES if seen.keys() <= pair.keys()), None):
        return list(pair.items())
    return list((dict(sorted(seen.items())) | {"other": seen.get("other")}).items())
