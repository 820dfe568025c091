"""Why a score moved, and the topics of the traffic."""

from dataclasses import dataclass, replace
from functools import partial
from typing import Annotated

from fastapi import APIRouter, Depends, Request
from fastapi.responses import HTMLResponse, PlainTextResponse

from spanjudge.analysis.explain import Diagnosis, Finding
from spanjudge.analysis.explain.targets import MIN_RESULTS
from spanjudge.errors import TooFewResults
from spanjudge.progress import listener
from spanjudge.storage.sampling import Window
from spanjudge.web.pages.rendering import directions, render, url
from spanjudge.web.pages.view import ProjectView, View
from spanjudge.web.routing import Querying, Route, Using
from spanjudge.web.waiting import while_wanted

router = APIRouter(route_class=Route)

_stages: dict[str, str] = {}  # of the searches under way, by the id that each one's page chose


@dataclass(frozen=True)
class Question:
    monitor: str
    evaluator: str | None
    where: str | None
    between: str | None
    label: str | None


async def _question(monitor: str, evaluator: str = "", where: str = "", between: str = "", label: str = "") -> Question:
    return Question(monitor, evaluator or None, where.strip() or None, between.strip() or None, label.strip() or None)


Asked = Annotated[Question, Depends(_question)]


@dataclass(frozen=True)
class Leads:
    """Where a finding leads. Like its figures, each is within the view, and since the change if the mean got worse."""

    traces: str  # these two are addresses
    failures: str
    where: str  # and these two filters
    where_failing: str


@router.get("/explain")
def explain(workspace: Querying, view: View, asked: Asked) -> HTMLResponse:
    workspace.results_of(asked.monitor)  # a wrong name is an error page
    findings = url("parts", "findings", **vars(asked), **view.query)
    return render("explain.html", view=view, asked=asked, findings=findings, datasets=workspace.datasets.latest())


@router.get("/parts/findings")
async def findings(workspace: Using, request: Request, view: View, asked: Asked, run: str = "") -> HTMLResponse:
    where = _all_of(view.where, asked.where and f"({asked.where})") if view.where else asked.where
    arguments = vars(asked) | {"where": where, "since": view.since, "until": view.until}
    listener.set(partial(_stages.__setitem__, run))
    try:
        found = await while_wanted(request, workspace.causes.explain, **arguments)
    except TooFewResults:
        return render("parts/too_few.html", fewest=MIN_RESULTS)
    finally:
        _stages.pop(run, None)
    leads = [_leads(view, asked, found, finding) for finding in found.findings]
    return render("parts/findings.html", found=found, leads=leads, view=view, asked=asked)


@router.get("/parts/stage")
async def stage(run: str) -> PlainTextResponse:
    """What that search is doing. Empty before it begins and after it ends."""
    return PlainTextResponse(_stages.get(run, ""))


@router.get("/topics")
def topics(workspace: Querying, view: View, name: str = "") -> HTMLResponse:
    names = workspace.topics.names()
    name = name or ("topic" if "topic" in names else next(iter(names), ""))
    evaluators = list(directions(workspace))
    return render("topics.html", view=view, names=names, name=name, evaluators=evaluators)


@router.get("/parts/topics")
def topic_table(workspace: Querying, view: View, name: str) -> HTMLResponse:
    found = workspace.total(
        ("topics", name, view),
        lambda: workspace.topics.summary(name, where=view.where, since=view.since, until=view.until),
    )
    scored = sorted({name for row in found.topics for name in row.scores})
    return render("parts/topics.html", view=view, found=found, scored=scored, directions=directions(workspace))


def _leads(view: ProjectView, asked: Question, found: Diagnosis, finding: Finding) -> Leads:
    if found.got_worse and found.change and found.change.at:
        view = replace(view, since=found.change.at)
    where = _all_of(asked.where and f"({asked.where})", finding.where)
    failing = _all_of(where, found.failing)
    # A dataset takes its time range in the filter.
    scope = (view.where, None if view.window == Window() else view.window.sql)
    traces, failures = (url("traces", **view.query, q=each) for each in (where, failing))
    return Leads(traces, failures, _all_of(*scope, where), _all_of(*scope, failing))


def _all_of(*conditions: str | None) -> str:
    return " AND ".join(filter(None, conditions))
