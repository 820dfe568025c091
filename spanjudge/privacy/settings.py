"""The small files that say how a folder is run. They hold hashes and settings, and no text from a trace."""

from spanjudge.privacy.stores import DataStore
from spanjudge.storage import history, layout

STORES = [
    DataStore(database=layout.TOMBSTONES, forget=None, expire=None),
    DataStore(files=(layout.POLICY, layout.ID_KEY, f"{layout.ERASURES}/*.json"), forget=None, expire=None),
    DataStore(files=(layout.SAVED_MONITORS, history.FILE, layout.DEMO_CONFIG), forget=None, expire=None),
    DataStore(  # a backup makes its own, or needs none
        files=(layout.MARKER, layout.INSTANCE_ID, "*.lock", "logins.json", "decoding-*", f"{layout.ERASURES}/*.failed"),
        forget=None,
        expire=None,
        back_up=lambda folder, target: None,
    ),
]
