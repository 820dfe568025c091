"""Sets aside a request that the writer cannot decode, or that keeps killing it, so that those behind it get through."""

import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

import pyarrow as pa

from spanjudge.collector.rows import BatchTooLarge
from spanjudge.storage import layout
from spanjudge.storage.durable import write_durably
from spanjudge.storage.folder import Folder
from spanjudge.storage.inbox import Queued

MAX_DEATHS = 3

log = logging.getLogger(__name__)

Decode = Callable[[Sequence[Queued]], pa.Table]


def expire_set_aside(folder: Folder, age_s: float) -> None:
    for path in layout.set_aside(folder.path):
        if path.stat().st_mtime < folder.inbox.clock() - age_s:
            path.unlink()


class DeadLetters:
    def __init__(self, folder: Folder) -> None:
        self._folder = folder

    def decode(self, entries: Sequence[Queued], decode: Decode) -> list[pa.Table]:
        """Decode the entries together or, after a failure or a death, one at a time."""
        with self._attempt(f"{entries[0].entry.table}-batch") as deaths:
            if not deaths:
                try:
                    return [decode(entries)]
                except BatchTooLarge:
                    raise
                except Exception:  # the entry at fault fails again below, where that is recorded
                    pass
            return [rows for queued in entries if (rows := self._decode_one(queued, decode)) is not None]

    def _decode_one(self, queued: Queued, decode: Decode) -> pa.Table | None:
        with self._attempt(str(queued.last_seq)) as deaths:
            reason = f"the writer died {deaths} times while reading it"
            if deaths < MAX_DEATHS:
                try:
                    return decode([queued])
                except Exception as error:
                    reason = type(error).__name__  # its message may quote a prompt
            self._keep(queued, reason)
            return None

    def _keep(self, queued: Queued, reason: str) -> None:
        path = self._folder.path / layout.SET_ASIDE / f"{queued.entry.table}-{queued.last_seq}.{queued.entry.encoding}"
        write_durably(path, queued.entry.body)
        log.error("a request was set aside as %s: %s", path, reason)

    @contextmanager
    def _attempt(self, name: str) -> Iterator[int]:
        """Leave a mark that only a death leaves behind. Yields how many marks there were."""
        path = self._folder.path / f"decoding-{name}"
        deaths = path.stat().st_size if path.exists() else 0
        try:
            with path.open("ab") as marks:
                marks.write(b".")
            yield deaths
        finally:
            path.unlink(missing_ok=True)
