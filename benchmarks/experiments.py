"""How fast suites and experiments run: `python -m benchmarks.experiments`."""

import json
import tempfile
import time

from spanjudge import Store, exact_match, run_eval_suite, run_experiment


def _cases(count: int) -> list[dict[str, str]]:
    return [{"id": f"case-{n}", "input": f"question {n}", "expected": f"QUESTION {n}"} for n in range(count)]


def _shout(input: str) -> str:
    return input.upper()


def suite_cases_per_s(count: int = 20_000) -> float:
    """A trivial sync target and `exact_match`, with default settings."""
    cases, began = _cases(count), time.perf_counter()
    result = run_eval_suite(name="trivial", cases=cases, target=_shout, metrics=[exact_match()])
    seconds = time.perf_counter() - began
    assert result.passed == count
    return count / seconds


def experiment_cases_per_s(count: int = 20_000) -> float:
    """The same, until the dataset and every run are stored and every trace is in the inbox."""
    with tempfile.TemporaryDirectory() as folder:
        cases, store, began = _cases(count), Store(folder), time.perf_counter()
        experiment = run_experiment(cases, _shout, [exact_match()], store=store, print_summary=False)
        seconds = time.perf_counter() - began
        assert sum(experiment.scores("exact_match").values()) == count
        assert store.rows("SELECT count(*) AS n FROM spans") == [{"n": count}]
    return count / seconds


def sleeping_tasks_s(count: int = 200, concurrency: int = 20) -> float:
    """Sync tasks that each sleep 0.1 s; one second is the least possible."""

    def sleep(input: str) -> str:
        time.sleep(0.1)
        return input

    with tempfile.TemporaryDirectory() as folder:
        store, began = Store(folder), time.perf_counter()
        run_experiment(_cases(count), sleep, concurrency=concurrency, store=store, print_summary=False)
        return time.perf_counter() - began


def figures() -> dict[str, float]:
    experiment_cases_per_s(10)  # Imports are not what is measured.
    rates = {
        f"{measure.__name__}_at_{count}": round(measure(count))
        for measure in (suite_cases_per_s, experiment_cases_per_s)
        for count in (10_000, 100_000)
    }
    return rates | {"sleeping_tasks_s": round(sleeping_tasks_s(), 2)}


if __name__ == "__main__":
    print(json.dumps(figures(), indent=2))
