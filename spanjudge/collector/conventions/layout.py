"""Work out, from a span's attribute keys alone, which of them feed which field.

A service sends the same few sets of keys over and over, so each set is worked out once, and reading a span then costs
only the look-ups that it needs.
"""

import re
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache, partial
from operator import itemgetter
from typing import Any, NamedTuple

from spanjudge.collector.conventions.values import Attributes

Parser = Callable[[Any], Any]

_MAX_LAYOUTS = 512
_MAX_CACHED_KEY_CHARS = 16_384
_MAX_REMEMBERED_CHARS = 1_024
_REPEATED = ("kind", "model", "provider", "session_id", "user_id")  # many spans take these from the same few texts
_INDEXED = re.compile(r"(.+?)\.([0-9]{1,9})(?:\.(.+))?", re.S)
# Segments that only say what an item is: the "message" of `llm.input_messages.0.message.role`.
_WRAPPERS = re.compile(
    r"\A(?:(?:message|message_content|tool_call|function|document|tool|embedding|prompt|completion)\.)+"
)


class Source(NamedTuple):
    """Where a convention keeps a field."""

    key: str
    prepare: Parser | None = None  # runs before the field's own parser
    indexed: bool = False  # the value is a list of objects, spread over the keys `{key}.0.x`, `{key}.1.x`...


# For each field, its sources, best first. A bare key is a source with nothing to prepare.
Convention = Mapping[str, Sequence[str | Source]]


class _Rule(NamedTuple):
    rank: int
    convention: str | None
    field: str
    parse: Parser


class _Layout(NamedTuple):
    convention: str | None
    steps: list[tuple[str, Callable[[Attributes], Any], Parser]]


class _Item(NamedTuple):
    """The keys of one item of an indexed list."""

    keys: list[tuple[str, str]]
    lists: list[tuple[str, list["_Item"]]]


class FieldReader:
    """Reads each field from the first convention that has a usable value for it, since real spans mix conventions."""

    def __init__(self, conventions: Sequence[tuple[str | None, Convention]], parsers: Mapping[str, Parser]) -> None:
        self._layouts: dict[tuple[str, ...], _Layout] = {}
        self._rules: dict[tuple[str, bool], list[_Rule]] = {}
        sources = (
            (name, field, Source(source) if isinstance(source, str) else source)
            for name, convention in conventions
            for field in convention
            for source in convention[field]
        )
        for rank, (name, field, source) in enumerate(sources):
            parse = partial(_chain, source.prepare, parsers[field]) if source.prepare else parsers[field]
            if field in _REPEATED and (source.prepare or field == "kind"):
                parse = _remembering(parse)
            self._rules.setdefault((source.key, source.indexed), []).append(_Rule(rank, name, field, parse))

    def read(self, attributes: Attributes) -> dict[str, Any]:
        """The fields that have a value, and under "convention" the name of the main convention."""
        keys = tuple(attributes)
        convention, steps = self._layouts.get(keys) or self._learn(keys)
        found: dict[str, Any] = {"convention": convention}
        for field, get, parse in steps:
            # An empty text gives way to a later source that has more.
            if (field not in found or found[field] == "") and (value := parse(get(attributes))) is not None:
                found[field] = value
        return found

    def _learn(self, keys: tuple[str, ...]) -> _Layout:
        plain, lists = _split([(key, key) for key in keys])
        matches: list[tuple[_Rule, Callable[[Attributes], Any]]] = []
        for _, key in plain:
            matches += [(rule, itemgetter(key)) for rule in self._rules.get((key, False), ())]
        for prefix, items in lists.items():
            matches += [(rule, partial(_fill, _items(items))) for rule in self._rules.get((prefix, True), ())]
        matches.sort(key=lambda match: match[0].rank)
        # The main convention is the one that says what kind of span this is.
        named = sorted((rule for rule, _ in matches if rule.convention), key=lambda rule: rule.field != "kind")
        layout = _Layout(
            named[0].convention if named else None, [(rule.field, get, rule.parse) for rule, get in matches]
        )
        if sum(map(len, keys)) <= _MAX_CACHED_KEY_CHARS:
            if len(self._layouts) >= _MAX_LAYOUTS:
                self._layouts.clear()
            self._layouts[keys] = layout
        return layout


def with_plain_keys(item: Attributes) -> Attributes:
    """An item of a list that was sent whole, keyed as an indexed one is: `message.role` becomes `role`."""
    return {_WRAPPERS.sub("", key): value for key, value in item.items()}


def _remembering(parse: Parser) -> Parser:
    remembered = lru_cache(maxsize=256)(parse)
    return lambda value: (
        remembered(value) if type(value) is str and len(value) <= _MAX_REMEMBERED_CHARS else parse(value)
    )


def _chain(prepare: Parser, parse: Parser, value: Any) -> Any:
    return parse(prepare(value))


_Paths = list[tuple[str, str]]  # what is left of a key, and the whole key


def _split(paths: _Paths) -> tuple[_Paths, dict[str, dict[int, _Paths]]]:
    """The paths with no index, and the others by what stands before their first index and by that index."""
    plain: _Paths = []
    lists: dict[str, dict[int, _Paths]] = defaultdict(lambda: defaultdict(list))
    for path, key in paths:
        if match := _INDEXED.fullmatch(path):
            lists[match[1]][int(match[2])].append((match[3] or "content", key))
        else:
            plain.append((path, key))
    return plain, lists


def _items(by_index: dict[int, _Paths], *, nested: bool = False) -> list[_Item]:
    """Indices sort as numbers and may have gaps. No convention nests lists more than two deep."""
    items = []
    for index in sorted(by_index):
        plain, lists = _split([(_WRAPPERS.sub("", path), key) for path, key in by_index[index]])
        items.append(_Item(plain, [] if nested else [(name, _items(lists[name], nested=True)) for name in lists]))
    return items


def _fill(items: list[_Item], attributes: Attributes) -> list[dict[str, Any]]:
    filled = []
    for keys, lists in items:
        item = {}
        for name, key in keys:
            item[name] = attributes[key]
        for name, inner in lists:
            item[name] = _fill(inner, attributes)
        filled.append(item)
    return filled
