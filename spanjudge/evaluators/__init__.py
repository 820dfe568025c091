"""Evaluators turn a record into an `EvaluationResult`, with code or with an LLM judge.

A failure is never a score: `Evaluator.attempt` ends in Scored, Skipped or Failed. This package knows nothing of
storage, and worker processes import it, so aiohttp, jsonschema and jsonpath-ng load only when they are used.
"""

from importlib import import_module
from typing import TYPE_CHECKING

from spanjudge.evaluators.agent_checks import MaxCost, MaxLatency, MaxSteps, NoLoops, NoToolErrors
from spanjudge.evaluators.checks import (
    ContainsAllKeywords,
    ContainsAnyKeyword,
    ContainsKeyword,
    ExactMatch,
    JSONParsable,
    MatchesJSONSchema,
    MatchesRegex,
)
from spanjudge.evaluators.classification import (
    ClassificationEvaluator,
    MetricEvaluator,
    create_classification_evaluator,
)
from spanjudge.evaluators.evaluator import Evaluator, bind_evaluator, create_evaluator
from spanjudge.evaluators.judge.client import LLM, Judge, OpenAIModel
from spanjudge.evaluators.learning.learned import Learned
from spanjudge.evaluators.metric import Metric, read_metric
from spanjudge.evaluators.result import (
    EvaluationError,
    EvaluationResult,
    Failed,
    NotApplicable,
    Outcome,
    Scored,
    Skipped,
)
from spanjudge.evaluators.similarity import SemanticSimilarity, WordOverlap
from spanjudge.evaluators.template import PromptTemplate
from spanjudge.evaluators.tool_arguments import ToolArgumentsValid
from spanjudge.evaluators.trajectory import TrajectoryMatch

if TYPE_CHECKING:
    from spanjudge.evaluators.built_in_metrics import (
        CoherenceEvaluator,
        ConcisenessEvaluator,
        CorrectnessEvaluator,
        DocumentRelevanceEvaluator,
        GoalReachedEvaluator,
        HallucinationEvaluator,
        InstructionsFollowedEvaluator,
        LLMCriteriaEvaluator,
        RefusalEvaluator,
        RelevanceEvaluator,
        ResolutionEvaluator,
        ToolInvocationEvaluator,
        ToolSelectionEvaluator,
        ToxicityEvaluator,
        UserFrustrationEvaluator,
        create_coherence_evaluator,
        create_conciseness_evaluator,
        create_correctness_evaluator,
        create_criteria_evaluator,
        create_document_relevance_evaluator,
        create_goal_reached_evaluator,
        create_hallucination_evaluator,
        create_instructions_followed_evaluator,
        create_refusal_evaluator,
        create_relevance_evaluator,
        create_resolution_evaluator,
        create_tool_invocation_evaluator,
        create_tool_selection_evaluator,
        create_toxicity_evaluator,
        create_user_frustration_evaluator,
    )
else:

    def __getattr__(name):
        """The built-in judges load on first use, since each parses its file."""
        if name not in __all__:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(import_module(f"{__name__}.built_in_metrics"), name)

    def __dir__():
        return sorted({*globals(), *__all__})


__all__ = [
    "LLM",
    "ClassificationEvaluator",
    "CoherenceEvaluator",
    "ConcisenessEvaluator",
    "ContainsAllKeywords",
    "ContainsAnyKeyword",
    "ContainsKeyword",
    "CorrectnessEvaluator",
    "DocumentRelevanceEvaluator",
    "EvaluationError",
    "EvaluationResult",
    "Evaluator",
    "ExactMatch",
    "Failed",
    "GoalReachedEvaluator",
    "HallucinationEvaluator",
    "InstructionsFollowedEvaluator",
    "JSONParsable",
    "Judge",
    "LLMCriteriaEvaluator",
    "Learned",
    "MatchesJSONSchema",
    "MatchesRegex",
    "MaxCost",
    "MaxLatency",
    "MaxSteps",
    "Metric",
    "MetricEvaluator",
    "NoLoops",
    "NoToolErrors",
    "NotApplicable",
    "OpenAIModel",
    "Outcome",
    "PromptTemplate",
    "RefusalEvaluator",
    "RelevanceEvaluator",
    "ResolutionEvaluator",
    "Scored",
    "SemanticSimilarity",
    "Skipped",
    "ToolArgumentsValid",
    "ToolInvocationEvaluator",
    "ToolSelectionEvaluator",
    "ToxicityEvaluator",
    "TrajectoryMatch",
    "UserFrustrationEvaluator",
    "WordOverlap",
    "bind_evaluator",
    "create_classification_evaluator",
    "create_coherence_evaluator",
    "create_conciseness_evaluator",
    "create_correctness_evaluator",
    "create_criteria_evaluator",
    "create_document_relevance_evaluator",
    "create_evaluator",
    "create_goal_reached_evaluator",
    "create_hallucination_evaluator",
    "create_instructions_followed_evaluator",
    "create_refusal_evaluator",
    "create_relevance_evaluator",
    "create_resolution_evaluator",
    "create_tool_invocation_evaluator",
    "create_tool_selection_evaluator",
    "create_toxicity_evaluator",
    "create_user_frustration_evaluator",
    "read_metric",
]
