"""`backfill` and `preview`."""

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

INTERRUPTED = 130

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
    import asyncio
    from contextlib import nullcontext
    from dataclasses import asdict

    from spanjudge.cli.opening import open_with_policy
    from spanjudge.cli.output import print_json, print_table, warn
    from spanjudge.execution.processes import LocalProcesses
    from spanjudge.execution.ray_pool import connected
    from spanjudge.scheduler.backfill import Backfill
    from spanjudge.scheduler.forecast import forecast
    from spanjudge.scheduler.selection import Window

    window = Window.parse(since, until)
    store, loaded = open_with_policy(data, config, only_reads=True)  # with no stored spans, it stores nothing
    evaluators = [evaluator.narrowed(where) for evaluator in loaded.evaluators_of(monitor)]
    show = print_json if as_json else print_table
    if dry_run:
        show([asdict(each) for each in asyncio.run(forecast(store, evaluators, window=window, sample=sample))])
        return
    try:
        definitions = [evaluator.definition for evaluator in evaluators]
        with nullcontext(LocalProcesses) if ray is None else connected(ray, definitions) as processes:
            run = Backfill(store, evaluators, window=window, sample=sample, max_usd=max_usd, processes=processes)
            asyncio.run(_with_progress_bar(run))
    except KeyboardInterrupt:
        warn("interrupted; what was done is stored, and the same command resumes")
        raise typer.Exit(INTERRUPTED) from None
    show([{"name": each.evaluator.name, "version": each.evaluator.version} | each.summary() for each in run.progress])
    for progress in run.progress:
        if progress.last_error:
            warn(f"{progress.evaluator.name} last failed with: {progress.last_error}")
        if progress.stopped:
            warn(f"{progress.evaluator.name} stopped early: {progress.stopped}. The same command resumes.")
    if any(progress.stopped for progress in run.progress):
        raise typer.Exit(INCONCLUSIVE)
    raise typer.Exit(FAILED if any(progress.all_failed for progress in run.progress) else 0)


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
    import asyncio

    from spanjudge.cli.opening import open_with_policy
    from spanjudge.cli.output import print_json, say
    from spanjudge.scheduler.preview import preview

    store, loaded = open_with_policy(data, config, only_reads=True)
    evaluators = [evaluator.narrowed(where) for evaluator in loaded.evaluators_of(monitor)]
    previews = asyncio.run(preview(store, evaluators, limit=limit, run=run))
    if as_json:
        print_json(previews)
    else:
        say("\n\n".join(map(_described, previews)) or f"no stored {evaluators[0].spec.scope} matches the monitor")


async def _with_progress_bar(run: "Backfill") -> None:
    import asyncio

    from spanjudge.cli.output import warn
    from spanjudge.experiments.display import progress_bars

    with progress_bars() as bars:
        shown = {bars.add_task(progress.evaluator.name, total=None): progress for progress in run.progress}

        def refresh() -> None:
            for bar, progress in shown.items():
                bars.update(bar, total=progress.total, completed=progress.done)

        async def keep_refreshing() -> None:
            while True:
                refresh()
                await asyncio.sleep(0.1)

        refreshing = asyncio.create_task(keep_refreshing())
        try:
            await run.run(on_drain=lambda: warn("waiting for the calls under way; Ctrl-C again drops them"))
        finally:
            refreshing.cancel()
            refresh()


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
