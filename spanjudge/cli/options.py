"""The options that commands share, and the exit codes."""

from pathlib import Path
from typing import Annotated

import typer

FAILED, BAD_USAGE, INCONCLUSIVE = 1, 2, 3

DEFAULT_DATA = Path(".spanjudge")

Data = Annotated[Path, typer.Option("--data", envvar="SPANJUDGE_DATA", metavar="DIR", help="The data folder.")]
ConfigFile = Annotated[
    Path | None,
    typer.Option(
        "--config", envvar="SPANJUDGE_CONFIG", metavar="FILE", help="The config file, if not ./spanjudge.yaml."
    ),
]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON.")]
Where = Annotated[str | None, typer.Option("--where", metavar="FILTER", help="One SQL condition on spans.")]
Monitor = Annotated[str, typer.Argument(help="A monitor in the config.")]
Since = Annotated[
    str | None,
    typer.Option(metavar="TIME", help="Spans that started from then: an age (7d) or a date or time, in UTC."),
]
Until = Annotated[str | None, typer.Option(metavar="TIME", help="Spans that started before then.")]
