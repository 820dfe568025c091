"""The names that the package exports."""

from spanjudge.experiments.built_in_metrics import contains, exact_match, llm_judge, llm_score, semantic_similarity
from spanjudge.experiments.comparison import Comparison, compare_experiments
from spanjudge.experiments.datasets.examples import Example, read_examples
from spanjudge.experiments.datasets.from_traces import add_traces
from spanjudge.experiments.datasets.versions import Dataset, add_examples, create_dataset, get_dataset
from spanjudge.experiments.experiments import (
    async_evaluate_experiment,
    async_run_experiment,
    evaluate_experiment,
    run_experiment,
)
from spanjudge.experiments.metrics import EvalOutcome, as_experiment_evaluator, define_metric
from spanjudge.experiments.preference import Preference, async_compare_pairwise, compare_pairwise
from spanjudge.experiments.stored import Experiment, get_experiment
from spanjudge.experiments.suites.baselines import set_baseline
from spanjudge.experiments.suites.markdown import MarkdownReporter
from spanjudge.experiments.suites.reporters import ConsoleReporter, JUnitReporter, StoreReporter
from spanjudge.experiments.suites.results import SuiteResult
from spanjudge.experiments.suites.running import Suite, agent_eval_target, async_run_eval_suite, run_eval_suite
from spanjudge.experiments.suites.spec import Gates

__all__ = [
    "Comparison",
    "ConsoleReporter",
    "Dataset",
    "EvalOutcome",
    "Example",
    "Experiment",
    "Gates",
    "JUnitReporter",
    "MarkdownReporter",
    "Preference",
    "StoreReporter",
    "Suite",
    "SuiteResult",
    "add_examples",
    "add_traces",
    "agent_eval_target",
    "as_experiment_evaluator",
    "async_compare_pairwise",
    "async_evaluate_experiment",
    "async_run_eval_suite",
    "async_run_experiment",
    "compare_experiments",
    "compare_pairwise",
    "contains",
    "create_dataset",
    "define_metric",
    "evaluate_experiment",
    "exact_match",
    "get_dataset",
    "get_experiment",
    "llm_judge",
    "llm_score",
    "read_examples",
    "run_eval_suite",
    "run_experiment",
    "semantic_similarity",
    "set_baseline",
]
