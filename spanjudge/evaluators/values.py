"""Reading users' values: as text, and by key, whether they are objects, JSON in strings or flat dotted keys."""

import dataclasses
import json
from collections.abc import Mapping, Sequence
from numbers import Real
from typing import Any

MISSING: Any = object()
MAX_KEY_DEPTH = 64


def is_gap(value: Any) -> bool:
    """Whether a value is None, or what NumPy and pandas hold in its place: NaN, NA or NaT."""
    if value is None:
        return True
    if isinstance(value, Real):
        return bool(value != value)
    return type(value).__name__ in ("NAType", "NaTType")


def fields_of(record: Any) -> dict[str, Any]:
    """All the fields of a mapping, a row, a named tuple or an object."""
    if hasattr(record, "keys"):
        return dict(record)
    if hasattr(record, "_asdict"):
        return dict(record._asdict())
    names = [field.name for field in dataclasses.fields(record)] if dataclasses.is_dataclass(record) else vars(record)
    return {name: getattr(record, name) for name in names if not name.startswith("_")}


def opened(value: Any) -> Any:
    """The object or array that a string holds as JSON. Any other value as it is."""
    if isinstance(value, str) and value.lstrip()[:1] in ("{", "["):
        try:
            return json.loads(value)
        except (ValueError, RecursionError):
            pass
    return value


def items(value: Any) -> Sequence[Any] | None:
    """The members of a collection, or None if it is not one."""
    if isinstance(value := opened(value), list | tuple):
        return value
    if isinstance(value, Mapping):
        return list(value.values())
    return value.tolist() if getattr(value, "ndim", 0) else None


def answer_in(output: Any) -> Any:
    """Of an agent's response only its `output`: the rest repeats the prompt, where a check would find anything."""
    return getattr(output, "output", output)


def descend(value: Any, keys: tuple[str, ...]) -> Any:
    """The value at `keys`, or MISSING. A flat key such as `llm.model_name` is found by its parts too."""
    if not keys:
        return value
    if type(value) is not dict:
        value = opened(value)
        if not isinstance(value, Mapping):
            member = _member(value, keys[0])
            return MISSING if member is MISSING else descend(member, keys[1:])
    whole = ".".join(keys)
    if whole in value:
        return value[whole]
    for end in range(len(keys) - 1, 0, -1):
        key = ".".join(keys[:end])
        if key in value and (found := descend(value[key], keys[end:])) is not MISSING:
            return found
    prefix = whole + "."
    below = {key[len(prefix) :]: each for key, each in value.items() if type(key) is str and key.startswith(prefix)}
    return _nested(below) if below else MISSING


def item_at(value: Any, index: int) -> Any:
    """The member at a position, or MISSING. Of a mapping, only the numbered keys count."""
    if isinstance(value := opened(value), Mapping):
        value = [each for key, each in value.items() if _is_index(str(key))]
    members = items(value) or ()
    return members[index] if -len(members) <= index < len(members) else MISSING


def _member(value: Any, key: str) -> Any:
    if _is_index(key.removeprefix("-")):
        return item_at(value, int(key))
    if isinstance(value, str | int | float | list | None) or key.startswith("_"):
        return MISSING
    if hasattr(value, "keys") and hasattr(value, "__getitem__"):  # A row of pandas or sqlite3.
        return dict(value).get(key, MISSING)
    member = getattr(value, key, MISSING)
    return MISSING if callable(member) else member


def _is_index(key: str) -> bool:
    return key.isdecimal() and len(key) < 10


def _nested(flat: dict[str, Any], depth: int = 0) -> Any:
    """Nest dotted keys, in one order whatever theirs. Below a key that has a value of its own they stay flat."""
    leaves: dict[str, Any] = {}
    branches: dict[str, dict[str, Any]] = {}
    for key, value in flat.items():
        head, dot, rest = key.partition(".")
        if dot and head not in flat and depth < MAX_KEY_DEPTH:
            branches.setdefault(head, {})[rest] = value
        else:
            leaves[key] = value
    leaves |= {head: _nested(branch, depth + 1) for head, branch in branches.items()}
    ordered = sorted(leaves, key=lambda key: (0, int(key), key) if _is_index(key) else (1, 0, key))
    return [leaves[key] for key in ordered] if all(map(_is_index, ordered)) else {key: leaves[key] for key in ordered}
