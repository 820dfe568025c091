"""`report` and `diff`."""

from typing import TYPE_CHECKING, Annotated

import typer

from spanjudge.cli.options import (
    DEFAULT_DATA,
    INCONCLUSIVE,
    AsJson,
    ConfigFile,
    Data,
    MaxUsd,
    Monitor,
    SeveralData,
    Since,
    Until,
    Where,
)

if TYPE_CHECKING:
    from spanjudge.analysis.agreement import Agreement
    from spanjudge.analysis.diff import Diff
    from spanjudge.analysis.reports import ReportRow
    from spanjudge.analysis.statistics import Estimate

commands = typer.Typer()


@commands.command()
def report(
    monitor: Monitor,
    by: Annotated[
        list[str] | None,
        typer.Option(metavar="COLUMN", help="hour, day, week, release, a column of spans or an attribute. Repeatable."),
    ] = None,
    since: Since = None,
    until: Until = None,
    where: Where = None,
    data: SeveralData = None,
    config: ConfigFile = None,
    as_json: AsJson = False,
) -> None:
    """Show a monitor's means and label shares with 95% intervals, weighted by the sample rate in force."""
    from spanjudge.cli.opening import open_several
    from spanjudge.cli.output import print_json, print_table, say, warn

    by = by or []
    found = open_several(data, config).monitors.report(monitor, by=by, since=since, until=until, where=where)
    rows = found.rows
    for warning in found.warnings:
        warn(warning)
    if as_json:
        print_json(rows)
        return
    several_filters = len({(row.scope, row.where) for row in rows}) > 1
    print_table(_cells(row, by) | ({"scope": row.scope, "where": row.where} if several_filters else {}) for row in rows)
    for row in rows:
        if row.agreement:
            groups = "".join(f", {name} {value}" for name, value in _groups(row, by).items())
            _print_agreement(f"{row.name} {row.version}{groups}", row.agreement)
    if not any(row.current and row.n + row.failed + row.skipped + row.waiting for row in rows):
        say(f"there are no results here; `spanjudge status` says why, and `spanjudge backfill {monitor}` catches up")


@commands.command()
def diff(
    monitor: Monitor,
    evaluator: Annotated[str | None, typer.Argument(help="One of its evaluators, if it has several.")] = None,
    against: Annotated[
        str | None, typer.Option(metavar="VERSION", help="A stored version, if not the one before the current.")
    ] = None,
    candidate: Annotated[
        str | None, typer.Option(metavar="EVALUATOR", help="Another evaluator in the config, to try in its place.")
    ] = None,
    limit: Annotated[int, typer.Option(min=1, max=1_000_000, help="How many targets at most.")] = 500,
    max_usd: MaxUsd = None,
    data: Data = DEFAULT_DATA,
    config: ConfigFile = None,
    as_json: AsJson = False,
) -> None:
    """Compare an edited evaluator with its stored results: flips, paired difference, agreement with people, cost."""
    from spanjudge.cli.opening import open_workspace
    from spanjudge.cli.output import print_json, warn

    trials = open_workspace(data, config).trials
    found = trials.diff(monitor, evaluator, against=against, candidate=candidate, limit=limit, max_usd=max_usd)
    (print_json if as_json else _print_diff)(found)
    if found.last_error:
        warn(f"{found.after.name} last failed with: {found.last_error}")
    if found.stopped:
        warn(f"stopped early: {found.stopped}. The same command resumes.")
    raise typer.Exit(INCONCLUSIVE if found.stopped or not found.n else 0)


def _print_diff(diff: "Diff") -> None:
    from spanjudge.cli.output import print_table, say

    print_table(
        {"": title, "evaluator": side.name, "version": side.version, "mean": side.mean}
        | {"USD per target": side.usd_per_target}
        | ({"agreement with people": _interval(side.accuracy), "kappa": side.kappa} if side.labelled else {})
        for title, side in (("before", diff.before), ("after", diff.after))
    )
    cost = "the cost of this run is not known" if diff.cost_usd is None else f"this run cost {diff.cost_usd:.4f} USD"
    say(f"\ndifference {_interval(diff.difference)} on {diff.n:,} targets; {cost}")
    if diff.failed or diff.skipped or diff.not_run:
        say(f"left out: {diff.failed:,} failed, {diff.skipped:,} skipped, {diff.not_run:,} not run")
    say(f"{sum(flip.count for flip in diff.flips):,} flipped")
    if diff.flips:
        print_table(
            {"before": flip.before, "after": flip.after, "count": flip.count, "examples": " ".join(flip.examples)}
            for flip in diff.flips
        )


def _groups(row: "ReportRow", by: list[str]) -> dict[str, object]:
    values = row.group if len(by) > 1 else [row.group]
    return {name: "(none)" if value is None else value for name, value in zip(by, values, strict=False)}


def _cells(row: "ReportRow", by: list[str]) -> dict[str, object]:
    shares = ", ".join(f"{label} {share.mean:.1%}" for label, share in row.labels.items())
    return (
        {"evaluator": row.name, "version": row.version + ("" if row.current else " (old)")}
        | {f"by {name}": value for name, value in _groups(row, by).items()}
        | {name: getattr(row, name) for name in ("n", "mean", "low", "high", "failed", "skipped", "waiting")}
        | {"better": {"maximize": "higher", "minimize": "lower"}.get(row.direction), "labels": shares}
    )


def _print_agreement(title: str, agreement: "Agreement") -> None:
    from dataclasses import asdict

    from spanjudge.cli.output import print_table, say

    kappa = "" if agreement.kappa is None else f", kappa {agreement.kappa:.2f}"
    say(f"\n{title} against people's labels on {agreement.n:,}: agreement {_interval(agreement.accuracy)}{kappa}")
    print_table(map(asdict, agreement.confusion))
    if agreement.is_weighted:
        say("the counts are plain, and the other figures are weighted by each target's chance of being sampled")
    if agreement.disputed:
        say(f"reviewers differ on {agreement.disputed:,}; the commonest label counts, and in a tie the first")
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
