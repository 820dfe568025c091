"""Version hashes, which change when an evaluator may judge differently and otherwise do not.

Code is hashed by its syntax tree, so comments, docstrings and layout do not count. From a function the hash follows
the names that it uses to the top-level statements that make them, and through imports into the user's other modules.
Of installed packages only the settings of their objects count.
"""

import ast
import hashlib
import inspect
import json
import re
import sys
from collections.abc import Mapping
from enum import Enum
from functools import partial
from importlib.util import resolve_name
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

from spanjudge.evaluators import object_settings, source_code
from spanjudge.evaluators.source_code import is_users

_MAX_DEPTH = 20
_KEY_OR_PLACE = re.compile(r"(^|_)(key|path|file|home|root|dsn)$", re.IGNORECASE)


def version_of(*parts: object) -> str:
    """A short hash of plain data and of the code behind any functions in it."""
    return _Reader().hash(parts)


def former_version_of(*parts: object) -> str:
    """The hash under which a data folder of format 1 has the results."""
    return _Format1Reader().hash(parts)


class _Reader:
    def __init__(self) -> None:
        self._statements: set[str] = set()
        self._seen: set[object] = set()

    def hash(self, parts: object) -> str:
        described = [self._describe(parts), sorted(self._statements)]
        return hashlib.sha256(json.dumps(described).encode()).hexdigest()[:12]

    def _describe(self, value: Any, depth: int = 0) -> Any:
        """JSON that stands for a value, the same in every process."""
        inner = partial(self._describe, depth=depth + 1)
        if isinstance(value, str | int | float | None):
            return value
        if isinstance(value, list | tuple) and depth < _MAX_DEPTH:
            return [inner(each) for each in value]
        if isinstance(value, set | frozenset):
            return sorted(json.dumps(inner(each)) for each in value)
        if isinstance(value, re.Pattern):
            return [str(value.pattern), value.flags]
        if id(value) in self._seen or depth >= _MAX_DEPTH:
            return None
        if isinstance(value, Mapping):
            pairs = ([str(key), inner(each)] for key, each in value.items() if self._counts(str(key), each))
            return sorted(pairs, key=lambda pair: pair[0])
        if isinstance(value, partial):
            return inner([value.func, value.args, value.keywords])
        if isinstance(value, MethodType):
            return inner([value.__func__, value.__self__])
        if isinstance(value, CodeType):
            return inner([value.co_code.hex(), value.co_names, value.co_consts])
        if isinstance(value, FunctionType) and is_users(value.__code__.co_filename):
            self._seen.add(id(value))
            closure = inspect.getclosurevars(value)
            # Without a source file, as in a notebook, there are only the bytecode and the values that it uses.
            code = self._source(value) or inner([value.__code__, closure.globals])
            return [code, inner([closure.nonlocals, value.__defaults__, value.__kwdefaults__])]
        if hasattr(value, "__wrapped__"):
            return inner(value.__wrapped__)
        kind = value if hasattr(value, "__qualname__") else type(value)
        module = sys.modules.get(getattr(kind, "__module__", None) or "")
        if module and is_users(getattr(module, "__file__", None)):
            self._seen.add(id(value))
            self._follow(vars(module), kind.__qualname__.partition(".")[0], set())
            return [kind.__qualname__, None if kind is value else inner(self._own_state(value))]
        return [kind.__qualname__, *map(inner, self._library_state(value))]

    def _counts(self, name: str, value: object) -> bool:
        return not (isinstance(value, str) and object_settings.is_api_key(name))

    def _own_state(self, value: object) -> object:
        """What counts of an object of one of the user's classes."""
        return value.value if isinstance(value, Enum) else object_settings.attributes_of(value)

    def _library_state(self, value: object) -> list[object]:
        """What counts of any other object."""
        version = getattr(value, "version", None)
        if hasattr(type(value), "former_versions") or (settings := object_settings.settings_of(value)) is None:
            return [version]
        self._seen.add(id(value))
        return [version, settings]

    def _text(self, node: ast.AST) -> str:
        return source_code.stable_text(node)

    def _local_names(self, code: CodeType, parts: list[ast.AST]) -> set[str]:
        parameters = {node.arg for node in ast.walk(parts[0]) if isinstance(node, ast.arg)} if parts else set()
        return parameters | {*code.co_varnames, *code.co_cellvars} - source_code.comprehension_names(parts)

    def _note_value(self, name: str, value: object, attributes: set[str], statements: list[ast.stmt]) -> None:
        """Note the settings of a global that its statements may not show, as when they come from the environment."""
        if object_settings.is_operational(name):
            return
        is_read = any(map(source_code.reads_environment, statements)) and not _KEY_OR_PLACE.search(name)
        if (settings := object_settings.scalar_settings(value, attributes, plain=is_read)) is not None:
            self._statements.add(json.dumps([name, settings], sort_keys=True))

    def _source(self, function: FunctionType) -> list[str]:
        """The function's own text, less its name and decorators. Notes the statements that it relies on."""
        if function.__code__.co_filename != function.__globals__.get("__file__"):
            return []
        parts: list[ast.AST] = []
        for node in ast.walk(source_code.module_tree(function.__globals__)):
            if isinstance(node, ast.Lambda) and function.__name__ == "<lambda>":
                parts += [node] if node.lineno == function.__code__.co_firstlineno else []
            elif isinstance(node, source_code.Function):
                first_line = min(each.lineno for each in [node, *node.decorator_list])
                parts += [node.args, *node.body] if first_line == function.__code__.co_firstlineno else []
        self._follow_names(function.__globals__, parts, local=self._local_names(function.__code__, parts))
        return [self._text(part) for part in parts]

    def _follow_names(self, namespace: dict[str, Any], parts: list[ast.AST], *, local: set[str]) -> None:
        nodes = [node for part in parts for node in ast.walk(part)]
        attributes = {node.attr for node in nodes if isinstance(node, ast.Attribute)}
        for node in nodes:
            if isinstance(node, ast.Name) and node.id not in local:
                self._follow(namespace, node.id, attributes)

    def _follow(self, namespace: dict[str, Any], name: str, attributes: set[str]) -> None:
        """Note the top-level statements that make `name`. If it is a module, follow the attributes used beside it."""
        if (visit := (id(namespace), name, frozenset(attributes))) in self._seen:
            return
        self._seen.add(visit)
        if isinstance(module := namespace.get(name), ModuleType):
            for attribute in attributes if is_users(getattr(module, "__file__", None)) else ():
                self._follow(vars(module), attribute, attributes)
            return
        making = []
        for statement in source_code.module_tree(namespace).body:
            if isinstance(statement, ast.ImportFrom):
                self._follow_import(namespace, statement, name, attributes)
            elif name in source_code.names_made(statement):
                making.append(statement)
                self._statements.add(self._text(statement))
                self._follow_names(namespace, [statement], local={name, *source_code.parameter_names(statement)})
        if making:
            self._note_value(name, namespace.get(name), attributes, making)

    def _follow_import(
        self, namespace: dict[str, Any], statement: ast.ImportFrom, name: str, attributes: set[str]
    ) -> None:
        for alias in statement.names:
            if (alias.asname or alias.name) in (name, "*"):
                relative = "." * statement.level + (statement.module or "")
                source = sys.modules.get(resolve_name(relative, namespace.get("__package__")))
                if source and is_users(getattr(source, "__file__", None)):
                    self._follow(vars(source), name if alias.name == "*" else alias.name, attributes)


class _Format1Reader(_Reader):
    """Format 1 saw no settings in libraries' objects or in globals, and took code as this Python prints it."""

    def _counts(self, name: str, value: object) -> bool:
        return True

    def _own_state(self, value: object) -> object:
        return getattr(value, "__dict__", None)

    def _library_state(self, value: Any) -> list[object]:
        is_evaluator = hasattr(type(value), "former_versions")
        return [value.former_versions[0] if is_evaluator else getattr(value, "version", None)]

    def _text(self, node: ast.AST) -> str:
        return ast.unparse(node)

    def _local_names(self, code: CodeType, parts: list[ast.AST]) -> set[str]:
        return {*code.co_varnames}

    def _note_value(self, name: str, value: object, attributes: set[str], statements: list[ast.stmt]) -> None:
        pass
