"""`test` and `experiment`."""

import os
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from spanjudge.cli.datasets import datasets
from spanjudge.cli.options import DEFAULT_DATA, EXIT_CODES, AsJson, ConfigFile, Data
from spanjudge.errors import UsageError
from spanjudge.text import plural

if TYPE_CHECKING:
    from spanjudge.experiments import Experiment, Preference, Suite, SuiteResult
    from spanjudge.store import Store


commands = typer.Typer()
experiments = typer.Typer(help="Look at stored experiments and suite runs, and compare them.", no_args_is_help=True)
commands.add_typer(datasets, name="dataset")
commands.add_typer(experiments, name="experiment")

ExperimentId = Annotated[str, typer.Argument(help="An experiment's id, or a name for the newest that has it.")]


@commands.command("test")
def run_suites(
    suites: Annotated[list[str] | None, typer.Argument(help="Suites of the config, or Python files.")] = None,
    junit: Annotated[Path | None, typer.Option(metavar="FILE", help="Write JUnit XML too.")] = None,
    baseline: Annotated[str | None, typer.Option(metavar="EXPERIMENT", help="What max_drop compares with.")] = None,
    update_baseline: Annotated[
        bool | None,
        typer.Option(
            "--update-baseline/--keep-baseline",
            help="Whether a good run may become the baseline. By default it may, except a pull request's on a server.",
        ),
    ] = None,
    data: Data = DEFAULT_DATA,
    config: ConfigFile = None,
    as_json: AsJson = False,
) -> None:
    """Run eval suites, by default all in the config. Exits 0 if they pass, 1 if one fails, 3 if one is inconclusive."""
    import sys
    from contextlib import redirect_stdout

    from spanjudge.cli.output import print_json, say, warn
    from spanjudge.experiments import JUnitReporter, MarkdownReporter, StoreReporter
    from spanjudge.experiments.suites.gates import overall
    from spanjudge.experiments.suites.running import as_gates, as_reporters
    from spanjudge.store import Store

    store, results = Store(data), []
    storing = StoreReporter(store, update_baseline=update_baseline)
    keepers: list[Any] = [storing, *([JUnitReporter(junit)] if junit else [])]
    summary = os.environ.get("GITHUB_STEP_SUMMARY")
    # What users' code prints is no part of the JSON.
    with _as_default(store), redirect_stdout(sys.stderr if as_json else sys.stdout), ExitStack() as workers:
        for suite in _find_suites(suites or [], config, store, workers):
            gates = as_gates(suite.gates)
            if baseline:
                gates = gates.model_copy(update={"baseline": baseline, "max_drop": gates.max_drop or 0.0})
            reporters = [*([MarkdownReporter(summary, store)] if summary else []), *as_reporters(suite.reporters)]
            for each in reporters:
                if isinstance(each, StoreReporter) and update_baseline is not None:
                    each.update_baseline = update_baseline
            store.workspace.experiments.require_writable()
            results.append(result := replace(suite, gates=gates, store=store, reporters=reporters).run())
            say(str(result))
            for error in {str(each) for each in _reporter_errors(result)}:
                warn(f"warning: a reporter failed: {error}")
            for keeper in keepers:
                keeper.finish(result)
            kept = "" if storing.update_baseline else "; the baseline is left as it is"
            say(f"  stored as experiment {result.experiment.id}{kept}")
    if as_json:
        print_json([_suite_summary(result) for result in results])
    if not results:
        warn("no suite ran: add `suites:` to the config, or name a Python file")
    raise typer.Exit(EXIT_CODES[overall([result.verdict for result in results] or ["inconclusive"])])


@experiments.command("list")
def list_experiments(
    dataset: Annotated[str | None, typer.Option(help="Only those on this dataset.")] = None,
    data: Data = DEFAULT_DATA,
    config: ConfigFile = None,
    as_json: AsJson = False,
) -> None:
    """List experiments, the newest first."""
    from spanjudge.cli.opening import open_to_read
    from spanjudge.cli.output import print_json, print_table

    (print_json if as_json else print_table)(open_to_read(data).workspace.experiments.recent(dataset))


@experiments.command("show")
def show_experiment(
    experiment: ExperimentId, data: Data = DEFAULT_DATA, config: ConfigFile = None, as_json: AsJson = False
) -> None:
    """Print an experiment's summary, or with --json each of its runs."""
    from spanjudge.cli.opening import open_existing
    from spanjudge.cli.output import print_json, say
    from spanjudge.experiments import get_experiment

    found = get_experiment(experiment, store=open_existing(data))
    print_json(found.rows()) if as_json else say(str(found))


@experiments.command()
def compare(
    before: ExperimentId,
    after: ExperimentId,
    judge: Annotated[
        str | None, typer.Option(metavar="NAME", help="Also ask this judge of the config which output is better.")
    ] = None,
    data: Data = DEFAULT_DATA,
    config: ConfigFile = None,
    as_json: AsJson = False,
) -> None:
    """Print each evaluator's verdict, its paired difference with a 95% interval, and the examples that flipped."""
    from spanjudge.cli.opening import open_existing
    from spanjudge.cli.output import print_json, say
    from spanjudge.experiments import compare_experiments, get_experiment

    store = open_existing(data)
    old, new = get_experiment(before, store=store), get_experiment(after, store=store)
    comparison = compare_experiments(old, new)
    differences = list(comparison.differences.values())
    if not judge:
        print_json(differences) if as_json else say(str(comparison))
        return
    preference = _ask_preference(old, new, judge, store, config)
    if as_json:
        print_json({"differences": differences, "preference": preference})
    else:
        say(f"{comparison}\n{preference}")
    if preference.verdict == "inconclusive":
        raise typer.Exit(EXIT_CODES["inconclusive"])


@experiments.command("set-baseline")
def accept_as_baseline(experiment: ExperimentId, data: Data = DEFAULT_DATA, config: ConfigFile = None) -> None:
    """Make a run its suite's only baseline, to accept a drop or a change of the cases or metrics."""
    from spanjudge.cli.opening import open_existing
    from spanjudge.cli.output import say
    from spanjudge.experiments import set_baseline

    found = set_baseline(experiment, store=open_existing(data))
    say(f"{found.id} is now the baseline of {found.name}")


def _ask_preference(
    before: "Experiment", after: "Experiment", name: str, store: "Store", config_path: Path | None
) -> "Preference":
    from spanjudge.cli.output import warn
    from spanjudge.config import load_config
    from spanjudge.errors import suggestion
    from spanjudge.evaluators.judge.client import Judge
    from spanjudge.experiments import compare_pairwise
    from spanjudge.scheduler.spending.budget import Budget, SharedBudget

    config = load_config(config_path)
    if name not in config.judges:
        raise UsageError(f"the config has no judge {name!r}{suggestion(name, config.judges)}")
    judge = Judge(config.judges[name], name=name)
    if store.url:
        warn(f"the judge is called from here, so the budget of {store.url} does not cover its calls")
        return compare_pairwise(before, after, judge)
    budget = Budget.for_command(store.workspace.state, SharedBudget(None), "(compare)", judge, config.budget)
    preference = compare_pairwise(before, after, judge, meter=budget)
    cost = "an unknown cost" if budget.has_unpriced_calls else f"{budget.usd:.4f} USD"
    warn(f"{plural(budget.calls, 'judge call')}, for {cost}")
    return preference


def _find_suites(wanted: list[str], config_path: Path | None, store: "Store", workers: ExitStack) -> "list[Suite]":
    """All are built before any runs, so that a mistake in the last does not show only after the first has been paid."""
    from spanjudge.config import DEFAULT_PATH, load_config
    from spanjudge.errors import suggestion
    from spanjudge.evaluators.judge.client import Judge
    from spanjudge.execution.pools import open_pool
    from spanjudge.experiments.suites.discovery import build_suite, suites_in
    from spanjudge.workspace import Workspace
    from spanjudge.yaml_files import located

    config, suites = load_config(config_path), []
    if not store.url and (config.redact.is_given or config.attributes or config.prices):
        Workspace(store, config_path).apply_policy()  # in CI, the folder may never have had a server to do so
    judges: dict[str, Judge] = {}
    for name in wanted or config.suites:
        if name.endswith(".py"):
            suites += suites_in(Path(name))
        elif spec := config.suites.get(name):
            try:
                metrics, pools = [], {}
                for each in map(config.definition, spec.evaluators):
                    metrics.append(built := each.build(judges))
                    if each.spec.timeout:
                        pools[each.name] = workers.enter_context(closing(open_pool(each, built.version, built=built)))
                suites.append(replace(build_suite(name, spec, metrics, config.base_dir, store), pools=pools))
            except UsageError as error:
                raise located(config_path or DEFAULT_PATH, ("suites", name), str(error)) from None
        else:
            raise UsageError(f"the config has no suite {name!r}{suggestion(name, config.suites)}")
    return suites


@contextmanager
def _as_default(store: "Store") -> Iterator[None]:
    """Make `--data` or `--url` the place in which a suite's own `get_dataset(...)` looks."""
    names = ("SPANJUDGE_URL", "SPANJUDGE_DATA")
    before = {name: os.environ.pop(name) for name in names if name in os.environ}
    os.environ[name := names[0] if store.url else names[1]] = store.location
    try:
        yield
    finally:
        del os.environ[name]
        os.environ.update(before)


def _reporter_errors(result: "SuiteResult") -> list[Exception]:
    each = (error for case in result.results for metric in case.metrics for error in metric.reporter_errors)
    return [*each, *result.reporter_errors]


def _suite_summary(result: "SuiteResult") -> dict[str, object]:
    fields = {name: getattr(result, name) for name in ("name", "verdict", "passed", "failed", "invalid", "gates")}
    experiment = result.experiment
    flaky = {name: ids for name in experiment.directions if (ids := experiment.flaky(name))}
    return fields | {"experiment_id": experiment.id, "metrics": experiment.summary(), "flaky": flaky}
