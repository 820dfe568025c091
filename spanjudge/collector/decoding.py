"""From a batch of inbox entries to the rows of each table, the same in the writer and in its pool."""

import gc
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import NamedTuple

import pyarrow as pa

from spanjudge.collector.dead_letters import Decode
from spanjudge.collector.rows import log_rows, span_rows
from spanjudge.privacy.policy import read_policy
from spanjudge.privacy.screening import PrivacyFilter, redacted_annotations
from spanjudge.storage.annotations import decode_annotations
from spanjudge.storage.folder import Folder
from spanjudge.storage.inbox import Queued, Stretch
from spanjudge.storage.schema import TableName

Rows = dict[TableName, pa.Table]
Attempt = Callable[[Sequence[Queued], Decode], list[pa.Table]]


class Staged(NamedTuple):
    files: dict[TableName, Path]
    screened: bool  # the inbox still holds something that the files must not


def stage(folder: Folder, stretch: Stretch) -> Staged:
    """Write a stretch to files that the tables do not hold yet."""
    privacy, files = PrivacyFilter(folder), {}
    for name, arrived in decode_batch(folder, privacy, folder.inbox.entries(stretch)).items():
        if (rows := privacy.without_erased(arrived)).num_rows:
            files[name] = folder.tables[name].stage([rows])
    return Staged(files, privacy.has_screened)


def decode_batch(
    folder: Folder,
    privacy: PrivacyFilter,
    batch: Sequence[Queued],
    attempt: Attempt = lambda entries, decode: [decode(entries)],
) -> Rows:
    """Redacted, but with repeats and erased traces. `attempt` decides what becomes of an entry that fails."""
    redact = privacy.redactor()
    decoders: dict[TableName, Decode] = {
        "logs": partial(log_rows, redact=redact),
        "spans": partial(span_rows, redact=redact, policy=read_policy(folder)),
        "annotations": lambda entries: redacted_annotations(decode_annotations(entries), redact),
    }
    rows: Rows = {}
    with _no_cyclic_gc():
        for name, decode in decoders.items():
            entries = [queued for queued in batch if queued.entry.table == name and queued.entry.count]
            if entries and (decoded := attempt(entries, decode)):
                rows[name] = pa.concat_tables(decoded)
    return rows


@contextmanager
def _no_cyclic_gc() -> Iterator[None]:
    """Decoding makes millions of containers and no cycles; looking for some would double its time."""
    enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if enabled:
            gc.enable()
