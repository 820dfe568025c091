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
