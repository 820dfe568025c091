"""The settings of an object that an evaluator uses, such as the model of a library's scorer.

They are the attributes that its constructor fills from its arguments. That leaves out counters, caches and last
results, which differ from one moment to the next. Keys, addresses and limits are left out by their names.
"""

import ast
import inspect
import re
import sys
import textwrap
from argparse import Namespace
from collections.abc import Collection, Mapping
from contextlib import suppress
from dataclasses import MISSING
from datetime import timedelta
from decimal import Decimal
from enum import Enum
from fractions import Fraction
from functools import lru_cache, partial
from operator import attrgetter, itemgetter
from string import Template
from types import BuiltinMethodType, FunctionType, MethodType, SimpleNamespace
from typing import Any

from spanjudge.evaluators.source_code import Function, names_made

_OPERATIONAL = re.compile(
    r"(\w*_)?(api_?key|(access|secret)_key\w*|secret|password|credentials?|token|url|uri|endpoint|host|port|api_base"
    r"|proxy|proxies|headers|organization|project|region|timeout|retries|concurrency|workers|verbose|verbose_mode"
    r"|callbacks|logger|log|cache|dir|folder|pid|uuid|(run|session|request|trace)_id|start_time|timestamp"
    r"|(created|started|updated)(_at)?)|_?id",
    re.IGNORECASE,
)
_API_KEY = re.compile(r"(\w*_)?(api_?key|(access|auth|api|bearer)_token)", re.IGNORECASE)
_CONNECTION = re.compile(r"\w*(Client|Session|Connection|Pool|Tracer)")
_MODEL = re.compile("model|temperature")
_PLAIN = (bytes, range, Decimal, Fraction, timedelta, Enum, attrgetter, itemgetter)
_GENERATED = object()  # stands for a field's `default_factory`
_MAX_DEPTH = 6


def is_api_key(name: str) -> bool:
    return bool(_API_KEY.fullmatch(name))


def is_operational(name: str) -> bool:
    """Whether a name is that of a key, an address, a limit or an id: how the work is done, and not what it means."""
    return bool(_OPERATIONAL.fullmatch(name))


def attributes_of(value: object) -> dict[str, Any]:
    """What an object holds, in its dict and its slots. No property is run."""
    held = dict(vars(value)) if type(value).__dictoffset__ else {}
    for kind in type(value).__mro__:
        for name, slot in vars(kind).items() if "__slots__" in vars(kind) else ():
            if inspect.ismemberdescriptor(slot) and not name.startswith("__") and hasattr(value, name):
                held[name] = getattr(value, name)
    return held


def settings_of(value: Any) -> dict[str, Any] | None:
    """By name, or None if it can have none. Defaults are left out, so that a library's new option changes nothing."""
    if isinstance(value, _PLAIN):
        return {"value": str(value)}
    if isinstance(value, Template):
        return {"template": value.template}
    if isinstance(value, BuiltinMethodType):  # such as a pattern's `search`
        return {"of": value.__self__} if isinstance(value.__self__, re.Pattern | str | frozenset) else None
    if isinstance(value, SimpleNamespace | Namespace):
        return _meaningful(vars(value))
    if isinstance(value, FunctionType):  # as a library's factory returns it
        with suppress(ValueError):  # a variable of the closure has no value yet
            return None if _is_pythons(value) else _meaningful(inspect.getclosurevars(value).nonlocals) or None
    held = attributes_of(value)
    if hasattr(type(held.get("spec")), "model_settings"):  # one of our judges
        return dict(held["spec"].model_settings)
    kinds = [kind for kind in type(value).__mro__ if not _is_pythons(kind)]
    defaults = {name: default for kind in reversed(kinds) for name, default in _configurable(kind).items()}
    if any(_CONNECTION.fullmatch(kind.__name__) for kind in kinds):
        defaults = {name: default for name, default in defaults.items() if _MODEL.search(name)}
    given = {
        name: held[name] for name in held if name in defaults and not _is_default(name, held[name], defaults[name])
    }
    return _meaningful(given) if defaults else None


def scalar_settings(value: Any, used: Collection[str] = (), *, plain: bool, depth: int = 0) -> Any:
    """The texts and numbers among the settings of the objects in a value, as JSON. With `plain`, its own as well.

    Of an object that is only read from, such as an application's config, the `used` attributes alone count.
    """
    if isinstance(value, str | int | float):
        return value if plain else None
    if depth > _MAX_DEPTH or isinstance(value, type | FunctionType):
        return None
    members: Mapping[Any, Any]
    settings = None
    if type(value) in (dict, list, tuple):
        # A list of texts is left out, since one made from a set has another order in each process.
        members, plain = (_meaningful(value), plain) if type(value) is dict else (dict(enumerate(value)), False)
    elif isinstance(value, partial):
        members, plain = _meaningful({"": value.func, **dict(enumerate(value.args)), **value.keywords}), True
    elif isinstance(value, MethodType):
        members = {"": value.__self__}
    elif hasattr(type(value), "former_versions"):  # an evaluator, which may be the one whose version is being made
        members = {"": value.judge}
    else:
        settings = settings_of(value)
        members, plain = settings or {}, True
        is_run = callable(value) or any(callable(getattr(type(value), name, None)) for name in used)
        if not is_run and members.keys() & {*used}:
            members = {name: each for name, each in members.items() if name in used}
    found = {str(name): scalar_settings(each, plain=plain, depth=depth + 1) for name, each in members.items()}
    found = {name: each for name, each in found.items() if each is not None}
    return found if found or settings is not None else None


def _meaningful(named: Mapping[Any, Any], depth: int = 0) -> dict[Any, Any]:
    """Less what is operational, also inside dicts of options, and less the dicts that this leaves empty."""
    kept = {
        name: _meaningful(each, depth + 1) if type(each) is dict and not depth else each
        for name, each in named.items()
        if not is_operational(str(name))
    }
    return {name: each for name, each in kept.items() if type(each) is not dict or each}


def _is_default(name: str, value: Any, default: Any) -> bool:
    if not isinstance(value, str | int | float):
        return value is None or value is default or (isinstance(value, dict | list | tuple) and not value)
    if default is _GENERATED:  # most likely a time or a random id
        return not _MODEL.search(name)
    return isinstance(default, str | int | float) and value == default


def _is_pythons(kind: Any) -> bool:
    """Whether a class or function is of the standard library, whose insides change with Python's version."""
    return str(kind.__module__).partition(".")[0] in sys.stdlib_module_names


@lru_cache(maxsize=256)
def _configurable(kind: type) -> dict[str, Any]:
    """The attributes that this class itself sets from arguments, each with its default."""
    own = vars(kind)
    fields = own.get("__dataclass_fields__") or own.get("__pydantic_fields__") or {}
    found = {
        name: field.default if field.default_factory in (None, MISSING) else _GENERATED
        for name, field in fields.items()
        if getattr(field, "init", True) is not False
    }
    if isinstance(constructor := inspect.unwrap(own.get("__init__", object)), FunctionType):
        defaults = {name: each.default for name, each in inspect.signature(constructor).parameters.items()}
        for name in [*defaults, *_filled_from_arguments(constructor)]:
            found.setdefault(name, defaults.get(name.lstrip("_")))
    return found


def _filled_from_arguments(constructor: FunctionType) -> list[str]:
    """The attributes in assignments such as `self.options["model"] = load(model)`."""
    try:
        function = ast.parse(textwrap.dedent(inspect.getsource(constructor))).body[0]
    except (OSError, SyntaxError):
        return []
    parameters = list(inspect.signature(constructor).parameters)
    if not isinstance(function, Function) or not parameters:
        return []
    own, given, filled = parameters[0], set(parameters[1:]), []
    assignments = [node for node in ast.walk(function) if isinstance(node, ast.Assign | ast.AnnAssign)]
    for assignment in sorted(assignments, key=lambda node: node.lineno):
        if assignment.value and given & {node.id for node in ast.walk(assignment.value) if isinstance(node, ast.Name)}:
            for target in assignment.targets if isinstance(assignment, ast.Assign) else [assignment.target]:
                given |= {*names_made(target)} - {own}
                attributes = (node for node in ast.walk(target) if isinstance(node, ast.Attribute))
                filled += [node.attr for node in attributes if getattr(node.value, "id", None) == own]
    return filled
