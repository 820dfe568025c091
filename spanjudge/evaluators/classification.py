"""Evaluators that ask a judge to pick a label."""

from collections.abc import Mapping, Sequence
from functools import cached_property
from itertools import islice, permutations
from pathlib import Path
from typing import Any, ClassVar, TypedDict, Unpack

from pydantic import BaseModel, ConfigDict, Field, JsonValue, ValidationError, create_model

from spanjudge.errors import UsageError
from spanjudge.evaluators.binding import Need
from spanjudge.evaluators.evaluator import Direction, Evaluator, Messages
from spanjudge.evaluators.judge.client import Judge, as_judge
from spanjudge.evaluators.judge.faults import Cause
from spanjudge.evaluators.judge.replies import LabelFormat
from spanjudge.evaluators.metric import Metric, MetricInput, read_metric
from spanjudge.evaluators.result import EvaluationError, EvaluationResult
from spanjudge.evaluators.shortening import ever_shorter
from spanjudge.evaluators.template import PromptTemplate
from spanjudge.text import as_text

Template = str | Sequence[Mapping[str, str]] | PromptTemplate
Choices = Mapping[str, float] | Sequence[str]

MAX_FORMER_ORDERS = 24  # every order of up to four labels
_LISTED_FIRST = {"factual", "answered", "non-toxic"}  # as in the built-in prompts, whose stored results must stay valid


class ClassificationEvaluator(Evaluator):
    """Has a judge pick one of `choices`, which map labels to scores. A list of labels gives no scores.

    The inputs are the template's placeholders, less the `constants`. An `input_schema` validates them first.
    """

    def __init__(
        self,
        name: str,
        llm: Judge | str | None = None,
        prompt_template: Template = (),
        choices: Choices = (),
        direction: Direction = "maximize",
        input_schema: type[BaseModel] | None = None,
        *,
        model: Judge | str | None = None,
        description: str = "",
        inputs: Mapping[str, MetricInput] | None = None,
        constants: Mapping[str, str] | None = None,
    ) -> None:
        self.llm = as_judge(llm or model)
        self.prompt_template, self.choices = PromptTemplate(prompt_template), _scores(choices)
        self.prompt_template.require_placeholder()
        self._format = LabelFormat(_in_order(self.choices))
        self._schema, self.described_inputs, self.constants = input_schema, inputs or {}, dict(constants or {})
        needs = input_needs(self.prompt_template, self.described_inputs)
        for field_name, field in input_schema.model_fields.items() if input_schema else ():
            needs[field_name] = Need.CONTENT if field.is_required() else Need.OPTIONAL
        super().__init__(
            self._classify,
            name=name,
            kind="llm",
            direction=direction,
            description=description,
            inputs={name: need for name, need in needs.items() if name not in self.constants},
            identity=self._identity_with(self._format),
            judge=self.llm,
        )

    def _identity_with(self, labels: LabelFormat) -> object:
        return [labels.messages(self.prompt_template.messages), self.choices, self.constants]

    def _former_identities(self) -> list[object]:
        orders = [*islice(permutations(self.choices), MAX_FORMER_ORDERS), sorted(self.choices)]
        return [self._identity_with(LabelFormat(order)) for order in orders]

    @cached_property
    def input_schema(self) -> type[BaseModel]:
        """The inputs as a pydantic model."""
        return self._schema or _input_schema(self.name, self.inputs, self.described_inputs)

    def prompt(self, inputs: Mapping[str, Any]) -> Messages:
        return self._format.messages(self._render(inputs))

    @property
    def reply_schema(self) -> Mapping[str, Any]:
        return self._format.schema

    async def _classify(self, /, **inputs: Any) -> EvaluationResult:
        shorter, marks = ever_shorter(inputs), {}
        while True:
            try:
                answer = await self.llm.ask(self._render(inputs), self._format)
            except EvaluationError as error:
                if not str(error).startswith(Cause.TOO_LONG) or (cut := next(shorter, None)) is None:
                    raise
                inputs, marks["truncated"] = cut
            else:
                label, explanation = answer.value
                return EvaluationResult(self.choices[label], label, explanation, answer.metadata | marks)

    def _render(self, inputs: Mapping[str, Any]) -> Messages:
        if self._schema:
            # A field typed `str` takes a list or an object too: as the text that the prompt would show.
            texts = {name for name, field in self._schema.model_fields.items() if field.annotation in (str, str | None)}
            given = {name: as_text(value) if name in texts else value for name, value in inputs.items()}
            try:
                inputs = {**inputs, **dict(self._schema.model_validate(given))}
            except ValidationError as invalid:
                problems = (f"{'.'.join(map(str, error['loc']))}: {error['msg']}" for error in invalid.errors())
                raise EvaluationError(f"the inputs do not fit the schema: {'; '.join(problems)}") from None
        return self.prompt_template.render({**inputs, **self.constants})


class MetricOptions(TypedDict, total=False):
    """What can be changed when an evaluator is made of a metric. `llm` is another name for `model`."""

    llm: Judge | str
    name: str | None
    choices: Choices
    prompt_template: Template
    optimization_direction: Direction
    constants: Mapping[str, str]


class MetricEvaluator(ClassificationEvaluator):
    """The evaluator of a metric, or of a metric file. A subclass can name its own as `METRIC`."""

    METRIC: ClassVar[Metric]
    NAME: ClassVar[str]
    PROMPT: ClassVar[PromptTemplate]
    CHOICES: ClassVar[dict[str, float]]
    DIRECTION: ClassVar[Direction]

    def __init_subclass__(cls) -> None:
        if metric := vars(cls).get("METRIC"):
            cls.NAME, cls.PROMPT = metric.name, metric.template
            cls.CHOICES, cls.DIRECTION = metric.choices, metric.optimization_direction
            cls.__doc__ = cls.__doc__ or metric.description
            schema = _input_schema(metric.name, input_needs(cls.PROMPT, metric.inputs), metric.inputs)
            setattr(cls, schema.__name__, schema)

    def __init__(
        self,
        model: Judge | str | None = None,
        *,
        metric: Metric | Path | str | None = None,
        **options: Unpack[MetricOptions],
    ) -> None:
        for unknown in options.keys() - MetricOptions.__annotations__.keys():
            raise TypeError(f"{type(self).__name__}() got an unexpected keyword argument {unknown!r}")
        metric = read_metric(metric) if isinstance(metric, Path | str) else metric or self.METRIC
        super().__init__(
            name=options.get("name") or metric.name,
            llm=model or options.get("llm"),
            prompt_template=options.get("prompt_template", metric.template),
            choices=options.get("choices", metric.choices),
            direction=options.get("optimization_direction", metric.optimization_direction),
            description=metric.description,
            inputs=metric.inputs,
            constants=options.get("constants"),
        )


def create_classification_evaluator(
    model: Judge | str | None = None,
    *,
    name: str,
    prompt_template: Template,
    choices: Choices,
    optimization_direction: Direction = "maximize",
    llm: Judge | str | None = None,
) -> ClassificationEvaluator:
    """A judge of your own, from a prompt and its labels."""
    return ClassificationEvaluator(name, model or llm, prompt_template, choices, optimization_direction)


def input_needs(template: PromptTemplate, described: Mapping[str, MetricInput]) -> dict[str, Need]:
    """A judge is not asked about an empty list, unless the metric says that one means something."""
    return {
        name: Need.FIELD
        if name in described and described[name].may_be_empty
        else (Need.CONTENT if is_required else Need.OPTIONAL)
        for name, is_required in template.variables.items()
    }


def _input_schema(name: str, needs: Mapping[str, Need], described: Mapping[str, MetricInput]) -> type[BaseModel]:
    fields: dict[str, Any] = {}
    for key, need in needs.items():
        field = Field(
            None if need is Need.OPTIONAL else ...,
            alias=key,
            description=described[key].description if key in described else None,
        )
        is_reserved = key.startswith(("_", "model_")) or hasattr(BaseModel, key)
        fields[f"input_{key}" if is_reserved else key] = JsonValue, field
    return create_model(f"{pascal_case(name)}InputSchema", __config__=ConfigDict(defer_build=True), **fields)


def pascal_case(name: str) -> str:
    return "".join(word.capitalize() for word in name.split("_"))


def _in_order(choices: Mapping[str, float | None]) -> list[str]:
    """The highest score first, so that the order in which they were written changes neither prompt nor version."""
    return sorted(choices, key=lambda label: (label not in _LISTED_FIRST, -(choices[label] or 0), label))


def _scores(choices: Choices) -> dict[str, float | None]:
    pairs = choices.items() if isinstance(choices, Mapping) else [(label, None) for label in choices]
    try:
        scores = {as_text(label): EvaluationResult(score).score for label, score in pairs}
    except EvaluationError as error:
        raise UsageError(f"choices: {error}") from None
    if len(scores) < 2 or isinstance(choices, str):
        raise UsageError("choices must map at least two labels to their scores")
    return scores
