"""JSONPath over records. jsonpath-ng parses; the walk is ours, so that it sees what `values.descend` sees.

A path with a wildcard, filter or slice gives a list, however many it matches. An index or slice that follows a filter,
or ends such a path, picks among the matches. Rarer syntax (`..`, arithmetic, functions) is left to jsonpath-ng.
"""

import re
from collections.abc import Callable, Sequence
from functools import partial
from itertools import takewhile
from typing import Any

from jsonpath_ng import jsonpath as syntax
from jsonpath_ng.exceptions import JSONPathError
from jsonpath_ng.ext import parse
from jsonpath_ng.ext.filter import And, Expression, Filter, Or

from spanjudge.errors import UsageError
from spanjudge.evaluators.values import MISSING, descend, item_at, items

Getter = Callable[[Any], Any]


class _RareSyntax(Exception):
    pass


def compile_jsonpath(path: str) -> tuple[Getter, str | None]:
    """A function that gives the path's value or MISSING, and the one top-level field that it reads, if known."""
    try:
        tree = parse(path)
    except (JSONPathError, re.error, RecursionError) as error:
        hint = "a key with spaces, accents or signs goes in brackets and quotes, as in $['a key']"
        raise UsageError(f"{path!r} is not a valid JSONPath ({str(error).strip()}); {hint}") from None
    steps = _steps(tree)
    if isinstance(steps[0], syntax.Root):
        del steps[0]
    try:
        return _walk(steps), _key(steps[0]) if steps else None
    except _RareSyntax:
        return partial(_find, tree), None
    except re.error as error:
        raise UsageError(f"{path!r} holds a bad regular expression: {error}") from None


def _find(tree: Any, record: Any) -> Any:
    found = [match.value for match in tree.find(record)]
    if not found:
        return MISSING
    return found[0] if _is_single(tree) else found


def _is_single(node: Any) -> bool:
    if isinstance(node, syntax.Descendants | syntax.Wildcard | syntax.Slice | Filter):
        return False
    if isinstance(node, syntax.Fields | syntax.Index):
        return _key(node) is not None or _index(node) is not None
    return all(_is_single(getattr(node, side)) for side in ("left", "right") if hasattr(node, side))


def _steps(node: Any) -> list[Any]:
    return _steps(node.left) + _steps(node.right) if isinstance(node, syntax.Child) else [node]


def _index(step: Any) -> int | None:
    return step.indices[0] if isinstance(step, syntax.Index) and len(step.indices) == 1 else None


def _picks(step: Any) -> bool:
    return isinstance(step, syntax.Slice) or _index(step) is not None


def _key(step: Any) -> str | None:
    """The step as a part of a dotted key, if it can be one."""
    if isinstance(step, syntax.Fields) and len(step.fields) == 1:
        return str(step.fields[0])
    index = _index(step)
    return str(index) if index is not None and index >= 0 else None


def _then(first: Getter, rest: Sequence[Any]) -> Getter:
    if not rest:
        return first
    second = _walk(rest)
    return lambda value: MISSING if (found := first(value)) is MISSING else second(found)


def _walk(steps: Sequence[Any]) -> Getter:
    keys = tuple(str(_key(step)) for step in takewhile(lambda step: _key(step) is not None, steps))
    if keys or not steps:
        return _then(lambda value: descend(value, keys), steps[len(keys) :])
    step, rest = steps[0], steps[1:]
    if (index := _index(step)) is not None:
        return _then(partial(item_at, index=index), rest)
    select = _selection(step)
    if isinstance(step, Filter) and rest and _picks(rest[0]):
        return _then(select, rest)
    if not rest or not _picks(rest[-1]):
        return _for_each(select, rest)
    matches, within_each, last = _for_each(select, rest[:-1]), _for_each(select, rest), _walk(rest[-1:])
    if _index(rest[-1]) is not None and any(isinstance(each, Filter) for each in steps):
        return _then(matches, rest[-1:])

    def pick(value: Any) -> Any:
        # `$.rows[*].cells[0]` and `$.rows[?(@.ok)].cells[:2]` keep their standard meaning wherever they have one.
        found = matches(value)
        if found is MISSING or all(isinstance(match, list | tuple) for match in found):
            return within_each(value)
        return last(found)

    return pick


def _for_each(select: Getter, rest: Sequence[Any]) -> Getter:
    if not rest:
        return select
    get, gives_lists = _walk(rest), not all(map(_is_single, rest))

    def gather(value: Any) -> Any:
        selected = select(value)
        if selected is MISSING or not selected:
            return selected
        found = [each for member in selected if (each := get(member)) is not MISSING]
        if not found:
            return MISSING  # Members there were, but none has this key: a typo, not an empty list.
        if gives_lists:
            return [each for match in found for each in (match if isinstance(match, list) else [match])]
        return found

    return gather


def _selection(step: Any) -> Getter:
    """A function from a collection to the list of its members that `step` selects."""
    choose: Callable[[Sequence[Any]], list[Any]]
    if isinstance(step, syntax.Wildcard):
        choose = list
    elif isinstance(step, syntax.Slice) and step.step != 0:
        choose = lambda members: list(members[step.start : step.end : step.step])  # noqa: E731
    elif isinstance(step, Filter) and len(step.expressions) == 1:
        passes = _condition(step.expressions[0])
        choose = lambda members: [member for member in members if passes(member)]  # noqa: E731
    else:
        raise _RareSyntax
    return lambda value: MISSING if (members := items(value)) is None else choose(members)


def _condition(node: Any) -> Callable[[Any], bool]:
    if isinstance(node, And | Or):
        parts, combine = [_condition(part) for part in node.operands], all if isinstance(node, And) else any
        return lambda member: combine(part(member) for part in parts)
    if not isinstance(node, Expression) or isinstance(node.value, syntax.JSONPath):
        raise _RareSyntax
    steps = _steps(node.target)
    get, operator, literal = _walk(steps[isinstance(steps[0], syntax.This) :]), node.op, node.value
    if operator in (None, "!"):
        return lambda member: (get(member) is MISSING) == (operator == "!")
    if operator == "==" and isinstance(literal, str):
        return lambda member: isinstance(found := get(member), str) and found == literal
    if operator == "=~":
        re.compile(literal)
    comparison = Expression(syntax.This(), operator, literal)
    return lambda member: operator == "!=" if (found := get(member)) is MISSING else bool(comparison.find(found))
