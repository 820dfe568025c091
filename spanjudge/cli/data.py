"""`import`, `sql` and `export`."""

from pathlib import Path
from typing import Annotated

import typer

from spanjudge.cli.options import DEFAULT_DATA, FAILED, AsJson, ConfigFile, Data, SeveralData, Where

commands = typer.Typer()


@commands.command("import")
def import_files(
    files: Annotated[
        list[Path], typer.Argument(help="OTLP, or exports of spanjudge, Phoenix, Langfuse or Jaeger; or folders.")
    ],
    project: Annotated[str | None, typer.Option(help="For the spans of Phoenix, Langfuse and Jaeger.")] = None,
    data: Data = DEFAULT_DATA,
    config: ConfigFile = None,
    as_json: AsJson = False,
) -> None:
    """Store spans and their scores from files. Live monitors leave them alone; a backfill evaluates them."""
    from spanjudge.cli.output import print_json, say, warn
    from spanjudge.store import Store
    from spanjudge.workspace import Workspace

    imported = Workspace(Store(data), config).lifecycle.import_files(files, project)
    for problem in imported.warnings + imported.errors:
        warn(f"{'error' if problem in imported.errors else 'warning'}: {problem}")
    if as_json:
        print_json(imported)
    else:
        counts = f"{imported.spans:,} spans, {imported.logs:,} log records and {imported.evaluations:,} evaluations"
        say(f"read {counts}; repeats are stored once")
    raise typer.Exit(FAILED if imported.errors else 0)


@commands.command()
def sql(
    query: str,
    data: SeveralData = None,
    config: ConfigFile = None,
    as_json: AsJson = False,
) -> None:
    """Query the views spans, traces, annotations, results and retrievals."""
    from spanjudge.cli.opening import open_to_query
    from spanjudge.cli.output import print_json, print_table
    from spanjudge.store import Store, default_location

    folders = data or [default_location()]
    store = open_to_query(folders[0], config) if len(set(folders)) == 1 else Store(folders)
    (print_json if as_json else print_table)(store.rows(query))


@commands.command()
def export(
    file: Annotated[Path | None, typer.Argument(help="Ends in .parquet, .jsonl or .csv.")] = None,
    output: Annotated[Path | None, typer.Option("--output", "--out", "-o", help="The same, as an option.")] = None,
    where: Where = None,
    file_format: Annotated[str | None, typer.Option("--format", help="If the file's name does not tell.")] = None,
    data: Data = DEFAULT_DATA,
    config: ConfigFile = None,
    as_json: AsJson = False,
) -> None:
    """Write spans to a file, one row each, with their results as eval.NAME.* columns. `import` reads it."""
    from spanjudge.cli.opening import open_to_query
    from spanjudge.cli.output import print_json, say
    from spanjudge.errors import UsageError
    from spanjudge.storage import export

    if (path := file or output) is None:
        raise UsageError("name the file to write, as in `spanjudge export spans.parquet`")
    export.writer_for(file_format or path.suffix.removeprefix("."))  # before a long download
    rows = export.export(open_to_query(data, config).workspace.queries.export(where), path, file_format)
    print_json({"file": str(path), "spans": rows}) if as_json else say(f"wrote {rows:,} spans to {path}")
