"""An example, and how rows of any source become examples."""

import hashlib
import json
import math
import os
import sys
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, is_dataclass, replace
from functools import lru_cache, partial
from pathlib import Path
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any, TypeAlias

from pydantic import BaseModel

from spanjudge.errors import UsageError
from spanjudge.experiments.database import to_json
from spanjudge.experiments.datasets.files import NoHeader, Row, column_key, read_rows
from spanjudge.text import jsonable, normal_id, well_formed

if TYPE_CHECKING:
    import pandas as pd

ExampleSource: TypeAlias = "Iterable[Any] | pd.DataFrame | str | os.PathLike[str]"
Keys: TypeAlias = str | Sequence[str] | None

EXPECTED_NAMES = ("expected", "expected_output", "output")  # the first that the rows have is the ground truth

_COLUMN_OPTIONS = (
    "say which is which with --input and --expected (in Python and the config, input_keys and expected_keys)"
)

FIELDS = ("id", "input", "expected", "metadata", "trace_id")


@dataclass(frozen=True, slots=True, kw_only=True)
class Example:
    """One input for a task, with its ground truth if that is known. In a suite it is called a case."""

    input: Any
    expected: Any = None
    id: str = ""  # pairs it between experiments; left blank, it is derived from the input
    metadata: dict[str, Any] = field(default_factory=dict)
    trace_id: str | None = None  # the trace that it was taken from

    @property
    def output(self) -> Any:
        """What stood in the row's `output` column."""
        return self.metadata.get("output", self.expected)

    def __getitem__(self, key: str) -> Any:
        return getattr(self, key) if key in FIELDS or key == "output" else self.metadata[key]

    def get(self, key: str, default: Any = None) -> Any:
        return self[key] if key in FIELDS or key == "output" else self.metadata.get(key, default)

    def copied(self) -> "Example":
        """A task that appends to its messages must not change what the next repetition and the evaluators see."""
        return replace(self, input=_plain_copy(self.input)) if type(self.input) in (dict, list) else self

    def record(self) -> dict[str, Any]:
        """All that a task or an evaluator may ask for by name."""
        parts = self.input if isinstance(self.input, dict) else {}
        return {
            **self.metadata,
            **parts,
            "input": self.input,
            "expected": self.expected,
            "metadata": self.metadata,
            "example": self,
            "case": self,
        }


def read_examples(source: ExampleSource, *, input_keys: Keys = None, expected_keys: Keys = None) -> list[Example]:
    """Examples from a list, a DataFrame or a file, each with an id of its own.

    The columns `id`, `input`, `expected` and `metadata` are found in any letter case, and the rest join the metadata.
    Rows with no `input` column have the rest as their input. `input_keys` and `expected_keys` name other columns:
    one name gives its value, and a list of names gives a dict.
    """
    named = [*_names(input_keys), *_names(expected_keys)]
    rows = _rows(source, {"input", *EXPECTED_NAMES, *named})
    columns = {_key(name) for _, row in rows if isinstance(row, Mapping) for name in row}
    if columns and (absent := [name for name in named if _key(name) not in columns]):
        raise UsageError(f"there is no column {absent[0]!r}; the columns are {', '.join(sorted(columns))}")
    input_keys = input_keys or ("input" if "input" in columns else None)
    expected_keys = expected_keys or next((name for name in EXPECTED_NAMES if name in columns), None)
    examples: dict[str, Example] = {}
    repeats: Counter[str] = Counter()
    for place, row in rows:
        try:
            fields = _fields(row, input_keys, expected_keys)
        except UsageError as error:
            raise UsageError(f"{place}: {error}") from None
        if not fields["id"]:
            digest = hashlib.blake2b(to_json(fields["input"], sort_keys=True).encode(), digest_size=6).hexdigest()
            repeats[digest] += 1
            fields["id"] = digest if repeats[digest] == 1 else f"{digest}-{repeats[digest]}"
        if fields["id"] in examples:
            raise UsageError(f"{place}: an earlier row also has the id {fields['id']!r}")
        examples[fields["id"]] = Example(**fields)
    return list(examples.values())


_key = lru_cache(maxsize=1_024)(column_key)


def _plain_copy(value: Any) -> Any:
    if type(value) is dict:
        return {key: _plain_copy(each) for key, each in value.items()}
    return [_plain_copy(each) for each in value] if type(value) is list else value


def _names(keys: Keys) -> Sequence[str]:
    return [keys] if isinstance(keys, str) else keys or []


def _rows(source: Any, header_names: set[str]) -> list[Row]:
    if isinstance(source, str | os.PathLike):
        try:
            return read_rows(Path(source), header_names)
        except NoHeader as error:
            raise NoHeader(error.cause, _COLUMN_OPTIONS) from None
    if (pandas := sys.modules.get("pandas")) and isinstance(source, pandas.DataFrame):
        frame = source.reset_index() if any(source.index.names) and source.index.name not in source else source
        if frame.columns.has_duplicates:
            raise UsageError(f"more than one column is named {frame.columns[frame.columns.duplicated()][0]!r}")
        rows = frame.astype(object).where(frame.notna(), None).to_dict("records")
        return [(f"row {n}", row) for n, row in enumerate(rows) if any(value is not None for value in row.values())]
    if isinstance(source, Mapping) or not isinstance(source, Iterable):
        raise UsageError(f"give examples as a list, a DataFrame or a file's path, not a {type(source).__name__}")
    return [(f"item {number}", _members(row)) for number, row in enumerate(source)]


def _members(row: Any) -> Any:
    """The fields of a dataclass, a pydantic model, a named tuple or a namespace. Any other row as it is."""
    if isinstance(row, dict | Example):
        return row
    if is_dataclass(row):
        return jsonable(row)
    if isinstance(row, SimpleNamespace):
        return vars(row)
    if hasattr(row, "_asdict"):
        return row._asdict()
    return dict(row) if isinstance(row, BaseModel) else row


def _fields(row: object, input_keys: Keys, expected_keys: Keys) -> dict[str, Any]:
    if isinstance(row, Example):
        return {name: getattr(row, name) for name in FIELDS} | {"trace_id": _trace_id(row.trace_id)}
    if isinstance(row, str):
        return {"id": "", "input": row}
    if not isinstance(row, Mapping):
        raise UsageError(f"an example is a dict, dataclass or pydantic model with an 'input', not {row!r:.60}")
    spelling = {_key(name): name for name in row}
    if len(spelling) < len(row):
        raise UsageError(f"two of these names differ only in their spelling: {list(row)}")
    # NaN is what pandas leaves in an empty cell, also in the rows that it exports.
    rest = {name: None if isinstance(value, float) and math.isnan(value) else value for name, value in row.items()}
    take = partial(_take, rest, spelling)
    given, expected = take(input_keys), take(expected_keys)
    id, trace_id, metadata = take("id"), take("trace_id"), _metadata(take("metadata"))
    if input_keys is None:
        given, rest = rest or None, {}
    if given is None:
        raise UsageError("the input is missing; fill it in or remove the row")
    return {
        # pandas turns a column of whole numbers into floats when one is missing.
        "id": "" if id is None else well_formed(str(int(id) if isinstance(id, float) and id.is_integer() else id)),
        "input": given,
        "expected": expected,
        "metadata": rest | metadata,
        "trace_id": _trace_id(trace_id),
    }


def _trace_id(value: object) -> str | None:
    """As the store spells it, or the example would outlive the erasure of its trace."""
    return None if value is None else normal_id(str(value))


def _take(rest: dict[Any, Any], spelling: dict[str, Any], keys: Keys) -> Any:
    """Remove one column and give its value, or several and give a dict."""
    if keys is None or isinstance(keys, str):
        return keys and rest.pop(spelling.get(_key(keys)), None)
    values = {name: _take(rest, spelling, name) for name in keys}
    return values if any(value is not None for value in values.values()) else None


def _metadata(value: object) -> dict[str, Any]:
    try:
        parsed = json.loads(value) if isinstance(value, str) else value
    except (ValueError, RecursionError):
        parsed = value
    if parsed is not None and not isinstance(parsed, Mapping):
        raise UsageError(f"metadata must be a JSON object, not {value!r:.60}")
    return dict(parsed or {})
