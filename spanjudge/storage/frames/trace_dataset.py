"""Spans in pandas, with evaluations joined onto them."""

import json
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path
from statistics import fmean
from typing import Any, Self
from uuid import UUID, uuid4

import numpy as np
import pandas as pd
import pyarrow as pa

from spanjudge.errors import UsageError
from spanjudge.storage.frames.evaluations import (
    RESULTS,
    Evaluations,
    find_column,
    id_in_cell,
    parse_id,
    read_saved,
    to_json,
    write_saved,
)

__all__ = ["TraceDataset"]

_HEADER = b"spanjudge"


class TraceDataset:
    """A frame of spans, with the columns of the `spans` view or Phoenix's, and the evaluations appended to it."""

    def __init__(self, dataframe: pd.DataFrame, evaluations: Iterable[Evaluations] = ()) -> None:
        if not isinstance(dataframe, pd.DataFrame):
            raise UsageError(f"dataframe must be a pandas DataFrame, not {type(dataframe).__name__}")
        span_ids = _ids(dataframe, "span_id")
        if None in span_ids:
            raise UsageError(f"row {span_ids.index(None)} has no 'span_id' (or 'context.span_id')")
        repeated = pd.Series(list(zip(_ids(dataframe, "trace_id"), span_ids, strict=True))).duplicated()
        self.id = uuid4()
        self.dataframe = dataframe.loc[~repeated.to_numpy()].copy()
        self.evaluations: list[Evaluations] = []
        self.append_evaluations(*evaluations)

    def __len__(self) -> int:
        return len(self.dataframe)

    def __repr__(self) -> str:
        return f"TraceDataset({len(self)} spans, evaluations={self.evaluations})"

    def append_evaluations(self, *evaluations: Evaluations) -> None:
        """Add results. For the spans they cover, they take the place of earlier results of the same name."""
        for each in evaluations:
            if not isinstance(each, Evaluations):
                raise UsageError(f"expected SpanEvaluations or the like, not {type(each).__name__}")
            if len(self) and find_column(self.dataframe, each.keys[0]) is None:
                raise UsageError(f"{each.eval_name} cannot be joined: the spans have no {each.keys[0]!r} column")
        self.evaluations.extend(evaluations)

    def get_spans_dataframe(self, include_evaluations: bool = True) -> pd.DataFrame:
        """A new frame with exactly one row per span, and `eval.<name>.score`, `.label` and `.explanation`.

        A trace's or session's result applies to each of its spans. A span's document scores are averaged.
        """
        frame = self.dataframe.copy()
        if not include_evaluations:
            return frame.drop(columns=[name for name in frame.columns if str(name).startswith("eval.")])
        documents: dict[str, dict[str, dict[int, float | None]]] = defaultdict(lambda: defaultdict(dict))
        for evaluations in self.evaluations:
            key, rows = evaluations.keys[0], evaluations.annotation_rows()
            if evaluations.scope == "document":
                results = _averages(rows, documents[evaluations.eval_name])
            else:
                results = {row[key]: row for row in rows}
            _overlay(frame, evaluations.eval_name, [results.get(id) for id in _ids(frame, key)])
        return frame

    def save(self, directory: str | Path = ".") -> UUID:
        """Write `trace_dataset-<id>.parquet` and a file for each of the evaluations. Returns the id for `load`."""
        frame = self.dataframe.copy()
        # Arrow would guess a type for these from the data, and fail on mixed shapes or an empty dict.
        untyped = [name for name in frame.columns if frame[name].dtype == object]
        for name in untyped:
            frame[name] = pd.array([None if value is None else to_json(value) for value in frame[name]], "string")
        header = {"json": untyped, "evaluations": [str(each.save(directory)) for each in self.evaluations]}
        write_saved(pa.Table.from_pandas(frame), Path(directory) / f"trace_dataset-{self.id}.parquet", _HEADER, header)
        return self.id

    @classmethod
    def load(cls, id: str | UUID, directory: str | Path = ".") -> Self:
        id = parse_id(id)
        table, header = read_saved(Path(directory) / f"trace_dataset-{id}.parquet", _HEADER)
        frame = table.to_pandas()
        for name in header["json"]:
            values = [text and json.loads(text) for text in table[name].to_pylist()]
            frame[name] = pd.Series(values, index=frame.index, dtype=object)
        dataset = cls(frame, [Evaluations.load(each, directory) for each in header["evaluations"]])
        dataset.id = id
        return dataset


def _ids(frame: pd.DataFrame, key: str) -> list[str | None]:
    column = find_column(frame, key)
    if column is None:
        return [None] * len(frame)
    spell = str if key == "session_id" else id_in_cell
    try:
        return [None if absent else spell(id) for id, absent in zip(column.tolist(), column.isna(), strict=True)]
    except TypeError as error:
        raise UsageError(f"the spans' {key} {error}") from None


def _averages(rows: list[dict[str, Any]], scores: dict[str, dict[int, float | None]]) -> dict[Any, dict[str, Any]]:
    """Add the rows to `scores`, by span and position, and give the mean for each span that they touch."""
    for row in rows:
        scores[row["span_id"]][row["position"]] = row["score"]
    known = {id: [s for s in scores[id].values() if s is not None] for id in {row["span_id"] for row in rows}}
    return {id: {"score": fmean(values) if values else None} for id, values in known.items()}


def _overlay(frame: pd.DataFrame, name: str, results: list[dict[str, Any] | None]) -> None:
    """Set the three columns of `name` in each row that has a result, and leave the other rows as they are."""
    for field in RESULTS:
        column = f"eval.{name}.{field}"
        before = frame[column].tolist() if column in frame.columns else [None] * len(frame)
        values = [old if new is None else new.get(field) for old, new in zip(before, results, strict=True)]
        arrow_type = pa.float64() if field == "score" else pa.string()
        frame[column] = pa.array(values, arrow_type, from_pandas=True).to_pandas().array
    # As for any result from outside, or the new scores would pass for those of a stored version.
    for column, value in ((f"eval.{name}.version", None), (f"eval.{name}.current", True)):
        if column in frame.columns:
            frame[column] = frame[column].mask(np.array([new is not None for new in results], bool), value)
