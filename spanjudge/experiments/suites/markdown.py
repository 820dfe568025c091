"""A suite's result as Markdown, such as the summary of a GitHub Actions job. Users' text stays text."""

import os
import re
from collections.abc import Iterable, Iterator
from pathlib import Path

from spanjudge.evaluators.evaluator import Evaluator
from spanjudge.experiments.database import StoreLike, open_store
from spanjudge.experiments.display import one_line
from spanjudge.experiments.stored import Experiment
from spanjudge.experiments.suites.baselines import find_baselines, measure_drop
from spanjudge.experiments.suites.results import MAX_CASES_SHOWN, SuiteResult
from spanjudge.text import as_text, plural

_MARKUP = re.compile(r"[\\`*\[\]<>|&~$@:]|(?<![^\W_])_|_(?![^\W_])|(?<=www)\.", re.IGNORECASE)


class MarkdownReporter:
    """Appends to a file. It comes before a `StoreReporter`, which may make this run the baseline."""

    def __init__(self, path: str | os.PathLike[str], store: StoreLike = None) -> None:
        self.path, self._store = Path(path), open_store(store)

    def finish(self, result: SuiteResult) -> None:
        baselines = result.baselines or find_baselines(self._store, result.name)
        blocks = _blocks(result, next(iter(baselines), None))
        with self.path.open("a", encoding="utf-8") as file:
            file.write("\n" + "\n\n".join(filter(None, blocks)) + "\n")


def _blocks(result: SuiteResult, baseline: Experiment | None) -> Iterator[str]:
    against = f"The baseline is {_text(baseline.id)}." if baseline else "There is no baseline yet."
    yield f"## {_text(result.name)}: {result.verdict}"
    yield f"{result.size}, in experiment {_text(result.experiment.id)}. {against}"
    columns = ("Metric", "Passed", "Failed", "Invalid", "Mean (95% interval)", "Against the baseline")
    changes = {metric.name: _change(result.experiment, baseline, metric) for metric in result.metrics}
    yield _table(
        columns,
        (
            (_text(row["metric"]), row["passed"], row["failed"], row["invalid"], _mean(row), changes[row["metric"]])
            for row in result.summary()
        ),
    )
    yield "\n".join(f"- {_text(note)}" for note in [*result.experiment.reliability(), *result.gate_notes()])
    missed = result.missed()
    yield _table(
        ("Case", "Input", "Metric", "Why it did not pass"),
        (
            map(_text, (case.name, as_text(case.case.input), metric.name, case.explain(metric)))
            for case, metric in missed[:MAX_CASES_SHOWN]
        ),
    )
    if len(missed) > MAX_CASES_SHOWN:
        yield f"{len(missed) - MAX_CASES_SHOWN:,} more did not pass."


def _mean(row: dict[str, float | None]) -> str:
    interval = "" if row["low"] is None else f" ({row['low']:.3g} to {row['high']:.3g})"
    return "" if row["mean"] is None else f"{row['mean']:.3g}{interval}"


def _change(experiment: Experiment, baseline: Experiment | None, metric: Evaluator) -> str:
    if not baseline or not baseline.scores(metric.name):
        return ""
    drop = measure_drop(baseline, experiment, metric)
    if drop.obstacle:
        return f"not comparable: {drop.obstacle}"
    worse = f"; worse on {_text(', '.join(drop.worse))}" if drop.worse else ""
    return f"{drop.before:.3g} to {drop.after:.3g}, on {plural(drop.cases, 'case')}{worse}"


def _table(columns: tuple[str, ...], rows: Iterable[Iterable[object]]) -> str:
    lines = [f"| {' | '.join(map(str, row))} |" for row in (columns, ["---"] * len(columns), *rows)]
    return "\n".join(lines) if len(lines) > 2 else ""


def _text(text: str) -> str:
    """As a character reference, a sign is never markup. Inside `code`, GitHub makes no link, mention or emoji."""
    return f"<code>{_MARKUP.sub(lambda sign: f'&#{ord(sign[0])};', one_line(text))}</code>"
