"""Turns texts into vectors, and vectors into the nearest topic. A model is made anew from its examples on each load."""

import re
import unicodedata
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import compress
from typing import Any, Self

import numpy as np
from scipy import sparse

from spanjudge.evaluators.embeddings import LOCAL_MODEL, embed_locally
from spanjudge.evaluators.judge.client import Judge
from spanjudge.evaluators.languages import may_be_english
from spanjudge.evaluators.runner import run_each
from spanjudge.text import well_formed

TFIDF = "tfidf"
NEW = "new"  # the label of a text that fits no topic
NO_TOPIC = -1

CHARS_READ = 1_000
CHARS_REDACTED = 2 * CHARS_READ  # so that what a rule would hide is not cut in two first
HASHED_NGRAMS = 2**16
UNRELATED = 0.1  # a cosine that shows no likeness, with any model
TEXTS_PER_CALL = 64
CALLS_AT_ONCE = 8

Matrix = Any  # a row for each text: an array of embeddings, or a sparse matrix of n-gram counts

_NUMBER = re.compile(r"\d+")
_WIDE = re.compile("[\u3040-\u30ff\u3400-\u9fff\uac00-\ud7a3]+")  # kana, Han and Hangul, where one sign is a syllable


def prepared(text: str, redact: Callable[[str], str] | None) -> str:
    """The part of a text that decides its topic. Numbers are mostly ids and amounts, so all count as one."""
    text = well_formed(text[:CHARS_REDACTED])
    text = unicodedata.normalize("NFKC", redact(text) if redact else text)
    return _NUMBER.sub("0", " ".join(text.split())[:CHARS_READ])


@dataclass(frozen=True)
class Vectors:
    """Those of some texts. Only vectors of one kind can be compared."""

    places: np.ndarray  # of the texts, among all that were embedded
    matrix: Matrix

    @property
    def are_ngrams(self) -> bool:
        return bool(sparse.issparse(self.matrix))

    def as_bytes(self) -> Iterator[bytes]:
        if not self.are_ngrams:
            return (row.tobytes() for row in self.matrix.astype("<f2"))
        pairs = np.column_stack([self.matrix.indices, self.matrix.data]).astype("<u2")
        return (row.tobytes() for row in np.split(pairs, self.matrix.indptr[1:-1]))


def _from_bytes(rows: Sequence[bytes], *, are_ngrams: bool) -> Matrix:
    if not are_ngrams:
        return np.frombuffer(b"".join(rows), "<f2").reshape(len(rows), -1).astype(np.float32)
    columns, counts = np.frombuffer(b"".join(rows), "<u2").reshape(-1, 2).T
    starts = np.cumsum([0, *(len(row) // 4 for row in rows)])
    return sparse.csr_matrix((counts.astype(np.float32), columns, starts), (len(rows), HASHED_NGRAMS))


def embed_here(embedder: str, texts: Sequence[str]) -> list[Vectors]:
    """With TF-IDF or the local model. That reads only English, so other texts get n-grams in any case."""
    is_readable = np.array([embedder == LOCAL_MODEL and may_be_english(text) for text in texts], bool)
    found = []
    if len(places := np.flatnonzero(is_readable)):
        found.append(Vectors(places, np.array(embed_locally([*compress(texts, is_readable)]))))
    if len(places := np.flatnonzero(~is_readable)):
        found.append(Vectors(places, _ngram_counts([*compress(texts, ~is_readable)])))
    return found


async def embed_by_judge(judge: Judge, texts: Sequence[str]) -> list[Vectors]:
    async def call(start: int) -> Matrix:
        return unit(np.array((await judge.embed(texts[start : start + TEXTS_PER_CALL])).value, np.float32))

    parts = await run_each(range(0, len(texts), TEXTS_PER_CALL), call, concurrency=CALLS_AT_ONCE)
    return [Vectors(np.arange(len(texts)), np.concatenate(parts))] if parts else []


def _ngram_counts(texts: Sequence[str]) -> Matrix:
    """Hashed, so that there is no vocabulary to keep."""
    from sklearn.feature_extraction.text import HashingVectorizer

    options = {"n_features": HASHED_NGRAMS, "alternate_sign": False, "norm": None, "dtype": np.float32}
    return HashingVectorizer(analyzer=_ngrams, **options).transform(texts)


def _ngrams(text: str) -> Iterator[str]:
    text = text.casefold()
    for run in _WIDE.findall(text):
        yield from (run[at : at + size] for size in (1, 2) for at in range(len(run) - size + 1))
    for word in map(" {} ".format, _WIDE.sub(" ", text).split()):
        yield from (word[at : at + size] for size in (3, 4, 5) for at in range(len(word) - size + 1))


def unit(matrix: Matrix) -> Matrix:
    """Each row at length 1. A row of zeros stays."""
    if sparse.issparse(matrix):
        return sparse.diags(1 / np.sqrt(matrix.power(2).sum(axis=1)).A1.clip(1e-9)) @ matrix
    return matrix / np.linalg.norm(matrix, axis=1, keepdims=True).clip(1e-9)


def sums_by(groups: np.ndarray, matrix: Matrix) -> np.ndarray:
    """The sum of the rows of each group, for groups numbered from 0."""
    sums = sparse.csr_matrix((np.ones(len(groups), np.float32), (groups, np.arange(len(groups))))) @ matrix
    return np.asarray(sums.toarray() if sparse.issparse(sums) else sums)


def likeness_to_others(matrix: Matrix, groups: np.ndarray) -> np.ndarray:
    """The cosine of each row, of length 1, with the centre of the rest of its group. 0 for a row on its own."""
    sums = sums_by(groups, matrix)
    with_all = np.asarray(matrix @ sums.T)[np.arange(len(groups)), groups]
    squared_rest = (sums**2).sum(axis=1)[groups] - 2 * with_all + 1
    return np.where(np.bincount(groups)[groups] > 1, (with_all - 1) / np.sqrt(squared_rest.clip(1e-6)), 0)


def weighting(examples: Matrix) -> Callable[[Matrix], Matrix]:
    """What makes vectors ready for comparing. N-grams count by how rare they are among the examples."""
    if not sparse.issparse(examples):
        return unit
    from sklearn.feature_extraction.text import TfidfTransformer

    return TfidfTransformer(sublinear_tf=True).fit(examples).transform  # type: ignore[no-any-return]


class Centres:
    """The topics among vectors of one kind. `topics` has each example's, of which at least one is not NO_TOPIC."""

    def __init__(self, examples: Matrix, topics: np.ndarray) -> None:
        self._weighted = weighting(examples)
        members = self._weighted(examples[topics != NO_TOPIC])
        self.topics, groups = np.unique(topics[topics != NO_TOPIC], return_inverse=True)
        self.matrix = unit(sums_by(groups, members))
        self._least_likeness = _least_likeness(members, groups)

    def nearest(self, vectors: Matrix) -> np.ndarray:
        likeness = np.asarray(self._weighted(vectors) @ self.matrix.T)
        return np.where(likeness.max(axis=1) >= self._least_likeness, self.topics[likeness.argmax(axis=1)], NO_TOPIC)


def _least_likeness(members: Matrix, groups: np.ndarray) -> float:
    """Where the least typical members are, kept a quarter to half of the way from any two texts to a typical member.

    Cosines have no common scale: unrelated texts are at 0.05 with one model, and at 0.7 with another.
    """
    any_two = float(np.square(members.mean(axis=0)).sum())
    likeness = likeness_to_others(members, groups)[np.bincount(groups)[groups] > 1]
    if not len(likeness):
        return min((1 + any_two) / 2, 0.7)
    least, low, typical = np.quantile(likeness, [0.005, 0.1, 0.5])
    between = np.clip(least, (3 * any_two + typical) / 4, (any_two + typical) / 2)
    return float(max(min(between, low - 0.01), UNRELATED))  # where all texts are alike, nine in ten must still fit


@dataclass(frozen=True)
class TopicModel:
    of: str  # input, output, or the name of the results whose explanations it groups
    embedder: str  # TFIDF, or a model's name
    judge: str | None  # that serves the model
    labels: Mapping[int, str]  # by topic
    centres: Mapping[bool, Centres]  # by whether they are of n-grams

    @classmethod
    def of_examples(
        cls,
        of: str,
        embedder: str,
        judge: str | None,
        labels: Mapping[int, str],
        examples: Iterable[tuple[bool, bytes, int]],
    ) -> Self:
        """An example says whether it is of n-grams, and has its vector and its topic."""
        examples, centres = list(examples), {}
        for kind in {bool(are_ngrams) for are_ngrams, _, topic in examples if topic != NO_TOPIC}:
            rows, topics = zip(*(example[1:] for example in examples if example[0] == kind), strict=True)
            centres[kind] = Centres(_from_bytes(rows, are_ngrams=kind), np.array(topics))
        return cls(of, embedder, judge, labels, centres)

    def assign(self, embedded: Sequence[Vectors]) -> list[str]:
        """A label for each text, in their order."""
        topics = np.full(sum(len(vectors.places) for vectors in embedded), NO_TOPIC)
        for vectors in embedded:
            if centres := self.centres.get(vectors.are_ngrams):
                topics[vectors.places] = centres.nearest(vectors.matrix)
        return [self.labels.get(topic, NEW) for topic in topics.tolist()]
