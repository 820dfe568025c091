"""What the cache of judges' replies loses when traces are erased or expire."""

from collections.abc import Iterator
from contextlib import closing

import pyarrow as pa

from spanjudge.privacy.stores import DataStore, Expiry, Named, id_batches
from spanjudge.privacy.tombstones import Erased
from spanjudge.scheduler.spending.reply_cache import open_cache
from spanjudge.storage import layout
from spanjudge.storage.folder import Folder
from spanjudge.storage.sqlite import AMONG, as_json


def _forget(folder: Folder, erased: Erased) -> None:
    concerned = f"SELECT key FROM concerns WHERE trace_id {AMONG}"
    with closing(open_cache(folder)) as database:
        database.rows(f"DELETE FROM replies WHERE key IN ({concerned})", (as_json(list(erased.traces)),))


def _expire(folder: Folder, expiry: Expiry) -> None:
    if expiry.spans_before_us:
        with closing(open_cache(folder)) as database:
            database.rows("DELETE FROM replies WHERE first_seq < ?", (expiry.spans_before_us,))
            database.truncate_log()


def _ids(folder: Folder, named: Named) -> Iterator[pa.Table]:
    with closing(open_cache(folder)) as database:
        yield from id_batches(database, "SELECT DISTINCT trace_id FROM concerns")


_ORDER = {"concerns": "(SELECT rowid FROM replies WHERE replies.key = concerns.key), trace_id"}

STORES = [DataStore(database=layout.REPLIES, forget=_forget, expire=_expire, ids=_ids, order=_ORDER)]
