"""Copies a data folder that may be in use. The copy is a data folder itself."""

from contextlib import nullcontext
from pathlib import Path

from spanjudge.errors import UsageError
from spanjudge.privacy.stores import copy_files, stores
from spanjudge.storage import layout
from spanjudge.storage.durable import sync, write_durably
from spanjudge.storage.folder import FORMAT, UNFINISHED, Folder
from spanjudge.storage.paths import local_path


def back_up(folder: Folder, target: Path) -> None:
    """The copy has all that was acknowledged before this call."""
    target = local_path(target)
    if target.is_relative_to(folder.path):
        raise UsageError(f"{target} is inside the data folder; choose a place outside it")
    if target.exists() and (target.is_file() or any(target.iterdir())):
        raise UsageError(f"{target} is not an empty folder; choose a new one")
    target.mkdir(parents=True, exist_ok=True)
    target.chmod(0o700)
    write_durably(target / layout.MARKER, f"{UNFINISHED}\n".encode())
    with nullcontext() if folder.read_only else folder.lock("erasure"), folder.reading():
        for store in stores(folder):
            store.back_up(folder, target) if store.back_up else copy_files(store, folder, target)
    for path in target.rglob("*"):
        sync(path)
    write_durably(target / layout.MARKER, b"%d\n" % FORMAT)
