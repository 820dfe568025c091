"""`delete` and `backup`."""

import sys
from pathlib import Path
from typing import Annotated

import typer

from spanjudge.cli.options import DEFAULT_DATA, FAILED, AsJson, ConfigFile, Data

commands = typer.Typer()


@commands.command()
def delete(
    where: Annotated[str, typer.Option(metavar="FILTER", help="A trace goes whole if one of its spans matches.")],
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Count what matches, and erase nothing.")] = False,
    yes: Annotated[bool, typer.Option("--yes", "-y", help="Do not ask.")] = False,
    data: Data = DEFAULT_DATA,
    config: ConfigFile = None,
    as_json: AsJson = False,
) -> None:
    """Erase traces for good, with their results, cached replies, dataset examples and runs."""
    from spanjudge.cli.opening import open_existing
    from spanjudge.cli.output import print_json, say, warn
    from spanjudge.deletion import erase, matching_traces
    from spanjudge.errors import UsageError

    store = open_existing(data)
    matching = matching_traces(store, where)
    counted = f"{len(matching.trace_ids):,} traces ({matching.spans:,} spans)"
    if not dry_run and not yes:
        if not sys.stdin.isatty():
            raise UsageError(f"{counted} match, and there is no terminal to confirm on: add --yes to erase them")
        if matching.trace_ids and not typer.confirm(f"Erase {counted} for good?", err=True):
            warn("nothing was erased")
            raise typer.Exit(FAILED)
    if not dry_run:
        erase(store, matching.trace_ids)
    if as_json:
        print_json({"traces": len(matching.trace_ids), "spans": matching.spans, "dry_run": dry_run})
    else:
        say(f"{'would erase' if dry_run else 'erased'} {counted}")


@commands.command()
def backup(
    target: Annotated[Path, typer.Argument(metavar="DIR", help="A new or empty folder.")],
    data: Data = DEFAULT_DATA,
    config: ConfigFile = None,
    as_json: AsJson = False,
) -> None:
    """Copy the data folder, even while a server runs on it. To restore, point --data at the copy."""
    from spanjudge.cli.opening import open_existing
    from spanjudge.cli.output import print_json, say
    from spanjudge.privacy.backup import back_up

    back_up(open_existing(data).folder, target)
    print_json({"folder": str(target)}) if as_json else say(f"copied {data} to {target}")
