"""Removes the examples and runs that were made from erased traces. Datasets and runs never expire."""

from collections.abc import Iterator
from contextlib import closing

import pyarrow as pa

from spanjudge.experiments.database import open_database, to_json
from spanjudge.privacy.stores import DataStore, Named, id_batches
from spanjudge.privacy.tombstones import Erased
from spanjudge.storage import layout
from spanjudge.storage.folder import Folder

# An example can be taken from a task's trace in turn, so the links are followed to their end.
_DOOMED = """
    CREATE TEMP TABLE doomed AS
    WITH RECURSIVE reached (trace_id) AS (
        SELECT value FROM json_each(?)
        UNION SELECT task_traces.trace_id FROM task_traces JOIN reached ON source = reached.trace_id)
    SELECT trace_id FROM reached"""
_ERASE = (
    """INSERT OR IGNORE INTO erased SELECT trace_id FROM examples WHERE trace_id IN doomed
       UNION SELECT trace_id FROM runs WHERE trace_id IN doomed""",
    """DELETE FROM runs WHERE trace_id IN doomed OR (experiment, example) IN (
           SELECT experiments.id, version_examples.id FROM version_examples JOIN experiments USING (dataset, version)
           WHERE trace_id IN doomed)""",
    "DELETE FROM examples WHERE trace_id IN doomed",
)
_IDS = """
    SELECT trace_id, iif(json_valid(content), json_extract(content, '$.metadata.session_id') || '', NULL) AS session_id
    FROM examples WHERE trace_id IS NOT NULL
    UNION SELECT trace_id, NULL FROM runs WHERE trace_id IS NOT NULL"""


def _forget(folder: Folder, erased: Erased) -> set[str]:
    """Remove, from every version, the examples taken from the traces, their runs, and runs that are those traces.

    Returns the task traces of the removed runs. Those are remembered, so a repeat after a crash returns them too.
    """
    with closing(open_database(folder)) as database, database.transaction() as db:
        db.execute(_DOOMED, (to_json(list(erased.traces)),))
        for statement in _ERASE:
            db.execute(statement)
        return {trace_id for (trace_id,) in db.execute("SELECT trace_id FROM doomed")}


def _ids(folder: Folder, named: Named) -> Iterator[pa.Table]:
    with closing(open_database(folder)) as database:
        yield from id_batches(database, _IDS)


STORES = [DataStore(database=layout.EXPERIMENTS, forget=_forget, expire=None, ids=_ids)]
