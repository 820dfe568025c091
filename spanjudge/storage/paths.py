"""Paths that users give."""

import os
import re
from collections.abc import Callable
from pathlib import Path

from spanjudge.errors import UsageError

_SCHEME = re.compile(r"([A-Za-z][A-Za-z0-9+.-]+):/")  # `Path` has made one slash of the two

# The folders that stand in for backups in buckets. Each gives, by name, the content of a file that it leaves empty.
STAND_INS: dict[Path, Callable[[str], bytes | None]] = {}


def local_path(path: str | os.PathLike[str]) -> Path:
    """The absolute path. A URL is refused, since it would quietly become a local folder named `s3:`."""
    if url := _SCHEME.match(os.fspath(path)):
        raise UsageError(f"an address that starts with {url[1]}:// cannot be used here; give a path on this machine")
    return Path(path).expanduser().resolve()


def bucket_url(location: str | os.PathLike[str]) -> str | None:
    """The address of a prefix in a bucket, in one spelling, or None for anything else."""
    if not (url := re.fullmatch(r"(?is)s3:/+([^/]*)(.*)", os.fspath(location).strip())):
        return None
    if not re.fullmatch(r"\w[\w.-]+", url[1], re.ASCII):  # not repeated, since it may hold a key
        raise UsageError("write a bucket's address as s3://BUCKET/PREFIX; its server and keys go in AWS_* variables")
    parts = [part for part in url[2].split("/") if part]
    if {".", ".."} & set(parts) or not url[2].isprintable():
        raise UsageError(f"{url[2]!r:.80} cannot be a prefix in a bucket")
    return "/".join([f"s3://{url[1]}", *parts])


def is_read_only(folder: Path) -> bool:
    return folder in STAND_INS or (folder.exists() and not os.access(folder, os.W_OK))
