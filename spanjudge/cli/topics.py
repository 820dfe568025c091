"""`topics`."""

import math
from dataclasses import asdict
from typing import TYPE_CHECKING, Annotated

import typer

from spanjudge.cli.options import DEFAULT_DATA, INCONCLUSIVE, AsJson, ConfigFile, Data, MaxUsd, Since, Until, Where

if TYPE_CHECKING:
    from spanjudge.analysis.topics.summary import Topics

_BARS = " ▁▂▃▄▅▆▇█"

commands = typer.Typer()


@commands.command()
def topics(
    of: Annotated[
        str | None,
        typer.Option(metavar="TEXT", help="input (the default), output, or an evaluator whose failures to group."),
    ] = None,
    name: Annotated[str, typer.Option(help="The name of the annotations.")] = "topic",
    where: Where = None,
    since: Since = None,
    until: Until = None,
    embed: Annotated[
        str | None, typer.Option(metavar="HOW", help="local, tfidf, or a judge of the config that serves embeddings.")
    ] = None,
    judge: Annotated[
        str | None, typer.Option(metavar="NAME", help="A judge of the config, to name the topics.")
    ] = None,
    max_usd: MaxUsd = None,
    show: Annotated[bool, typer.Option("--show", help="Only show the stored topics, and find no new ones.")] = False,
    data: Data = DEFAULT_DATA,
    config: ConfigFile = None,
    as_json: AsJson = False,
) -> None:
    """Group traces by what they are about, and store each one's topic as an annotation."""
    from spanjudge.cli.opening import open_workspace
    from spanjudge.cli.output import print_json, say, warn
    from spanjudge.errors import UsageError

    service, fitted = open_workspace(data, config).topics, None
    if not show:
        fitted = service.fit(
            name, of=of, where=where, since=since, until=until, embed=embed, judge=judge, max_usd=max_usd
        )
    elif of or embed or judge:
        raise UsageError("--show finds no topics, so it takes no --of, --embed or --judge")
    found = service.summary(name, where=where, since=since, until=until)
    if as_json:
        print_json(asdict(found) | {"fit": fitted})
    else:
        embedder = "TF-IDF" if found.embedder == "tfidf" else found.embedder
        say(f"Topics of {found.of} in {found.traces:,} traces, by {embedder}\n")
        _print(found)
        if fitted:
            cost = "an unknown amount" if fitted.cost_usd is None else f"{fitted.cost_usd:.4f} USD"
            paid = "" if fitted.cost_usd == 0 else f" It cost {cost}."
            kept = f", of which {fitted.kept_names} kept their names" if fitted.kept_names else ""
            say(f"\nFound {fitted.topics} topics in a sample of {fitted.sampled:,}{kept}.{paid}")
        if found.topics:
            say(f"To see one's traces, filter by {found.topics[0].where}")
    for note in fitted.notes if fitted else ():
        warn(f"note: {note}")
    if fitted and fitted.stopped:
        warn(f"stopped after labelling {fitted.traces:,} traces: {fitted.stopped}")
        raise typer.Exit(INCONCLUSIVE)


def _print(found: "Topics") -> None:
    """A group's name is that of its first topic, so the others are only indented."""
    from spanjudge.cli.output import print_table

    totals = [sum(counts) for counts in zip(*(row.trend for row in found.topics), strict=True)]
    scored = {name for row in found.topics for name in row.scores}

    def trend(counts: list[int]) -> str:
        shares = [count / total if count else 0 for count, total in zip(counts, totals, strict=True)]
        return "".join(_BARS[math.ceil(share / max(shares) * 8)] for share in shares)

    print_table(
        {"topic": row.topic if row.group in (None, row.topic) else f"  {row.topic}", "traces": row.traces}
        | {"share": f"{row.share:.1%}"}
        | ({"share over time": trend(row.trend)} if len(totals) > 1 else {})
        | {f"mean {name}": row.scores[name].mean if name in row.scores else None for name in sorted(scored)}
        for row in found.topics
    )
