"""The ways in which a convention's table can name a field's source."""

from collections.abc import Mapping
from typing import Any

from spanjudge.collector.conventions.layout import Parser, Source
from spanjudge.collector.conventions.values import Attributes, as_dict, first, unquoted, word


def indexed(prefix: str, prepare: Parser | None = None) -> Source:
    return Source(prefix, prepare, indexed=True)


def json_value(key: str) -> Source:
    return Source(key, unquoted)


def inside(key: str, *names: str) -> Source:
    """A field of the JSON object that an attribute holds."""
    return Source(key, lambda value: first(as_dict(value), names))


def kinds(key: str, **words: str) -> Source:
    """A kind in the convention's own words, which are given for each of our kinds with spaces between."""
    by_word = {name: kind for kind, names in words.items() for name in names.split()}
    return Source(key, lambda value: by_word.get(word(unquoted(value)).lower()))


def kind_by_ending(key: str, endings: Mapping[str, str], otherwise: str) -> Source:
    return Source(key, lambda value: next((endings[end] for end in endings if word(value).endswith(end)), otherwise))


def implies(key: str, value: object) -> Source:
    """A field that the mere presence of a key gives."""
    return Source(key, lambda _: value)


def as_reply(value: Any) -> list[Attributes] | None:
    return [{"role": "assistant", "content": value}] if value else None


def only_if_empty(value: Any) -> str | None:
    return "" if value == "" else None
