"""What each monitor has run, in order: which version is current, which are older, and which were only tried.

It is one small file, replaced whole, so a reader needs no lock, no config and none of the user's code.
"""

import copy
import functools
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, nullcontext
from datetime import datetime
from pathlib import Path
from typing import Any, Literal

import msgspec
from filelock import FileLock

from spanjudge.errors import SpanjudgeError
from spanjudge.storage.annotations import Scope
from spanjudge.storage.durable import write_durably
from spanjudge.storage.paths import is_read_only

FILE = "history.json"

VersionKey = tuple[str, Scope, str]  # an evaluator's name, a scope and a version


class Adoption(msgspec.Struct, frozen=True, kw_only=True):
    """One evaluator of one monitor, as it was when a server or a backfill began to run it."""

    monitor: str
    name: str
    version: str  # as its results have it
    own_hash: str | None  # differs from `version` where results kept the hash that 0.1.0 gave; None if 0.1.0 ran it
    adopted_at: datetime
    scope: Scope
    where: str | None
    coverage_id: str
    monitor_spec: dict[str, Any]  # the config's entries
    evaluator_spec: dict[str, Any] | None  # None for a version that had left the config before histories were kept
    kind: Literal["code", "llm"]
    direction: str
    fields: list[str] | None
    pass_mark: dict[str, Any]
    model: str | None = None
    prompt: list[dict[str, Any]] | None = None  # the template
    choices: dict[str, float | None] = {}
    code: dict[str, str] = {}  # a digest of each of the user's modules, by path, to tell an edit without importing
    annotations: list[str] | None = None  # that it reads from the record

    @property
    def key(self) -> VersionKey:
        return self.name, self.scope, self.version


class History(msgspec.Struct):
    adoptions: list[Adoption] = []  # oldest first; a revert adds the old version again
    trials: list[VersionKey] = []  # run by `diff`
    monitors: dict[str, Literal["server", "backfill"]] = {}  # those that are still in use, and who last ran them

    def of(self, monitor: str) -> list[Adoption]:
        """The monitor as it was last run: one for each of its evaluators, or none."""
        latest = {each.name: each for each in self.adoptions if each.monitor == monitor}
        if not latest:
            return []
        newest = next(each for each in reversed(self.adoptions) if each.monitor == monitor)
        return [latest[name] for name in newest.monitor_spec["evaluators"] if name in latest]

    def newest(self) -> dict[str, Adoption]:
        """By evaluator name. Monitors that share an evaluator share its results, and so its current version."""
        return {each.name: each for each in self.adoptions}

    def current(self) -> list[Adoption]:
        """Each evaluator's current version, once for each monitor that runs it, or else for the last that did."""
        newest = self.newest()
        in_use = [each for name in self.monitors for each in self.of(name) if each.version == newest[each.name].version]
        names = {each.name for each in in_use}
        return in_use + [each for name, each in newest.items() if name not in names]

    def unadopted_trials(self) -> set[VersionKey]:
        return set(self.trials) - {each.key for each in self.adoptions}


_in_memory: dict[tuple[Path, object], History] = {}  # what could not be stored, as the folder is read-only


def read_history(folder: Path) -> History:
    """Shared between callers, so change it only through `changing`."""
    path = folder / FILE
    stamp = _stamp(path)
    return _in_memory.get((path, stamp)) or (_cached(path, stamp) if stamp else History())


def merged(histories: Iterable[History]) -> History:
    """Of several folders read as one. The version that was adopted last, in any of them, is current."""
    first, *others = histories
    if not others:
        return first
    every = [first, *others]
    return History(
        sorted((each for history in every for each in history.adoptions), key=lambda each: each.adopted_at),
        [trial for history in every for trial in history.trials],
        {name: user for history in every for name, user in history.monitors.items()},
    )


@contextmanager
def changing(folder: Path) -> Iterator[History]:
    """Gives the history to change in place, and stores it if the block ends well. Writers take turns."""
    path = folder / FILE
    read_only = is_read_only(folder)
    with nullcontext() if read_only else FileLock(path.with_suffix(".lock")):
        stamp = _stamp(path)
        history = copy.deepcopy(_in_memory.get((path, stamp))) or (_read(path) if stamp else History())
        before = msgspec.json.encode(history)
        yield history
        if read_only:
            _in_memory[path, stamp] = history
        elif (after := msgspec.json.encode(history)) != before:
            write_durably(path, msgspec.json.format(after))


def _stamp(path: Path) -> tuple[int, int, int] | None:
    try:
        stat = path.stat()
    except FileNotFoundError:
        return None
    return stat.st_ino, stat.st_mtime_ns, stat.st_size


def _read(path: Path) -> History:
    try:
        return msgspec.json.decode(path.read_bytes(), type=History)
    except msgspec.DecodeError as error:
        raise SpanjudgeError(f"{path} is damaged: {error}. Restore it from a backup, or remove it") from None


@functools.lru_cache(maxsize=32)
def _cached(path: Path, stamp: object) -> History:
    return _read(path)
