"""Version hashes, which change when an evaluator may judge differently and otherwise do not.

Code is hashed by its syntax tree, so comments, docstrings and layout do not count. From a function the hash follows
the names that it uses to the top-level statements that make them, and through imports into the user's other modules.
Installed packages are not entered.
"""

import ast
import hashlib
import inspect
import json
import linecache
import re
import sys
import sysconfig
from collections.abc import Iterator, Mapping
from functools import lru_cache, partial
from importlib.util import resolve_name
from pathlib import Path
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

_MAX_DEPTH = 20
_Definition = ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef


def version_of(*parts: object) -> str:
    """A short hash of plain data and of the code behind any functions in it."""
    reader = _Reader()
    described = [reader.describe(parts), sorted(reader.statements)]
    return hashlib.sha256(json.dumps(described).encode()).hexdigest()[:12]


class _Reader:
    def __init__(self) -> None:
        self.statements: set[str] = set()
        self._seen: set[object] = set()

    def describe(self, value: Any, depth: int = 0) -> Any:
        """JSON that stands for a value, the same in every process."""
        inner = partial(self.describe, depth=depth + 1)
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
            return sorted(([str(key), inner(each)] for key, each in value.items()), key=lambda pair: pair[0])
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
            return [kind.__qualname__, None if kind is value else inner(getattr(value, "__dict__", None))]
        return [kind.__qualname__, inner(getattr(value, "version", None))]

    def _source(self, function: FunctionType) -> list[str]:
        """The function's own text, less its name and decorators. Notes the statements that it relies on."""
        if function.__code__.co_filename != function.__globals__.get("__file__"):
            return []
        parts: list[ast.AST] = []
        for node in ast.walk(_tree(function.__globals__)):
            if isinstance(node, ast.Lambda) and function.__name__ == "<lambda>":
                parts += [node] if node.lineno == function.__code__.co_firstlineno else []
            elif isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef):
                first_line = min(each.lineno for each in [node, *node.decorator_list])
                parts += [node.args, *node.body] if first_line == function.__code__.co_firstlineno else []
        self._follow_names(function.__globals__, parts, local={*function.__code__.co_varnames})
        return [ast.unparse(part) for part in parts]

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
        for statement in _tree(namespace).body:
            if isinstance(statement, ast.ImportFrom):
                self._follow_import(namespace, statement, name)
            elif name in _names_made(statement):
                self.statements.add(ast.unparse(statement))
                self._follow_names(namespace, [statement], local=_local_names(statement))

    def _follow_import(self, namespace: dict[str, Any], statement: ast.ImportFrom, name: str) -> None:
        for alias in statement.names:
            if (alias.asname or alias.name) in (name, "*"):
                relative = "." * statement.level + (statement.module or "")
                source = sys.modules.get(resolve_name(relative, namespace.get("__package__")))
                if source and is_users(getattr(source, "__file__", None)):
                    self._follow(vars(source), name if alias.name == "*" else alias.name, set())


def is_users(filename: str | None) -> bool:
    if not filename or filename.startswith("<frozen"):
        return False
    path = Path(filename)
    ours_or_pythons = (Path(__file__).parent.parent, Path(sysconfig.get_path("stdlib")))
    return not ({"site-packages", "dist-packages"} & {*path.parts} or any(map(path.is_relative_to, ours_or_pythons)))


def _tree(namespace: dict[str, Any]) -> ast.Module:
    filename = namespace.get("__file__") or ""
    linecache.checkcache(filename)
    return _parse("".join(linecache.getlines(filename)))


@lru_cache(maxsize=32)
def _parse(source: str) -> ast.Module:
    tree = ast.parse(source)
    for node in ast.walk(tree):
        if isinstance(node, _Definition) and ast.get_docstring(node) is not None:
            node.body = node.body[1:] or [ast.Pass()]
    return tree


def _names_made(node: ast.AST) -> Iterator[str]:
    """The names that a top-level statement defines, assigns, or changes in place as `WORDS.append(...)` does."""
    if isinstance(node, _Definition):
        yield node.name
    elif isinstance(node, ast.Expr) and isinstance(node.value, ast.Call) and isinstance(node.value.func, ast.Attribute):
        yield from _base_name(node.value.func)
    elif isinstance(getattr(node, "ctx", None), ast.Store) and not isinstance(node, ast.Tuple | ast.List):
        yield from _base_name(node)
    elif isinstance(node, ast.If) and ast.unparse(node.test) == "__name__ == '__main__'":
        return
    elif not isinstance(node, ast.comprehension):
        for child in ast.iter_child_nodes(node):
            yield from _names_made(child)


def _base_name(node: ast.AST) -> list[str]:
    while isinstance(node, ast.Attribute | ast.Subscript | ast.Starred):
        node = node.value
    return [node.id] if isinstance(node, ast.Name) else []


def _local_names(statement: ast.stmt) -> set[str]:
    is_function = isinstance(statement, ast.FunctionDef | ast.AsyncFunctionDef)
    return {node.arg for node in ast.walk(statement) if is_function and isinstance(node, ast.arg)}
