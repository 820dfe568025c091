"""The content words of a text, in scripts with spaces and without."""

import itertools
import re
import unicodedata
from collections.abc import Mapping
from typing import Any

from spanjudge.text import as_text

LONGEST_REMEMBERED = 24  # characters; longer runs without a space seldom come again
MOST_REMEMBERED = 50_000

# Thai, Lao, Burmese, Khmer, kana and Han are written without spaces.
_UNSPACED = "\u0e00-\u0eff\u1000-\u1049\u104c-\u109f\u1780-\u17d3"
_UNSPACED += "\u3005\u3040-\u30fa\u30fc-\u30ff\u3400-\u9fff\U00020000-\U000323af"
_HANGUL = "\uac00-\ud7a3"
_MARKS = "\u0300-\u036f\u0900-\u0963\u0966-\u0dff"  # `\w` leaves out the vowel signs of Indic scripts.
_OPTIONAL_VOWELS = re.compile("[\u0591-\u05bd\u05bf\u05c1\u05c2\u05c7\u0640\u064b-\u065f\u0670]")  # Hebrew's, Arabic's
_WORD = re.compile(rf"([{_UNSPACED}]+)|([{_HANGUL}]+)|\d+(?:[.,]\d+)*|(?:[^\W\d_{_UNSPACED}{_HANGUL}]|[{_MARKS}])+")
_FUNCTION_WORDS = frozenset(
    re.findall(
        r"\w+",
        """a about also an and any are as at be been being but by can could d did do does for from had has have he her
        his how if in into is it its ll m may of on or re s she should so some such t than that the their them then
        there these they this those to ve was were what when where which who will with would yes you your""",
    )
)
# Korean glues particles to nouns and endings to verbs, often several in a row.
_KOREAN_SUFFIXES = frozenset(
    re.findall(
        r"\w+",
        """은 는 이 가 을 를 의 에 에서 에게 께서 한테 로 으로 로서 로써 와 과 도 만 부터 까지 보다 처럼 마다 이나 랑 들
        하 할 한 함 해 했 되 될 된 됨 돼 됐 었 았 였 겠 인 예 고 며 으며 면 으면 지만 어 아 어서 아서 해서 하여 게 기
        다 요 니다 습니다 세요 십시오""",
    )
)
_KOREAN_FUNCTION_WORDS = frozenset({"수", "것", "있", "및", "등", "그", "저", "또", "그리", "그러나", "네"})
_FINAL_B = 17  # of the 28 ways in which a Hangul syllable can end


def content_words(value: Any) -> dict[str, str]:
    """Content words by their stems. Unspaced scripts and Korean stems count in pairs of characters."""
    tokens = unicodedata.normalize("NFKC", prose(value)).casefold().split()
    return dict(itertools.chain.from_iterable(map(_words_of.__getitem__, dict.fromkeys(tokens))))


def _words_in(token: str) -> list[tuple[str, str]]:
    words: list[tuple[str, str]] = []
    for match in _WORD.finditer(_OPTIONAL_VOWELS.sub("", token)):
        if match[1] or match[2]:
            run = match[1] or _korean_stem(match[2])
            pairs = [run[start : start + 2] for start in range(len(run) - 1 or 1)]
            words += zip(pairs, pairs, strict=True)
        elif (word := match[0]) not in _FUNCTION_WORDS:
            words.append((word.replace(",", "") if word[0].isdigit() else _stem(word), word))
    return words


class _Remembered(dict[str, list[tuple[str, str]]]):
    """The words of each token. One that it knows costs no Python code, which `lru_cache` with a size test would."""

    def __missing__(self, token: str) -> list[tuple[str, str]]:
        words = _words_in(token)
        if len(self) >= MOST_REMEMBERED:
            self.clear()
        if len(token) <= LONGEST_REMEMBERED:
            self[token] = words
        return words


_words_of = _Remembered()


def _stem(word: str) -> str:
    for ending in ("ing", "ed", "es", "s", "e"):
        if word.endswith(ending) and len(word) - len(ending) >= 3:
            return word.removesuffix(ending)
    return word


def _korean_stem(word: str) -> str:
    """Empty for a function word, and for a particle that follows a number or a word in another script."""
    if word.endswith("니다") and len(word) > 2 and word[-3] != "습" and (ord(word[-3]) - ord("가")) % 28 == _FINAL_B:
        word = word[:-3] + chr(ord(word[-3]) - _FINAL_B)  # this polite ending begins inside the stem's last syllable
    end = 0 if word in _KOREAN_SUFFIXES else len(word)
    while size := next((size for size in (3, 2, 1) if size < end and word[end - size : end] in _KOREAN_SUFFIXES), 0):
        end -= size
    return "" if word[:end] in _KOREAN_FUNCTION_WORDS else word[:end]


def prose(value: Any) -> str:
    """The text inside a value, without JSON's escapes, which would glue an `n` to each line's first word."""
    if isinstance(value, str):
        return value
    if isinstance(value, Mapping):
        value = list(value.items())
    return " ".join(map(prose, value)) if isinstance(value, list | tuple) else as_text(value)
