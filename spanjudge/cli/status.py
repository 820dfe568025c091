"""`status` and `why`."""

from typing import TYPE_CHECKING, Annotated

import typer

from spanjudge.cli.options import DEFAULT_DATA, AsJson, ConfigFile, Data

if TYPE_CHECKING:
    from spanjudge.analysis.ledger import Ledger

commands = typer.Typer()


@commands.command()
def status(data: Data = DEFAULT_DATA, config: ConfigFile = None, as_json: AsJson = False) -> None:
    """Show each monitor's ledger: seen = filtered out + not sampled + waiting + scored + skipped + failed."""
    from spanjudge.cli.opening import open_workspace
    from spanjudge.cli.output import print_json, say, warn
    from spanjudge.durations import in_utc

    found = open_workspace(data, config).monitors.status()
    counted = (f"{name.replace('_', ' ')} {count:,}" for name, count in sorted(found.counters.items()) if count)
    server = "a server is running" if found.has_server else "no server is running"
    (warn if as_json else say)("; ".join([f"{found.spans:,} spans stored", server, *counted]))
    for url, at_s in found.backed_up_s.items():
        (warn if as_json else say)(f"last backed up to {url} at {in_utc(at_s)}")
    for warning in found.warnings:
        warn(warning)
    if as_json:
        print_json(found.ledgers)
        return
    for each in found.ledgers:
        _print_ledger(each)
    if not found.ledgers:
        say("there are no monitors; `spanjudge init` writes a config that fits the stored spans")


@commands.command()
def why(
    id: Annotated[str, typer.Argument(help="Of a trace, a span or a session.")],
    data: Data = DEFAULT_DATA,
    config: ConfigFile = None,
    as_json: AsJson = False,
) -> None:
    """Show what each monitor did with one trace, span or session, and why."""
    from spanjudge.cli.opening import open_workspace
    from spanjudge.cli.output import print_json, say

    explanations = open_workspace(data, config).monitors.why(id)
    if as_json:
        print_json(explanations)
        return
    for each in explanations:
        target = "/".join(
            str(id) for id in (each.span_id or each.trace_id or each.session_id, each.position) if id is not None
        )
        say(f"{each.monitor}/{each.name}  {each.scope} {target}  {each.stage.replace('_', ' ')}: {each.cause}")
    if not explanations:
        say("it is stored, and there are no monitors")


def _print_ledger(ledger: "Ledger") -> None:
    from dataclasses import fields
    from datetime import UTC, datetime

    from spanjudge.analysis.ledger import Counts
    from spanjudge.cli.output import print_table, say

    say(f"\n{ledger.monitor} ({ledger.scope} scope{', paused' if ledger.paused else ''})")
    print_table(
        {"evaluator": evaluator.name, "version": evaluator.version}
        | {field.name.replace("_", " "): getattr(evaluator, field.name) for field in fields(Counts)}
        | {"sample": evaluator.sample, "lag (s)": evaluator.lag_s}
        for evaluator in ledger.evaluators
    )
    if ledger.caps:
        caps = "; ".join(f"{cap} ({used:.0%} used)" for cap, used in ledger.caps_used.items())
        usd = f"{ledger.usd_today:.4f} USD in " if ledger.usd_today else ""  # a judge with no price is not free
        say(f"spent today: {usd}{ledger.calls_today:,} calls; caps: {caps}")
    if ledger.not_seen:
        say(f"{ledger.not_seen:,} were imported or came earlier; `spanjudge backfill {ledger.monitor}` covers them")
    if ledger.seen and ledger.seen == ledger.filtered_out:
        say("the filter has matched nothing")
    for evaluator in ledger.evaluators:
        notes = [f"skipped {each.count:,}: {each.reason}" for each in evaluator.skip_reasons]
        notes += [
            f"{title}: {text}"
            for title, text in (("waits", evaluator.held), ("last error", evaluator.last_error))
            if text
        ]
        if shed := evaluator.shed:
            notes.append(
                f"could not pay for {shed.backlog:,} queued on {datetime.fromtimestamp(shed.at_s, UTC):%Y-%m-%d}, "
                f"and kept a sample of {shed.rate:.3g}; `spanjudge backfill {ledger.monitor}` evaluates the rest"
            )
        for note in notes:
            say(f"{evaluator.name} {note}")
