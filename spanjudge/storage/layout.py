"""The names of what we keep in a data folder beside the tables. The folder may hold a user's own files too."""

from pathlib import Path

from spanjudge.storage.paths import local_path

MARKER = "format"
REREAD = "reread"  # there until the outputs that format 1 stored have been corrected

INBOX = "inbox.db"
SCHEDULER = "scheduler.db"
REPLIES = "replies.db"
EXPERIMENTS = "experiments.db"
TOPICS = "topics.db"
TOMBSTONES = "tombstones.db"
EXPIRED_IDS = "expired-ids.db"

POLICY = "policy.json"
ID_KEY = "id.key"
INSTANCE_ID = "instance.id"
SAVED_MONITORS = "monitors.json"
DEMO_CONFIG = "demo.yaml"
BACKUP_LOG = "backups.json"

DEAD_LETTERS = "dead-letters"
FORMAT_1_DEAD_LETTERS = "set-aside"  # the next writer moves them
ERASURES = "erasures"
BACKUP_STAGING = "backup-under-way"


def is_data_folder(path: Path) -> bool:
    return (local_path(path) / MARKER).exists()


def dead_letters(folder: Path) -> list[Path]:
    """The requests that the writer could not store. `spanjudge import` reads them."""
    return sorted(path for name in (DEAD_LETTERS, FORMAT_1_DEAD_LETTERS) for path in folder.glob(f"{name}/[!.]*"))


def erasure_orders(folder: Path) -> list[Path]:
    """An order's file goes when its traces are gone."""
    return sorted(folder.glob(f"{ERASURES}/*.json"))
