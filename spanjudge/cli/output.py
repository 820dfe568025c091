"""Tables and JSON for the terminal. Users' text stays text: no markup, and no control characters."""

import re
import sys
from collections.abc import Iterable, Mapping

import msgspec

MAX_CELL_CHARS = 200

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def printable(text: str) -> str:
    return _CONTROL.sub("\ufffd", text)


def say(text: str) -> None:
    print(printable(text), flush=True)


def warn(text: str) -> None:
    print(printable(text), file=sys.stderr, flush=True)


def print_json(value: object) -> None:
    """Print dataclasses, times and decimals too. NaN and infinity become null."""
    print(msgspec.json.Encoder(enc_hook=str, decimal_format="number").encode(value).decode())


def print_table(rows: Iterable[Mapping[str, object]]) -> None:
    from rich.console import Console  # the server prints no table, and is spared its memory
    from rich.table import Table
    from rich.text import Text

    rows = list(rows)
    if not rows:
        say("(no rows)")
        return
    table = Table(box=None, pad_edge=False)
    for name, value in rows[0].items():
        table.add_column(
            Text(printable(name)), justify="right" if type(value) in (int, float) else "left", overflow="fold"
        )
    for row in rows:
        table.add_row(*(Text(_cell(value)) for value in row.values()))
    # A pipe has no width to fit.
    Console(width=None if sys.stdout.isatty() else 10_000).print(table)


def _cell(value: object) -> str:
    if value is None:
        return ""
    if isinstance(value, float):
        return f"{value:.4g}" if abs(value) < 1_000 else f"{value:.0f}"
    text = msgspec.json.encode(value, enc_hook=str).decode() if isinstance(value, dict | list) else str(value)
    return printable(text if len(text) <= MAX_CELL_CHARS else text[: MAX_CELL_CHARS - 1] + "…")
