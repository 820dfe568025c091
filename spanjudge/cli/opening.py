"""How commands open a data folder or a server. Only one that stores something may make a folder."""

import shutil
import tempfile
import weakref
from pathlib import Path

from spanjudge.cli.options import DEFAULT_DATA
from spanjudge.cli.output import warn
from spanjudge.storage.layout import is_data_folder
from spanjudge.store import Store, require_folders, server_url
from spanjudge.workspace import Workspace


def open_to_read(data: str) -> Store:
    """A folder that is not there reads as an empty one. If the user named it, that may be a typo, so say so."""
    if server_url(data) or is_data_folder(Path(data)) or Path(data).expanduser().is_file():  # a file is refused by name
        return Store(data)
    if Path(data) != Path(DEFAULT_DATA):
        warn(f"warning: there is no data folder at {data}")
    empty = Store(tempfile.mkdtemp(prefix="spanjudge-empty-"))
    weakref.finalize(empty.folder, shutil.rmtree, empty.folder.path, ignore_errors=True)
    return empty


def open_existing(data: str) -> Store:
    """For where an empty answer would mislead, as by saying that traces are gone, or safe, when they are not."""
    if not server_url(data):
        require_folders(Path(data), hint="; name yours with --data")
    return Store(data)


def open_workspace(data: str, config: Path | None = None) -> Workspace:
    """For a command that works with monitors."""
    store = open_to_read(data)
    if store.url and config:
        warn(f"warning: {config} is not read: {store.url} runs the monitors of its own config")
    return Workspace(store, config)
