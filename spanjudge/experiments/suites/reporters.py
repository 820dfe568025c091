"""The built-in reporters. Each needs the whole suite, so it has `finish` and no `report`."""

import os
from pathlib import Path
from xml.etree.ElementTree import Element, ElementTree, SubElement, indent

from spanjudge.experiments.database import StoreLike, open_store
from spanjudge.experiments.datasets.versions import stored_in
from spanjudge.experiments.display import one_line, show
from spanjudge.experiments.stored import ExperimentRow, RunRow, not_erased
from spanjudge.experiments.suites.baselines import replaced_by
from spanjudge.experiments.suites.results import SuiteResult

_SET_FOR_A_PULL_REQUEST = ("GITHUB_BASE_REF", "CI_MERGE_REQUEST_IID")  # by GitHub Actions and by GitLab CI


class ConsoleReporter:
    """Prints the counts for each metric, the cases that did not pass, and the gates."""

    def finish(self, result: SuiteResult) -> None:
        show(result)


class StoreReporter:
    """Keeps the suite's run as an experiment, to look at, to compare, and as a later run's baseline."""

    def __init__(self, store: StoreLike = None, *, update_baseline: bool | None = None) -> None:
        """By default a pull request moves no baseline on a server, where every branch would be held to its scores."""
        self.store = open_store(store)
        if update_baseline is None:
            update_baseline = not (self.store.url and any(map(os.environ.get, _SET_FOR_A_PULL_REQUEST)))
        self.update_baseline = update_baseline

    def finish(self, result: SuiteResult) -> None:
        experiment = result.experiment
        dataset = stored_in(
            self.store, result.dataset or [each.case for each in result.results if each.repetition == 1]
        )
        experiment.dataset, experiment.dataset_version, experiment.store = dataset.name, dataset.version, self.store
        # A first run has no baseline to meet, and there would never be one if that counted against it.
        is_good = all(gate.verdict == "passed" or gate.gate == "baseline" for gate in result.gates)
        replaced = replaced_by(experiment, result.metrics, self.store) if is_good and self.update_baseline else None
        about, runs = ExperimentRow.of(experiment), [*map(RunRow.of, experiment.runs.values())]
        erased = self.store.workspace.experiments.save(about, runs, verdict=result.verdict, replaces=replaced)
        if result.tracing and (entries := result.tracing.take(not_erased(experiment.runs.values(), erased))):
            self.store.workspace.lifecycle.store_requests(entries)


class JUnitReporter:
    """Writes JUnit XML, with a test for each case and metric. One reporter gathers all the suites that it is given to.

    The file is red exactly when the suite is: a miss that the gates allow is `skipped`, and a gate that is not met
    is a test of its own unless the cases already show it.
    """

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = Path(path)
        self._root = Element("testsuites")

    def finish(self, result: SuiteResult) -> None:
        suite = SubElement(self._root, "testsuite", name=one_line(result.name), time=_seconds(result.duration_ms))
        unmet = {(gate.metric, gate.verdict) for gate in result.gates}
        for case in result.results:
            for metric in case.metrics:
                test = _test(suite, f"{result.name}.{metric.name}", case.name, case.duration_ms)
                if not metric.outcome.passed:
                    tag, verdict = ("failure", "failed") if metric.outcome.failed else ("error", "inconclusive")
                    tag = tag if (metric.name, verdict) in unmet else "skipped"
                    SubElement(test, tag, message=one_line(case.explain(metric)), type=metric.outcome.status)
        for gate in result.gates:
            if gate.verdict != "passed" and gate.gate not in ("all_pass", "max_invalid"):
                test = _test(suite, f"{result.name}.{gate.metric or 'suite'}", f"gate {gate.gate}", None)
                SubElement(test, "failure" if gate.verdict == "failed" else "error", message=one_line(gate.detail))
        if result.verdict == "inconclusive" and suite.find("*/error") is None:
            SubElement(
                _test(suite, result.name, "gate max_invalid", None), "error", message="too few cases have a score"
            )
        for element in (suite, self._root):
            for count, tag in (("tests", "testcase"), ("failures", "failure"), ("errors", "error"), ("skipped",) * 2):
                element.set(count, str(len(element.findall(f".//{tag}"))))
        indent(self._root)
        self.path.parent.mkdir(parents=True, exist_ok=True)
        ElementTree(self._root).write(self.path, encoding="utf-8", xml_declaration=True)


def _test(suite: Element, group: str, name: str, duration_ms: float | None) -> Element:
    return SubElement(suite, "testcase", classname=one_line(group), name=one_line(name), time=_seconds(duration_ms))


def _seconds(duration_ms: float | None) -> str:
    return f"{(duration_ms or 0) / 1_000:.3f}"
