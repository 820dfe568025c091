"""Corrects the `output` of rows that data format 1 stored, from what was sent, which each row still has.

That format had null for an empty reply, and could give an agent an earlier message's text in place of one. The work is
done once, by the holder of the writer's lock. Safe to kill at any line: each file is swapped in one commit.
"""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

import msgspec
import pyarrow as pa
import pyarrow.compute as pc

from spanjudge.collector.conventions import normalise_log, normalise_span
from spanjudge.storage import layout
from spanjudge.storage.damage import DamagedFile
from spanjudge.storage.folder import Folder
from spanjudge.storage.parquet import read_file
from spanjudge.storage.schema import with_column
from spanjudge.storage.tables import DataFile, Table

Row = dict[str, Any]

_NO_OUTPUT = pc.field("output").is_null() & pc.field("tool_calls").is_null()
_MAY_END_UNANSWERED = pc.match_substring_regex(pc.field("output_messages"), '"content":""|"role":"tool"')
_LOGS = _NO_OUTPUT & _MAY_END_UNANSWERED
_SPANS = ~pc.field("kind").isin(["EMBEDDING", "RETRIEVER", "RERANKER"]) & (
    (_NO_OUTPUT & pc.field("convention").is_valid()) | ((pc.field("kind") != "LLM") & _MAY_END_UNANSWERED)
)
_TELLING_COLUMNS = ["output", "tool_calls", "output_messages", "kind", "convention"]


def is_due(folder: Folder) -> bool:
    return (folder.path / layout.REREAD).exists()


def reread(folder: Folder) -> None:
    if is_due(folder):
        _correct(folder.tables["spans"], _SPANS, _span_output)
        _correct(folder.tables["logs"], _LOGS, _log_output)
        (folder.path / layout.REREAD).unlink()


def _correct(table: Table, suspect: pc.Expression, output_of: Callable[[Row], str | None]) -> None:
    for file in table.files():
        with suppress(DamagedFile):
            if changes := _changes(file, suspect, output_of):
                table.replace([file], (_changed(rows, changes) for rows in read_file(file.path)), data_change=True)


def _changes(file: DataFile, suspect: pc.Expression, output_of: Callable[[Row], str | None]) -> dict[int, str | None]:
    changes: dict[int, str | None] = {}
    if not any(rows.filter(suspect).num_rows for rows in read_file(file.path, _TELLING_COLUMNS)):
        return changes
    for rows in read_file(file.path):
        for row in rows.filter(suspect).to_pylist():
            with suppress(Exception):  # it could not be normalised when it was stored either
                if not (output := output_of(row)) and output != row["output"]:
                    changes[row["seq"]] = output
    return changes


def _changed(rows: pa.Table, changes: dict[int, str | None]) -> pa.Table:
    pairs = zip(rows["seq"].to_pylist(), rows["output"].to_pylist(), strict=True)
    outputs = pa.array([changes.get(seq, output) for seq, output in pairs], pa.string())
    return with_column(rows, "output", outputs)


def _span_output(row: Row) -> str | None:
    attributes, events, otel = (_decoded(row[column]) for column in ("attributes", "events", "otel"))
    scope_name = otel.get("scope", {}).get("name", "")
    return normalise_span(row["name"], attributes, events or [], scope_name, failed=row["status"] == "ERROR").output


def _log_output(row: Row) -> str | None:
    fields = normalise_log(row["event_name"] or "", _decoded(row["body"]), _decoded(row["attributes"]))
    return fields.output if fields else None


def _decoded(text: str | None) -> Any:
    return None if text is None else msgspec.json.decode(text)
