"""Reports for notebooks and scripts."""

import os
from collections.abc import Sequence
from dataclasses import asdict, fields
from pathlib import Path
from typing import TYPE_CHECKING

from spanjudge.analysis import reports
from spanjudge.config import load_config
from spanjudge.scheduler.state import State
from spanjudge.storage.sampling import Window
from spanjudge.store import Store, require_folders

if TYPE_CHECKING:
    import pandas as pd

__all__ = ["report"]


def report(
    monitor: str,
    *,
    by: str | Sequence[str] | None = None,
    since: str | None = None,
    until: str | None = None,
    where: str | None = None,
    data: str | os.PathLike[str] | None = None,
    config: str | os.PathLike[str] | None = None,
) -> "pd.DataFrame":
    """What `spanjudge report --json` prints, with a row for each evaluator, version and group."""
    import pandas as pd

    path = config or os.environ.get("SPANJUDGE_CONFIG")
    if data is not None:
        require_folders(Path(data))
    store = Store(data)
    evaluators = load_config(Path(path) if path else None, store.folder.path).as_run(monitor)
    store.writer.catch_up()
    window = Window.parse(since, until)
    lines = reports.report(store.reader, State(store.folder), evaluators, by=by, window=window, where=where)
    return pd.DataFrame(map(asdict, lines), columns=[field.name for field in fields(reports.ReportRow)])
