"""How close an answer is to other text: by shared words, or by embeddings."""

import functools
import itertools
import math
import re
import threading
import time
import unicodedata
from collections.abc import Mapping, Sequence
from importlib.util import find_spec
from typing import Annotated, Any

from pydantic import Field

from spanjudge.errors import UsageError
from spanjudge.evaluators.checks import Check
from spanjudge.evaluators.judge.client import Judge
from spanjudge.evaluators.result import EvaluationError, EvaluationResult, NotApplicable
from spanjudge.text import as_text, well_formed

Threshold = Annotated[float, Field(ge=0, le=1)]

LOCAL_MODEL = "sentence-transformers/all-MiniLM-L6-v2"
LOAD_AGAIN_AFTER_S = 600  # a download takes 12 s to fail
MAX_WORDS_SHOWN = 10
LONGEST_REMEMBERED = 24  # characters; longer runs without a space seldom come again

_UNSPACED = "\u0e00-\u0e7f\u3040-\u30ff\u3400-\u9fff"  # Thai, kana and Han are written without spaces.
_MARKS = "\u0300-\u036f\u0900-\u0963\u0966-\u0dff"  # `\w` leaves out the vowel signs of Indic scripts.
_WORD = re.compile(rf"([{_UNSPACED}]+)|\d+(?:[.,]\d+)*|(?:[^\W\d_{_UNSPACED}]|[{_MARKS}])+")
_FUNCTION_WORDS = frozenset(
    re.findall(
        r"\w+",
        """a about also an and any are as at be been being but by can could d did do does for from had has have he her
        his how if in into is it its ll m may of on or re s she should so some such t than that the their them then
        there these they this those to ve was were what when where which who will with would yes you your""",
    )
)


class WordOverlap(Check):
    """The share of the output's content words that occur in the reference: a rough, keyless sign of groundedness."""

    NAME = "word_overlap"

    def __init__(self, name: str | None = None, *, threshold: Threshold = 0.7) -> None:
        self.threshold = checked_threshold(threshold)
        super().__init__(name, threshold=self.threshold)

    def check(self, output: Any, reference: Any) -> EvaluationResult:
        claimed, known = _words(output), _words(reference)
        if not claimed or not known:
            raise NotApplicable(f"the {'reference' if claimed else 'output'} has no content words")
        new = [word for stem, word in claimed.items() if stem not in known]
        score = (len(claimed) - len(new)) / len(claimed)
        explanation = f"not in the reference: {', '.join(new[:MAX_WORDS_SHOWN])}" if new else None
        return EvaluationResult(score, "grounded" if score >= self.threshold else "ungrounded", explanation)


def _words(value: Any) -> dict[str, str]:
    """Content words by their stems. Unspaced scripts count in pairs of characters."""
    tokens = unicodedata.normalize("NFKC", _prose(value)).casefold().split()
    found = ((_remembered if len(token) <= LONGEST_REMEMBERED else _words_in)(token) for token in dict.fromkeys(tokens))
    return dict(itertools.chain.from_iterable(found))


def _words_in(token: str) -> list[tuple[str, str]]:
    words: list[tuple[str, str]] = []
    for match in _WORD.finditer(token):
        if match[1]:
            pairs = [match[1][start : start + 2] for start in range(max(1, len(match[1]) - 1))]
            words += zip(pairs, pairs, strict=True)
        elif (word := match[0]) not in _FUNCTION_WORDS:
            words.append((word.replace(",", "") if word[0].isdigit() else _stem(word), word))
    return words


_remembered = functools.lru_cache(maxsize=50_000)(_words_in)


def _stem(word: str) -> str:
    for ending in ("ing", "ed", "es", "s", "e"):
        if word.endswith(ending) and len(word) - len(ending) >= 3:
            return word.removesuffix(ending)
    return word


def _prose(value: Any) -> str:
    """The text inside a value, without JSON's escapes, which would glue an `n` to each line's first word."""
    if isinstance(value, Mapping):
        value = list(value.items())
    return " ".join(map(_prose, value)) if isinstance(value, list | tuple) else as_text(value)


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
        if isinstance(model, str) and not find_spec("fastembed"):
            raise UsageError(
                "semantic_similarity needs a judge that serves embeddings, or a local model: pip install fastembed"
            )
        super().__init__(name, model=model if isinstance(model, str) else None, threshold=self.threshold)
        if isinstance(model, Judge):
            self.function, self.is_async, self.kind, self.judge = self._ask, True, "llm", model

    def check(self, output: Any, expected: Any) -> EvaluationResult:
        assert isinstance(self.model, str)
        model = _local_model(self.model)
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


_loading = threading.Lock()
_models: dict[str, Any] = {}
_failures: dict[str, tuple[float, str]] = {}  # until when each stands, and its cause


def _local_model(name: str) -> Any:
    from fastembed import TextEmbedding

    with _loading:
        if name not in _models and (name not in _failures or _failures[name][0] < time.monotonic()):
            try:
                _models[name] = TextEmbedding(name)
            except Exception as error:
                _failures[name] = time.monotonic() + LOAD_AGAIN_AFTER_S, str(error)
    if name not in _models:
        raise EvaluationError(f"cannot load the embedding model {name}: {_failures[name][1]}", retryable=True)
    return _models[name]


def checked_threshold(threshold: float) -> float:
    if not 0 <= threshold <= 1:
        raise UsageError(f"threshold must be between 0 and 1, not {threshold}")
    return float(threshold)
