"""Turn whatever an attribute holds into the type that a column needs, or into None."""

import json
import math
import re
from collections.abc import Iterable
from typing import Any

import msgspec

from spanjudge.text import well_formed

Attributes = dict[str, Any]

_INT64_MAX = 2**63 - 1
_HIDDEN = ("__REDACTED__", "<elided>", "HIDDEN:non-empty")  # OpenInference's, Google's and Koog's stand-ins for content
NO_CONTENT = ("", *_HIDDEN)
_REPR = re.compile(r"<[\w.]+(?: object\b|\(\w+=)|[A-Z][a-z]\w{2,80}\((?:\)\Z|\s*\w+=)")
_decode = msgspec.json.Decoder().decode
_encode = msgspec.json.Encoder().encode


def decoded(value: Any) -> Any:
    """The value that a JSON text stands for. Anything else comes back as it is."""
    if type(value) is not str:
        return value
    try:
        return _decode(value)
    except RecursionError:
        return value
    except ValueError as error:
        if "trailing characters" in str(error):
            return value
    # Python writes NaN and JavaScript writes half an emoji, neither of which the strict decoder takes.
    try:
        lenient = json.loads(value, parse_constant=_finite, parse_float=_finite)
        return _decode(well_formed(json.dumps(lenient, ensure_ascii=False)))
    except (ValueError, RecursionError):
        return value


def _finite(digits: str) -> float | None:
    value = float(digits)
    return value if math.isfinite(value) else None


def structure(value: Any) -> Any:
    """The object or list that a JSON text stands for. Anything else, such as the text "42", comes back as it is."""
    return decoded(value) if type(value) is str and value.lstrip()[:1] in "{[" else value


def unquoted(value: Any) -> Any:
    """A payload from a library that JSON-encodes everything: texts lose their quotes, and `null` is absent."""
    return recorded(decoded(value) if type(value) is str and (value[:1] == '"' or value == "null") else value)


def recorded(value: Any) -> Any:
    """A payload as it was sent, unless it was hidden."""
    return None if value in _HIDDEN else value


def content(value: Any) -> Any:
    """A payload as it was sent, unless it is empty or was hidden."""
    return None if value in NO_CONTENT else value


def text(value: Any) -> str | None:
    """A text as it is, and any other value as JSON."""
    if type(value) is str:
        return None if value in NO_CONTENT else value
    return None if value is None else _encode(value).decode()


def is_repr(value: Any) -> bool:
    """Whether a text is how Python prints an object, which some libraries send for what they cannot serialise."""
    return type(value) is str and _REPR.match(value) is not None


def label(value: Any) -> str | None:
    """A name or an id, which may have been sent as a number."""
    if type(value) is str:
        return value or None
    return str(value) if type(value) is int else None


def number(value: Any) -> float | None:
    """A finite number, which may have been sent as text."""
    if type(value) is not float:
        if type(value) not in (int, str):
            return None
        try:
            value = float(value)
        except (ValueError, OverflowError):
            return None
    return value if math.isfinite(value) else None


def amount(value: Any) -> float | None:
    """A sum of money."""
    value = number(value)
    return value if value is not None and value >= 0 else None


def count(value: Any) -> int | None:
    """A whole number from zero to the most that int64 holds."""
    if type(value) is not int:
        value = decoded(value)
        if type(value) is float and value.is_integer():
            value = int(value)
    return value if type(value) is int and 0 <= value <= _INT64_MAX else None


def first(mapping: Attributes, keys: Iterable[str]) -> Any:
    """The value of the first of these keys that has one."""
    for key in keys:
        if (value := mapping.get(key)) is not None:
            return value
    return None


def as_dict(value: Any) -> Attributes:
    """The object that a value is, or that it holds as JSON. Otherwise an empty one."""
    if type(value) is not dict:
        value = structure(value)
    return value if type(value) is dict else {}


def as_list(value: Any) -> list[Any]:
    """The list that a value is, or that it holds as JSON. Any other value is a list of one."""
    if type(value) is not list:
        value = structure(value)
    return value if type(value) is list else [] if value is None else [value]


def word(value: Any) -> str:
    """A value that is only ever compared with known words, such as a role or a type."""
    return value if type(value) is str else ""
