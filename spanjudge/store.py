"""The users' handle on their data, in a folder or on a server."""

import os
import re
from collections.abc import Iterable, Sequence
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pyarrow as pa

from spanjudge.errors import UsageError
from spanjudge.storage.annotations import Annotation, Annotator, Scope, annotation_entry
from spanjudge.storage.folder import Folder
from spanjudge.storage.inbox import Entry
from spanjudge.storage.layout import is_data_folder
from spanjudge.storage.paths import bucket_url, local_path
from spanjudge.storage.plain_values import is_json, plain_rows, plain_values
from spanjudge.storage.reader import Reader, Row, Values

if TYPE_CHECKING:
    import pandas as pd

    from spanjudge.collector.writer import Writer
    from spanjudge.evaluators import Evaluator
    from spanjudge.evaluators.result import Outcome
    from spanjudge.storage.frames.evaluations import Evaluations
    from spanjudge.storage.frames.trace_dataset import TraceDataset
    from spanjudge.workspace import Workspace

__all__ = ["Store"]

Location = str | os.PathLike[str]  # a folder's path, or the address of a server or of a backup in a bucket


class Store:
    """Opens a data folder from any process, with or without a server on it, or else a server by its address.

    Every read first waits for what was acknowledged before it, so it sees all of that.
    """

    def __init__(self, path: Location | Sequence[Location] | None = None, *, token: str | None = None) -> None:
        """With a list of folders, such as one for each server, reads see them as one and writes go to the first.

        A single folder is made if need be. Of several, each must be there, or totals would be partial.
        A backup in a bucket, `s3://BUCKET/PREFIX`, is read in place, as it was when the store was made.
        A server's token is by default `SPANJUDGE_TOKEN`.
        """
        given = ([path] if isinstance(path, str | os.PathLike) else path) or [default_location()]
        self.url = server_url(given[0]) if len(given) == 1 else None
        self.token = (token or os.environ.get("SPANJUDGE_TOKEN", "")).strip() if self.url else None
        places = dict.fromkeys(() if self.url else (bucket_url(each) or local_path(each) for each in given))
        if len(places) > 1:
            require_folders(*places)
        self._folders = [Folder(each) if isinstance(each, Path) else _backup(each) for each in places]

    def __repr__(self) -> str:
        return f"Store({self.url or ', '.join(folder.location for folder in self._folders)})"

    def sql(self, query: str, values: Values = ()) -> "pd.DataFrame":
        """Run a query over the views. `values` fill its `?` or `$name` places."""
        return _frame(self.workspace.queries.sql(query, values))

    def rows(self, query: str, values: Values = ()) -> list[Row]:
        """Like `sql`, as a list of dicts."""
        return [row for part in self.workspace.queries.sql(query, values) for row in plain_rows(part)]

    def spans(self, where: str | None = None) -> "TraceDataset":
        """The spans that match a filter, with their stored results as `eval.<name>.*` columns."""
        from spanjudge.storage.frames.trace_dataset import TraceDataset

        return TraceDataset(_frame(self.workspace.queries.spans(where)))

    def traces(self, where: str | None = None) -> "pd.DataFrame":
        """The traces that have a span that matches a filter."""
        return _frame(self.workspace.queries.traces(where))

    def records(
        self,
        scope: Scope = "span",
        where: str | None = None,
        *,
        fields: Sequence[str] | None = None,
        limit: int | None = None,
    ) -> list[Row]:
        """The records that a monitor with this scope and filter would give its evaluators, oldest first.

        Naming the `fields` that an evaluator reads saves time and memory.
        """
        return self.workspace.queries.load_records(scope, where, fields, limit)

    def log_evaluations(self, *evaluations: "Evaluations", annotator: Annotator = "code", identifier: str = "") -> None:
        """Store results made elsewhere as annotations. Logging a name again for a target replaces its current row.

        People's labels are `annotator="human"`, and `identifier` keeps several people's apart.
        """
        self.workspace.annotations.log_evaluations(evaluations, annotator, identifier)

    def log_outcomes(self, evaluator: "Evaluator | str", records: Iterable[Row], outcomes: "Iterable[Outcome]") -> None:
        """Store what `evaluate_many` made of some of `records()`, under the evaluator's name or the one given."""
        self.workspace.annotations.log_outcomes(evaluator, records, outcomes)

    def delete_annotations(self, name: str, **target: Any) -> int:
        """Delete what was logged under this name for one target, and return how many annotations that was.

        Name it by `trace_id`, `span_id` (with `position`) or `session_id`. `annotator` and `identifier` narrow it.
        """
        return self.workspace.annotations.delete(name, **target)

    # What follows is for spanjudge's own use.

    @cached_property
    def workspace(self) -> "Workspace":
        from spanjudge.workspace import Workspace

        return Workspace(self)

    @property
    def location(self) -> str:
        return self.url or self.folder.location

    @property
    def folder(self) -> Folder:
        if self.url:
            raise UsageError(f"this needs the data folder itself; run it on the machine of {self.url}, with --data")
        return self._folders[0]

    @cached_property
    def reader(self) -> Reader:
        return Reader(self.folder, *self._folders[1:])

    @cached_property
    def writers(self) -> "list[Writer]":
        from spanjudge.collector.writer import Writer  # the server's evaluation process does without its decoders

        return [Writer(folder) for folder in self.reader.folders]

    @property
    def writer(self) -> "Writer":
        return self.writers[0]

    def annotate(self, annotations: Sequence[Annotation]) -> None:
        """Store annotations, and return when they can be queried."""
        if annotations:
            self.write([annotation_entry(annotations)])

    def write(self, entries: Sequence[Entry]) -> None:
        """Store inbox entries, and return when their rows can be queried."""
        self.folder.require_writable()
        self.folder.inbox.put(entries)
        self.writer.catch_up()


def server_url(location: Location) -> str | None:
    """The server's address, or None for a folder."""
    text = os.fspath(location).strip()
    if re.fullmatch(r"(?:[\w.-]+|\[[0-9a-f:]+\]):\d{2,5}/?", text) and not Path(text).exists():
        raise UsageError(f"{text} looks like a server's address; write http://{text} or https://{text}")
    if not (url := re.fullmatch(r"(?i)(https?)://?([^/]*)(.*?)/*", text)):  # `Path` makes one slash of the two
        return None
    if "@" in url[2]:
        raise UsageError("the address holds a user or a password; give the token as SPANJUDGE_TOKEN, or token=")
    if not url[2]:
        raise UsageError(f"{text} names no host; write an address such as http://127.0.0.1:4318")
    return f"{url[1].lower()}://{url[2]}{url[3]}"


def _backup(url: str) -> Folder:
    from spanjudge.storage.bucket.in_place import BackupFolder

    return BackupFolder(url)


def require_folders(*paths: Location, hint: str = "") -> None:
    """For where a typo must not make a new, empty folder."""
    if missing := [str(path) for path in paths if not bucket_url(path) and not is_data_folder(Path(path))]:
        raise UsageError(f"there is no data folder at {' or '.join(missing)}{hint}")


def default_location() -> str:
    if (url := os.environ.get("SPANJUDGE_URL")) and not server_url(url):  # or it would become a new folder
        raise UsageError(f"SPANJUDGE_URL must start with http:// or https://, not {url!r:.80}")
    return url or os.environ.get("SPANJUDGE_DATA") or ".spanjudge"


def _frame(parts: Iterable[pa.Table]) -> "pd.DataFrame":
    import pandas as pd

    table = pa.concat_tables(parts)

    def series(field: pa.Field, column: pa.ChunkedArray) -> Any:
        if is_json(field) or pa.types.is_nested(field.type):
            return pd.Series(plain_values(field, column), dtype=object)
        if pa.types.is_decimal(field.type) or pa.types.is_interval(field.type):
            return pd.Series(plain_values(field, column))
        return column.to_pandas()

    return pd.DataFrame(
        {field.name: series(field, column) for field, column in zip(table.schema, table.columns, strict=True)}
    )
