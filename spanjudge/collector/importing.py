"""Takes files into the store by the same way as requests: through the inbox."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path

from spanjudge.collector.files import read_file
from spanjudge.errors import SpanjudgeError
from spanjudge.storage.inbox import Entry

PUT_BYTES = 8 << 20


@dataclass
class Imported:
    spans: int = 0
    logs: int = 0
    evaluations: int = 0  # events
    warnings: list[str] = field(default_factory=list)  # spans that were rejected
    errors: list[str] = field(default_factory=list)  # files that could not be read to the end, or had no valid span


def import_files(store: Callable[[list[Entry]], object], paths: Iterable[Path]) -> Imported:
    """Hand the files' requests to `store`, a few at a time. A bad file does not stop the others."""
    imported = Imported()
    held: list[Entry] = []
    size = 0
    for entry in _entries(paths, imported):
        if held and size + len(entry.body) > PUT_BYTES:
            store(held)
            held, size = [], 0
        held.append(entry)
        size += len(entry.body)
    store(held)
    return imported


def _entries(paths: Iterable[Path], imported: Imported) -> Iterator[Entry]:
    for path in paths:
        received = rejected = 0
        try:
            for checked in read_file(path):
                received, rejected = received + len(checked.entries), rejected + checked.rejected
                if checked.rejected:
                    imported.warnings.append(f"{path}: {checked.message}")
                if checked.entries:
                    imported.spans += checked.counts.get("spans_received", 0)
                    imported.logs += checked.counts.get("logs_received", 0)
                    imported.evaluations += checked.counts.get("evaluations_received", 0)
                    yield checked.entry
        except SpanjudgeError as error:
            imported.errors.append(str(error))
        else:
            if rejected and not received:
                imported.errors.append(f"{path}: nothing was imported, as all of its spans were rejected")
