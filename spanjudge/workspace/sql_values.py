"""A query's values on their way to a server. One that JSON has no type for goes with the name of its type."""

import base64
import math
from collections.abc import Callable, Mapping
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from typing import Any
from uuid import UUID

_TAG = "$type"
# A datetime is also a date, so it comes first.
_CODECS: dict[type, tuple[Callable[[Any], Any], Callable[[Any], Any]]] = {
    datetime: (datetime.isoformat, datetime.fromisoformat),
    date: (date.isoformat, date.fromisoformat),
    time: (time.isoformat, time.fromisoformat),
    timedelta: (lambda span: span // timedelta(microseconds=1), lambda count: timedelta(microseconds=count)),
    Decimal: (str, Decimal),
    UUID: (str, UUID),
    bytes: (lambda raw: base64.b64encode(raw).decode(), base64.b64decode),
    float: (str, float),  # NaN and infinity
}


class KeepTypes:
    """Annotates a value for pydantic, which a query on a folder then need not load."""

    def __get_pydantic_core_schema__(self, source: Any, handler: Any) -> Any:
        from pydantic_core import core_schema

        writer = core_schema.plain_serializer_function_ser_schema(lambda value: _written(without_numpy(value)))
        return core_schema.no_info_after_validator_function(_read, core_schema.any_schema(), serialization=writer)


def without_numpy(value: Any) -> Any:
    """With Python's numbers and lists in place of those from a data frame, which neither DuckDB nor JSON takes."""
    if isinstance(value, Mapping):
        return {key: without_numpy(each) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return [without_numpy(each) for each in value]
    if str(getattr(value, "dtype", "")) == "datetime64[ns]" and not hasattr(value, "index"):
        return value.astype("datetime64[us]").tolist()  # or it would become a count of nanoseconds
    return value.tolist() if hasattr(value, "tolist") else value


def _written(value: Any) -> Any:
    if isinstance(value, float) and math.isfinite(value):
        return float(value)
    for kind, (write, _) in _CODECS.items():
        if isinstance(value, kind):
            return {_TAG: kind.__name__, "value": write(value)}
    if isinstance(value, dict):
        return {key: _written(each) for key, each in value.items()}
    return [_written(each) for each in value] if isinstance(value, list | tuple) else value


def _read(value: Any) -> Any:
    if isinstance(value, list):
        return [_read(each) for each in value]
    if not isinstance(value, dict):
        return value
    for kind, (_, read) in _CODECS.items():
        if value.get(_TAG) == kind.__name__:
            try:
                return read(value["value"])
            except (KeyError, TypeError, ArithmeticError, AttributeError):
                raise ValueError(f"not a {kind.__name__}") from None
    return {key: _read(each) for key, each in value.items()}
