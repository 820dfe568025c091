"""The built-in evaluators, by the names that `use:` takes."""

import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

from pydantic import BaseModel, Field, create_model

from spanjudge.evaluators import agent_checks, checks
from spanjudge.evaluators.binding import Need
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


def catalogue() -> Mapping[str, BuiltIn]:
    return {name: built_in(name) for name in built_in_names()}


@cache
def built_in_names() -> tuple[str, ...]:
    """A file added to `metrics/` is among them with no other change."""
    judges = sorted(BUILT_IN_METRICS.glob("*.yaml"))
    return (*(check.NAME for check in _CHECKS), Learned.NAME, Topic.NAME, *(path.stem for path in judges))


@cache
def built_in(name: str) -> BuiltIn:
    """One of those. A config pays only for the ones that it uses."""
    if name == Learned.NAME:
        summary = "What a model from `spanjudge train` says. Its file names its inputs, labels and direction."
        return BuiltIn(name, summary, "code", "neutral", {"output": False}, _LearnedOptions, Learned)
    if name == Topic.NAME:
        return BuiltIn(name, Topic.__doc__ or "", "code", "neutral", {"text": True}, _TopicOptions, Topic.bound)
    check = next((check for check in _CHECKS if name == check.NAME), None)
    return _check(check) if check else _judge(name)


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
    if name == "criteria":
        from spanjudge.evaluators.built_in_metrics import LLMCriteriaEvaluator  # with all the other judges

        options, make = _CriteriaOptions, LLMCriteriaEvaluator
    needs = input_needs(metric.template, metric.inputs)
    inputs = {key: need is not Need.OPTIONAL for key, need in needs.items() if key not in options.model_fields}
    return BuiltIn(name, metric.description, "llm", metric.optimization_direction, inputs, options, make)
