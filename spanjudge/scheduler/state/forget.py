"""What the scheduler's state loses when traces are erased or expire."""

from contextlib import closing

from spanjudge.privacy.stores import DataStore, Expiry
from spanjudge.privacy.tombstones import Erased
from spanjudge.scheduler.state.schema import open_database
from spanjudge.storage import layout
from spanjudge.storage.folder import Folder
from spanjudge.storage.sqlite import AMONG, as_json


def _forget(folder: Folder, erased: Erased) -> None:
    keys = [*erased.traces, *erased.seqs, *(id for id, session in erased.sessions.items() if not session.lives)]
    with closing(open_database(folder)) as database, database.transaction() as db:
        db.execute(f"DELETE FROM jobs WHERE key {AMONG}", (as_json(keys),))
        db.execute(f"DELETE FROM probabilities WHERE target {AMONG}", (as_json(keys),))
        db.execute(  # these are errors' messages, which may quote anything
            "UPDATE notes SET value = ? WHERE topic IN ('held', 'forward_error') AND value <> 'null'",
            (as_json("the reason is in the log of the server"),),
        )


def _expire(folder: Folder, expiry: Expiry) -> None:
    with closing(open_database(folder)) as database, database.transaction() as db:
        if expiry.oldest_seq:
            db.execute("DELETE FROM jobs WHERE last_seq < ?", (expiry.oldest_seq,))
            db.execute("DELETE FROM probabilities WHERE last_seq < ?", (expiry.oldest_seq,))
        if seq := expiry.results_before_us:  # the ledger then counts those spans as not seen, rather than waiting
            db.execute("DELETE FROM coverage WHERE high < ?", (seq,))
            db.execute("UPDATE coverage SET low = ?1 WHERE live AND low < ?1", (seq,))


_ORDER = {"probabilities": "lane, last_seq, target", "jobs": "queue, last_seq, key"}

STORES = [DataStore(database=layout.SCHEDULER, forget=_forget, expire=_expire, order=_ORDER)]
