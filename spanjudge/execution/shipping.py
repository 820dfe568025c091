"""Which of the files beside a config go to other machines: users' Python, and nothing that merely lies near it."""

import os
import shutil
from collections.abc import Iterator
from pathlib import Path

from spanjudge.errors import UsageError
from spanjudge.storage import layout

MAX_BYTES = 100 << 20

_NOT_CODE = ("pyvenv.cfg", "conda-meta", layout.INBOX)  # what marks a virtual environment or a data folder
_GENERATED = ("__pycache__", "node_modules")


def copy_code(source: Path, target: Path) -> None:
    """Copy the modules that can be imported from `source`, and the other files of its packages."""
    size = 0
    for file in _code(source, in_package=False, above=frozenset()):
        size += file.stat().st_size
        if size > MAX_BYTES:
            raise UsageError(
                f"the modules and packages in {source} are over {MAX_BYTES >> 20} MiB, reached at {file}. "
                "Move large files out of them, and install those on the nodes."
            )
        copy = target / file.relative_to(source)
        copy.parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(file, copy)


def _code(folder: Path, *, in_package: bool, above: frozenset[Path]) -> Iterator[Path]:
    above |= {folder.resolve()}
    for path in folder.glob("[!.]*"):
        if path.is_file():
            if in_package or path.suffix == ".py":
                yield path
        elif (in_package or path.name.isidentifier()) and path.resolve() not in above and _may_hold_code(path):
            yield from _code(path, in_package=in_package or (path / "__init__.py").exists(), above=above)


def _may_hold_code(folder: Path) -> bool:
    readable = os.access(folder, os.R_OK | os.X_OK)
    return readable and folder.name not in _GENERATED and not any((folder / mark).exists() for mark in _NOT_CODE)
