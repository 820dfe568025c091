"""Replaces what the `redact` rules find with a mark such as `[REDACTED:email]`. JSON stays JSON."""

import bisect
import functools
import json
import re
import unicodedata
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any
from urllib.parse import unquote

from spanjudge.privacy.policy import Redaction, policy_at
from spanjudge.privacy.rules import FINDERS, matches, names_a_phone
from spanjudge.storage.pseudonyms import MARK, PSEUDONYM

Redact = Callable[[str], str]
Found = tuple[int, int, str]  # from, to, and the rule's name

MAX_JSON_IN_JSON = 8  # deeper than that, it is read as plain text
REMEMBERED_CHARS = 4_096

_SMALLEST_CARD, _SMALLEST_PHONE = 10**12, 10**6
_AS_PHONE = "tel:"
_JSON_START = re.compile(r'\s*[\[{"]')
_JSON_VALUE = re.compile(r'"(?:[^"\\]++|\\.)*+"(?=\s*(?P<colon>:)?)|-?[0-9][0-9.eE+-]*')
# Other spellings of one character. Escapes get escaped in turn, hence the runs of backslashes and of %25.
_ESCAPE = re.compile(
    r"""[\\%\uff0b\uff0d\uff0e\uff10-\uff19\uff20-\uff3a\uff41-\uff5a]  # a set at the start makes the search quick
        (?: (?<=\\) \\*+ (?: u([0-9a-fA-F]{4}) | x([0-9a-fA-F]{2}) | ([nrtbf"'/]?) )
          | (?<=%) (?:25){0,3} (?: [c-fC-F][0-9a-fA-F] (?:%(?:25){0,3}[89abAB][0-9a-fA-F]){1,3} | [0-9a-fA-F]{2} )
          | (?<![\\%]) )  # full-width, as typed in East Asia""",
    re.VERBOSE,
)
_OWN_MARK = re.compile(rf"{PSEUDONYM}|\[REDACTED:(?:{'|'.join(FINDERS)})\]")
_CONTROLS = {"n": "\n", "r": "\r", "t": "\t", "b": "\b", "f": "\f"}


@functools.lru_cache(maxsize=2)  # one for values, and one for attributes' names
def redactor(redaction: Redaction) -> Redact:
    redact = _Redactor(redaction).redact
    remembered = functools.lru_cache(maxsize=4_096)(redact)  # libraries record one message several times
    return lambda text: remembered(text) if len(text) <= REMEMBERED_CHARS else redact(text)


def redactor_at(data: Path) -> Redact | None:
    """For the rules that a data folder has now, whether they apply before storage or only before a judge."""
    redaction = policy_at(data).redaction
    return redactor(redaction) if redaction else None


def redacted(value: Any, redact: Redact | None, key: str = "") -> Any:
    """Plain data with all its text redacted, keys too. `key` is the one that it stands under."""
    if redact is None:
        return value
    if isinstance(value, str):
        return _under(key, value, redact)
    if isinstance(value, list):
        return [redacted(item, redact, key) for item in value]
    if isinstance(value, dict):
        return {redact(name): redacted(item, redact, name) for name, item in value.items()}
    if isinstance(value, int | float) and _SMALLEST_PHONE <= value < 10**19 and value == (whole := int(value)):
        may_match = whole >= _SMALLEST_CARD or names_a_phone(key)
        return hidden if may_match and (hidden := _under(key, str(whole), redact)) != str(whole) else value
    return value


def _under(key: str, text: str, redact: Redact) -> str:
    """Bare digits are a phone number if their key says so, as they are after such a word."""
    hidden = redact(text)
    if hidden[:1] in "+(0123456789" and names_a_phone(key):
        with_word = redact(_AS_PHONE + hidden)
        return with_word.removeprefix(_AS_PHONE) if with_word.startswith(_AS_PHONE) else hidden
    return hidden


class _Redactor:
    def __init__(self, redaction: Redaction) -> None:
        self._finders = [(name, matches(re.compile(pattern))) for name, pattern in redaction.patterns]
        self._finders += [(name, find) for name, find in FINDERS.items() if name in redaction.rules]
        self._has_patterns = bool(redaction.patterns)

    def redact(self, text: str, depth: int = 0) -> str:
        found = sorted([*self._find(text), *self._find_behind_escapes(text)])
        if found and MARK in text:
            found = _outside_marks(text, found)
        # A user's pattern may be anchored, and so match a value where it does not match the whole.
        if (found or self._has_patterns) and depth < MAX_JSON_IN_JSON and _is_json(text):
            return self._in_json(text, functools.partial(self.redact, depth=depth + 1))
        return _marked(text, found) if found else text

    @staticmethod
    def _in_json(document: str, redact: Redact) -> str:
        key = ""

        def replaced(value: re.Match[str]) -> str:
            nonlocal key
            written = value.group()
            text = json.loads(written, strict=False) if written.startswith('"') else written
            if value["colon"]:
                key, hidden = text, redact(text)
            else:
                hidden = _under(key, text, redact)
            if hidden == text:
                return written
            return json.dumps(hidden, ensure_ascii=False).encode(errors="backslashreplace").decode()  # half an emoji

        return _JSON_VALUE.sub(replaced, document)

    def _find(self, text: str) -> list[Found]:
        return [(start, end, name) for name, find in self._finders for start, end in find(text)]

    def _find_behind_escapes(self, text: str) -> Iterator[Found]:
        """For JSON that is cut short or quoted in prose, for Python's reprs, and for URLs."""
        if text.isascii() and "\\" not in text and "%" not in text:
            return
        plain, escapes = _ESCAPE.subn(_unescaped, text)
        if not escapes or not (found := self._find(plain)):
            return
        # Each escape became one character. From `places[n]` on, the text is `saved[n]` longer than what was searched.
        places, saved = [0], [0]
        for escape in _ESCAPE.finditer(text):
            places.append(escape.start() - saved[-1] + 1)
            saved.append(saved[-1] + len(escape.group()) - 1)
        for *ends, name in found:
            start, end = (at + saved[bisect.bisect_right(places, at) - 1] for at in ends)
            yield start, end, name


def _unescaped(escape: re.Match[str]) -> str:
    if code := escape[1] or escape[2]:
        return chr(int(code, 16))
    if escape[0].startswith("%"):
        char = unquote(re.sub("%(?:25)+(?=..)", "%", escape[0]), errors="ignore")
        return char if len(char) == 1 else "_"
    if not escape[0].startswith("\\"):
        return unicodedata.normalize("NFKC", escape[0])
    return _CONTROLS.get(escape[3], escape[3]) or "\\"


def _is_json(text: str) -> bool:
    try:
        return bool(_JSON_START.match(text)) and json.loads(text, strict=False, parse_int=str) is not None
    except (ValueError, RecursionError):
        return False


def _outside_marks(text: str, found: list[Found]) -> list[Found]:
    """So that redacting twice changes nothing, whatever a user's pattern matches."""
    marks = [(-1, -1), *(mark.span() for mark in _OWN_MARK.finditer(text))]
    return [each for each in found if each[1] > marks[bisect.bisect_right(marks, (each[0], len(text))) - 1][1]]


def _marked(text: str, found: list[Found]) -> str:
    """Matches that overlap become one mark."""
    parts, position = [], 0
    for start, end, name in found:
        if start >= position:
            parts += [text[position:start], f"{MARK}{name}]"]
        position = max(position, end)
    return "".join([*parts, text[position:]])
