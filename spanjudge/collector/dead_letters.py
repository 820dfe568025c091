"""A request that the writer cannot decode, or that keeps killing it, becomes a file, so that the rest get through."""

import logging
import os
import shutil
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import cast

import pyarrow as pa

from spanjudge.collector.rows import BatchTooLarge
from spanjudge.collector.stored_requests import screened
from spanjudge.privacy.policy import read_policy
from spanjudge.privacy.screening import PrivacyFilter
from spanjudge.privacy.tombstones import Tombstones
from spanjudge.storage import layout
from spanjudge.storage.durable import write_durably
from spanjudge.storage.folder import Folder
from spanjudge.storage.inbox import Encoding, Entry, Queued
from spanjudge.storage.schema import TableName

MAX_DEATHS = 3

log = logging.getLogger(__name__)

Decode = Callable[[Sequence[Queued]], pa.Table]


def read_letter(path: Path, body: bytes | None = None) -> Queued:
    """A letter's name says what it is, as in `spans-SEQ.json`."""
    table, _, seq = path.stem.partition("-")
    entry = Entry(
        cast(TableName, table), cast(Encoding, path.suffix[1:]), path.read_bytes() if body is None else body, 0
    )
    return Queued(entry, int(seq) if seq.isdecimal() else 0, 0)


class DeadLetters:
    def __init__(self, folder: Folder, privacy: PrivacyFilter) -> None:
        self._folder, self._privacy = folder, privacy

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

    def move_format_1_letters(self) -> None:
        """Those were kept as they were sent, whatever the rules."""
        if (old := self._folder.path / layout.FORMAT_1_DEAD_LETTERS).exists():
            for path in old.glob("[!.]*"):
                with self._attempt(path.name) as deaths:
                    moved = self._keep(read_letter(path), path.name, is_safe=deaths < MAX_DEATHS)
                os.utime(moved, (path.stat().st_mtime,) * 2)
                path.unlink()
            shutil.rmtree(old)

    def _decode_one(self, queued: Queued, decode: Decode) -> pa.Table | None:
        with self._attempt(str(queued.last_seq)) as deaths:
            reason = f"the writer died {deaths} times while reading it"
            if deaths < MAX_DEATHS:
                try:
                    return decode([queued])
                except Exception as error:
                    reason = type(error).__name__  # its message may quote a prompt
            name = f"{queued.entry.table}-{queued.last_seq}.{queued.entry.encoding}"
            path = self._keep(queued, name, is_safe=deaths < 2 * MAX_DEATHS)
            lost = (
                "" if path.stat().st_size else "; it is empty, since it could not be redacted or held an erased trace"
            )
            log.error("a request became the dead letter %s: %s%s", path, reason, lost)
            return None

    def _keep(self, queued: Queued, name: str, *, is_safe: bool) -> Path:
        """A request that kills the writer even as it is screened is not safe to read, and is kept only if it may be."""
        redact, tombstones = self._privacy.redactor(), Tombstones(self._folder)
        body = queued.entry.body
        if redact or tombstones.exist():
            self._privacy.scrub_soon()
            body = screened(queued, read_policy(self._folder), redact, tombstones.among).body if is_safe else b""
        write_durably(path := self._folder.path / layout.DEAD_LETTERS / name, body)
        return path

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
