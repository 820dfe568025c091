"""The parts of a table to which a query can be narrowed, so that only their files are opened."""

import bisect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import duckdb
import pyarrow as pa

from spanjudge.storage.schema import TableName
from spanjudge.storage.tables import DataFile


@dataclass(frozen=True)
class Between:
    """The rows with `low <= column <= high`, for a column whose bounds are in the Delta log."""

    low: int
    high: int = 2**63 - 1
    column: str = "seq"

    def touches(self, file: DataFile) -> bool:
        bounds = file.bounds.get(self.column)
        return bounds is not None and bounds[0] <= self.high and self.low <= bounds[1]

    def sql(self, name: str, cursor: duckdb.DuckDBPyConnection) -> str:
        return f"{self.column} BETWEEN {self.low:d} AND {self.high:d}"


class Among:
    """The rows that have one of some values in such a column."""

    def __init__(self, values: Sequence[int], column: str = "seq") -> None:
        self.values, self.column = sorted(values), column

    def touches(self, file: DataFile) -> bool:
        if (bounds := file.bounds.get(self.column)) is None:
            return False
        return bisect.bisect_left(self.values, bounds[0]) < bisect.bisect_right(self.values, bounds[1])

    def sql(self, name: str, cursor: duckdb.DuckDBPyConnection) -> str:
        if not self.values:
            return "false"
        cursor.register(f"wanted_{name}", pa.table({"value": pa.array(self.values, pa.int64())}))
        enclosing = Between(self.values[0], self.values[-1], self.column).sql(name, cursor)
        return f"{enclosing} AND {self.column} IN (FROM wanted_{name})"


class Shortened(Among):
    """Some spans, with only the start of each input and output. That is cut before anything is joined or grouped."""

    def __init__(self, seqs: Sequence[int], chars: int) -> None:
        super().__init__(seqs)
        self.replacements = f"left(input, {chars:d}) AS input, left(output, {chars:d}) AS output"


@dataclass(frozen=True)
class InFiles:
    """All rows of some files, with the column `filename`."""

    touches: Callable[[DataFile], bool]


# Narrows what the views see of a table. It is what keeps a query's time independent of the store's size.
Within = Mapping[TableName, Between | Among | InFiles]
