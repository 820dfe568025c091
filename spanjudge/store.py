"""The users' handle on a data folder."""

import os
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, get_args

import pyarrow as pa

from spanjudge.errors import UsageError
from spanjudge.storage.annotations import Annotation, Annotator, annotation_entry
from spanjudge.storage.filters import Filter
from spanjudge.storage.folder import Folder
from spanjudge.storage.inbox import Entry
from spanjudge.storage.joined import joined_spans
from spanjudge.storage.layout import is_data_folder
from spanjudge.storage.paths import local_path
from spanjudge.storage.reader import Reader, Row, Values, is_json, plain_rows, plain_values

if TYPE_CHECKING:
    import pandas as pd

    from spanjudge.collector.writer import Writer
    from spanjudge.storage.frames.evaluations import Evaluations
    from spanjudge.storage.frames.trace_dataset import TraceDataset

__all__ = ["Store"]

FolderPath = str | os.PathLike[str]


class Store:
    """Opens a data folder from any process, with or without a server on it.

    Every read first waits for what was acknowledged before it, so it sees all of that.
    """

    def __init__(self, path: FolderPath | Sequence[FolderPath] | None = None) -> None:
        """With a list of folders, such as one for each server, reads see them as one and writes go to the first.

        A single folder is made if need be. Of several, each must be there, or totals would be partial.
        """
        paths = [path] if isinstance(path, str | os.PathLike) else path
        unique = dict.fromkeys(local_path(each) for each in paths or [default_folder()])
        if len(unique) > 1:
            require_folders(*unique)
        self._folders = [Folder(each) for each in unique]
        self.folder, self.reader = self._folders[0], Reader(*self._folders)

    def __repr__(self) -> str:
        return f"Store({', '.join(str(folder.path) for folder in self._folders)})"

    @property
    def writer(self) -> "Writer":
        return self._writers[0]

    def sql(self, query: str, values: Values = ()) -> "pd.DataFrame":
        """Run a query over the views. `values` fill its `?` or `$name` places."""
        self._catch_up()
        return _frame(self.reader.free_sql(query, values))

    def rows(self, query: str, values: Values = ()) -> list[Row]:
        """Like `sql`, as a list of dicts."""
        self._catch_up()
        return plain_rows(self.reader.free_sql(query, values))

    def spans(self, where: str | None = None) -> "TraceDataset":
        """The spans that match a filter, with their stored results as `eval.<name>.*` columns."""
        from spanjudge.storage.frames.trace_dataset import TraceDataset

        self._catch_up()
        return TraceDataset(_frame(pa.concat_tables(joined_spans(self.reader, self.filter(where)))))

    def traces(self, where: str | None = None) -> "pd.DataFrame":
        """The traces that have a span that matches a filter."""
        spans = self.filter(where)
        self._catch_up()
        matching = f"SELECT trace_id FROM {spans.source} WHERE {spans.sql}"
        return _frame(self.reader.table(f"FROM traces WHERE trace_id IN ({matching}) ORDER BY start_time, trace_id"))

    def filter(self, where: str | None) -> Filter:
        """A filter, ready to run. It finds a redacted user or session id by its plain form."""
        if where is None:
            return Filter()
        from spanjudge.privacy.id_filters import filter_with_pseudonyms  # sqlglot costs 10 MB and 0.1 s

        return filter_with_pseudonyms(where, self.reader.folders)

    def log_evaluations(self, *evaluations: "Evaluations", annotator: Annotator = "code", identifier: str = "") -> None:
        """Store results made elsewhere as annotations. Logging a name again for a target replaces its current row.

        People's labels are `annotator="human"`, and `identifier` keeps several people's apart.
        """
        from spanjudge.storage.frames.evaluations import Evaluations

        if annotator not in get_args(Annotator):
            raise UsageError(f"annotator must be one of {', '.join(get_args(Annotator))}, not {annotator!r}")
        for each in evaluations:
            if not isinstance(each, Evaluations):
                raise UsageError(f"expected SpanEvaluations or the like, not {type(each).__name__}")
        rows = [row for each in evaluations for row in each.annotation_rows()]
        self.annotate([Annotation(**row, annotator=annotator, identifier=identifier) for row in rows])

    def annotate(self, annotations: Sequence[Annotation]) -> None:
        """Store annotations, and return when they can be queried."""
        if annotations:
            self.write([annotation_entry(annotations)])

    def write(self, entries: Sequence[Entry]) -> None:
        """Store inbox entries, and return when their rows can be queried."""
        self.folder.inbox.put(entries)
        self.writer.catch_up()

    @cached_property
    def _writers(self) -> "list[Writer]":
        from spanjudge.collector.writer import Writer  # the server's evaluation process does without its decoders

        return [Writer(folder) for folder in self._folders]

    def _catch_up(self) -> None:
        for writer in self._writers:
            writer.catch_up()


def require_folders(*paths: Path, hint: str = "") -> None:
    """For where a typo must not make a new, empty folder."""
    if missing := [str(path) for path in paths if not is_data_folder(path)]:
        raise UsageError(f"there is no data folder at {' or '.join(missing)}{hint}")


def default_folder() -> Path:
    return Path(os.environ.get("SPANJUDGE_DATA") or ".spanjudge")


def _frame(table: pa.Table) -> "pd.DataFrame":
    import pandas as pd

    def series(field: pa.Field, column: pa.ChunkedArray) -> Any:
        if is_json(field) or pa.types.is_nested(field.type):
            return pd.Series(plain_values(field, column), dtype=object)
        if pa.types.is_decimal(field.type) or pa.types.is_interval(field.type):
            return pd.Series(plain_values(field, column))
        return column.to_pandas()

    return pd.DataFrame(
        {field.name: series(field, column) for field, column in zip(table.schema, table.columns, strict=True)}
    )
