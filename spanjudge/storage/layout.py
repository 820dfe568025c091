"""The names of what we keep in a data folder beside the tables. The folder may hold a user's own files too."""

from pathlib import Path

from spanjudge.storage.paths import local_path

MARKER = "format"

INBOX = "inbox.db"
SCHEDULER = "scheduler.db"
REPLIES = "replies.db"
EXPERIMENTS = "experiments.db"
TOMBSTONES = "tombstones.db"

POLICY = "policy.json"
SAVED_MONITORS = "monitors.json"
DEMO_CONFIG = "demo.yaml"

SET_ASIDE = "set-aside"
ERASURES = "erasures"


def is_data_folder(path: Path) -> bool:
    return (local_path(path) / MARKER).exists()


def databases(folder: Path) -> list[Path]:
    """Those that have been made. The inbox comes last, since the others point into it."""
    return _existing(folder, SCHEDULER, REPLIES, EXPERIMENTS, TOMBSTONES, INBOX)


def small_files(folder: Path) -> list[Path]:
    return [*_existing(folder, POLICY, SAVED_MONITORS, DEMO_CONFIG), *set_aside(folder), *erasure_orders(folder)]


def set_aside(folder: Path) -> list[Path]:
    """The requests that were set aside, as sent. `spanjudge import` reads them."""
    return sorted(folder.glob(f"{SET_ASIDE}/[!.]*"))


def erasure_orders(folder: Path) -> list[Path]:
    """An order's file goes when its traces are gone."""
    return sorted(folder.glob(f"{ERASURES}/*.json"))


def _existing(folder: Path, *names: str) -> list[Path]:
    return [folder / name for name in names if (folder / name).exists()]
