"""Durations and moments as users write them: `500ms`, `1h30m`, `7d`, `2027-01-02 09:00`."""

import re
from datetime import UTC, datetime, timedelta
from typing import Annotated

from pydantic import BeforeValidator, Field

from spanjudge.errors import UsageError

_UNITS_S = {"ms": 0.001, "s": 1, "m": 60, "min": 60, "h": 3_600, "d": 86_400, "w": 604_800}
_PART = r"(\d+(?:\.\d+)?) ?(ms|min|[smhdw]) ?"


def seconds(duration: object) -> float:
    """Read a duration. A bare number is seconds."""
    if isinstance(duration, int | float) and not isinstance(duration, bool):
        return duration
    if isinstance(duration, str) and re.fullmatch(f"(?:{_PART})+", duration):
        return sum(float(number) * _UNITS_S[unit] for number, unit in re.findall(_PART, duration))
    raise UsageError(f"{duration!r} is not a duration: write one like 500ms, 10s, 15m, 24h or 7d")


def moment(text: str) -> datetime:
    """Read an age, such as `7d`, or an ISO date or time, which is in UTC unless it names a zone."""
    try:
        if re.fullmatch(f"(?:{_PART})+", text):
            return datetime.now(UTC) - timedelta(seconds=seconds(text))
        read = datetime.fromisoformat(text.strip())
    except (ValueError, OverflowError):
        raise UsageError(
            f"{text!r} is not a time: write an age like 24h or 7d, or 2027-01-31, or 2027-01-31T09:00"
        ) from None
    return read if read.tzinfo else read.replace(tzinfo=UTC)


def in_utc(at_s: float) -> str:
    return f"{datetime.fromtimestamp(at_s, UTC):%Y-%m-%d %H:%M:%S} UTC"


Seconds = Annotated[float, BeforeValidator(seconds), Field(ge=0, allow_inf_nan=False)]
