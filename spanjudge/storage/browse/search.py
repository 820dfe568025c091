"""Searching for words or an id, and telling those from a filter."""

import json
import re
from dataclasses import replace

from spanjudge.storage.browse.lists import seqs_of_spans
from spanjudge.storage.filters import Filter, FilterError, parse_filter, quoted
from spanjudge.storage.lookup import members
from spanjudge.storage.reader import Reader
from spanjudge.storage.views import RELEASE_KEYS, literal
from spanjudge.text import as_hex_id

MAX_SEARCH_CHARS = 1_000

_SEARCHED = ("name", "input", "output", "status_message")
_FILTER_SIGNS = re.compile(r"(?i)[=<>\[]|\w\(.*[',]|\bi?like\s+'|\bis\s+(not\s+)?null\b|\bin\s*\(|^\w+\s+between\s+\d")


def read_box(text: str) -> tuple[str | None, str | None]:
    """What someone typed in the filter box, as a filter or else as words. Double quotes make it words."""
    text = text.strip()
    if re.fullmatch(r'(?s)".+"', text):
        return None, text[1:-1]
    is_filter = _FILTER_SIGNS.search(text) or (re.search(r"\w\(", text) and _is_filter(text))  # unlike "item(s)"
    return (text, None) if is_filter else (None, text or None)


def search_filter(words: str) -> str:
    """As much of a search as the filter language can say: the words in a span's texts, or one of its ids."""
    if len(words) > MAX_SEARCH_CHARS:
        raise FilterError(f"a search may have at most {MAX_SEARCH_CHARS:,} characters")
    tests = [f"regexp_matches({column}, {quoted(_pattern(words))})" for column in _SEARCHED]
    tests += [f"{column} = {quoted(words)}" for column in ("session_id", "user_id") if "\0" not in words]
    return " OR ".join([*tests, *filter(None, [_by_id(words)])])


def search(reader: Reader, words: str) -> Filter:
    """The spans that `search_filter` finds, those of such a release, and those that a person described so."""
    if (id := as_hex_id(words)) and "-" not in words:  # a UUID may also be an order's number, in the text
        is_stored = members(reader, "trace", [id]) if len(id) == 32 else seqs_of_spans(reader, [id])
        if is_stored:
            return parse_filter(_by_id(words))
    in_texts = parse_filter(search_filter(words))
    pattern = _pattern(words)
    release = literal(f'"({"|".join(map(_escaped, RELEASE_KEYS))})": ?"?{pattern}[",}}]')
    tests = [in_texts.sql, f"seq IN (SELECT seq FROM span_rows WHERE regexp_matches(resource, {release}))"]
    said = f"annotator = 'human' AND regexp_matches(concat_ws(chr(10), label, explanation), {literal(pattern)})"
    if reader.rows(f"SELECT 1 FROM annotation_rows WHERE {said} LIMIT 1"):
        for id, scopes in (("span_id", "'span', 'document'"), ("trace_id", "'trace'"), ("session_id", "'session'")):
            tests.append(f"{id} IN (SELECT {id} FROM current_annotations WHERE {said} AND scope IN ({scopes}))")
    return replace(in_texts, sql=f"coalesce({' OR '.join(tests)}, false)")


def _is_filter(text: str) -> bool:
    try:
        parse_filter(text)
    except FilterError:
        return False
    return True


def _by_id(words: str) -> str | None:
    id = as_hex_id(words)
    return id and f"{'trace_id' if len(id) == 32 else 'span_id'} = '{id}'"


def _pattern(words: str) -> str:
    """In any letter case, and each character as it is or as JSON text may spell it."""

    def spellings(character: str) -> str:
        in_json = {json.dumps(each)[1:-1] for each in (character, character.lower(), character.upper())}
        if character.isascii() and character in in_json:
            return _escaped(character)
        return f"(?:{'|'.join(map(_escaped, [character, *sorted(in_json)]))})"

    return f"(?i:{''.join(map(spellings, words))})"


def _escaped(text: str) -> str:
    return re.sub(r"[\\.+*?()|\[\]{}^$]", r"\\\g<0>", text).replace("\0", r"\x00")
