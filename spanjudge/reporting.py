"""Reports for notebooks and scripts."""

import logging
import os
from collections.abc import Sequence
from dataclasses import asdict, fields
from pathlib import Path
from typing import TYPE_CHECKING, Any

from spanjudge.analysis.reports import ReportRow
from spanjudge.analysis.topics.summary import TopicRow
from spanjudge.errors import SpanjudgeError
from spanjudge.store import Location, Store, require_folders, server_url
from spanjudge.workspace import Workspace

if TYPE_CHECKING:
    import pandas as pd

__all__ = ["explain", "report", "topics"]

log = logging.getLogger(__name__)


def report(
    monitor: str,
    *,
    by: str | Sequence[str] | None = None,
    since: str | None = None,
    until: str | None = None,
    where: str | None = None,
    data: Store | Location | Sequence[Location] | None = None,
    config: str | os.PathLike[str] | None = None,
) -> "pd.DataFrame":
    """What `spanjudge report --json` prints, with a row for each evaluator, version and group."""
    import pandas as pd

    by = [by] if isinstance(by, str) else list(by or ())
    found = _workspace(data, config).monitors.report(monitor, by=by, since=since, until=until, where=where)
    for warning in found.warnings:
        log.warning("%s", warning)
    return pd.DataFrame(map(asdict, found.rows), columns=[field.name for field in fields(ReportRow)])


def explain(
    monitor: str,
    evaluator: str | None = None,
    *,
    since: str | None = None,
    until: str | None = None,
    where: str | None = None,
    between: str | None = None,
    label: str | None = None,
    data: Store | Location | Sequence[Location] | None = None,
    config: str | os.PathLike[str] | None = None,
) -> dict[str, Any]:
    """What `spanjudge explain --json` prints: the `change`, if there was one, and the `findings`."""
    causes = _workspace(data, config).causes
    return asdict(
        causes.explain(monitor, evaluator, since=since, until=until, where=where, between=between, label=label)
    )


def topics(
    name: str = "topic",
    *,
    of: str | None = None,
    where: str | None = None,
    since: str | None = None,
    until: str | None = None,
    embed: str | None = None,
    judge: str | None = None,
    max_usd: float | None = None,
    show: bool = False,
    data: Store | Location | None = None,
    config: str | os.PathLike[str] | None = None,
) -> "pd.DataFrame":
    """Does what `spanjudge topics` does, and gives a row for each topic. The rest of its JSON is in `attrs`."""
    import pandas as pd

    service, fitted = _workspace(data, config).topics, None
    if not show:
        fitted = service.fit(
            name, of=of, where=where, since=since, until=until, embed=embed, judge=judge, max_usd=max_usd
        )
        if fitted.stopped:
            raise SpanjudgeError(f"stopped after labelling {fitted.traces:,} traces: {fitted.stopped}")
    found = asdict(service.summary(name, where=where, since=since, until=until))
    frame = pd.DataFrame(found.pop("topics"), columns=[field.name for field in fields(TopicRow)])
    frame.attrs = {**found, "fit": fitted and asdict(fitted)}  # type: ignore[dict-item]
    return frame


def _workspace(data: Store | Location | Sequence[Location] | None, config: str | os.PathLike[str] | None) -> Workspace:
    if isinstance(data, str | os.PathLike) and not server_url(data):
        require_folders(data)
    path = config or os.environ.get("SPANJUDGE_CONFIG")
    return Workspace(data if isinstance(data, Store) else Store(data), Path(path) if path else None)
