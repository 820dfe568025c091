"""The options that commands share, and the exit codes."""

from pathlib import Path
from typing import Annotated

import typer

from spanjudge.errors import UsageError

FAILED, BAD_USAGE, INCONCLUSIVE = 1, 2, 3

EXIT_CODES = {"passed": 0, "failed": FAILED, "inconclusive": INCONCLUSIVE}  # by verdict
DEFAULT_DATA = ".spanjudge"

Data = Annotated[
    str,
    typer.Option(
        "--data",
        "--url",
        envvar=["SPANJUDGE_URL", "SPANJUDGE_DATA"],
        metavar="DIR|URL",
        help="The data folder, or a server's address. Its token is SPANJUDGE_TOKEN.",
    ),
]
SeveralData = Annotated[
    list[str] | None,
    typer.Option(
        "--data", "--url", metavar="DIR|URL", help="A server, a data folder or s3://BUCKET/PREFIX. Several read as one."
    ),
]
ConfigFile = Annotated[
    Path | None,
    typer.Option(
        "--config", envvar="SPANJUDGE_CONFIG", metavar="FILE", help="The config file, if not ./spanjudge.yaml."
    ),
]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON.")]
Where = Annotated[str | None, typer.Option("--where", metavar="FILTER", help="One SQL condition on spans.")]
MaxUsd = Annotated[float | None, typer.Option(min=0, help="Its own allowance, in place of the daily budget.")]
Monitor = Annotated[str, typer.Argument(help="A monitor in the config.")]
Since = Annotated[
    str | None,
    typer.Option(metavar="TIME", help="Spans that started from then: an age (7d) or a date or time, in UTC."),
]
Until = Annotated[str | None, typer.Option(metavar="TIME", help="Spans that started before then.")]
Mappings = Annotated[
    list[str] | None, typer.Option("--map", metavar="INPUT=PATH", help="Read an input from another column.")
]


def input_mapping(pairs: list[str] | None) -> dict[str, str]:
    mapping = {}
    for pair in pairs or ():
        name, _, path = map(str.strip, pair.partition("="))
        if not name or not path:
            raise UsageError(f"--map takes INPUT=PATH, such as query=input, not {pair!r}")
        mapping[name] = path
    return mapping
