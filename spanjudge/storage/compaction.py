"""Keeps a table's files few and small: a trickle of spans makes several a second, and each one slows every query."""

import itertools
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from typing import NamedTuple

import pyarrow as pa

from spanjudge.storage import damage
from spanjudge.storage.folder import Folder
from spanjudge.storage.parquet import QUICK, Compression, read_file, tight_for
from spanjudge.storage.tables import DataFile, Table


class Tier(NamedTuple):
    under_bytes: int
    files: int  # so many are merged


# A row is rewritten at most about once for each tier, and in a flood it starts in a later one.
TIERS = (Tier(256 << 10, 12), Tier(1 << 20, 4), Tier(4 << 20, 8))
FULL_BYTES = TIERS[-1].under_bytes
LONG_ROWS = 50_000  # a query spends more on so many rows than on opening their file
MERGED_BYTES = 32 << 20  # a merge takes no further file, since an erasure rewrites each file that it touches
TIGHTENED_FROM_BYTES = 1 << 20
FLOOD_ROWS_PER_S = 2_000  # under this rate, tight compression takes less than a tenth of a core
FLOOD_S = 5
FLOOD_PATIENCE = 8  # times as many files are let be while the cores are needed for new rows

GRACE_S = 30  # how long a replaced file stays for other engines, which do not announce their reads
LONGEST_READ_S = 3_600


def compact(table: Table, *, patience: int = 1) -> bool:
    """Merge each tier that has enough files, once. Returns whether any had."""
    if lost := [file for file in table.damaged() if damage.given_up(file.path)]:
        table.replace(lost, [], data_change=True)
    merged = False
    for lower, tier in itertools.pairwise((Tier(0, 0), *TIERS)):
        small = [file for file in table.files() if file.size < tier.under_bytes and not _is_long(file)]
        # A lower tier's files go along but do not count, or a trickle would rewrite a large file every few seconds.
        if sum(file.size >= lower.under_bytes for file in small) >= tier.files * patience:
            files = _oldest(small)
            _merge(table, files, _rows(files), QUICK)
            merged = True
    return merged


def tighten(table: Table, completed: Callable[[pa.Table], pa.Table]) -> bool:
    """Compress the oldest of the quickly written files tightly, if they are worth it. Returns whether they were."""
    # Only neighbours are merged. An old file that an erasure has rewritten must not take in today's rows.
    for is_tight, run in itertools.groupby(table.files(), lambda file: file.is_tight):
        files = [] if is_tight else _oldest(list(run))
        if sum(file.size for file in files) >= TIGHTENED_FROM_BYTES:
            footers = [footer for file in files if (footer := file.footer())]
            _merge(table, files, map(completed, _rows(files)), tight_for(footers))
            return True
    return False


def is_flood(tables: Iterable[Table], *, now_s: float) -> bool:
    """Whether rows have lately come fast. `seq` follows the clock."""
    files = (file for table in tables for file in table.files())
    recent = (file for file in files if 0 <= now_s - file.bounds["seq"][0] / 1e6 < FLOOD_S)
    return sum(file.rows for file in recent) > FLOOD_ROWS_PER_S * FLOOD_S


def _is_long(file: DataFile) -> bool:
    """Whether merging it can wait until it is tightened. A backfill would otherwise write each result twice."""
    return file.rows >= LONG_ROWS and not file.is_tight


def _oldest(files: list[DataFile]) -> list[DataFile]:
    before = itertools.accumulate((file.size for file in files), initial=0)
    return [file for file, size in zip(files, before, strict=False) if size < MERGED_BYTES]


def _rows(files: list[DataFile]) -> Iterator[pa.Table]:
    return itertools.chain.from_iterable(read_file(file.path) for file in files)


def _merge(table: Table, files: list[DataFile], rows: Iterable[pa.Table], compression: Compression) -> None:
    with suppress(damage.DamagedFile):  # the next merge leaves it out
        table.replace(files, rows, data_change=False, compression=compression)


def sweep(folder: Folder, *, grace_s: float = GRACE_S) -> None:
    """Delete files that no table holds and no query needs. No write may be under way."""
    retired = [path for table in folder.tables.values() for path in table.retired()]
    # Asked after the listing: a query that starts from here on cannot see these files.
    oldest_kept = time.time() - (LONGEST_READ_S if folder.is_being_read() else grace_s)
    for path in retired:
        if path.stat().st_mtime <= oldest_kept:
            path.unlink()
