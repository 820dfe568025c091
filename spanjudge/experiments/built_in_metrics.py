"""The suite metrics that come with spanjudge: three that compare, and two that ask a judge."""

import re
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

from pydantic import BaseModel, ConfigDict, Field

from spanjudge.errors import UsageError
from spanjudge.evaluators.checks import Check, ExactMatch, comparable
from spanjudge.evaluators.embeddings import LOCAL_MODEL
from spanjudge.evaluators.evaluator import Evaluator, Messages
from spanjudge.evaluators.judge.client import Judge, as_judge
from spanjudge.evaluators.judge.replies import ReplyFormat
from spanjudge.evaluators.result import EvaluationError, EvaluationResult, NotApplicable, Verdict
from spanjudge.evaluators.similarity import SemanticSimilarity, checked_threshold
from spanjudge.evaluators.template import PromptTemplate
from spanjudge.experiments.metrics import comparing
from spanjudge.text import as_text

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


class _Contains(Check):
    """Whether the output contains what is expected."""

    NAME = "contains"
    REVISION = 2

    def __init__(self, name: str, case_sensitive: bool) -> None:
        self._fold = partial(comparable, case_sensitive=case_sensitive)
        super().__init__(name, case_sensitive=case_sensitive)

    def check(self, output: Any, expected: Any) -> Verdict:
        wanted, text = expected if isinstance(expected, list | tuple) else [expected], as_text(output)
        if not wanted or "" in wanted:
            raise NotApplicable("the expected text is empty, and every output contains that")
        absent = [each for each in wanted if not self._holds(text, each)]
        return Verdict(not absent, f"did not find {', '.join(map(repr, absent))}" if absent else None)

    def _holds(self, text: str, part: Any) -> bool:
        if isinstance(part, re.Pattern):
            return re.search(comparable(part.pattern), comparable(text), part.flags) is not None
        return self._fold(as_text(part)) in self._fold(text)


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

    @property
    def reply_schema(self) -> Mapping[str, Any]:
        return self._format.schema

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


def exact_match(expected: Any = None, *, actual: Any = None, name: str = "exact_match", **options: bool) -> Evaluator:
    """Pass when the output equals the case's `expected`. The options are those of `ExactMatch`.

    Here and in the other metrics, `actual` and `expected` stand in for those two. Each is a value, or a selector: a
    function that takes its inputs as a metric does.
    """
    return comparing(ExactMatch(name, **options), actual, expected)


def contains(
    expected: Any = None, *, actual: Any = None, name: str = "contains", case_sensitive: bool = True
) -> Evaluator:
    """Pass when the output holds the expected text, a match of a compiled regex, or each one in a list of those."""
    return comparing(_Contains(name, case_sensitive), actual, expected)


def semantic_similarity(
    model: Judge | str = LOCAL_MODEL,
    *,
    threshold: float = 0.7,
    actual: Any = None,
    expected: Any = None,
    name: str = "semantic_similarity",
) -> Evaluator:
    """Pass when the cosine between the embeddings of the output and the expected answer reaches `threshold`."""
    return comparing(SemanticSimilarity(model, name, threshold=threshold), actual, expected)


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
    checked_threshold(threshold)
    if listed := [criteria] if isinstance(criteria, str) else criteria:
        instructions += "\nGo by these criteria:" + "".join(f"\n- {each}" for each in listed)
    return comparing(_Rubric(name, as_judge(model), _Rating, instructions, threshold), actual, expected)
