"""`train`."""

from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer

from spanjudge.cli.options import DEFAULT_DATA, AsJson, Data, Mappings, input_mapping

commands = typer.Typer()


@commands.command()
def train(
    model: Annotated[Path, typer.Argument(metavar="MODEL.json", help="Where to write the model.")],
    file: Annotated[Path | None, typer.Argument(help="Examples with expected_label, as for benchmark.")] = None,
    name: Annotated[
        str | None, typer.Option("--from", metavar="NAME", help="Learn from stored results and people's labels.")
    ] = None,
    mappings: Mappings = None,
    positive: Annotated[str | None, typer.Option(metavar="LABEL", help="The good label, which scores 1.")] = None,
    data: Data = DEFAULT_DATA,
    as_json: AsJson = False,
) -> None:
    """Fit a small model to labels. `use: learned` then runs it on any amount of traffic, with no key."""
    import msgspec

    from spanjudge.cli.opening import open_existing
    from spanjudge.cli.output import print_json, print_table, say, warn
    from spanjudge.errors import UsageError
    from spanjudge.experiments import training
    from spanjudge.storage.durable import replacing
    from spanjudge.workspace import Workspace

    _require_replaceable(model)
    if file is not None and name is None:
        trained = training.train(training.file_examples(file, mapping=input_mapping(mappings), positive=positive))
    elif name is not None and file is None:
        service = Workspace(open_existing(data)).training
        trained = service.train(name, mapping=input_mapping(mappings), positive=positive)
    else:
        raise UsageError("give either a file of labelled examples, or --from NAME for stored results")
    with replacing(model) as draft:
        draft.write_bytes(msgspec.json.encode(trained.model) + b"\n")
    accuracy, inputs = trained.accuracy, [each.name for each in trained.model.inputs]
    labels = [
        {"label": each.name, "score": each.score, "recall": trained.recall[each.name]} for each in trained.model.labels
    ]
    if as_json:
        figures = {key: value for key, value in asdict(trained).items() if key not in ("model", "recall")}
        figures |= {"accuracy": accuracy.mean, "low": accuracy.low, "high": accuracy.high}
        print_json({"model": model, "inputs": inputs, "labels": labels} | figures)
    else:
        say(f"Wrote {model}, which reads {', '.join(inputs)}, from {trained.examples:,} examples\n")
        say(f"Cross-validated accuracy {accuracy.mean:.1%} (95% interval {accuracy.low:.1%} to {accuracy.high:.1%})")
        say(f"The majority label, {trained.majority_label}, is right for {trained.majority_accuracy:.1%}\n")
        print_table(labels)
    if not trained.is_better:
        warn(f"warning: the model is no better than always saying {trained.majority_label}, beyond chance")


def _require_replaceable(path: Path) -> None:
    """With its arguments swapped, the command would write over the examples."""
    from spanjudge.errors import UsageError

    if path.is_file() and path.stat().st_size:
        with path.open("rb") as existing:
            start = existing.read(200)
        if b'"format"' in start and b'"direction"' in start:
            return
        raise UsageError(f"{path} is not a model, so it is not replaced. The model's file comes first")
    if path.is_dir():
        raise UsageError(f"{path} is a folder; name a file for the model")
