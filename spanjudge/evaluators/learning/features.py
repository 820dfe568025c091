"""Turns an evaluator's inputs into numbers: their lengths, the words they share, and hashes of the answer's words."""

import functools
import itertools
import math
import re
import zlib
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from spanjudge.evaluators.binding import Binding, Need, compile_source
from spanjudge.evaluators.words import content_words, prose

MAX_INPUTS = 6  # each pair has features of its own
MAX_CHARS = 20_000  # of one input
FOLDS = 5  # into which examples are split, to predict each by the others
BUCKETS = 1_024  # few enough that each stands for countless words

USUAL_INPUTS = ("output", "reference", "expected", "input", "document", "query", "context")
_TOKEN = re.compile(r"\w+|[!?]")


class Features(NamedTuple):
    measures: list[float]
    buckets: list[int]  # in which the words of the first input fall


def input_order(names: Iterable[str]) -> list[str]:
    """The inputs that a model reads, the one that is judged first."""
    names = set(names)
    return [*(name for name in USUAL_INPUTS if name in names), *sorted(names.difference(USUAL_INPUTS))][:MAX_INPUTS]


def inputs_of(fields: Collection[str] | None, mapping: Mapping[str, str]) -> Binding:
    """Reads from a record what an evaluator with these fields and this mapping judges, without running its code."""
    mapped = {compile_source(path)[1] for path in mapping.values()}
    names = input_order({*mapping, *set(fields or ("output", "input", "reference")) - mapped})
    own = {name: path for name, path in mapping.items() if name in names}
    return Binding(dict.fromkeys(names, Need.OPTIONAL), own, takes_any=False)


def features(inputs: Mapping[str, Any], names: Sequence[str]) -> Features:
    """An input that is absent counts as empty."""
    texts = ["" if (value := inputs.get(name)) is None else prose(value)[:MAX_CHARS] for name in names]
    words = [set(content_words(text)) for text in texts]
    measures = []
    for text, own in zip(texts, words, strict=True):
        measures += [math.log1p(len(text)), float(not own)]
    for left, right in itertools.combinations(words, 2):
        shared = len(left & right)
        measures += [shared / (len(left) or 1), shared / (len(right) or 1), math.log1p(shared), float(not shared)]
    judged, *others = words
    new = judged.difference(*others)
    measures += [len(new) / (len(judged) or 1), math.log1p(len(new)), float(any(word[0].isdigit() for word in new))]
    # What another input adds to the rest, such as an expected answer to its question, and how much of it was said.
    for place, own in enumerate(others):
        added = own.difference(*others[:place], *others[place + 1 :]) or own
        said = len(added & judged)
        measures += [said / (len(added) or 1), float(said == len(added)), float(not said)]
    return Features(measures, list(set(map(_bucket, judged.union(_TOKEN.findall(texts[0].lower()))))))


@functools.lru_cache(maxsize=20_000)
def _bucket(word: str) -> int:
    return zlib.crc32(word.encode(errors="replace")) % BUCKETS
