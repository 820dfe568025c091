"""What differs between two definitions of a monitor, setting by setting, with the words that changed marked."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from difflib import SequenceMatcher
from typing import Any, Literal

import msgspec

from spanjudge.evaluators.spec import DEFAULT_JUDGE
from spanjudge.scheduler.saved import SavedMonitor
from spanjudge.storage.history import Adoption

MAX_COMPARED = 1_500  # lines of a text, or words of its changed lines; the time grows with the square of that

_IMPLIED = {"judge": DEFAULT_JUDGE, "optimization_direction": "maximize"}  # to spell one out is no change

Piece = tuple[Literal["same", "removed", "added"], str]


@dataclass(frozen=True)
class Change:
    setting: str
    pieces: list[Piece]


def settings_of(definition: Adoption | SavedMonitor) -> dict[str, str]:
    """Each as text, under the name that a page gives it."""
    if isinstance(definition, SavedMonitor):
        found = definition.evaluator | definition.model_dump(exclude={"name", "evaluator", "revision"})
    else:
        found = {"sample": 1, "scope": definition.scope, **definition.monitor_spec, **(definition.evaluator_spec or {})}
        found |= {"judge's model": definition.model, "messages": definition.prompt, "choices": definition.choices}
        found |= {f"code in {path}": digest for path, digest in definition.code.items()} | {"evaluators": None}
    names = {"messages": "prompt", "choices": "labels", "where": "filter"}
    given = {key: value for key, value in found.items() if value not in (None, [], {}, _IMPLIED.get(key))}
    return {names.get(key, key): _text(key, value) for key, value in given.items()}


def differing(before: Mapping[str, str], after: Mapping[str, str]) -> list[str]:
    return [name for name in {**after, **before} if before.get(name) != after.get(name)]


def changes(before: Mapping[str, str], after: Mapping[str, str]) -> list[Change]:
    return [Change(name, [*marked(before.get(name, ""), after.get(name, ""))]) for name in differing(before, after)]


def marked(before: str, after: str) -> Iterator[Piece]:
    """Both texts as one, in pieces that they share or that only one has."""
    for is_same, old, new in _blocks(before.splitlines(True), after.splitlines(True)):
        for is_alike, gone, come in [(True, old, new)] if is_same else _blocks(_words(old), _words(new)):
            pieces: list[Piece] = [("same", come)] if is_alike else [("removed", gone), ("added", come)]
            yield from (piece for piece in pieces if piece[1])


def _blocks(before: list[str], after: list[str]) -> list[tuple[bool, str, str]]:
    if max(len(before), len(after)) > MAX_COMPARED:
        return [(False, "".join(before), "".join(after))]
    steps = SequenceMatcher(None, before, after).get_opcodes()
    return [(step == "equal", "".join(before[a:b]), "".join(after[c:d])) for step, a, b, c, d in steps]


def _words(text: str) -> list[str]:
    return re.findall(r"\s*\S+|\s+", text)


def _text(key: str, value: Any) -> str:
    if key == "messages":
        return "\n\n".join(f"{each['role']}:\n" * (len(value) > 1) + _text("", each["content"]) for each in value)
    if key == "choices" and isinstance(value, dict):
        return "\n".join(label if score is None else f"{label}: {_text('', score)}" for label, score in value.items())
    if isinstance(value, float):
        return f"{value:.12g}"
    return value if isinstance(value, str) else msgspec.json.format(msgspec.json.encode(value), indent=0).decode()
