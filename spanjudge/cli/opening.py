"""How commands open the data folder. Only one that stores something may make it."""

import shutil
import tempfile
import weakref
from pathlib import Path
from typing import TYPE_CHECKING

from spanjudge.cli.options import DEFAULT_DATA
from spanjudge.cli.output import warn
from spanjudge.storage.layout import is_data_folder
from spanjudge.store import Store, require_folders
from spanjudge.workspace import Workspace

if TYPE_CHECKING:
    from spanjudge.config import Config


def open_to_read(data: Path) -> Store:
    """A folder that is not there reads as an empty one. If the user named it, that may be a typo, so say so."""
    if is_data_folder(data) or data.expanduser().is_file():  # a file is refused by name
        return Store(data)
    if data != DEFAULT_DATA:
        warn(f"warning: there is no data folder at {data}")
    empty = Store(tempfile.mkdtemp(prefix="spanjudge-empty-"))
    weakref.finalize(empty.folder, shutil.rmtree, empty.folder.path, ignore_errors=True)
    return empty


def open_existing(data: Path) -> Store:
    """For where an empty answer would mislead, as by saying that traces are gone, or safe, when they are not."""
    require_folders(data, hint="; name yours with --data")
    return Store(data)


def open_workspace(data: Path, config: Path | None = None) -> Workspace:
    return Workspace(open_to_read(data), config)


def open_with_policy(data: Path, config_path: Path | None, *, only_reads: bool = False) -> tuple[Store, "Config"]:
    """For a command that stores spans or shows them to a judge. The config's redaction and retention hold from here."""
    from spanjudge.config import load_config  # which takes a while to import
    from spanjudge.privacy.spec import offer_policy

    config, store = load_config(config_path, data), open_to_read(data) if only_reads else Store(data)
    offer_policy(store.folder, config.retention, config.redact)
    return store, config
