"""Takes files into the store by the same way as requests: through the inbox."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path

from spanjudge.collector.files import read_file
from spanjudge.collector.writer import Writer
from spanjudge.errors import SpanjudgeError
from spanjudge.storage.inbox import Entry

PUT_BYTES = 8 << 20
AHEAD_BYTES = 128 << 20  # of the writer; well short of filling the inbox, which a server's senders need too


@dataclass
class Imported:
    spans: int = 0
    logs: int = 0
    warnings: list[str] = field(default_factory=list)  # spans that were rejected
    errors: list[str] = field(default_factory=list)  # files that could not be read to the end, or had no valid span


def import_files(writer: Writer, paths: Iterable[Path]) -> Imported:
    """Returns when the spans can be queried. A bad file does not stop the others."""
    imported, inbox = Imported(), writer.folder.inbox
    held: list[Entry] = []
    size = 0
    for entry in _entries(paths, imported):
        held.append(entry)
        if (size := size + len(entry.body)) >= PUT_BYTES:
            inbox.put(held)
            held, size = [], 0
            if inbox.progress().waiting_bytes >= AHEAD_BYTES:
                writer.catch_up()
    inbox.put(held)
    writer.catch_up()
    return imported


def _entries(paths: Iterable[Path], imported: Imported) -> Iterator[Entry]:
    for path in paths:
        received = rejected = 0
        try:
            for checked in read_file(path):
                received, rejected = received + checked.received, rejected + checked.rejected
                if checked.rejected:
                    imported.warnings.append(f"{path}: {checked.message}")
                if checked.received:
                    imported.spans += checked.counts.get("spans_received", 0)
                    imported.logs += checked.counts.get("logs_received", 0)
                    yield checked.entry
        except SpanjudgeError as error:
            imported.errors.append(str(error))
        else:
            if rejected and not received:
                imported.errors.append(f"{path}: nothing was imported, as all of its spans were rejected")
