"""What topics lose when traces are erased or expire."""

from collections.abc import Callable, Iterator
from contextlib import closing

import pyarrow as pa
import pyarrow.compute as pc

from spanjudge.privacy.stores import DataStore, Expiry, Named, id_batches
from spanjudge.privacy.tables import columns, readable_rows
from spanjudge.privacy.tombstones import Erased
from spanjudge.storage import layout
from spanjudge.storage.folder import Folder
from spanjudge.storage.parquet import read_file
from spanjudge.storage.topics import TopicStore

_KEYS = ["name", "label"]


def _forget(folder: Folder, erased: Erased) -> None:
    """A label that is withdrawn also leaves the annotations of the traces that stay."""
    store, table = TopicStore(folder.path), folder.tables["annotations"]
    with closing(store.database):
        store.forget(erased.traces)
        names, replacement = store.names(), store.replacements()
    if replacement is None:
        return
    for file, rows in columns(table, _KEYS):
        if any(replacement(*pair) for pair in _labels(rows, names)):
            relabelled = (_relabelled(part, names, replacement) for part in read_file(file.path))
            table.replace([file], relabelled, data_change=True)


def _labels(rows: pa.Table, names: list[str]) -> list[tuple[str, str]]:
    ours = rows.select(_KEYS).filter(pc.is_in(rows["name"], pa.array(names, pa.string()))).drop_null()
    return [(row["name"], row["label"]) for row in ours.group_by(_KEYS).aggregate([]).to_pylist()]


def _relabelled(rows: pa.Table, names: list[str], replacement: Callable[[str, str], str | None]) -> pa.Table:
    labels = rows["label"]
    for name, label in _labels(rows, names):
        if instead := replacement(name, label):
            has_it = pc.and_(pc.equal(rows["name"], name), pc.equal(labels, label)).fill_null(False)
            labels = pc.if_else(has_it, pa.scalar(instead, labels.type), labels)
    return rows.set_column(rows.schema.get_field_index("label"), "label", labels)


def _expire(folder: Folder, expiry: Expiry) -> None:
    """Examples go with their spans, and a label with the last annotation that has it."""
    store = TopicStore(folder.path)
    with closing(store.database):
        had_examples = store.database.rows("SELECT count(DISTINCT topic) FROM examples")
        if expiry.oldest_seq:
            store.expire_examples(expiry.oldest_seq)
        if expiry.results_before_us or had_examples != store.database.rows(
            "SELECT count(DISTINCT topic) FROM examples"
        ):
            names, parts = store.names(), readable_rows(folder, "annotations", _KEYS)
            store.expire_labels({pair for rows in parts for pair in _labels(rows, names)})


def _ids(folder: Folder, named: Named) -> Iterator[pa.Table]:
    with closing(TopicStore(folder.path).database) as database:
        yield from id_batches(database, "SELECT trace_id FROM examples UNION SELECT trace_id FROM sources")


STORES = [DataStore(database=layout.TOPICS, forget=_forget, expire=_expire, ids=_ids)]
