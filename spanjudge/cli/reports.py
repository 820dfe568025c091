"""`report` and `diff`."""

from typing import TYPE_CHECKING, Annotated

import typer

from spanjudge.cli.options import DEFAULT_DATA, AsJson, ConfigFile, Data, Monitor, Since, Until, Where

if TYPE_CHECKING:
    from spanjudge.scheduler.agreement import Agreement
    from spanjudge.scheduler.reports import Line
    from spanjudge.scheduler.statistics import Estimate

commands = typer.Typer()


@commands.command()
def report(
    monitor: Monitor,
    by: Annotated[
        str | None, typer.Option(metavar="COLUMN", help="hour, day, week, release, a column of spans or an attribute.")
    ] = None,
    since: Since = None,
    until: Until = None,
    where: Where = None,
    data: Data = DEFAULT_DATA,
    config: ConfigFile = None,
    as_json: AsJson = False,
) -> None:
    """Show a monitor's means and label shares with 95% intervals, weighted by the sample rate in force."""
    from spanjudge.cli.output import print_json, print_table, say
    from spanjudge.config import load_config
    from spanjudge.scheduler.reports import report
    from spanjudge.scheduler.selection import Window
    from spanjudge.scheduler.state import State
    from spanjudge.store import Store

    window, lanes, store = Window.parse(since, until), load_config(config).lanes(monitor), Store(data)
    store.writer.catch_up()
    lines = report(store.reader, State(store.folder), lanes, by=by, window=window, where=where)
    if as_json:
        print_json(lines)
        return
    print_table(_row(line, by) for line in lines)
    for line in lines:
        if line.agreement:
            _print_agreement(f"{line.name} {line.version}" + (f", {by} {line.group}" if by else ""), line.agreement)
    if not any(line.current and line.n + line.failed + line.skipped + line.waiting for line in lines):
        say(
            f"nothing here has been sampled; `spanjudge status` says why, and `spanjudge backfill {monitor}` catches up"
        )


def _row(line: "Line", by: str | None) -> dict[str, object]:
    shares = ", ".join(f"{label} {share.mean:.1%}" for label, share in line.labels.items())
    return (
        {"evaluator": line.name, "version": line.version + ("" if line.current else " (old)")}
        | ({f"by {by}": "(none)" if line.group is None else line.group} if by else {})
        | {name: getattr(line, name) for name in ("n", "mean", "low", "high", "failed", "skipped", "waiting")}
        | {"better": {"maximize": "higher", "minimize": "lower"}.get(line.direction), "labels": shares}
    )


def _print_agreement(title: str, agreement: "Agreement") -> None:
    from dataclasses import asdict

    from spanjudge.cli.output import print_table, say

    kappa = "" if agreement.kappa is None else f", kappa {agreement.kappa:.2f}"
    say(f"\n{title} against people's labels on {agreement.n:,}: agreement {_interval(agreement.accuracy)}{kappa}")
    print_table(map(asdict, agreement.confusion))
    rates = {"mean": agreement.corrected} if agreement.corrected else agreement.corrected_labels
    for name, rate in rates.items():
        say(f"{name} corrected for judge error: {_interval(rate)}")
    if agreement.declined:
        say(f"not corrected: {agreement.declined}")


def _interval(estimate: "Estimate | None") -> str:
    if estimate is None:
        return "unknown"
    ends = "" if estimate.low is None else f" ({estimate.low:.3g} to {estimate.high:.3g})"
    return f"{estimate.mean:.3g}{ends}"
