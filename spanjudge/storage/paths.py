"""Paths that users give."""

import os
import re
from pathlib import Path

from spanjudge.errors import UsageError

_SCHEME = re.compile(r"([A-Za-z][A-Za-z0-9+.-]+):/")  # `Path` has made one slash of the two


def local_path(path: str | os.PathLike[str]) -> Path:
    """The absolute path. A URL is refused, since it would quietly become a local folder named `s3:`."""
    if url := _SCHEME.match(os.fspath(path)):
        raise UsageError(f"an address that starts with {url[1]}:// cannot be used here; give a path on this machine")
    return Path(path).expanduser().resolve()


def is_read_only(folder: Path) -> bool:
    return folder.exists() and not os.access(folder, os.W_OK)
