"""Text, frames and progress for people who run experiments and suites from Python. Users' text stays text."""

import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING

from spanjudge.text import well_formed

if TYPE_CHECKING:
    import pandas as pd
    from rich.progress import Progress

MAX_LINE_CHARS = 400


def one_line(text: str) -> str:
    """Short, and with nothing that a terminal or an XML parser would act on."""
    short = text if len(text) <= MAX_LINE_CHARS else text[: MAX_LINE_CHARS - 1] + "…"
    return "".join(character if character.isprintable() else " " for character in short)


def table(rows: Sequence[Mapping[str, object]], *, title: str, notes: Sequence[str] = ()) -> str:
    """A title, the rows in aligned columns, and a line for each note."""
    cells = [list(rows[0]), *([_cell(value) for value in row.values()] for row in rows)] if rows else []
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    lines = ["  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)).rstrip() for row in cells]
    return "\n".join([one_line(title), *(f"  {line}" for line in [*lines, *map(one_line, notes)])])


def frame(rows: Sequence[Mapping[str, object]]) -> "pd.DataFrame":
    """pandas refuses text that holds half an emoji."""
    import pandas as pd

    return pd.DataFrame([{key: well_formed(v) if isinstance(v, str) else v for key, v in row.items()} for row in rows])


def show(text: object) -> None:
    sys.stdout.write(f"{text}\n")


def progress_bars() -> "Progress":
    """They are drawn only on a terminal or in a notebook."""
    from rich.console import Console
    from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

    console = Console(stderr=True)
    columns = (TextColumn("{task.description}", markup=False), BarColumn(), MofNCompleteColumn(), TimeRemainingColumn())
    unseen = not (console.is_terminal or console.is_jupyter)
    return Progress(*columns, console=console, transient=True, redirect_stdout=sys.stdout.isatty(), disable=unseen)


@contextmanager
def progress_bar(name: str, total: int) -> Iterator[Callable[[], None]]:
    """Gives a function to call for each step."""
    with progress_bars() as progress:
        bar = progress.add_task(one_line(name), total=total)
        yield (lambda: None) if progress.disable else lambda: progress.advance(bar)


def _cell(value: object) -> str:
    return "" if value is None else f"{value:.4g}" if isinstance(value, float) else one_line(str(value))
