"""Examples from stored traces, and their erasure with those traces."""

from collections.abc import Collection, Iterable
from contextlib import closing
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from spanjudge.experiments.database import StoreLike, open_database, open_store, to_json
from spanjudge.experiments.datasets.examples import Example
from spanjudge.experiments.datasets.versions import Addition, extend_dataset
from spanjudge.storage import layout
from spanjudge.text import normal_id

if TYPE_CHECKING:
    from spanjudge.storage.filters import Filter
    from spanjudge.store import Store

# What a judge may need to assess a new answer to the same question.
_KEPT_FIELDS = ("reference", "input_messages", "available_tools", "project", "session_id")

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


def add_traces(name: str, where: str | None, *, limit: int | None = None, store: StoreLike = None) -> Addition:
    """Add an example for each trace that matches a filter, unless the dataset has it already.

    The trace's answer is kept as `metadata["original_output"]`. It is not ground truth, so `expected` is left empty.
    """
    from spanjudge.storage.filters import parse_filter

    return _add(open_store(store), name, parse_filter(where).without_own_projects(), limit)


def add_trace_ids(store: "Store", name: str, trace_ids: Iterable[str]) -> Addition:
    """`add_traces` for traces that someone picked, whatever their project."""
    from spanjudge.storage.filters import Filter
    from spanjudge.storage.views import literal

    listed = ", ".join(literal(normal_id(id)) for id in trace_ids)
    return _add(store, name, Filter(f"trace_id IN ({listed or 'NULL'})"), None)


def _add(store: "Store", name: str, where: "Filter", limit: int | None) -> Addition:
    from spanjudge.scheduler.targets import trace_records

    examples = [_example(record) for record in trace_records(store, where, limit)]
    usable = [example for example in examples if example.input]
    return replace(extend_dataset(name, usable, store, replace=False), without_input=len(examples) - len(usable))


def erase_traces(store: "Store", trace_ids: Collection[str]) -> set[str]:
    """Remove, from every version, the examples taken from these traces, their runs, and runs that are these traces.

    Returns the ids of the task traces of the removed runs, for the caller to erase as well. Those are remembered, so
    after a crash the same call returns them again.
    """
    if not (store.folder.path / layout.EXPERIMENTS).exists():
        return set()
    with closing(open_database(store)) as database:
        with database.transaction() as db:
            db.execute(_DOOMED, (to_json(list(trace_ids)),))
            for statement in _ERASE:
                db.execute(statement)
            derived = {trace_id for (trace_id,) in db.execute("SELECT trace_id FROM doomed")}
        database.shrink()
    return derived.difference(trace_ids)


def _example(record: dict[str, Any]) -> Example:
    metadata = {"original_output": record["output"]} | {name: record[name] for name in _KEPT_FIELDS}
    metadata = {name: value for name, value in metadata.items() if value is not None}
    return Example(id=record["trace_id"], input=record["input"], metadata=metadata, trace_id=record["trace_id"])
