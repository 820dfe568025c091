"""`benchmark`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from spanjudge.cli.options import DEFAULT_DATA, EXIT_CODES, AsJson, ConfigFile, Data, Mappings, MaxUsd, input_mapping

if TYPE_CHECKING:
    from spanjudge.analysis.statistics import Confusion
    from spanjudge.config import Config
    from spanjudge.evaluators.judge.settings import JudgeSpec
    from spanjudge.evaluators.spec import EvaluatorSpec
    from spanjudge.experiments.benchmark.measure import Benchmark

DEFAULT_MODEL = "gpt-4o-mini"
SHOWN = 5  # of the misses, and of the reasons for each kind of example without a label

commands = typer.Typer()


@commands.command()
def benchmark(
    evaluator: Annotated[str, typer.Argument(help="A key in the config, a built-in's name or a metric file.")],
    file: Annotated[
        Path | None, typer.Argument(help="Examples with expected_label and maybe category. Default: the shipped set.")
    ] = None,
    labels: Annotated[
        str | None, typer.Option("--from", metavar="NAME", help="Use people's stored labels of this name.")
    ] = None,
    min_accuracy: Annotated[float, typer.Option(min=0, max=1, help="Exit 1 under this.")] = 0.8,
    mappings: Mappings = None,
    positive: Annotated[
        str | None, typer.Option(metavar="LABEL", help="The file's label for true, or for a score at the threshold.")
    ] = None,
    threshold: Annotated[float | None, typer.Option(help="The lowest score that counts as --positive.")] = None,
    judge: Annotated[
        str | None, typer.Option(metavar="NAME", help="A judge of the config, or else an OpenAI model.")
    ] = None,
    limit: Annotated[int | None, typer.Option(min=1, help="Use only a sample of this many examples.")] = None,
    max_usd: MaxUsd = None,
    data: Data = DEFAULT_DATA,
    config: ConfigFile = None,
    as_json: AsJson = False,
) -> None:
    """Measure an evaluator against labelled examples. Exits 3 if those that failed could change the verdict."""
    from spanjudge.cli.opening import open_workspace
    from spanjudge.cli.output import print_json, say, warn
    from spanjudge.config import load_config
    from spanjudge.errors import UsageError
    from spanjudge.execution.definition import EvaluatorDefinition
    from spanjudge.experiments.benchmark.measure import LabelRule, read_labelled, run_benchmark

    if threshold is not None and positive is None:
        raise UsageError("--threshold needs --positive: the file's label for the scores that reach it")
    if file and labels:
        raise UsageError("give either a file of labelled examples, or --from NAME for stored labels")
    if max_usd is not None and not labels:
        raise UsageError("--max-usd needs --from; to bound the calls for a file, give --limit")
    settings = load_config(config)
    spec = _spec(evaluator, settings)
    # The shipped sets name each input as the built-in does, so a mapping that is meant for spans does not apply.
    mapping = (spec.input_mapping if file or labels else {}) | input_mapping(mappings)
    definition = EvaluatorDefinition(
        evaluator, spec.model_copy(update={"input_mapping": mapping}), _judge(judge, spec, settings), settings.base_dir
    )
    rule = LabelRule(positive, threshold)
    if labels:
        service = open_workspace(data, config).agreement
        result = service.benchmark(definition, labels, rule, limit=limit, max_usd=max_usd)
    else:
        result = run_benchmark(definition, read_labelled(file or _shipped_set(evaluator, spec), limit=limit), rule)
    verdict, model = result.verdict(min_accuracy), definition.judge and definition.judge.model
    if as_json:
        about = {"evaluator": evaluator, "model": model, "file": file, "min_accuracy": min_accuracy, "verdict": verdict}
        print_json(about | _as_data(result))
    else:
        source = f"examples of {file}" if file else "shipped, model-labelled examples"
        source = f"stored labels of {labels}" if labels else source
        say(f"{evaluator}{f' (judged by {model})' if model else ''} on {result.examples:,} {source}")
        _print(result)
        say(f"\n{verdict}: the minimum accuracy is {min_accuracy:.1%}")
    if unsaid := [repr(label) for label in result.confusion.labels if not result.confusion.times_predicted(label)]:
        warn(f"the evaluator never said {', '.join(unsaid[:SHOWN])}; check how the file spells it")
    raise typer.Exit(EXIT_CODES[verdict])


def _spec(name: str, config: "Config") -> "EvaluatorSpec":
    from spanjudge.errors import UsageError, suggestion
    from spanjudge.evaluators.catalogue import catalogue
    from spanjudge.evaluators.spec import EvaluatorSpec

    if name in config.evaluators:
        return config.evaluators[name]
    if name.lower().endswith((".yaml", ".yml")):
        return EvaluatorSpec(metric=str(Path(name).resolve()))
    if name not in catalogue():
        raise UsageError(f"there is no evaluator {name!r}{suggestion(name, {*config.evaluators, *catalogue()})}")
    if needed := catalogue()[name].options_schema.get("required"):
        raise UsageError(f"{name} needs {', '.join(needed)}: add it to the config's evaluators, and give its key")
    return EvaluatorSpec(use=name)


def _judge(given: str | None, spec: "EvaluatorSpec", config: "Config") -> "JudgeSpec | None":
    from spanjudge.errors import UsageError
    from spanjudge.evaluators.judge.settings import JudgeSpec

    if spec.judge_name is None:
        if given:
            raise UsageError("this evaluator calls no judge, so --judge does not apply")
        return None
    if judge := config.judges.get(given or spec.judge_name):
        return judge
    if config.judges and not given:
        raise UsageError(f"the config has no default judge: choose among {', '.join(config.judges)} with --judge")
    return JudgeSpec(model=given or DEFAULT_MODEL)


def _shipped_set(name: str, spec: "EvaluatorSpec") -> Path:
    from spanjudge.errors import UsageError
    from spanjudge.experiments.benchmark.measure import shipped_sets

    sets = shipped_sets()
    if spec.use is None or spec.use not in sets:
        raise UsageError(f"give a file of labelled examples for {name}; sets are shipped only for {', '.join(sets)}")
    return sets[spec.use]


def _accuracy(confusion: "Confusion[str]") -> dict[str, Any]:
    found = confusion.accuracy
    return {
        "n": confusion.n,
        "accuracy": found and found.mean,
        "low": found and found.low,
        "high": found and found.high,
    }


def _as_data(result: "Benchmark") -> dict[str, Any]:
    matrix = result.confusion
    return {
        "examples": result.examples,
        **_accuracy(matrix),
        "skipped": result.skipped.total(),
        "failed": result.failed.total(),
        "reasons": dict(result.skipped + result.failed),
        "categories": {name: _accuracy(own) for name, own in result.categories.items()},
        "confusion": {row: {column: matrix.count(row, column) for column in matrix.labels} for row in matrix.labels},
        "precision": {label: matrix.precision(label) for label in matrix.labels},
        "recall": {label: matrix.recall(label) for label in matrix.labels},
        "misses": result.misses,
    }


def _print(result: "Benchmark") -> None:
    from spanjudge.cli.output import print_table, say

    matrix = result.confusion
    if found := result.accuracy:
        interval = f"95% interval {_percent(found.low)} to {_percent(found.high)}"
        say(f"\nAccuracy {_percent(found.mean)} ({interval}) on the {found.n:,} that got a label\n")
        print_table(
            {"category": name, "n": own.n, "accuracy": _percent(_accuracy(own)["accuracy"])}
            for name, own in result.categories.items()
        )
        say("\nConfusion matrix")
        print_table(
            {"expected": row}
            | {f"said {column}": matrix.count(row, column) for column in matrix.labels}
            | {"precision": _percent(matrix.precision(row)), "recall": _percent(matrix.recall(row))}
            for row in matrix.labels
        )
    if result.misses:
        say(f"\nThe first misses, of {len(result.misses):,} (--json has all)")
    for miss in result.misses[:SHOWN]:
        why = f": {miss.explanation:.200}" if miss.explanation else ""
        say(f"  {miss.place}: expected {miss.expected}, said {miss.predicted}{why}")
    for title, reasons in (("skipped", result.skipped), ("failed", result.failed)):
        if reasons:
            say(f"\n{reasons.total():,} {title}, and got no label")
        for reason, count in reasons.most_common(SHOWN):
            say(f"  {count:,}: {reason}")


def _percent(share: float | None) -> str:
    return "n/a" if share is None else f"{share:.1%}"
