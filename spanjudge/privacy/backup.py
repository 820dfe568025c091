"""Copies a data folder that may be in use. The copy is a data folder itself."""

from contextlib import nullcontext
from pathlib import Path

from spanjudge.errors import UsageError
from spanjudge.privacy.stores import copy_store, stores
from spanjudge.storage.folder import Folder, new_copy
from spanjudge.storage.paths import local_path


def back_up(folder: Folder, target: Path) -> None:
    """The copy has all that was acknowledged before this call."""
    if local_path(target).is_relative_to(folder.path):
        raise UsageError(f"{local_path(target)} is inside the data folder; choose a place outside it")
    with new_copy(target) as copy, nullcontext() if folder.read_only else folder.lock("erasure"), folder.reading():
        for store in stores(folder):
            copy_store(store, folder, copy)
