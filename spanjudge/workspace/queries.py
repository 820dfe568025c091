"""Rows of any number: free SQL, spans, traces and records. Each comes as tables, of which there is at least one."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Annotated, Any, get_args

import msgspec
import pyarrow as pa

from spanjudge.errors import UsageError
from spanjudge.storage.annotations import IDS, Scope
from spanjudge.storage.exported import exported_spans
from spanjudge.storage.filters import parse_filter
from spanjudge.storage.joined import joined_spans
from spanjudge.storage.reader import Row
from spanjudge.workspace.operations import Service, operation
from spanjudge.workspace.sql_values import KeepTypes, without_numpy

SqlValue = Annotated[Any, KeepTypes()]


class StoredRecord(Row):
    """A record that knows which target it was made from, so that a result can be logged for it."""

    __slots__ = ("target",)
    target: Row  # its scope and ids


class QueryService(Service):
    @operation("read", time_limit=True)
    def sql(self, query: str, values: Mapping[str, SqlValue] | Sequence[SqlValue] = ()) -> Iterator[pa.Table]:
        """One SELECT over the views. `values` fill its `?` or `$name` places."""
        if len(self.workspace.reader.folders) > 1:
            from spanjudge.analysis.shards import warn_of_unlike_ids

            warn_of_unlike_ids(self.workspace.reader, query)
        return self.workspace.reader.free_sql(query, without_numpy(values), views_only=self.workspace.is_served)

    @operation("read")
    def spans(self, where: str | None = None) -> Iterator[pa.Table]:
        """The spans that match a filter, in order of arrival, with their results as `eval.<name>.*` columns."""
        return joined_spans(self.workspace.reader, parse_filter(where))

    @operation("read")
    def export(self, where: str | None = None) -> Iterator[pa.Table]:
        """`spans`, with the further columns that `import` needs to bring them back whole."""
        return exported_spans(self.workspace.reader, parse_filter(where))

    @operation("read", time_limit=True)
    def traces(self, where: str | None = None) -> Iterator[pa.Table]:
        """The traces that have a span that matches a filter, in order of start."""
        spans = parse_filter(where)
        matching = f"SELECT trace_id FROM {spans.source} WHERE {spans.sql}"
        return self.workspace.reader.parts(f"FROM traces WHERE trace_id IN ({matching}) ORDER BY start_time, trace_id")

    @operation("read")
    def records(
        self,
        scope: Scope = "span",
        where: str | None = None,
        fields: Sequence[str] | None = None,
        limit: int | None = None,
    ) -> Iterator[pa.Table]:
        """Each target's ids, and as JSON the `record` that a monitor with this scope and filter would evaluate."""
        from spanjudge.scheduler.stored_targets import stored_targets

        types = {name: pa.int64() if name == "position" else pa.string() for name in IDS[scope]}
        matching = parse_filter(where).without_own_projects()
        for targets in stored_targets(self.workspace.reader, scope, matching, fields, limit):
            ids = {name: pa.array([getattr(each, name) for each in targets], kind) for name, kind in types.items()}
            yield pa.table(
                ids | {"record": pa.array([msgspec.json.encode(each.record) for each in targets], pa.large_string())}
            )

    def load_records(
        self, scope: Scope, where: str | None, fields: Sequence[str] | None, limit: int | None
    ) -> list[Row]:
        """`records`, decoded."""
        if scope not in get_args(Scope):
            raise UsageError(f"scope must be one of {', '.join(get_args(Scope))}, not {scope!r}")
        found: list[Row] = []
        for part in self.records(scope, where, [fields] if isinstance(fields, str) else fields, without_numpy(limit)):
            for row in part.to_pylist():
                record = StoredRecord(msgspec.json.decode(row.pop("record")))
                record.target = row | {"scope": scope}
                found.append(record)
        return found
