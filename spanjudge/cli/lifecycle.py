"""`delete`, `backup` and `restore`."""

import sys
from pathlib import Path
from typing import Annotated

import typer

from spanjudge.cli.options import DEFAULT_DATA, FAILED, AsJson, ConfigFile, Data

commands = typer.Typer()


@commands.command()
def delete(
    where: Annotated[str, typer.Option(metavar="FILTER", help="Erases each trace that has a matching span.")],
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Count what matches, and erase nothing.")] = False,
    yes: Annotated[bool, typer.Option("--yes", "-y", help="Do not ask.")] = False,
    data: Data = DEFAULT_DATA,
    config: ConfigFile = None,
    as_json: AsJson = False,
) -> None:
    """Erase traces for good, with their results, cached replies, dataset examples and runs."""
    from spanjudge.cli.opening import open_existing
    from spanjudge.cli.output import print_json, say, warn
    from spanjudge.errors import UsageError

    lifecycle = open_existing(data).workspace.lifecycle
    found = lifecycle.select(where)
    counts = {"traces": len(found.traces), "spans": found.span_count, "dry_run": dry_run}
    counted = f"{len(found.traces):,} traces ({found.span_count:,} spans)"
    if not found.traces and (strays := len(found.spans) + len(found.sessions)):
        counts["without_trace"] = strays
        counted += f" and the results on {strays:,} spans or sessions that have no trace"
    any_match = bool(found.traces or found.spans or found.sessions)
    if found.undecided:
        counts["undecided"] = found.undecided
        warn(
            f"{found.undecided:,} other traces or sessions may match, and are left: their spans are gone, or their ids "
            "were masked. Erase those by trace_id, or by user_id or session_id alone with = or IN"
        )
    if not dry_run and not yes:
        if not sys.stdin.isatty():
            raise UsageError(f"{counted} match, and there is no terminal to confirm on: add --yes to erase them")
        if any_match and not typer.confirm(f"Erase {counted} for good?", err=True):
            warn("nothing was erased")
            raise typer.Exit(FAILED)
    if not dry_run:
        lifecycle.erase(found.traces, found.spans, found.sessions)
    print_json(counts) if as_json else say(f"{'would erase' if dry_run else 'erased'} {counted}")
    if any_match and found.buckets and not dry_run:
        warn(f"what was backed up stays in each of these until its next backup: {', '.join(found.buckets)}")
    if found.undecided and found.names_a_person and not any_match and not dry_run:
        raise typer.Exit(FAILED)


@commands.command()
def backup(
    target: Annotated[str, typer.Argument(metavar="DIR|URL", help="A new or empty folder, or s3://BUCKET/PREFIX.")],
    data: Data = DEFAULT_DATA,
    config: ConfigFile = None,
    as_json: AsJson = False,
) -> None:
    """Copy the data folder, even while a server runs on it. A bucket is sent only what it lacks."""
    from spanjudge.cli.opening import open_existing
    from spanjudge.cli.output import print_json, say
    from spanjudge.storage.paths import bucket_url

    lifecycle = open_existing(data).workspace.lifecycle
    if url := bucket_url(target):
        sent = lifecycle.back_up_to_bucket(url)
        print_json(sent) if as_json else say(f"backed up {data} to {url}: {sent}")
    else:
        lifecycle.back_up(folder := Path(target))
        print_json({"folder": str(folder)}) if as_json else say(f"copied {data} to {folder}")


@commands.command()
def restore(
    source: Annotated[str, typer.Argument(metavar="URL", help="s3://BUCKET/PREFIX, as `backup` was given it.")],
    target: Annotated[Path, typer.Argument(metavar="DIR", help="A new or empty folder.")],
    as_json: AsJson = False,
) -> None:
    """Make a data folder of a backup in a bucket."""
    from spanjudge.cli.output import print_json, say
    from spanjudge.errors import UsageError
    from spanjudge.storage.bucket.restoring import restore
    from spanjudge.storage.paths import bucket_url

    if not (url := bucket_url(source)):
        raise UsageError("restore takes s3://BUCKET/PREFIX. A local backup is a data folder: point --data at it")
    made_at = f"{restore(url, target).made_at:%Y-%m-%dT%H:%M:%SZ}"
    done = f"restored the backup of {made_at} to {target}"
    print_json({"folder": str(target), "made_at": made_at}) if as_json else say(done)
