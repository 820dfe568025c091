"""`explain`."""

from typing import Annotated

import typer

from spanjudge.cli.options import AsJson, ConfigFile, SeveralData, Since, Until, Where

commands = typer.Typer()


@commands.command()
def explain(
    monitor: Annotated[str, typer.Argument(help="A monitor, or the name of any annotation.")],
    evaluator: Annotated[str | None, typer.Argument(help="One of its evaluators, if it has several.")] = None,
    since: Since = None,
    until: Until = None,
    where: Where = None,
    between: Annotated[
        str | None, typer.Option(metavar="COLUMN=A,B", help="Compare two values, such as release=1.0,2.0.")
    ] = None,
    label: Annotated[str | None, typer.Option(help="Explain how often this label is given, not the score.")] = None,
    data: SeveralData = None,
    config: ConfigFile = None,
    as_json: AsJson = False,
) -> None:
    """Say when a score changed and which slice of traffic accounts for it, or else where failures concentrate."""
    from spanjudge.cli.opening import open_several
    from spanjudge.cli.output import print_json, say

    found = open_several(data, config).causes.explain(
        monitor, evaluator, since=since, until=until, where=where, between=between, label=label
    )
    if as_json:
        print_json(found)
        return
    say(found.summary)
    for number, finding in enumerate(found.findings, 1):
        say(f"\n{number}. {finding.summary}\n   filter:   {finding.where}\n   examples: {' '.join(finding.examples)}")
    if found.findings:
        say("\nThese are associations, not proven causes. Give a filter to `export`, `dataset add` or the UI.")
    else:
        say("No slice of the traffic stands out beyond chance.")
