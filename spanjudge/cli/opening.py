"""How commands open a data folder or a server. Only one that stores something may make a folder."""

import shutil
import tempfile
import weakref
from pathlib import Path

from spanjudge.cli.options import DEFAULT_DATA
from spanjudge.cli.output import warn
from spanjudge.errors import UsageError
from spanjudge.storage.layout import is_data_folder
from spanjudge.storage.paths import bucket_url
from spanjudge.store import Store, default_location, require_folders, server_url
from spanjudge.workspace import Workspace


def open_to_read(data: str) -> Store:
    """A folder that is not there reads as an empty one. If the user named it, that may be a typo, so say so."""
    is_address = server_url(data) or bucket_url(data)
    if is_address or is_data_folder(Path(data)) or Path(data).expanduser().is_file():  # a file is refused by name
        return Store(data)
    if Path(data) != Path(DEFAULT_DATA):
        warn(f"warning: there is no data folder at {data}")
    empty = Store(tempfile.mkdtemp(prefix="spanjudge-empty-"))
    weakref.finalize(empty.folder, shutil.rmtree, empty.folder.path, ignore_errors=True)
    return empty


def open_existing(data: str) -> Store:
    """For where an empty answer would mislead, as by saying that traces are gone, or safe, when they are not."""
    if not server_url(data):
        require_folders(data, hint="; name yours with --data")
    return Store(data)


def open_to_query(data: str, config: Path | None) -> Store:
    """0.1.0 kept no history of its monitors, without which no result has a weight. The config lets it be worked out."""
    from spanjudge.storage.history import read_history

    store = open_to_read(data)
    if store.url or read_history(store.folder.path).adoptions:
        return store
    if store.reader.rows("SELECT 1 FROM annotation_rows WHERE monitor IS NOT NULL AND NOT imported LIMIT 1"):
        try:
            Workspace(store, config).all_as_run()
        except UsageError as error:
            warn(f"warning: {error}")
        if not read_history(store.folder.path).adoptions:
            warn("warning: these results have no weights or current version yet: give --config, with their monitors")
    return store


def open_workspace(data: str, config: Path | None = None) -> Workspace:
    """For a command that works with monitors."""
    store = open_to_read(data)
    if store.url and config:
        warn(f"warning: {config} is not read: {store.url} runs the monitors of its own config")
    return Workspace(store, config)


def open_several(data: list[str] | None, config: Path | None) -> Workspace:
    """Like `open_workspace`, for a command that reads several folders as one."""
    places = data or [default_location()]
    return open_workspace(places[0], config) if len(set(places)) == 1 else Workspace(Store(places), config)
