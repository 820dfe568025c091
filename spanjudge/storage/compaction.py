"""Keeps a table's files few: a trickle of spans makes several a second, and each one slows every query."""

import itertools
import time
from contextlib import suppress
from typing import NamedTuple

from spanjudge.storage import damage
from spanjudge.storage.folder import Folder
from spanjudge.storage.parquet import QUICK, TIGHT, read_file
from spanjudge.storage.tables import DataFile, Table


class Tier(NamedTuple):
    under_bytes: int
    files: int  # so many are merged


# A row is rewritten at most about once for each tier, and in a flood it starts in a later one.
TIERS = (Tier(256 << 10, 12), Tier(1 << 20, 4), Tier(4 << 20, 8))
FULL_BYTES = TIERS[-1].under_bytes
MAX_MERGED_BYTES = 96 << 20
LOW_TRAFFIC_ROWS_PER_S = 2_000  # at this rate, tight compression takes under a tenth of a core

GRACE_S = 30  # how long a replaced file stays for other engines, which do not announce their reads
LONGEST_READ_S = 3_600


def compact(table: Table) -> bool:
    """Merge each tier that has enough files, once. Returns whether any had."""
    if lost := [file for file in table.damaged() if damage.given_up(file.path)]:
        table.replace(lost, [], data_change=True)
    merged = False
    for lower, tier in itertools.pairwise((Tier(0, 0), *TIERS)):
        small = [file for file in table.files() if file.size < tier.under_bytes]
        # A lower tier's files go along but do not count, or a trickle would rewrite a large file every few seconds.
        if sum(file.size >= lower.under_bytes for file in small) >= tier.files:
            sizes = itertools.accumulate(file.size for file in small)
            files = [file for file, size in zip(small, sizes, strict=True) if size <= MAX_MERGED_BYTES]
            rows = itertools.chain.from_iterable(read_file(file.path) for file in files)
            tight = sum(file.size for file in files) >= FULL_BYTES and _is_low_traffic(files)
            with suppress(damage.DamagedFile):  # the next merge leaves it out
                table.replace(files, rows, data_change=False, compression=TIGHT if tight else QUICK)
            merged = True
    return merged


def _is_low_traffic(files: list[DataFile]) -> bool:
    seconds = (files[-1].bounds["seq"][1] - files[0].bounds["seq"][0]) / 1e6  # `seq` follows the clock
    return sum(file.rows for file in files) <= LOW_TRAFFIC_ROWS_PER_S * seconds


def sweep(folder: Folder, *, grace_s: float = GRACE_S) -> None:
    """Delete files that no table holds and no query needs. No write may be under way."""
    retired = [path for table in folder.tables.values() for path in table.retired()]
    # Asked after the listing: a query that starts from here on cannot see these files.
    oldest_kept = time.time() - (LONGEST_READ_S if folder.is_being_read() else grace_s)
    for path in retired:
        if path.stat().st_mtime <= oldest_kept:
            path.unlink()
