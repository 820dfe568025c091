"""How close an answer is to other text: by shared words, or by embeddings."""

import math
from collections.abc import Sequence
from typing import Annotated, Any

from pydantic import Field

from spanjudge.errors import UsageError
from spanjudge.evaluators.checks import Check
from spanjudge.evaluators.embeddings import LOCAL_MODEL, can_embed_locally, local_model
from spanjudge.evaluators.judge.client import Judge
from spanjudge.evaluators.result import EvaluationError, EvaluationResult, NotApplicable
from spanjudge.evaluators.words import content_words
from spanjudge.text import as_text, well_formed

Threshold = Annotated[float, Field(ge=0, le=1)]

MAX_WORDS_SHOWN = 10


class WordOverlap(Check):
    """The share of the output's content words that occur in the reference: a rough, keyless sign of groundedness."""

    NAME = "word_overlap"
    REVISION = 2

    def __init__(self, name: str | None = None, *, threshold: Threshold = 0.7) -> None:
        self.threshold = checked_threshold(threshold)
        super().__init__(name, threshold=self.threshold)

    def check(self, output: Any, reference: Any) -> EvaluationResult:
        claimed, known = content_words(output), content_words(reference)
        if not claimed or not known:
            raise NotApplicable(f"the {'reference' if claimed else 'output'} has no content words")
        new = [word for stem, word in claimed.items() if stem not in known]
        score = (len(claimed) - len(new)) / len(claimed)
        explanation = f"not in the reference: {', '.join(new[:MAX_WORDS_SHOWN])}" if new else None
        return EvaluationResult(score, "grounded" if score >= self.threshold else "ungrounded", explanation)


class SemanticSimilarity(Check):
    """The cosine of the embeddings of the output and the expected answer.

    `model` is a judge that serves embeddings, or the name of a model that the fastembed extra runs locally.
    """

    NAME = "semantic_similarity"

    def __init__(
        self, model: Judge | str = LOCAL_MODEL, name: str | None = None, *, threshold: Threshold = 0.7
    ) -> None:
        self.model, self.threshold = model, checked_threshold(threshold)
        if not isinstance(model, Judge | str):
            raise UsageError(f"model must be a judge, such as LLM(model=...), or a model's name, not {model!r:.60}")
        if isinstance(model, str) and not can_embed_locally():
            raise UsageError(
                "semantic_similarity needs a judge that serves embeddings, or a local model: pip install fastembed"
            )
        super().__init__(name, model=model if isinstance(model, str) else None, threshold=self.threshold)
        if isinstance(model, Judge):
            self.function, self.is_async, self.kind, self.judge = self._ask, True, "llm", model

    def check(self, output: Any, expected: Any) -> EvaluationResult:
        assert isinstance(self.model, str)
        model = local_model(self.model)
        vectors = [_embedding(model, text).tolist() for text in _texts(output, expected)]
        return self._compare(vectors, {"model": self.model})

    async def _ask(self, output: Any, expected: Any) -> EvaluationResult:
        assert self.judge
        answer = await self.judge.embed(_texts(output, expected))
        return self._compare(answer.value, answer.metadata)

    def _compare(self, vectors: Sequence[Sequence[float]], metadata: dict[str, Any]) -> EvaluationResult:
        left, right = vectors
        lengths = math.hypot(*left) * math.hypot(*right)
        if not 0 < lengths < math.inf:
            raise EvaluationError("an embedding is all zeros, or is not finite", metadata=metadata)
        score = max(-1.0, min(1.0, math.fsum(a * b for a, b in zip(left, right, strict=True)) / lengths))
        return EvaluationResult(score, "similar" if score >= self.threshold else "dissimilar", metadata=metadata)


def _texts(output: Any, expected: Any) -> list[str]:
    # Embeddings endpoints refuse an empty string.
    return [well_formed(as_text(value)) or " " for value in (output, expected)]


def _embedding(model: Any, text: str) -> Any:
    """A model ignores text past its token limit, so a longer one is read in parts, each weighted by its length."""
    if (tokens := model.token_count(text)) < model.token_count(f"{text} a"):
        return tokens * next(iter(model.embed(text)))
    middle = len(text) // 2
    cut = text.rfind(" ", middle // 2, middle) + 1 or middle
    return _embedding(model, text[:cut]) + _embedding(model, text[cut:])


def checked_threshold(threshold: float) -> float:
    if not 0 <= threshold <= 1:
        raise UsageError(f"threshold must be between 0 and 1, not {threshold}")
    return float(threshold)
