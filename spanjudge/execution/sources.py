"""A user's files as they were when an evaluator was inspected.

A process that starts later builds the evaluator from these, so it runs the planned version whatever is on disk by then.
"""

import ast
import linecache
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from importlib.abc import MetaPathFinder, SourceLoader
from importlib.machinery import ModuleSpec, PathFinder
from importlib.util import decode_source, resolve_name, spec_from_file_location
from pathlib import Path
from typing import Any

from spanjudge.errors import UsageError
from spanjudge.evaluators.learning.learned import Learned, read_learned
from spanjudge.evaluators.metric import read_metric
from spanjudge.evaluators.source_code import is_users
from spanjudge.evaluators.spec import EvaluatorSpec


@dataclass(frozen=True)
class Sources:
    """Paths inside the config's folder are relative to it, since that folder lies elsewhere on a Ray node."""

    modules: Mapping[str, Path] = field(default_factory=dict)
    code: Mapping[str, bytes] = field(default_factory=dict)  # by module
    file: Path | None = None  # of a metric, or of a learned model
    content: Mapping[str, Any] = field(default_factory=dict)  # that file's, under the key of the spec that names it

    @property
    def files(self) -> list[Path]:
        return [*self.modules.values(), *filter(None, [self.file])]


def read_sources(spec: EvaluatorSpec, base_dir: Path) -> Sources:
    """Call it in the process that has just built the evaluator."""
    if isinstance(spec.metric, str):
        return Sources(file=Path(spec.metric), content={"metric": read_metric(base_dir / spec.metric).model_dump()})
    if spec.use == Learned.NAME:
        file = Path(spec.options()["model"])
        return Sources(file=file, content={"model": read_learned(base_dir / file)})
    modules: dict[str, Path] = {}
    code: dict[str, bytes] = {}
    left = list(sys.modules) if spec.python else []
    while left:
        if (name := left.pop()) not in modules and (path := _users_file(name, base_dir)):
            modules[name] = path.relative_to(base_dir) if path.is_relative_to(base_dir) else path
            code[name] = path.read_bytes()
            left += _imported_by(name, path, code[name])
    return Sources(modules, code)


def pinned(spec: EvaluatorSpec, sources: Sources, base_dir: Path) -> EvaluatorSpec:
    """The spec to build from. From here on, this process imports these modules in place of those on disk."""
    if sources.modules:
        sys.meta_path.insert(0, _PinnedModules(sources, base_dir))
    return spec.model_copy(update=sources.content)


def _users_file(name: str, base_dir: Path) -> Path | None:
    if name in ("__main__", "__mp_main__"):
        return None
    if name in sys.modules:
        file = getattr(sys.modules[name], "__dict__", {}).get("__file__")  # a lazy module would load on `getattr`
        candidates = [Path(file)] if isinstance(file, str) and file.endswith(".py") and is_users(file) else []
    else:
        stem = base_dir.joinpath(*name.split("."))
        candidates = [stem / "__init__.py", stem.with_suffix(".py")]
    return next(filter(Path.is_file, candidates), None)


def _imported_by(module: str, path: Path, code: bytes) -> Iterator[str]:
    """What may be a module among the names that it imports, also inside functions that have not run yet."""
    try:
        tree = ast.parse(code)
    except SyntaxError as error:
        raise UsageError(f"{path}:{error.lineno}: SyntaxError: {error.msg}") from None
    package = module if path.stem == "__init__" else module.rpartition(".")[0]
    names: list[str] = []
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            names += [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            with suppress(ImportError):  # a relative import outside any package
                parent = resolve_name("." * node.level + (node.module or ""), package)
                names += [f"{parent}.{alias.name}" for alias in node.names]
    for name in names:
        while name:
            yield name
            name = name.rpartition(".")[0]


class _PinnedModules(MetaPathFinder):
    def __init__(self, sources: Sources, base_dir: Path) -> None:
        self._sources, self._base_dir = sources, base_dir

    def find_spec(self, name: str, path: Sequence[str] | None = None, target: object = None) -> ModuleSpec | None:
        modules = self._sources.modules
        if name in modules:
            file, code = str(self._base_dir / modules[name]), self._sources.code[name]
            # Versions and tracebacks read source through linecache, which never refreshes an entry that has no time.
            linecache.cache[file] = (len(code), None, [f"{line}\n" for line in decode_source(code).split("\n")], file)
            return spec_from_file_location(name, file, loader=_PinnedModule(file, code))
        if any(module.startswith(f"{name}.") for module in modules):  # a folder with no __init__.py, perhaps gone
            return PathFinder.find_spec(name, path) or ModuleSpec(name, None, is_package=True)
        return None


class _PinnedModule(SourceLoader):
    def __init__(self, file: str, code: bytes) -> None:
        self._file, self._code = file, code

    def get_filename(self, fullname: str | None = None) -> str:
        return self._file

    def get_data(self, path: str) -> bytes:
        return self._code if path == self._file else Path(path).read_bytes()
