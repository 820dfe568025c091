"""The built-in evaluators, by the names that `use:` takes."""

import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

from pydantic import BaseModel, Field, create_model

from spanjudge.evaluators import agent_checks, checks
from spanjudge.evaluators.binding import Need
from spanjudge.evaluators.built_in_metrics import LLMCriteriaEvaluator
from spanjudge.evaluators.classification import MetricEvaluator, input_needs
from spanjudge.evaluators.evaluator import Direction, Evaluator, Kind
from spanjudge.evaluators.learning.learned import Learned
from spanjudge.evaluators.metric import BUILT_IN_METRICS, built_in_metric
from spanjudge.evaluators.similarity import SemanticSimilarity, WordOverlap
from spanjudge.evaluators.tool_arguments import ToolArgumentsValid
from spanjudge.evaluators.topics import Topic
from spanjudge.evaluators.trajectory import TrajectoryMatch
from spanjudge.yaml_files import Section

_CHECKS = (
    checks.ContainsKeyword,
    checks.ContainsAnyKeyword,
    checks.ContainsAllKeywords,
    checks.MatchesRegex,
    checks.ExactMatch,
    checks.JSONParsable,
    checks.MatchesJSONSchema,
    ToolArgumentsValid,
    TrajectoryMatch,
    agent_checks.NoLoops,
    agent_checks.NoToolErrors,
    agent_checks.MaxSteps,
    agent_checks.MaxCost,
    agent_checks.MaxLatency,
    WordOverlap,
    SemanticSimilarity,
)


@dataclass(frozen=True)
class BuiltIn:
    """`make` takes the options as keywords, and the judge, if it uses one, as `model`."""

    name: str
    description: str
    kind: Kind
    direction: Direction
    inputs: Mapping[str, bool]
    """Each input, and whether it is required."""
    options: type[BaseModel]
    make: Callable[..., Evaluator]
    can_hang: bool = False

    @property
    def options_schema(self) -> dict[str, Any]:
        return self.options.model_json_schema()


class _CriteriaOptions(Section):
    criteria: str = Field(min_length=1)
    description: str = ""


class _LearnedOptions(Section):
    model: str = Field(min_length=1)


class _TopicOptions(Section):
    of: str = Field(default="input", pattern=r"^[\w-]+$")


@cache
def catalogue() -> Mapping[str, BuiltIn]:
    """Every built-in. A file added to `metrics/` is in it with no other change."""
    judges = [_judge(path.stem) for path in sorted(BUILT_IN_METRICS.glob("*.yaml"))]
    summary = "What a model from `spanjudge train` says. Its file names its inputs, labels and direction."
    learned = BuiltIn(Learned.NAME, summary, "code", "neutral", {"output": False}, _LearnedOptions, Learned)
    topic = BuiltIn(Topic.NAME, Topic.__doc__ or "", "code", "neutral", {"text": True}, _TopicOptions, Topic.bound)
    return {built_in.name: built_in for built_in in [*map(_check, _CHECKS), learned, topic, *judges]}


def _check(check: type[checks.Check]) -> BuiltIn:
    # Aliases, because an option may have the name of one of BaseModel's methods.
    fields: dict[str, Any] = {
        f"{name}_": (
            str if name == "model" else each.annotation,
            Field(... if each.default is each.empty else each.default, alias=name),
        )
        for name, each in inspect.signature(check).parameters.items()
        if name != "name"
    }
    options = create_model(f"{check.__name__}Options", __base__=Section, **fields)
    inputs = check.input_names()
    return BuiltIn(check.NAME, check.summary(), "code", "maximize", inputs, options, check, check.CAN_HANG)


def _judge(name: str) -> BuiltIn:
    metric = built_in_metric(name)
    options: type[BaseModel] = Section
    make: Callable[..., Evaluator] = partial(MetricEvaluator, metric=metric)
    if name == LLMCriteriaEvaluator.NAME:
        options, make = _CriteriaOptions, LLMCriteriaEvaluator
    needs = input_needs(metric.template, metric.inputs)
    inputs = {key: need is not Need.OPTIONAL for key, need in needs.items() if key not in options.model_fields}
    return BuiltIn(name, metric.description, "llm", metric.optimization_direction, inputs, options, make)
