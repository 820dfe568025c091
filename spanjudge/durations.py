"""Durations as users write them: `500ms`, `10s`, `1h30m`, `7d`."""

import re
from typing import Annotated

from pydantic import BeforeValidator, Field

from spanjudge.errors import UsageError

_UNITS_S = {"ms": 0.001, "s": 1, "m": 60, "h": 3_600, "d": 86_400, "w": 604_800}
_PART = r"(\d+(?:\.\d+)?) ?(ms|[smhdw]) ?"


def seconds(duration: object) -> float:
    """Read a duration. A bare number is seconds."""
    if isinstance(duration, int | float) and not isinstance(duration, bool):
        return duration
    if isinstance(duration, str) and re.fullmatch(f"(?:{_PART})+", duration):
        return sum(float(number) * _UNITS_S[unit] for number, unit in re.findall(_PART, duration))
    raise UsageError(f"{duration!r} is not a duration: write one like 500ms, 10s, 15m, 24h or 7d")


Seconds = Annotated[float, BeforeValidator(seconds), Field(ge=0, allow_inf_nan=False)]
