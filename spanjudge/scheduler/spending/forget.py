"""What the cache of judges' replies loses when traces are erased or expire."""

from collections.abc import Iterator
from contextlib import closing

import pyarrow as pa

from spanjudge.privacy.stores import DataStore, Expiry, Named, id_batches
from spanjudge.privacy.tombstones import Erased
from spanjudge.scheduler.spending.reply_cache import open_cache
from spanjudge.scheduler.state.values import as_json
from spanjudge.storage import layout
from spanjudge.storage.folder import Folder


def _forget(folder: Folder, erased: Erased) -> None:
    concerned = "SELECT key FROM concerns WHERE trace_id IN (SELECT value FROM json_each(?))"
    with closing(open_cache(folder)) as database:
        database.rows(f"DELETE FROM replies WHERE key IN ({concerned})", (as_json(list(erased.traces)),))


def _expire(folder: Folder, expiry: Expiry) -> None:
    if expiry.spans_before_us:
        with closing(open_cache(folder)) as database:
            database.rows("DELETE FROM replies WHERE first_seq < ?", (expiry.spans_before_us,))
            database.rows("PRAGMA wal_checkpoint(TRUNCATE)")  # deleted pages are zeroed, but the log has their past


def _ids(folder: Folder, named: Named) -> Iterator[pa.Table]:
    with closing(open_cache(folder)) as database:
        yield from id_batches(database, "SELECT DISTINCT trace_id FROM concerns")


STORES = [DataStore(database=layout.REPLIES, forget=_forget, expire=_expire, ids=_ids)]
