"""Figures over time, for charts."""

from typing import Annotated

from pydantic import Field

from spanjudge.analysis.outside import scored_names
from spanjudge.analysis.reports import ReportRow, series
from spanjudge.analysis.trends import Point, Release, releases, split_traffic
from spanjudge.storage.sampling import Window
from spanjudge.workspace.operations import Service, operation

Width = Annotated[int, Field(ge=60, le=10**9)]
Split = Annotated[str, Field(min_length=1, max_length=256)]


class TrendService(Service):
    @operation("read")
    def scores(
        self,
        monitor: str,
        *,
        width_s: Width,
        by: Split | None = None,
        since: str | None = None,
        until: str | None = None,
        where: str | None = None,
    ) -> list[ReportRow]:
        """A report for each period. `group` is its first second, or with `by` a list of that and a value."""
        workspace, window, evaluators = self.workspace, Window.parse(since, until), self.workspace.results_of(monitor)
        return workspace.total(
            ("scores", monitor, width_s, by, since, until, where),
            lambda: series(
                workspace.reader, workspace.state, evaluators, width_s=width_s, by=by, window=window, where=where
            ),
        )

    @operation("read")
    def traffic(
        self,
        by: Split,
        *,
        width_s: Width,
        project: str | None = None,
        since: str | None = None,
        until: str | None = None,
    ) -> list[Point]:
        """Traces, latency, tokens and cost in each period, for the commonest values of a column or an attribute."""
        reader, window = self.workspace.reader, Window.parse(since, until)
        return self.workspace.total(
            ("split traffic", by, width_s, project, since, until),
            lambda: split_traffic(reader, by, project=project, window=window, width_s=width_s),
        )

    @operation("read")
    def releases(self, project: str | None = None) -> list[Release]:
        """When each release was first seen, except a project's first."""
        return self.workspace.total(("releases", project), lambda: releases(self.workspace.reader, project))

    @operation("read")
    def feedback(self) -> list[str]:
        """The names of scores that no monitor makes, the commonest first."""
        monitors = self.workspace.all_as_run()
        made = {*monitors, *(evaluator.name for own in monitors.values() for evaluator in own)}
        names = self.workspace.total("feedback", lambda: scored_names(self.workspace.reader))
        return [name for name in names if name not in made]
