"""The samples that imported results came from, which no monitor of this folder knows."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from functools import lru_cache

import pyarrow as pa
import pyarrow.parquet as pq

from spanjudge.storage import compute as pc
from spanjudge.storage.annotations import Scope
from spanjudge.storage.cascades import Part
from spanjudge.storage.folder import Folder
from spanjudge.storage.sampling import sample_hash
from spanjudge.storage.tables import DataFile
from spanjudge.storage.views import literal
from spanjudge.storage.views.imported import RATE, WITH_FULL_RATE, WITH_RATE


def imported_scopes(folders: Sequence[Folder], name: str) -> list[Scope]:
    """Those at which an imported result of this name had less than a full chance."""
    found: set[Scope] = set()
    for file in (file for folder in folders for file in folder.tables["annotations"].files()):
        with suppress(OSError, pa.ArrowInvalid):  # the query will meet the same, and deal with it
            found.update(scope for own, scope in _sampled(file) if own == name)
    return sorted(found)


def imported_parts(name: str, scopes: Iterable[Scope]) -> Iterator[Part]:
    """A rate that is below its target's hash owes something to a session's sample or to a lag, so it is a factor.

    What was imported under the same name with no rate, such as people's labels, counts only within the sample.
    """
    for scope in scopes:
        is_nested = f"now = 0 OR {sample_hash('session_id' if scope == 'session' else 'trace_id')} < now"
        rows = f"""SELECT trace_id, span_id, session_id, coalesce({RATE}, 0) AS now, if({is_nested}, now, 1) AS own,
                          0 AS sure, 1 AS factor
                   FROM annotation_rows WHERE name = {literal(name)} AND scope = '{scope}' AND imported"""
        yield Part(f"{scope} {name}", scope, rows, reads_sessions=False, may_lag=True)


@lru_cache(maxsize=4_096)
def _sampled(file: DataFile) -> frozenset[tuple[str, Scope]]:
    found: set[tuple[str, Scope]] = set()
    with pq.ParquetFile(file.remote.open() if file.remote else file.path) as stored:
        if "imported" in stored.schema_arrow.names and pc.any(stored.read(["imported"])[0]).as_py():
            for rows in stored.iter_batches(columns=["name", "scope", "metadata"]):
                has_rate, is_full = (pc.starts_with(rows["metadata"], each) for each in (WITH_RATE, WITH_FULL_RATE))
                own = rows.filter(pc.and_not(has_rate, is_full))
                found.update(zip(own["name"].to_pylist(), own["scope"].to_pylist(), strict=True))
    return frozenset(found)
