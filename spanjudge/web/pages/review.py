"""Labelling a random sample without seeing the judge's verdict, and the agreement that comes of it."""

from functools import partial
from typing import Annotated

from fastapi import APIRouter, Query
from fastapi.responses import HTMLResponse

from spanjudge.analysis.agreement import next_to_label
from spanjudge.errors import NotFound
from spanjudge.evaluators.classification import ClassificationEvaluator
from spanjudge.scheduler.monitor_evaluator import MonitorEvaluator
from spanjudge.storage.annotations import IDS
from spanjudge.storage.browse.annotations import labels
from spanjudge.storage.browse.cutting import cut
from spanjudge.storage.reader import Row
from spanjudge.web.pages.rendering import render
from spanjudge.web.pages.trace import load_targets
from spanjudge.web.routing import Querying, Route, Using
from spanjudge.web.workspace import FrontWorkspace
from spanjudge.workspace import Workspace

BATCH = 20

# A reviewer reads these in this order, with what is to be judged last.
_READING_ORDER = ("conversation", "input", "query", "reference", "available_tools", "document", "tool_calls", "output")

router = APIRouter(route_class=Route)


@router.get("/review")
def review(workspace: Using) -> HTMLResponse:
    return render(
        "review.html",
        evaluators=[evaluator for evaluators in workspace.all_as_run().values() for evaluator in evaluators],
    )


@router.get("/review/agreement")
def agreement(workspace: Querying, monitor: str, evaluator: str, reviewer: str = "") -> HTMLResponse:
    monitored, line = _evaluator(workspace, monitor, evaluator), workspace.monitors.report(monitor).current(evaluator)
    return render("agreement.html", evaluator=monitored, line=line, reviewer=reviewer)


@router.get("/parts/agreement")
def agreement_part(workspace: Querying, monitor: str, evaluator: str) -> HTMLResponse:
    return render("parts/agreement.html", line=workspace.monitors.report(monitor).current(evaluator))


@router.get("/review/label")
def label(
    workspace: Querying, monitor: str, evaluator: str, reviewer: Annotated[str, Query(max_length=256)] = ""
) -> HTMLResponse:
    monitored, reviewer = _evaluator(workspace, monitor, evaluator), reviewer.strip()
    if not reviewer:  # a link that is opened in a new tab lacks the name, which a click adds
        return review(workspace)
    ids = next_to_label(workspace.reader, workspace.state, monitored, reviewer, limit=BATCH)
    cards = workspace.with_whole_spans(ids, partial(_cards, monitored, ids))
    question, choices = _question(workspace, monitored)
    return render("label.html", evaluator=monitored, reviewer=reviewer, cards=cards, question=question, choices=choices)


def _cards(monitored: MonitorEvaluator, ids: list[Row], workspace: Workspace) -> list[tuple[Row, Row]]:
    """Each target's ids, and the fields that a reviewer reads."""
    scope = monitored.spec.scope
    usual = {"session": {"conversation"}, "document": {"query", "document"}}.get(scope, {"input", "output"})
    fields = usual | (monitored.info.fields or set()) & monitored.fields
    ordered = [field for field in _READING_ORDER if field in fields] + sorted(fields - {*_READING_ORDER})
    return [
        (
            {column: getattr(target, column) for column in IDS[scope]},
            {field: cut(target.record[field]) for field in ordered if target.record.get(field) is not None},
        )
        for _, target in load_targets(workspace.reader, monitored, ids, frozenset(usual))
    ]


def _evaluator(workspace: FrontWorkspace, monitor: str, evaluator: str) -> MonitorEvaluator:
    if monitored := next((monitored for monitored in workspace.as_run(monitor) if monitored.name == evaluator), None):
        return monitored
    raise NotFound(f"the monitor has no evaluator {evaluator!r:.80}")


def _question(
    workspace: FrontWorkspace, monitored: MonitorEvaluator
) -> tuple[str, list[tuple[str | None, float | None]]]:
    """What the evaluator decides, and the labels with their scores that a reviewer chooses from."""
    # Users' code never runs in this process.
    evaluator = None if monitored.definition.spec.python else monitored.definition.build()
    question = evaluator.description if evaluator else ""
    if monitored.definition.spec.use == "criteria":
        question = ": ".join(filter(None, monitored.definition.spec.options().values()))
    if isinstance(evaluator, ClassificationEvaluator):
        return question, list(evaluator.choices.items())
    seen = labels(workspace.reader, monitored.name, monitored.version)
    if not seen:
        return question, [(None, 1), (None, 0)]
    if seen.keys() <= {"true", "false"}:
        return question, [("true", 1), ("false", 0)]
    return question, sorted(seen.items())
