"""`backfill` and `preview`."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, nullcontext
from typing import TYPE_CHECKING, Annotated

import typer

from spanjudge.cli.options import (
    DEFAULT_DATA,
    FAILED,
    INCONCLUSIVE,
    AsJson,
    ConfigFile,
    Data,
    MaxUsd,
    Monitor,
    Since,
    Until,
    Where,
)

if TYPE_CHECKING:
    from spanjudge.scheduler.backfill import Backfill
    from spanjudge.scheduler.preview import TargetPreview
    from spanjudge.workspace import Workspace
    from spanjudge.workspace.backfills import BackfillRequest, BackfillRun, Progress

INTERRUPTED = 130
POLL_S = 0.25

_SHOWN = ("name", "version", "scored", "skipped", "failed", "already_done", "cost_usd")

commands = typer.Typer()


@commands.command()
def backfill(
    monitor: Monitor,
    since: Since = None,
    until: Until = None,
    where: Where = None,
    sample: Annotated[
        float | None,
        typer.Option(min=0, max=1, metavar="RATE", help="In place of the monitor's, or of 1 with --where."),
    ] = None,
    max_usd: MaxUsd = None,
    ray: Annotated[
        str | None, typer.Option(metavar="ADDRESS", help="Run workers on this Ray cluster; 'local' starts one here.")
    ] = None,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Only estimate targets, tokens and cost.")] = False,
    data: Data = DEFAULT_DATA,
    config: ConfigFile = None,
    as_json: AsJson = False,
) -> None:
    """Run a monitor on stored spans. Run it again to resume: what has a result is not evaluated again."""
    from dataclasses import asdict

    from spanjudge.cli.opening import open_workspace
    from spanjudge.cli.output import print_json, print_table, warn

    workspace, show = open_workspace(data, config), print_json if as_json else print_table
    backfills = workspace.backfills
    if dry_run:
        forecasts = backfills.forecast(monitor, since=since, until=until, where=where, sample=sample)
        show([*map(asdict, forecasts)])
        if guessed := [each.name for each in forecasts if each.reply_length == "guessed" and each.completion_tokens]:
            warn(
                f"warning: no earlier call shows how long the replies for {', '.join(guessed)} are. A model that "
                "reasons can cost many times this estimate: run a small --sample first, or give --max-usd"
            )
        return
    try:
        if workspace.client and ray is None:
            run = backfills.start(monitor, since=since, until=until, where=where, sample=sample, max_usd=max_usd)
            run = _follow(workspace, run)
        else:
            run = _run_here(workspace, backfills.request(monitor, since, until, where, sample, max_usd), ray)
    except KeyboardInterrupt:
        warn("interrupted; what was done is stored, and the same command resumes")
        raise typer.Exit(INTERRUPTED) from None
    show([{name: getattr(progress, name) for name in _SHOWN} for progress in run.evaluators])
    for progress in run.evaluators:
        if progress.last_error:
            warn(f"{progress.name} last failed with: {progress.last_error}")
        if progress.stopped:
            warn(f"{progress.name} stopped early: {progress.stopped}. The same command resumes.")
    if run.error or run.state == "cancelled":
        warn(f"error: {run.error}" if run.error else "it was cancelled on the server. The same command resumes.")
    raise typer.Exit({"done": 0, "failed": FAILED}.get(run.state, INCONCLUSIVE))


@commands.command()
def preview(
    monitor: Monitor,
    run: Annotated[bool, typer.Option("--run", help="Evaluate them too.")] = False,
    limit: Annotated[int, typer.Option(min=1, max=1_000, help="How many of the newest targets.")] = 3,
    where: Where = None,
    data: Data = DEFAULT_DATA,
    config: ConfigFile = None,
    as_json: AsJson = False,
) -> None:
    """Show the bound inputs and the exact prompt for a few stored targets. Stores nothing."""
    from spanjudge.cli.opening import open_workspace
    from spanjudge.cli.output import print_json, say

    previews = open_workspace(data, config).trials.preview(monitor, where=where, limit=limit, run=run)
    if as_json:
        print_json(previews)
    else:
        say("\n\n".join(map(_described, previews)) or "nothing stored matches the monitor")


def _run_here(workspace: "Workspace", request: "BackfillRequest", ray: str | None) -> "BackfillRun":
    import asyncio

    from spanjudge.cli.output import warn
    from spanjudge.execution.processes import LocalProcesses
    from spanjudge.execution.ray_pool import connected
    from spanjudge.workspace.backfills import BackfillRun, Progress, final_error

    async def with_progress_bars(backfill: "Backfill") -> None:
        async def keep_showing() -> None:
            while True:
                show(map(Progress.of, backfill.progress))
                await asyncio.sleep(0.1)

        with _progress_bars() as show:
            showing = asyncio.create_task(keep_showing())
            try:
                await backfill.run(on_drain=lambda: warn("waiting for the calls under way; Ctrl-C again drops them"))
            finally:
                showing.cancel()

    definitions = [evaluator.definition for evaluator in request.evaluators]
    with nullcontext(LocalProcesses) if ray is None else connected(ray, definitions) as processes:
        asyncio.run(with_progress_bars(backfill := request.backfill(workspace.store, processes)))
    run = BackfillRun(request.evaluators[0].monitor, None, [*map(Progress.of, backfill.progress)])
    run.end(final_error(backfill))
    return run


def _follow(workspace: "Workspace", run: "BackfillRun") -> "BackfillRun":
    """Until the server has ended it. Ctrl-C cancels it there."""
    import time

    from spanjudge.cli.output import warn
    from spanjudge.errors import NotFound

    with _progress_bars() as show:
        try:
            while run.state == "running":
                show(run.evaluators)
                time.sleep(POLL_S)
                run = workspace.backfills.get(run.id)
        except KeyboardInterrupt:
            workspace.backfills.cancel(run.id)
            raise
        except NotFound:
            warn("the server restarted, which stopped the backfill; what was done is stored. The same command resumes.")
            raise typer.Exit(INCONCLUSIVE) from None
    return run


@contextmanager
def _progress_bars() -> "Iterator[Callable[[Iterable[Progress]], None]]":
    from functools import cache

    from spanjudge.experiments.display import progress_bars

    with progress_bars() as bars:
        bar_of = cache(lambda name: bars.add_task(name, total=None))

        def show(evaluators: "Iterable[Progress]") -> None:
            for each in evaluators:
                bars.update(bar_of(each.name), total=each.total, completed=each.done)

        yield show


def _described(shown: "TargetPreview") -> str:
    import msgspec

    ids = {"trace": shown.trace_id, "span": shown.span_id, "document": shown.position}
    target = " ".join(f"{name} {id}" for name, id in ids.items() if id is not None) or f"session {shown.session_id}"
    lines = [f"== {shown.name} (version {shown.version}) on {target}"]
    for name, value in (shown.inputs or {}).items():
        lines.append(f"{name}: {value if isinstance(value, str) else msgspec.json.encode(value).decode()}")
    lines += [f"-- prompt, {message['role']}:\n{message['content']}" for message in shown.prompt or ()]
    if shown.status:
        result = (shown.status, shown.score, shown.label, shown.explanation)
        lines.append("-- " + " | ".join(str(part) for part in result if part is not None))
    return "\n".join(lines)
