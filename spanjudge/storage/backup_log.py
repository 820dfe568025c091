"""What a data folder remembers of its backups to buckets."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import msgspec
from filelock import FileLock

from spanjudge.errors import SpanjudgeError
from spanjudge.storage import layout
from spanjudge.storage.durable import write_durably


class Outcome(msgspec.Struct):
    """Of the backups to one address."""

    succeeded_s: float | None = None  # when the last good one began, since it holds all that came before
    failed_s: float | None = None
    error: str | None = None  # unless a later one succeeded


class BackupLog(msgspec.Struct):
    known: dict[str, list[str]] = {}  # by address, the ids of the backups that this folder may replace
    outcomes: dict[str, Outcome] = {}


def read_log(folder: Path) -> BackupLog:
    path = folder / layout.BACKUP_LOG
    try:
        return msgspec.json.decode(path.read_bytes(), type=BackupLog)
    except FileNotFoundError:
        return BackupLog()
    except msgspec.DecodeError as error:
        raise SpanjudgeError(f"{path} is damaged: {error}. Remove it, and back up to a new prefix") from None


def outcome_of(folder: Path, url: str) -> Outcome:
    return read_log(folder).outcomes.get(url, Outcome())


@contextmanager
def changing(folder: Path) -> Iterator[BackupLog]:
    path = folder / layout.BACKUP_LOG
    with FileLock(path.with_suffix(".lock")):
        yield (log := read_log(folder))
        write_durably(path, msgspec.json.format(msgspec.json.encode(log)))


def note_success(folder: Path, url: str, began_s: float) -> None:
    with changing(folder) as log:
        outcome = log.outcomes.setdefault(url, Outcome())
        outcome.succeeded_s, outcome.error = began_s, None


def note_failure(folder: Path, url: str, at_s: float, error: str) -> None:
    with changing(folder) as log:
        outcome = log.outcomes.setdefault(url, Outcome())
        outcome.failed_s, outcome.error = at_s, error
