"""Why a score moved."""

from spanjudge.analysis.explain import Diagnosis, Sides, explain
from spanjudge.analysis.shards import require_one_view
from spanjudge.errors import UsageError
from spanjudge.storage.sampling import Window
from spanjudge.workspace.operations import Service, operation


class CauseService(Service):
    @operation("read")
    def explain(
        self,
        monitor: str,
        evaluator: str | None = None,
        *,
        since: str | None = None,
        until: str | None = None,
        where: str | None = None,
        between: str | None = None,
        label: str | None = None,
    ) -> Diagnosis:
        """When the mean changed and which slices account for it, or else where the failures concentrate."""
        workspace, window = self.workspace, Window.parse(since, until)
        sides = None if between is None else Sides.parse(between)
        evaluators = workspace.results_of(monitor)
        named = [each for each in evaluators if evaluator in (None, each.name)]
        if len({each.name for each in named}) != 1:
            unknown = "" if named else f"there is no evaluator {evaluator!r:.80} here; "
            names = ", ".join(each.name for each in evaluators)
            raise UsageError(f"{unknown}name one evaluator of {monitor}: {names}")
        require_one_view(workspace.reader, named[:1], [sides.column] if sides else [])
        return explain(
            workspace.reader, workspace.state, named[0], window=window, where=where, between=sides, label=label
        )
