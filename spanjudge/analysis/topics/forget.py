"""What topics lose when traces are erased or expire."""

from collections.abc import Iterator
from contextlib import closing

import pyarrow as pa

from spanjudge.privacy.stores import DataStore, Expiry, Named, id_batches
from spanjudge.privacy.tables import columns, readable_rows
from spanjudge.privacy.tombstones import Erased
from spanjudge.storage import layout
from spanjudge.storage.folder import Folder
from spanjudge.storage.parquet import read_file
from spanjudge.storage.topics import LABEL_KEYS, TopicStore


def _forget(folder: Folder, erased: Erased) -> None:
    """A label that is withdrawn also leaves the annotations of the traces that stay."""
    store, table = TopicStore(folder.path), folder.tables["annotations"]
    with closing(store.database):
        store.forget(erased.traces)
        for file, rows in columns(table, LABEL_KEYS) if store.has_withdrawn() else ():
            if store.relabelled(rows) is not rows:
                table.replace([file], map(store.relabelled, read_file(file.path)), data_change=True)


def _expire(folder: Folder, expiry: Expiry) -> None:
    """Examples go with their spans, and a label with the last annotation that has it."""
    store = TopicStore(folder.path)
    with closing(store.database):
        lost_examples = expiry.oldest_seq and store.expire_examples(expiry.oldest_seq)
        if lost_examples or expiry.results_before_us:
            parts = readable_rows(folder, "annotations", LABEL_KEYS)
            store.expire_labels({pair for rows in parts for pair in store.labels_in(rows)})


def _ids(folder: Folder, named: Named) -> Iterator[pa.Table]:
    with closing(TopicStore(folder.path).database) as database:
        yield from id_batches(database, "SELECT trace_id FROM examples UNION SELECT trace_id FROM sources")


STORES = [DataStore(database=layout.TOPICS, forget=_forget, expire=_expire, ids=_ids)]
