"""One evaluator's results as a table, to save, to load and to join onto spans.

The files are laid out as Phoenix lays out its own, so either program reads the other's.
"""

import json
import math
from collections.abc import Callable, Mapping
from decimal import Decimal
from numbers import Integral, Real
from pathlib import Path
from typing import Any, ClassVar, Self
from uuid import UUID, uuid4

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq

from spanjudge.errors import SpanjudgeError, UsageError
from spanjudge.storage.durable import replacing
from spanjudge.text import jsonable, normal_id, well_formed

__all__ = ["DocumentEvaluations", "Evaluations", "SessionEvaluations", "SpanEvaluations", "TraceEvaluations"]

RESULTS = ("score", "label", "explanation")
PHOENIX_NAMES = {
    "trace_id": "context.trace_id",
    "span_id": "context.span_id",
    "position": "document_position",
    "session_id": "attributes.session.id",
}

_RESULT_FIELDS = [
    ("score", pa.float64()),
    ("label", pa.string()),
    ("explanation", pa.string()),
    ("metadata", pa.string()),  # JSON
]
_HEADER = b"arize"


class Evaluations:
    """Results under one name. Make one of the subclasses; `Evaluations.load` reads any of them.

    `dataframe` gives the ids, as columns or as its index, and any of `score`, `label`, `explanation` and `metadata`.
    Other columns are dropped. Where an id is repeated, its last row counts.
    """

    scope: ClassVar[str]
    keys: ClassVar[tuple[str, ...]] = ()

    def __init__(self, eval_name: str, dataframe: pd.DataFrame) -> None:
        if not self.keys:
            raise UsageError(f"choose a scope: make one of {', '.join(_TYPES)}")
        if not isinstance(eval_name, str) or not eval_name.strip():
            raise UsageError(f"eval_name must be text that is not blank, not {eval_name!r}")
        if not isinstance(dataframe, pd.DataFrame):
            raise UsageError(f"dataframe must be a pandas DataFrame, not {type(dataframe).__name__}")
        self.id = uuid4()
        self.eval_name = eval_name
        table = self._table(dataframe)
        self.dataframe: pd.DataFrame = table.drop_columns("metadata").to_pandas().set_index(self._index_names())
        if table["metadata"].null_count < len(table):
            self.dataframe["metadata"] = [text and json.loads(text) for text in table["metadata"].to_pylist()]

    def __len__(self) -> int:
        return len(self.dataframe)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.eval_name!r}, {len(self)} rows)"

    def get_dataframe(self, prefix_columns_with_name: bool = True) -> pd.DataFrame:
        """A copy of the results, with columns such as `eval.<name>.score`."""
        return self.dataframe.add_prefix(f"eval.{self.eval_name}." if prefix_columns_with_name else "")

    def annotation_rows(self) -> list[dict[str, Any]]:
        """One row for each target that has a result. Ids that the scope does not use are None."""
        blank = {"name": self.eval_name, "scope": self.scope} | dict.fromkeys(PHOENIX_NAMES)
        table = self._table(self.dataframe).rename_columns({PHOENIX_NAMES[key]: key for key in self.keys})
        latest = {
            tuple(row[key] for key in self.keys): row
            for row in table.to_pylist()
            if any(row[name] is not None for name in RESULTS)
        }
        return [blank | row | {"metadata": row["metadata"] and json.loads(row["metadata"])} for row in latest.values()]

    def save(self, directory: str | Path = ".") -> UUID:
        """Write `evaluations-<id>.parquet`, making the directory if need be. Returns the id for `load`."""
        table = self._table(self.dataframe)
        # Phoenix finds the ids through the index that pandas records.
        indexed = table.to_pandas().set_index(self._index_names())
        table = pa.Table.from_pandas(indexed, schema=table.schema, preserve_index=True)
        header = {"eval_id": str(self.id), "eval_name": self.eval_name, "eval_type": type(self).__name__}
        write_saved(table, Path(directory) / f"evaluations-{self.id}.parquet", _HEADER, header)
        return self.id

    @classmethod
    def load(cls, id: str | UUID, directory: str | Path = ".") -> "Evaluations":
        """Read what `save` wrote, as the type that was saved."""
        id = parse_id(id)
        path = Path(directory) / f"evaluations-{id}.parquet"
        table, header = read_saved(path, _HEADER)
        if header.get("eval_type") not in _TYPES:
            raise SpanjudgeError(f"{path} holds an unknown type of evaluations: {header.get('eval_type')!r}")
        if header.get("eval_id") != str(id):
            raise SpanjudgeError(f"{path} was saved with the id {header.get('eval_id')}; give it its old name back")
        return _TYPES[header["eval_type"]]._restore(id, header.get("eval_name", ""), table.to_pandas())

    @classmethod
    def _restore(cls, id: UUID, name: str, dataframe: pd.DataFrame) -> Self:
        evaluations = cls(name, dataframe)
        evaluations.id = id
        return evaluations

    def _index_names(self) -> list[str]:
        return [PHOENIX_NAMES[key] for key in self.keys]

    def _table(self, frame: pd.DataFrame) -> pa.Table:
        """Check every value, and put it in the fixed schema."""
        if len(frame) and not any(find_column(frame, name) is not None for name in RESULTS):
            raise UsageError(f"{self.eval_name}: there is no score, label or explanation among {list(frame.columns)}")
        fields = [*_RESULT_FIELDS, *((key, pa.int64() if key == "position" else pa.string()) for key in self.keys)]
        columns = {}
        for name, arrow_type in fields:
            values = find_column(frame, name)
            if values is None and name in self.keys and len(frame):
                raise UsageError(
                    f"{self.eval_name}: {type(self).__name__} needs a column or index named {name!r} "
                    f"(or {PHOENIX_NAMES[name]!r}); the columns are {list(frame.columns)}"
                )
            cleaned = [None] * len(frame) if values is None else self._clean(name, values)
            columns[PHOENIX_NAMES.get(name, name)] = pa.array(cleaned, arrow_type)
        return pa.table(columns)

    def _clean(self, name: str, values: "pd.Series[Any]") -> list[object]:
        cleaned: list[object] = []
        for row, (value, absent) in enumerate(zip(values.tolist(), values.isna().tolist(), strict=True)):
            try:
                if absent and name in self.keys:
                    raise ValueError("is missing")
                cleaned.append(None if absent else _CLEANERS[name](value))
            except (TypeError, ValueError) as error:
                raise UsageError(f"{self.eval_name}: row {row}: {name} {value!r:.80} {error}") from None
        return cleaned


class SpanEvaluations(Evaluations):
    """Results by `span_id`."""

    scope = "span"
    keys = ("span_id",)


class DocumentEvaluations(Evaluations):
    """Results by a retriever's `span_id` and the document's `position` in it, from 0."""

    scope = "document"
    keys = ("span_id", "position")


class TraceEvaluations(Evaluations):
    """Results by `trace_id`."""

    scope = "trace"
    keys = ("trace_id",)


class SessionEvaluations(Evaluations):
    """Results by `session_id`."""

    scope = "session"
    keys = ("session_id",)


_TYPES = {kind.__name__: kind for kind in Evaluations.__subclasses__()}


def find_column(frame: pd.DataFrame, name: str) -> "pd.Series[Any] | None":
    """The column or index level with our name or Phoenix's, or else a header such as `Span ID`, numbered from 0."""
    headers = (each for each in frame.columns if str(each).strip().lower().replace(" ", "_") == name)
    for spelling in (PHOENIX_NAMES.get(name, name), name, *headers):
        if list(frame.columns).count(spelling) > 1:
            raise UsageError(f"there is more than one column named {spelling!r}")
        if spelling in frame.columns:
            return frame[spelling].reset_index(drop=True)
        if spelling in frame.index.names:
            return pd.Series(frame.index.get_level_values(spelling))
    return None


def id_in_cell(value: object) -> str:
    if not isinstance(value, str):
        raise TypeError("is not text; read ids with dtype=str, since as numbers they lose digits")
    return normal_id(value)


def parse_id(id: str | UUID) -> UUID:
    try:
        return UUID(str(id))
    except ValueError:
        raise UsageError(f"{id!r} is not an id that save() returned") from None


def to_json(value: object) -> str:
    """JSON text that keeps every digit."""
    return json.dumps(value, default=jsonable)


def write_saved(table: pa.Table, path: Path, key: bytes, header: Mapping[str, object]) -> None:
    """Write a Parquet file whole or not at all, with `header` under `key` in its metadata."""
    with replacing(path) as draft:
        pq.write_table(table.replace_schema_metadata(table.schema.metadata | {key: json.dumps(header)}), draft)


def read_saved(path: Path, key: bytes) -> tuple[pa.Table, dict[str, Any]]:
    if not (path := path.expanduser()).is_file():
        raise UsageError(f"there is no {path.name} in {path.parent}")
    try:
        table = pq.read_table(path)
        return table, dict(json.loads(table.schema.metadata[key]))
    except (OSError, KeyError, TypeError, ValueError) as error:
        raise SpanjudgeError(f"{path} is damaged, or save() did not write it: {error}") from None


def _score(value: object) -> float:
    if not isinstance(value, Real | Decimal | np.bool_) or not math.isfinite(value):
        raise ValueError("is not a finite number")
    return float(value)


def _position(value: object) -> int:
    if not isinstance(value, Real) or not 0 <= float(value) < 2**31 or value % 1:
        raise ValueError("is not a whole number from 0")
    return int(float(value))


def _text(value: object) -> str:
    if not isinstance(value, str):
        raise TypeError("is not text")
    return well_formed(value)


def _label(value: object) -> str:
    return str(value).lower() if isinstance(value, Integral | np.bool_) else _text(value)


def _metadata(value: object) -> str:
    value = json.loads(value) if isinstance(value, str) else value
    if not isinstance(value, Mapping):
        raise TypeError("is not a dict")
    return to_json(dict(value))


_CLEANERS: dict[str, Callable[[object], object]] = {
    "score": _score,
    "label": _label,
    "explanation": _text,
    "metadata": _metadata,
    "trace_id": id_in_cell,
    "span_id": id_in_cell,
    "position": _position,
    "session_id": _text,
}
