"""What the overview and the pages that it leads to look at: a project, a time range and a split."""

from dataclasses import dataclass, replace
from datetime import UTC, datetime
from functools import cached_property
from typing import Annotated

from fastapi import Depends, Query

from spanjudge.storage.browse.totals import extent_s
from spanjudge.storage.filters import Filter, quoted
from spanjudge.storage.sampling import Window
from spanjudge.web.listing import Selection
from spanjudge.web.pages.charts import Periods
from spanjudge.web.pages.rendering import url
from spanjudge.web.workspace import FrontWorkspace


@dataclass(frozen=True)
class ProjectView:
    project: str | None
    since: str | None
    until: str | None
    by: str | None

    @property
    def query(self) -> dict[str, str | None]:
        """For a link that keeps the project and the time range."""
        return {"project": self.project, "since": self.since, "until": self.until}

    @property
    def where(self) -> str | None:
        return self.project and f"project = {quoted(self.project)}"

    @cached_property
    def window(self) -> Window:
        return Window.parse(self.since, self.until)

    @property
    def filter(self) -> Filter:
        return Selection(project=self.project, since=self.since, until=self.until).filter

    def periods(self, workspace: FrontWorkspace) -> Periods | None:
        """None if no span is in view."""
        if (extent := extent_s(workspace.reader, self.project, self.window)) is None:
            return None
        began = tuple((each.began_s, each.name) for each in workspace.trends.releases(self.project))
        return replace(Periods.covering(*extent), releases=began)

    def traces(self, periods: Periods, at_s: int, **query: str) -> str:
        """The first and the last period may reach past the view, and then count only their part of it."""
        bounds = periods.bounds(at_s)
        for name, at_us in (("since", self.window.since_us), ("until", self.window.until_us)):
            if at_us is not None and at_s < at_us / 1e6 < at_s + periods.width_s:
                moment = datetime.fromtimestamp(at_us / 1e6, UTC)
                bounds[name] = f"{moment:%Y-%m-%dT%H:%M:%S.%f}".removesuffix(".000000")
        return url("traces", project=self.project, **bounds, **query)


async def _view(
    project: str = "", since: str = "", until: str = "", by: Annotated[str, Query(max_length=256)] = ""
) -> ProjectView:
    return ProjectView(project or None, since or None, until or None, by.strip() or None)


View = Annotated[ProjectView, Depends(_view)]
