"""Examples from stored traces."""

from typing import Any

from spanjudge.experiments.database import StoreLike, open_store
from spanjudge.experiments.datasets.examples import Example
from spanjudge.experiments.datasets.versions import Addition

# What a judge may need to assess a new answer to the same question.
_KEPT_FIELDS = ("reference", "input_messages", "available_tools", "project", "session_id")
# What tells of the old answer has another name, so that no evaluator takes it for the new run's.
_ORIGINAL_FIELDS = ("output", "tool_calls", "attributes")
EXAMPLE_FIELDS = frozenset({"trace_id", "input", *_KEPT_FIELDS, *_ORIGINAL_FIELDS})


def add_traces(name: str, where: str | None, *, limit: int | None = None, store: StoreLike = None) -> Addition:
    """Add an example for each trace that matches a filter, unless the dataset has it already.

    The trace's answer is kept as `metadata["original_output"]`. It is not ground truth, so `expected` is left empty.
    Beside it are `original_tool_calls`, `original_attributes`, and `original_results`, which say why it was flagged.
    """
    return open_store(store).workspace.datasets.add_traces(name, where, limit=limit)


def example_of(record: dict[str, Any]) -> Example:
    metadata = {f"original_{name}": record[name] for name in _ORIGINAL_FIELDS}
    metadata |= {name: record[name] for name in _KEPT_FIELDS}
    metadata = {name: value for name, value in metadata.items() if value is not None}
    return Example(id=record["trace_id"], input=record["input"], metadata=metadata, trace_id=record["trace_id"])
