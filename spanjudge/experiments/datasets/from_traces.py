"""Examples from stored traces."""

from collections.abc import Iterable
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from spanjudge.experiments.database import StoreLike, open_store
from spanjudge.experiments.datasets.examples import Example
from spanjudge.experiments.datasets.versions import Addition, extend_dataset
from spanjudge.text import normal_id

if TYPE_CHECKING:
    from spanjudge.storage.filters import Filter
    from spanjudge.store import Store

# What a judge may need to assess a new answer to the same question.
_KEPT_FIELDS = ("reference", "input_messages", "available_tools", "project", "session_id")
# What tells of the old answer has another name, so that no evaluator takes it for the new run's.
_ORIGINAL_FIELDS = ("output", "tool_calls", "attributes")
_RESULTS = """
    WITH wanted AS (SELECT unnest(?::TEXT[]) AS trace_id, unnest(?::TEXT[]) AS session_id),
         found AS (FROM results WHERE status = 'ok')
    SELECT wanted.trace_id, name, score, label, explanation FROM wanted JOIN found USING (trace_id)
    UNION SELECT wanted.trace_id, name, score, label, explanation FROM wanted JOIN found USING (session_id)
          WHERE scope = 'session'
    ORDER BY ALL"""


def add_traces(name: str, where: str | None, *, limit: int | None = None, store: StoreLike = None) -> Addition:
    """Add an example for each trace that matches a filter, unless the dataset has it already.

    The trace's answer is kept as `metadata["original_output"]`. It is not ground truth, so `expected` is left empty.
    Beside it are `original_tool_calls`, `original_attributes`, and `original_results`, which say why it was flagged.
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
    by_id = {example.id: example for example in examples}
    for result in store.rows(_RESULTS, [list(by_id), [example.get("session_id") for example in examples]]):
        by_id[result.pop("trace_id")].metadata.setdefault("original_results", []).append(result)
    usable = [example for example in examples if example.input]
    return replace(extend_dataset(name, usable, store, replace=False), without_input=len(examples) - len(usable))


def _example(record: dict[str, Any]) -> Example:
    metadata = {f"original_{name}": record[name] for name in _ORIGINAL_FIELDS}
    metadata |= {name: record[name] for name in _KEPT_FIELDS}
    metadata = {name: value for name, value in metadata.items() if value is not None}
    return Example(id=record["trace_id"], input=record["input"], metadata=metadata, trace_id=record["trace_id"])
