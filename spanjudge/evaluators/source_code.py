"""Reading the user's Python source: whose a file is, its syntax tree, and the names that its statements make."""

import ast
import copy
import linecache
import sysconfig
from collections.abc import Iterator
from functools import lru_cache
from pathlib import Path
from typing import Any

Function = ast.FunctionDef | ast.AsyncFunctionDef
Definition = Function | ast.ClassDef


def is_users(filename: str | None) -> bool:
    """Whether a file is neither an installed package's, nor Python's, nor spanjudge's."""
    if not filename or filename.startswith("<frozen"):
        return False
    path = Path(filename)
    ours_or_pythons = (Path(__file__).parent.parent, Path(sysconfig.get_path("stdlib")))
    return not ({"site-packages", "dist-packages"} & {*path.parts} or any(map(path.is_relative_to, ours_or_pythons)))


def module_tree(namespace: dict[str, Any]) -> ast.Module:
    """The tree of the module that has these globals, without docstrings."""
    filename = namespace.get("__file__") or ""
    linecache.checkcache(filename)
    return _parse("".join(linecache.getlines(filename)))


@lru_cache(maxsize=32)
def _parse(source: str) -> ast.Module:
    tree = ast.parse(source)
    for node in ast.walk(tree):
        if isinstance(node, Definition) and ast.get_docstring(node) is not None:
            node.body = node.body[1:] or [ast.Pass()]
    return tree


def stable_text(node: ast.AST) -> str:
    """The code in one layout, whichever Python reads it. `ast.unparse` quotes f-strings differently in each."""
    return ast.unparse(_FStrings().visit(copy.deepcopy(node)))


class _FStrings(ast.NodeTransformer):
    def visit_JoinedStr(self, node: ast.JoinedStr) -> ast.Name:
        body = self._body(node)
        quote = next((quote for quote in ("'", '"', '"""') if quote not in body), "'''")
        return ast.Name(f"f{quote}{body}{quote}")

    def _body(self, node: ast.AST | None) -> str:
        match node:
            case ast.JoinedStr(parts):
                return "".join(map(self._body, parts))
            case ast.Constant(str(text)):
                escaped = "".join(each if each in "'\"" else repr(each)[1:-1] for each in text)
                return escaped.replace("{", "{{").replace("}", "}}")
            case ast.FormattedValue(value, conversion, format_spec):
                converted, spec = f"!{chr(conversion)}" if conversion > 0 else "", self._body(format_spec)
                return f"{{{ast.unparse(self.visit(value))}{converted}{spec and ':'}{spec}}}"
        return ""


def names_made(node: ast.AST) -> Iterator[str]:
    """The names that a statement defines, assigns, or changes in place as `WORDS.append(...)` does."""
    if isinstance(node, Definition):
        yield node.name
    elif isinstance(node, ast.Expr) and isinstance(node.value, ast.Call) and isinstance(node.value.func, ast.Attribute):
        yield from _base_name(node.value.func)
    elif isinstance(getattr(node, "ctx", None), ast.Store) and not isinstance(node, ast.Tuple | ast.List):
        yield from _base_name(node)
    elif isinstance(node, ast.If) and ast.unparse(node.test) == "__name__ == '__main__'":
        return
    elif not isinstance(node, ast.comprehension):
        for child in ast.iter_child_nodes(node):
            yield from names_made(child)


def _base_name(node: ast.AST) -> list[str]:
    while isinstance(node, ast.Attribute | ast.Subscript | ast.Starred):
        node = node.value
    return [node.id] if isinstance(node, ast.Name) else []


def parameter_names(node: ast.AST) -> set[str]:
    """Those of a function, and of the functions inside it."""
    return {each.arg for each in ast.walk(node) if isinstance(node, Function) and isinstance(each, ast.arg)}


def comprehension_names(nodes: list[ast.AST]) -> set[str]:
    """The loop variables of comprehensions, which Python counts among a function's own only from 3.12."""
    loops = (each for node in nodes for each in ast.walk(node) if isinstance(each, ast.comprehension))
    return {name for loop in loops for name in names_made(loop.target)}


def reads_environment(statement: ast.stmt) -> bool:
    names = {getattr(node, "attr", None) or getattr(node, "id", None) for node in ast.walk(statement)}
    return not isinstance(statement, Definition) and bool(names & {"environ", "getenv"})
