"""Classification metrics: a prompt and its labels, written as one YAML file."""

import re
from functools import cache
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field, FiniteFloat, field_validator, model_validator

from spanjudge.errors import suggestion
from spanjudge.evaluators.evaluator import Direction
from spanjudge.evaluators.template import PromptTemplate
from spanjudge.yaml_files import Section, read_model

BUILT_IN_METRICS = Path(__file__).parent / "metrics"


def _valid_template(content: str) -> str:
    PromptTemplate(content)
    return content


AnyCaseDirection = Annotated[Direction, BeforeValidator(lambda word: word.lower() if isinstance(word, str) else word)]


class PromptMessage(Section):
    role: Literal["system", "user", "assistant"]
    content: Annotated[str, Field(min_length=1), AfterValidator(_valid_template)]


class MetricInput(Section):
    """What a metric may say about one of its placeholders."""

    description: str = ""
    may_be_empty: bool = False


def _described(value: Any) -> Any:
    return {"description": value} if isinstance(value, str) else value


class Metric(Section):
    """The content of a metric file."""

    name: str
    description: str
    optimization_direction: AnyCaseDirection
    messages: list[PromptMessage] = Field(min_length=1)
    choices: dict[Annotated[str, Field(min_length=1)], FiniteFloat] = Field(min_length=2)
    inputs: dict[str, Annotated[MetricInput, BeforeValidator(_described)]] = Field(default_factory=dict)

    @field_validator("name")
    @classmethod
    def _snake_case(cls, name: str) -> str:
        if not re.fullmatch(r"[a-z][a-z0-9_]*", name):
            raise ValueError(f"should be lower-case snake_case, such as tool_selection, not {name!r}")
        return name

    @model_validator(mode="after")
    def _inputs_are_placeholders(self) -> Self:
        self.template.require_placeholder()
        variables = self.template.variables
        for name in self.inputs.keys() - variables.keys():
            raise ValueError(f"inputs describes {name!r}, which is not a placeholder{suggestion(name, variables)}")
        return self

    @property
    def template(self) -> PromptTemplate:
        return PromptTemplate([message.model_dump() for message in self.messages])


def read_metric(path: Path | str) -> Metric:
    """Read and check a metric file."""
    return read_model(path, Metric)


@cache
def built_in_metric(name: str) -> Metric:
    return read_metric(BUILT_IN_METRICS / f"{name}.yaml")
