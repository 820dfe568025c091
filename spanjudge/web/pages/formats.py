"""Values as the pages show them. Each is a filter of the templates."""

import json
import re
from collections.abc import Mapping
from datetime import UTC, datetime

import msgspec

from spanjudge.storage.filters import quoted
from spanjudge.text import plural, well_formed

NONE = "–"

_ESCAPES = re.compile(r"\\\\|(?:\\u(?!00[0-7])[0-9a-fA-F]{4})+")
_STRINGS = re.compile(r'"(?:[^"\\]|\\.)*"?')


def count(value: float | None) -> str:
    return NONE if value is None else f"{value:,.0f}"


def compact(value: float | None) -> str:
    if value is None:
        return NONE
    for size, letter in ((1e9, "B"), (1e6, "M"), (1e3, "k")):
        if abs(value) >= size * 0.9995:
            return f"{value / size:.3g}{letter}"
    return f"{value:.3g}"


def duration(ms: float | None) -> str:
    if ms is None:
        return NONE
    for size, unit in ((3_600_000, "h"), (60_000, "min"), (1_000, "s")):
        if ms >= size * 0.9995:
            return f"{float(f'{ms / size:.3g}'):,g} {unit}"
    return f"{ms:.0f} ms" if ms >= 10 else f"{round(ms, 2):.2g} ms"


def usd(value: float | None) -> str:
    if value is None:
        return NONE
    if not 0 < value < 0.1:
        return f"${value:,.2f}"
    return "<$0.00001" if value < 0.00001 else "$" + f"{float(f'{value:.2g}'):.5f}".rstrip("0")


def score(value: float | None) -> str:
    return NONE if value is None else f"{value:,.2f}" if abs(value) < 1_000 else compact(value)


def percent(share: float | None) -> str:
    """Neither a few nor all but a few is rounded to none or all."""
    if share is None:
        return NONE
    if 0.99 < share < 1:
        return f"{min(share, 0.999):.1%}"
    return f"{max(share * 100, 0.001):.3g}%" if 0 < share < 0.1 else f"{share:.0%}"


def when(moment: datetime | str | None) -> str:
    if moment is None:
        return NONE
    moment = datetime.fromisoformat(moment) if isinstance(moment, str) else moment
    year = "" if moment.year == datetime.now(UTC).year else f" {moment.year}"
    return f"{moment:%b} {moment.day}{year}, {moment:%H:%M:%S}"


def as_date_input(moment: str | None) -> str:
    """A date or time as an input of the type `datetime-local` takes it, in UTC. An age gives nothing."""
    try:
        parsed = datetime.fromisoformat(moment or "")
        return (parsed.astimezone(UTC) if parsed.tzinfo else parsed).isoformat()[:19]
    except (ValueError, OverflowError):
        return ""


def ago(moment: datetime) -> str:
    seconds = (datetime.now(UTC) - moment).total_seconds()
    for size, unit in ((86_400, "day"), (3_600, "hour"), (60, "minute")):
        if seconds >= size:
            return f"{plural(int(seconds // size), unit)} ago"
    return "just now"


def text(value: object) -> str:
    """Text as it is, and anything else as indented JSON."""
    return value if isinstance(value, str) else msgspec.json.format(msgspec.json.encode(value)).decode()


def unescaped(written: str) -> str:
    """JSON text, whole or not, with its `\\u6ce8` escapes as the characters that they stand for."""

    def decoded(escapes: re.Match[str]) -> str:
        return escapes[0] if escapes[0] == "\\\\" else well_formed(json.loads(f'"{escapes[0]}"'))

    return _ESCAPES.sub(decoded, written)


def preview(written: str) -> str:
    """The start of a text, for one line. In JSON each string keeps its own direction, so that none moves another."""
    if written.lstrip()[:1] not in ("{", "[", '"'):
        return written
    return _STRINGS.sub(lambda found: found[0] if found[0].isascii() else f"\u2068{found[0]}\u2069", unescaped(written))


def sentence(message: str) -> str:
    return message[:1].upper() + message[1:]


def tokens(row: Mapping[str, int | None]) -> int | None:
    known = [each for each in (row["prompt_tokens"], row["completion_tokens"]) if each is not None]
    return sum(known) if known else None


def tone(value: float | None, direction: str | None) -> str:
    """Whether a score is good or bad, where its evaluator says which way is better and it lies from 0 to 1."""
    if value is None or direction not in ("maximize", "minimize") or not 0 <= value <= 1:
        return "plain"
    merit = value if direction == "maximize" else 1 - value
    return "good" if merit >= 0.7 else "bad" if merit <= 0.3 else "mixed"


def categorical(result: object) -> bool:
    """Whether a result's label says more than its score. One that only puts a measurement past a threshold does not."""
    fields = result if isinstance(result, dict) else {name: getattr(result, name) for name in ("label", "score")}
    chosen = fields.get("annotator") in ("llm", "human") or fields["score"] is None
    return fields["label"] is not None and (chosen or fields["label"] in ("true", "false", "passed", "failed"))


FILTERS = (
    count,
    plural,
    compact,
    duration,
    usd,
    score,
    percent,
    when,
    as_date_input,
    ago,
    text,
    preview,
    sentence,
    tokens,
    tone,
    quoted,
)
