"""Takes files into the store by the same way as requests: through the inbox."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path

from spanjudge.collector.files import read_file
from spanjudge.collector.formats.batch import ImportedResults
from spanjudge.collector.logged_results import ImportedResult
from spanjudge.errors import SpanjudgeError
from spanjudge.storage.inbox import Entry
from spanjudge.storage.layout import is_data_folder

PUT_BYTES = 8 << 20
PUT_RESULT_CHARS = 1 << 20


@dataclass
class Imported:
    spans: int = 0
    logs: int = 0
    evaluations: int = 0  # annotations, and evaluation events
    warnings: list[str] = field(default_factory=list)  # what was rejected or left out
    errors: list[str] = field(default_factory=list)  # files that could not be read to the end, or had no valid span


def import_files(
    store: Callable[[list[Entry]], object],
    store_results: Callable[[list[ImportedResult]], object],
    paths: Iterable[Path],
    project: str | None = None,
) -> Imported:
    """Hand over the files' requests and results, a few at a time. A bad file does not stop the others."""
    imported = Imported()
    held: list[Entry] = []
    size = 0
    for entry in _results_gathered(_entries(paths, project, imported)):
        # A monitor's results are tied to their spans, so those go first.
        if held and (isinstance(entry, list) or size + entry.size > PUT_BYTES):
            store(held)
            held, size = [], 0
        if isinstance(entry, list):
            store_results(entry)
        else:
            held.append(entry)
            size += entry.size
    store(held)
    return imported


def _results_gathered(entries: Iterable[Entry | list[ImportedResult]]) -> Iterator[Entry | list[ImportedResult]]:
    """Storing results waits for the writer, which is too slow to do after every few large spans."""
    held: list[ImportedResult] = []
    chars = 0
    for entry in entries:
        if not isinstance(entry, list):
            yield entry
            continue
        added = len(repr(entry))
        if held and chars + added > PUT_RESULT_CHARS:
            yield held
            held, chars = [], 0
        held += entry
        chars += added
    if held:
        yield held


def _entries(paths: Iterable[Path], project: str | None, imported: Imported) -> Iterator[Entry | list[ImportedResult]]:
    for path in _files(paths, imported):
        received = rejected = 0
        try:
            for checked in read_file(path, project):
                if isinstance(checked, ImportedResults):
                    imported.warnings += [f"{path}: {warning}" for warning in checked.warnings]
                    imported.evaluations += len(checked.results)
                    received, rejected = received + len(checked.results), rejected + len(checked.warnings)
                    if checked.results:
                        yield checked.results
                    continue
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
                imported.errors.append(f"{path}: nothing was imported, as all of its spans and scores were rejected")


def _files(paths: Iterable[Path], imported: Imported) -> Iterator[Path]:
    """A folder stands for the files in and below it, but for hidden ones and links to folders."""
    for path in paths:
        try:
            if not path.is_dir():
                yield path
            elif is_data_folder(path):
                imported.errors.append(f"{path} is a data folder; import what `spanjudge export` writes of it")
            elif inside := [each for each in sorted(path.iterdir()) if not _is_passed_over(each)]:
                yield from _files(inside, imported)
            else:
                imported.warnings.append(f"{path}: the folder has no files")
        except OSError as error:
            imported.errors.append(f"{path}: {error.strerror}")


def _is_passed_over(path: Path) -> bool:
    return path.name.startswith(".") or (path.is_symlink() and path.is_dir())
