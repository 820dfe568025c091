"""A suite as pytest's tests: one for each case, and one for its gates."""

from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

import pytest

from spanjudge.experiments.datasets.examples import Example, read_examples
from spanjudge.experiments.datasets.versions import Dataset
from spanjudge.experiments.display import one_line
from spanjudge.experiments.suites.results import CaseResult, SuiteResult
from spanjudge.experiments.suites.running import Suite
from spanjudge.text import as_text

MAX_INPUT_CHARS = 2_000


class SuiteCollector(pytest.Collector):
    """The selected cases run together, when the first of their tests does."""

    def __init__(self, *, suite: Suite, **options: Any) -> None:
        super().__init__(**options)
        self.suite = suite if isinstance(suite.cases, Dataset) else replace(suite, cases=read_examples(suite.cases))
        self._cases: list[Example] = list(self.suite.cases)  # type: ignore[arg-type]
        # Each of pytest-xdist's workers collects every test, and does not know which it will be given.
        self._is_worker = hasattr(self.config, "workerinput")

    def collect(self) -> Iterator[pytest.Item]:
        for case in self._cases:
            yield _CaseItem.from_parent(self, name=one_line(case.id).replace("::", ":"), group=self, case=case)
        if self.suite.gates or not self._cases:
            yield _GatesItem.from_parent(self, name="(gates)", group=self)

    @cached_property
    def _selected(self) -> SuiteResult | Exception:
        """An error is kept too, or each test would pay for the suite again."""
        items = [item for item in self.session.items if item.parent is self]
        cases = [item.case for item in items if isinstance(item, _CaseItem)]
        is_whole = self._is_worker or len(cases) == len(self._cases) or len(cases) < len(items)
        try:
            return self.suite.run() if is_whole else self._run_part(cases)
        except Exception as error:
            return error

    def result(self) -> SuiteResult:
        if isinstance(self._selected, Exception):
            raise self._selected
        return self._selected

    def runs_of(self, case: Example) -> tuple[list[CaseResult], set[str]]:
        """The case's runs, and the metrics whose misses are the gates' to judge, or are allowed by them."""
        result = self._run_part([case]) if self._is_worker else self.result()
        unmet = {gate.metric for gate in result.gates if gate.verdict != "passed"}
        allowed = {metric.name for metric in result.metrics} - (set() if self._is_worker else unmet)
        return [each for each in result.results if each.case.id == case.id], allowed if self.suite.gates else set()

    def _run_part(self, cases: list[Example]) -> SuiteResult:
        """Gates and reporters are about the whole suite."""
        return replace(self.suite, cases=cases, gates=None, reporters=()).run()


class _SuiteItem(pytest.Item):
    def __init__(self, *, group: SuiteCollector, **options: Any) -> None:
        super().__init__(**options)
        self.group = group

    def reportinfo(self) -> tuple[Path, int, str]:
        return self.path, 0, f"{self.group.name}: {self.name}"


class _GatesItem(_SuiteItem):
    def runtest(self) -> None:
        if (result := self.group.result()).verdict != "passed":
            pytest.fail(str(result), pytrace=False)


class _CaseItem(_SuiteItem):
    def __init__(self, *, case: Example, **options: Any) -> None:
        super().__init__(**options)
        self.case = case

    def runtest(self) -> None:
        runs, allowed = self.group.runs_of(self.case)
        missed = [(run, metric) for run in runs for metric in run.metrics if not metric.outcome.passed]
        lines = [
            one_line(f"{each.outcome.status}: {each.name} on {run.name}: {run.explain(each)}") for run, each in missed
        ]
        if any(metric.name not in allowed for _, metric in missed):
            pytest.fail("\n".join([*lines, f"input: {as_text(self.case.input)[:MAX_INPUT_CHARS]!r}"]), pytrace=False)
        if missed:
            pytest.xfail(f"left to the suite's gates: {lines[0]}")
