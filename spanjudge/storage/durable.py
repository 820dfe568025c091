"""Files that are written whole or not at all."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from uuid import uuid4

from spanjudge.storage.paths import local_path


def write_durably(path: Path, content: bytes) -> None:
    """For a small file of ours. Even after a power cut, it has either its old content or all of the new."""
    path.parent.mkdir(mode=0o700, exist_ok=True)
    draft = path.with_name(f".{path.name}.new")
    draft.touch(mode=0o600)
    draft.write_bytes(content)
    sync(draft)
    draft.replace(path)
    sync(path.parent)


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """For a user's file. Gives a draft to write, which takes the place of `path` unless the block fails."""
    local_path(path).parent.mkdir(parents=True, exist_ok=True)
    path = path.expanduser()
    draft = path.with_name(f".{uuid4()}.part")
    try:
        yield draft
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def sync(path: Path) -> None:
    import fcntl  # Windows has none, and runs a client

    descriptor = os.open(path, os.O_RDONLY)
    try:
        if hasattr(fcntl, "F_FULLFSYNC"):  # on macOS, fsync stops at the drive's cache
            fcntl.fcntl(descriptor, fcntl.F_FULLFSYNC)
        else:
            os.fsync(descriptor)
    finally:
        os.close(descriptor)
