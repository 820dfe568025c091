"""The entry point: gathers the commands, and turns users' errors into a line and an exit code."""

import io
import os
import sys
from contextlib import nullcontext
from typing import Annotated

import typer

from spanjudge.cli import (
    align,
    backfill,
    benchmark,
    compile,
    data,
    demo,
    experiments,
    explain,
    init,
    lifecycle,
    reports,
    serve,
    status,
    topics,
    train,
)
from spanjudge.cli.options import BAD_USAGE, FAILED
from spanjudge.errors import SpanjudgeError, UsageError
from spanjudge.open_files import raise_limit

_OWN_PROCESS = "own process"  # and not a call from other Python, whose settings are not ours to change
_READ_SEVERAL = ("sql", "report", "explain")
_RUN_USERS_CODE = ("test", "benchmark", "align", "train", "dataset", "experiment")  # or read their files with pandas

_FOR_TRAFFIC = (demo, serve, init, data, backfill, status, reports, explain, topics, lifecycle)
_FOR_EXAMPLES = (experiments, benchmark, align, train, compile)
_GROUPS: list[typer.Typer] = [module.commands for module in (*_FOR_TRAFFIC, *_FOR_EXAMPLES)]


def _print_version(wanted: bool) -> None:
    if wanted:
        from importlib.metadata import version

        print("spanjudge", version("spanjudge"))
        raise typer.Exit


def _prepare(
    context: typer.Context,
    version: Annotated[bool, typer.Option("--version", callback=_print_version, help="Print the version.")] = False,
) -> None:
    from spanjudge.processes import run_lean

    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8", errors="replace")
    if context.obj == _OWN_PROCESS and context.invoked_subcommand not in _RUN_USERS_CODE:
        run_lean()


def _app_of(groups: list[typer.Typer]) -> typer.Typer:
    made = typer.Typer(
        help="Store OpenTelemetry LLM traces, and score them with code and LLM judges.",
        callback=_prepare,
        no_args_is_help=True,
        add_completion=False,
        pretty_exceptions_enable=False,
        rich_markup_mode=None,
    )
    for group in groups:
        made.add_typer(group)
    return made


app = _app_of(_GROUPS)


def _app_for(words: list[str]) -> typer.Typer:
    """Typer reads the signature of every command that it has, so it gets only the module of the one that is named."""
    for group in _GROUPS:
        names = {each.name or getattr(each.callback, "__name__", None) for each in group.registered_commands}
        if names.intersection(words[:1]):
            return _app_of([group])
    return app


def _check_location(words: list[str]) -> None:
    """What Typer cannot see, since `--url` and `--data` are one option to it."""
    given = [
        (name, value if equals else following)
        for word, following in zip(words, [*words[1:], ""], strict=False)
        for name, equals, value in [word.partition("=")]
        if name in ("--data", "--url")
    ]
    if len(given) > 1 and words[0] not in _READ_SEVERAL:  # `delete` would leave all but the last untouched in silence
        raise UsageError(
            "only `sql`, `report` and `explain` read several folders; "
            "give --data or --url once, and run the command for each"
        )
    for name, value in given or [("SPANJUDGE_URL", os.environ.get("SPANJUDGE_URL", ""))]:
        if name != "--data" and value and not value.strip().lower().startswith(("http://", "https://")):
            raise UsageError(f"{name} must start with http:// or https://, not {value!r:.80}")
        if name == "--url" and not value:  # such as an unset variable in CI
            raise UsageError("--url needs a server's address, such as http://127.0.0.1:4318")


def main(arguments: list[str] | None = None) -> None:
    from spanjudge.processes import ending_without_teardown

    is_only_ours = arguments is None and set(sys.argv[1:2]).isdisjoint(_RUN_USERS_CODE)
    with ending_without_teardown() if is_only_ours else nullcontext():
        _run(arguments)


def _run(arguments: list[str] | None) -> None:
    raise_limit()
    try:
        _check_location(words := sys.argv[1:] if arguments is None else arguments)
        _app_for(words)(arguments, prog_name="spanjudge", obj=_OWN_PROCESS if arguments is None else None)
    except (SpanjudgeError, OSError) as error:
        from spanjudge.cli.output import warn

        warn(f"error: {error}")
        sys.exit(BAD_USAGE if isinstance(error, UsageError) else FAILED)
