"""The suites that `spanjudge test` runs: those of the config, and those in Python files."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from spanjudge.errors import UsageError
from spanjudge.evaluators.evaluator import Evaluator
from spanjudge.evaluators.spec import import_beside
from spanjudge.experiments.datasets.examples import read_examples
from spanjudge.experiments.datasets.versions import get_dataset
from spanjudge.experiments.suites.gates import validate_gates
from spanjudge.experiments.suites.running import Suite
from spanjudge.experiments.suites.spec import SuiteSpec

if TYPE_CHECKING:
    from spanjudge.store import Store


def build_suite(name: str, spec: SuiteSpec, metrics: Sequence[Evaluator], base_dir: Path, store: "Store") -> Suite:
    """The suite of a config entry. This reads its cases and imports its target."""
    validate_gates(spec.gates, metrics, spec.repetitions)
    source = base_dir / spec.cases if isinstance(spec.cases, Path) else spec.cases or []
    return Suite(
        name=name,
        cases=get_dataset(spec.dataset, spec.version, store=store)
        if spec.dataset is not None
        else read_examples(source, input_keys=spec.input_keys, expected_keys=spec.expected_keys),
        target=import_beside(spec.target, base_dir),
        metrics=metrics,
        repetitions=spec.repetitions,
        concurrency=spec.concurrency,
        timeout=spec.timeout,
        gates=spec.gates,
    )


def suites_in(path: Path) -> list[Suite]:
    """Import a Python file, and give each `Suite` that it holds at its top level, alone or in a list."""
    if not path.is_file():
        raise UsageError(f"there is no file {path}")
    values = import_beside(f"{path.stem}:__dict__", path.parent).values()
    members = (each for value in values for each in (value if isinstance(value, list | tuple) else [value]))
    if suites := list({id(each): each for each in members if isinstance(each, Suite)}.values()):
        return suites
    raise UsageError(f"{path} defines no suite: add `suite = Suite(name=..., cases=..., target=..., metrics=...)`")
