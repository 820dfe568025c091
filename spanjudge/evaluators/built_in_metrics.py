"""The built-in judges. Each is its file in `metrics/`, which is all that `use:` needs; here they get Python names."""

from typing import Unpack

from spanjudge.errors import UsageError
from spanjudge.evaluators.classification import MetricEvaluator, MetricOptions
from spanjudge.evaluators.judge.client import Judge
from spanjudge.evaluators.metric import built_in_metric


class HallucinationEvaluator(MetricEvaluator):
    METRIC = built_in_metric("hallucination")


class CorrectnessEvaluator(MetricEvaluator):
    METRIC = built_in_metric("correctness")


class DocumentRelevanceEvaluator(MetricEvaluator):
    METRIC = built_in_metric("document_relevance")


class ToolSelectionEvaluator(MetricEvaluator):
    METRIC = built_in_metric("tool_selection")


class ToolInvocationEvaluator(MetricEvaluator):
    METRIC = built_in_metric("tool_invocation")


class RelevanceEvaluator(MetricEvaluator):
    METRIC = built_in_metric("relevance")


class CoherenceEvaluator(MetricEvaluator):
    METRIC = built_in_metric("coherence")


class ConcisenessEvaluator(MetricEvaluator):
    METRIC = built_in_metric("conciseness")


class ToxicityEvaluator(MetricEvaluator):
    METRIC = built_in_metric("toxicity")


class RefusalEvaluator(MetricEvaluator):
    METRIC = built_in_metric("refusal")


class ResolutionEvaluator(MetricEvaluator):
    METRIC = built_in_metric("resolution")


class GoalReachedEvaluator(MetricEvaluator):
    METRIC = built_in_metric("goal_reached")


class InstructionsFollowedEvaluator(MetricEvaluator):
    METRIC = built_in_metric("instructions_followed")


class UserFrustrationEvaluator(MetricEvaluator):
    METRIC = built_in_metric("user_frustration")


class LLMCriteriaEvaluator(MetricEvaluator):
    """Whether the output has a quality that you name (`criteria`) and describe."""

    METRIC = built_in_metric("criteria")

    def __init__(
        self,
        model: Judge | str | None = None,
        criteria: str = "",
        description: str = "",
        **options: Unpack[MetricOptions],
    ) -> None:
        if not criteria:
            raise UsageError("name the quality to look for, such as criteria='professionalism'")
        options["name"] = options.get("name") or criteria
        options["constants"] = {"criteria": criteria, "description": description}
        super().__init__(model, **options)
        self.criteria, self.description = criteria, description


create_hallucination_evaluator = HallucinationEvaluator
create_correctness_evaluator = CorrectnessEvaluator
create_document_relevance_evaluator = DocumentRelevanceEvaluator
create_tool_selection_evaluator = ToolSelectionEvaluator
create_tool_invocation_evaluator = ToolInvocationEvaluator
create_relevance_evaluator = RelevanceEvaluator
create_coherence_evaluator = CoherenceEvaluator
create_conciseness_evaluator = ConcisenessEvaluator
create_toxicity_evaluator = ToxicityEvaluator
create_refusal_evaluator = RefusalEvaluator
create_resolution_evaluator = ResolutionEvaluator
create_goal_reached_evaluator = GoalReachedEvaluator
create_instructions_followed_evaluator = InstructionsFollowedEvaluator
create_user_frustration_evaluator = UserFrustrationEvaluator
create_criteria_evaluator = LLMCriteriaEvaluator
