"""The command that checks metric files and turns them into code."""

from pathlib import Path
from typing import Annotated

import typer

from spanjudge.cli.options import DEFAULT_DATA, ConfigFile, Data

commands = typer.Typer()


@commands.command("compile")
def compile_metrics(
    paths: Annotated[
        list[Path] | None, typer.Argument(help="Metric files, or folders of them. The default is the built-in ones.")
    ] = None,
    out: Annotated[Path, typer.Option(metavar="DIR", help="Where to write metrics.py and metrics.ts.")] = Path(
        "generated"
    ),
    check: Annotated[bool, typer.Option("--check", help="Only check the files.")] = False,
    data: Data = DEFAULT_DATA,
    config: ConfigFile = None,
) -> None:
    """Check metric files, and write typed Python classes and a typed TypeScript module for them."""
    from spanjudge.cli.output import say
    from spanjudge.evaluators.compiler import read_metrics, write_modules
    from spanjudge.evaluators.metric import BUILT_IN_METRICS

    metrics = read_metrics(paths or [BUILT_IN_METRICS])
    say(f"checked {', '.join(metric.name for metric in metrics)}")
    if not check:
        for path in write_modules(metrics, out):
            say(f"wrote {path}")
