"""`align`."""

import re
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from spanjudge.cli.options import DEFAULT_DATA, INCONCLUSIVE, AsJson, ConfigFile, Data, MaxUsd

if TYPE_CHECKING:
    from spanjudge.analysis.statistics import Estimate
    from spanjudge.experiments.benchmark.align import PromptComparison

_VERDICTS = {
    "better": "The candidate agrees with people more often, beyond chance.",
    "worse": "The candidate agrees with people less often, beyond chance.",
    "inconclusive": "These labels do not show that either prompt is better.",
}

commands = typer.Typer()


@commands.command()
def align(
    evaluator: Annotated[str, typer.Argument(help="A judge among the config's evaluators.")],
    file: Annotated[
        Path | None, typer.Argument(help="Examples with expected_label. Default: people's stored labels.")
    ] = None,
    labels: Annotated[
        str | None, typer.Option("--from", metavar="NAME", help="The stored labels' name, if not the evaluator's.")
    ] = None,
    out: Annotated[
        Path | None, typer.Option(metavar="FILE", help="A new metric file. Default: EVALUATOR-aligned.yaml.")
    ] = None,
    writer: Annotated[
        str | None, typer.Option(metavar="NAME", help="The judge that writes the guidance, if not the evaluator's.")
    ] = None,
    limit: Annotated[int, typer.Option(min=1, help="Use a sample of at most this many labels.")] = 400,
    max_usd: MaxUsd = None,
    data: Data = DEFAULT_DATA,
    config: ConfigFile = None,
    as_json: AsJson = False,
) -> None:
    """Write a candidate prompt from where people and a judge disagree, and test it on labels that it did not see."""
    from spanjudge.cli.opening import open_workspace
    from spanjudge.cli.output import print_json, say, warn
    from spanjudge.errors import UsageError
    from spanjudge.experiments.benchmark.measure import read_labelled
    from spanjudge.storage.durable import replacing
    from spanjudge.store import Store
    from spanjudge.text import plural

    if file and labels:
        raise UsageError("give either a file of labelled examples, or --from NAME for stored labels")
    out = out or Path(re.sub(r"[^\w-]", "_", evaluator) + "-aligned.yaml")
    if out.exists():  # a config may be running it, so replacing it would adopt the candidate
        raise UsageError(f"{out} exists, and is not replaced; name a new file with --out")
    examples = read_labelled(file, limit=limit) if file else None
    if file:
        Store(data)  # the folder keeps the budget
    found = open_workspace(data, config).agreement.align(
        evaluator, labels=labels, examples=examples, writer=writer, limit=limit, max_usd=max_usd
    )
    if found.metric_file:
        with replacing(out) as draft:
            draft.touch(mode=0o600)
            draft.write_text(found.metric_file, encoding="utf-8")
    if as_json:
        about = {"evaluator": evaluator, "file": found.metric_file and out}
        print_json(about | {key: value for key, value in asdict(found).items() if key != "metric_file"})
    else:
        say(f"{evaluator} disagreed with people on {found.disagreements:,} of the {found.studied:,} labels studied.")
        if found.comparison:
            say(f"Wrote {out}, with {plural(len(found.rules), 'rule')} and {plural(len(found.examples), 'example')}.\n")
            _print(found.comparison)
            say(f"Nothing was adopted. To use the candidate, give {evaluator} `metric: {out}` in place of its prompt.")
        else:
            say("There is nothing to learn from, so no file was written.")
        say("The cost is unknown." if found.cost_usd is None else f"It cost {found.cost_usd:.4f} USD.")
    if found.comparison:
        warn(f"note: {out} holds users' text, which erasure and retention do not reach; read it before you share it")
        if found.comparison.stopped:
            warn(f"stopped early, with {found.comparison.not_run:,} labels not compared: {found.comparison.stopped}")
        raise typer.Exit(INCONCLUSIVE if found.comparison.stopped or not found.comparison.difference else 0)


def _print(found: "PromptComparison") -> None:
    from spanjudge.cli.output import print_table, say

    def cells(estimate: "Estimate | None", form: str) -> dict[str, str]:
        has_ends = estimate and estimate.low is not None
        interval = f"{estimate.low:{form}} to {estimate.high:{form}}" if estimate and has_ends else ""
        return {"agreement": f"{estimate.mean:{form}}" if estimate else "n/a", "95% interval": interval}

    say(f"On {found.before.n if found.before else 0:,} labels that it did not see:")
    print_table(
        [
            {"prompt": "current", **cells(found.before, ".1%"), "failed": found.failed_before},
            {"prompt": "candidate", **cells(found.after, ".1%"), "failed": found.failed_after},
            {"prompt": "difference", **cells(found.difference, "+.1%"), "failed": None},
        ]
    )
    say(f"\n{_VERDICTS[found.verdict]}")
