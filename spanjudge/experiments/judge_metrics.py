"""Suite metrics that ask a judge."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from pydantic import BaseModel, ConfigDict, Field

from spanjudge.errors import UsageError
from spanjudge.evaluators.evaluator import Evaluator, Messages
from spanjudge.evaluators.judge.client import Judge, as_judge
from spanjudge.evaluators.judge.replies import ReplyFormat
from spanjudge.evaluators.result import EvaluationError, EvaluationResult
from spanjudge.evaluators.template import PromptTemplate
from spanjudge.evaluators.values import as_text
from spanjudge.experiments.metrics import comparing

_TEMPLATE = """{{instructions}}

{{#input}}
The application was asked:
<input>
{{input}}
</input>

{{/input}}
It answered:
<output>
{{output}}
</output>
{{#expected}}

What a good answer holds:
<expected>
{{expected}}
</expected>
{{/expected}}"""
_PROMPT = PromptTemplate(_TEMPLATE)
_FEEDBACK_FIELDS = ("reason", "feedback", "explanation", "reasoning")


class _Rating(BaseModel):
    model_config = ConfigDict(extra="forbid")

    feedback: str = Field(description="What is good and what is lacking, in a sentence or two.")
    score: float = Field(ge=0, le=1, description="From 0, useless, to 1, faultless.")


class _Rubric(Evaluator):
    """Has a judge fill in a pydantic model, which `passes` turns into a verdict."""

    def __init__(
        self, name: str, judge: Judge, schema: type[BaseModel], instructions: str, passes: Callable[[Any], Any] | float
    ) -> None:
        self._format, self._instructions, self._passes = ReplyFormat(schema), instructions, passes
        identity = [_TEMPLATE, self._format.schema, instructions, passes]
        super().__init__(self._ask, name=name, kind="llm", description=instructions, identity=identity, judge=judge)

    def prompt(self, inputs: Mapping[str, Any]) -> Messages:
        return self._format.messages(self._render(inputs))

    def _render(self, inputs: Mapping[str, Any]) -> Messages:
        texts = {key: as_text(value) for key, value in inputs.items() if value is not None}
        return _PROMPT.render({**texts, "instructions": self._instructions})

    async def _ask(self, output: Any, input: Any = None, expected: Any = None) -> EvaluationResult:
        assert self.judge
        messages = self._render({"input": input, "output": output, "expected": expected})
        answer = await self.judge.ask(messages, self._format)
        fields = answer.value.model_dump(mode="json")
        if callable(self._passes):
            score = passed = self._passes(answer.value)
            if passed not in (True, False):
                raise EvaluationError(f"`passes` must return True or False, not {passed!r:.80}")
        else:
            score, passed = fields["score"], fields["score"] >= self._passes
        feedback = as_text(next((fields[key] for key in _FEEDBACK_FIELDS if fields.get(key)), fields))
        metadata = answer.metadata | {"judgment": fields}
        return EvaluationResult(score, "passed" if passed else "failed", feedback, metadata)


def llm_judge(
    model: Judge | str,
    *,
    schema: type[BaseModel],
    passes: Callable[[Any], bool],
    instructions: str = "Assess the answer.",
    actual: Any = None,
    expected: Any = None,
    name: str = "llm_judge",
) -> Evaluator:
    """Have a judge fill in `schema`, and pass when `passes(judgment)`. The judgment is kept in the metadata."""
    if not (isinstance(schema, type) and issubclass(schema, BaseModel)):
        raise UsageError(f"schema must be a pydantic model class, not {schema!r:.80}")
    if not callable(passes):
        raise UsageError("passes must be a function of the judgment, such as `lambda judgment: judgment.passed`")
    return comparing(_Rubric(name, as_judge(model), schema, instructions, passes), actual, expected)


def llm_score(
    model: Judge | str,
    *,
    threshold: float,
    criteria: str | Sequence[str] = (),
    instructions: str = "Rate how well the answer serves the request.",
    actual: Any = None,
    expected: Any = None,
    name: str = "llm_score",
) -> Evaluator:
    """Have a judge give feedback and a score from 0 to 1, and pass when that reaches `threshold`."""
    if not 0 <= threshold <= 1:
        raise UsageError(f"threshold must be between 0 and 1, not {threshold}")
    if listed := [criteria] if isinstance(criteria, str) else criteria:
        instructions += "\nGo by these criteria:" + "".join(f"\n- {each}" for each in listed)
    return comparing(_Rubric(name, as_judge(model), _Rating, instructions, threshold), actual, expected)
