"""Values as exports hold them: typed in Parquet and JSON, and all text in CSV."""

import hashlib
import json
import math
import re
from datetime import UTC, datetime, timedelta
from decimal import Decimal
from typing import Any

from spanjudge.text import as_hex_id, well_formed

Record = dict[str, Any]

_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
_ISO_TIME = re.compile(r"\d{4}-\d\d-\d\d[T ]\d\d:\d\d:\d\d(?:\.\d{1,6}(\d{0,3})\d*)? ?(?:Z|[+-][\d:]+)?")
_ROUNDED = re.compile(r"\d(?:[.,]\d+)?[Ee]\+\d+")
_RESAVED = "a spreadsheet may have changed it, so import the file as it was exported"


class CsvRow(Record):
    """Its values are text, or None for an empty cell."""


def trace_id(id: Any) -> str:
    return _stable_id(id, 32)


def span_id(id: Any) -> str:
    return _stable_id(id, 16)


def _stable_id(id: Any, digits: int) -> str:
    """An OpenTelemetry id as it is, a UUID without its dashes, and any other as the start of its SHA-256."""
    if not isinstance(id, str) or not (id := id.strip()):
        raise ValueError(f"an id is missing, or is not text: {id!r:.60}")
    if _ROUNDED.fullmatch(id):
        raise ValueError(f"the id {id} is a rounded number; {_RESAVED}")
    if (bare := as_hex_id(id)) and len(bare) == digits and bare.strip("0"):
        return bare
    return hashlib.sha256(well_formed(id).encode()).hexdigest()[:digits]


def time_ns(value: Any) -> int:
    """A time without a zone is in UTC. A number counts from 1970, in the unit that makes it later than 1973."""
    if value is None or value == "":
        return 0
    nanoseconds = 0
    if isinstance(value, str) and (iso := _ISO_TIME.fullmatch(value := value.strip())):
        value, nanoseconds = datetime.fromisoformat(re.sub(r" (?=[Z+-])", "", value)), int((iso[1] or "").ljust(3, "0"))
    if isinstance(value, datetime):
        since = (value if value.tzinfo else value.replace(tzinfo=UTC)) - _EPOCH
        return since // timedelta(microseconds=1) * 1000 + nanoseconds
    if type(value) in (int, float) and value >= 10**8:
        return next(int(Decimal(str(value)) * unit) for unit in (1, 10**3, 10**6, 10**9) if value * unit >= 10**17)
    raise ValueError(f"{value!r:.60} is not a time such as 2026-05-29T13:46:19.963Z; {_RESAVED}")


def whole(value: Any, what: str) -> int:
    """One with a point counts only if no float can have rounded it."""
    if type(value) is int:
        return value
    found = re.fullmatch(r"(-?\d+)(\.0+)?", str(value).strip())
    if found and (not found[2] or abs(int(found[1])) < 2**53):
        return int(found[1])
    raise ValueError(f"{what} is {value!r:.60}, which is not a whole number; {_RESAVED}")


def number(value: Any, what: str) -> float | None:
    """NaN is how pandas writes that there is none."""
    if value is None or value == "":
        return None
    try:
        found = float(value)
    except (TypeError, ValueError, OverflowError):
        raise ValueError(f"{what} is {value!r:.60}, which is not a number such as 0.5") from None
    return None if math.isnan(found) else found


def nested(record: Record, key: str) -> Any:
    """An object or a list, which CSV and some Parquet files hold as JSON."""
    if not isinstance(value := record.get(key), str):
        return value
    try:
        return json.loads(value) if value.strip() else None
    except ValueError as error:
        raise ValueError(f"{key} is not JSON ({error}); {_RESAVED}") from None
