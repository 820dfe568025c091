"""The small files that say how a folder is run. Only what a killed backup leaves may hold text from a trace."""

import shutil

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
    DataStore(  # a copy is another folder, which must not replace this one's backups
        files=(layout.BACKUP_LOG, layout.BACKUP_STAGING),
        forget=lambda folder, erased: shutil.rmtree(folder.path / layout.BACKUP_STAGING, ignore_errors=True),
        expire=None,
        back_up=lambda folder, target: None,
    ),
]
