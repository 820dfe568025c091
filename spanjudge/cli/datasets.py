"""`dataset`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from spanjudge.cli.options import DEFAULT_DATA, FAILED, AsJson, ConfigFile, Data, Where
from spanjudge.errors import UsageError
from spanjudge.text import plural

if TYPE_CHECKING:
    from spanjudge.experiments.datasets.versions import Addition

datasets = typer.Typer(help="Keep examples to test with, from files and from traces.", no_args_is_help=True)

BasedOn = Annotated[
    int | None, typer.Option(metavar="VERSION", min=1, help="Refuse to undo a change made after this version.")
]


@datasets.command()
def add(
    name: str,
    file: Annotated[Path | None, typer.Argument(help="CSV, JSON Lines, JSON or Parquet.")] = None,
    where: Where = None,
    limit: Annotated[int | None, typer.Option(min=1, help="At most this many traces, the oldest first.")] = None,
    inputs: Annotated[list[str] | None, typer.Option("--input", metavar="COLUMN", help="Holds the input.")] = None,
    expected: Annotated[list[str] | None, typer.Option(metavar="COLUMN", help="Holds the ground truth.")] = None,
    replace: Annotated[bool, typer.Option("--replace", help="Remove the examples that the file lacks.")] = False,
    based_on: BasedOn = None,
    data: Data = DEFAULT_DATA,
    config: ConfigFile = None,
    as_json: AsJson = False,
) -> None:
    """Add a file's rows, or the traces that match --where, as a new version. Makes the dataset if need be."""
    from spanjudge.cli.output import warn
    from spanjudge.experiments import add_examples, add_traces
    from spanjudge.store import Store

    if (file is None) == (where is None):
        raise UsageError("give either a file, or --where with a filter that picks traces")
    if (file and limit) or (not file and (inputs or expected or replace or based_on)):
        raise UsageError("--limit goes with --where, and --input, --expected, --replace and --based-on go with a file")
    store = Store(data)
    if file:
        columns: dict[str, Any] = {"input_keys": _keys(inputs), "expected_keys": _keys(expected)}
        done = add_examples(name, file, **columns, replace=replace, based_on=based_on, store=store)
    else:
        done = add_traces(name, where, limit=limit, store=store)
    found = done.added + done.changed + done.unchanged
    if as_json or found:
        _report(done, as_json=as_json)
    is_edited_copy = file and done.changed + done.unchanged
    if is_edited_copy and (left := store.workspace.datasets.version(name, done.version)["examples"] - found):
        warn(f"the file lacks {plural(left, 'example')} that {name} still has; --replace removes those")
    if done.without_input:
        warn(f"warning: {done.without_input:,} matching traces have no input, and were left out")
    if not found:
        warn(f"nothing was added: {f'{file} has no rows' if file else 'no trace with an input matches'}")


@datasets.command("list")
def list_datasets(
    name: Annotated[str | None, typer.Argument(help="List this dataset's versions instead.")] = None,
    data: Data = DEFAULT_DATA,
    config: ConfigFile = None,
    as_json: AsJson = False,
) -> None:
    """List the datasets."""
    from spanjudge.cli.opening import open_existing, open_to_read
    from spanjudge.cli.output import print_json, print_table

    stored = (open_existing if name else open_to_read)(data).workspace.datasets
    rows = stored.versions(name) if name else stored.latest()
    (print_json if as_json else print_table)(rows)


@datasets.command("show")
def show_dataset(
    name: str,
    version: Annotated[int | None, typer.Option(help="By default the latest.")] = None,
    data: Data = DEFAULT_DATA,
    config: ConfigFile = None,
    as_json: AsJson = False,
) -> None:
    """Print a dataset's examples. What --json prints can be edited and added again."""
    from spanjudge.cli.opening import open_existing
    from spanjudge.cli.output import print_json, print_table
    from spanjudge.experiments import get_dataset

    (print_json if as_json else print_table)(get_dataset(name, version, store=open_existing(data)).rows())


@datasets.command()
def edit(
    name: str,
    id: Annotated[str | None, typer.Argument(help="The example to change. Leave it out to add one.")] = None,
    input: Annotated[str | None, typer.Option(metavar="TEXT", help="Its input.")] = None,
    expected: Annotated[str | None, typer.Option(metavar="TEXT", help="Its ground truth.")] = None,
    values: Annotated[
        str | None, typer.Option(metavar="JSON", help="An object with any of input, expected and metadata.")
    ] = None,
    description: Annotated[str | None, typer.Option(metavar="TEXT", help="The dataset's description.")] = None,
    based_on: BasedOn = None,
    data: Data = DEFAULT_DATA,
    config: ConfigFile = None,
    as_json: AsJson = False,
) -> None:
    """Change one example, or the description, as a new version."""
    from pydantic import TypeAdapter, ValidationError

    from spanjudge.cli.opening import open_existing
    from spanjudge.workspace.datasets import ExampleEdit

    try:
        fields: Any = TypeAdapter(ExampleEdit).validate_json(values or "{}")
    except ValidationError:
        raise UsageError("--values takes a JSON object with any of input, expected and metadata (an object)") from None
    fields |= {key: text for key, text in (("input", input), ("expected", expected)) if text is not None}
    if not fields and (id or description is None):
        raise UsageError("say what to change, with --input, --expected, --values or --description")
    examples: list[Any] = [fields | ({"id": id} if id else {})] if fields else []
    stored = open_existing(data).workspace.datasets
    _report(stored.edit(name, examples, description=description, based_on=based_on), as_json=as_json)


@datasets.command()
def remove(
    name: str,
    ids: Annotated[list[str], typer.Argument(help="As `show` prints them.")],
    based_on: BasedOn = None,
    data: Data = DEFAULT_DATA,
    config: ConfigFile = None,
    as_json: AsJson = False,
) -> None:
    """Make a version without these examples. Earlier versions keep them."""
    from spanjudge.cli.opening import open_existing

    _report(open_existing(data).workspace.datasets.edit(name, remove=ids, based_on=based_on), as_json=as_json)


@datasets.command()
def rename(name: str, new_name: str, data: Data = DEFAULT_DATA, config: ConfigFile = None) -> None:
    """Rename a dataset. Its versions and experiments go with it."""
    from spanjudge.cli.opening import open_existing
    from spanjudge.cli.output import say

    open_existing(data).workspace.datasets.rename(name, new_name)
    say(f"{name} is now {new_name}")


@datasets.command()
def delete(
    name: str,
    with_experiments: Annotated[bool, typer.Option("--with-experiments", help="And those that ran on it.")] = False,
    yes: Annotated[bool, typer.Option("--yes", "-y", help="Do not ask.")] = False,
    data: Data = DEFAULT_DATA,
    config: ConfigFile = None,
) -> None:
    """Delete every version of a dataset for good."""
    import sys

    from spanjudge.cli.opening import open_existing
    from spanjudge.cli.output import say, warn

    stored = open_existing(data).workspace.datasets
    versions = stored.versions(name)
    what = f"{name}, with {plural(len(versions), 'version')}{' and its experiments' * with_experiments}"
    if not yes and not sys.stdin.isatty():
        raise UsageError(f"there is no terminal to confirm on: add --yes to delete {what}")
    if not yes and not typer.confirm(f"Delete {what}, for good?", err=True):
        warn("nothing was deleted")
        raise typer.Exit(FAILED)
    stored.delete(name, with_experiments=with_experiments, based_on=versions[0]["version"])
    say(f"deleted {what}")


def _report(done: "Addition", *, as_json: bool) -> None:
    from spanjudge.cli.output import print_json, say

    counts = f"{done.added:,} added, {done.changed:,} changed, {done.unchanged:,} there already"
    removed = f", {done.removed:,} removed" * bool(done.removed)
    print_json(done) if as_json else say(f"{done.dataset} v{done.version}: {counts}{removed}")


def _keys(columns: list[str] | None) -> str | list[str] | None:
    return columns[0] if columns and len(columns) == 1 else columns
