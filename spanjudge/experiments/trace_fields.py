"""What a run's own spans add to its record, such as `tool_calls`. A monitor's code makes it, so both see the same."""

import asyncio
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, Any

from spanjudge.evaluators.evaluator import Evaluator
from spanjudge.experiments.runs import Run

if TYPE_CHECKING:
    import pyarrow as pa

    from spanjudge.experiments.tracing import Tracing
    from spanjudge.privacy.policy import Policy
    from spanjudge.storage.inbox import Entry
    from spanjudge.store import Store

Record = dict[str, Any]

# The task's own input and output are exact, where a span has only their text.
_OF_THE_RUN = frozenset({"input", "output", "expected", "metadata", "example", "case", "repetition", "project"})
_STORED = "FROM spans WHERE trace_id IN (SELECT unnest(?::TEXT[]))"


@dataclass(frozen=True)
class Traced:
    fields: Record = field(default_factory=dict)
    redacted: Record = field(default_factory=dict)  # by the store's rules, as a monitor's judge would get them


class TraceFields:
    """Reads the spans that `tracing` has gathered, or else the stored ones. Runs that wait together share a query."""

    def __init__(self, evaluators: Sequence[Evaluator], tracing: "Tracing | None", store: "Store | None") -> None:
        self._evaluators, self._tracing, self._store = evaluators, tracing, store
        self._is_read = any(each.fields is None or each.fields - _OF_THE_RUN for each in evaluators)
        self._waiting: list[Run] = []
        self._loaded: dict[str, Traced] = {}
        self._turn = asyncio.Lock()

    def may_have(self, run: Run) -> bool:
        """Whether the run has spans that an evaluator may read, or will have once its task has run."""
        is_traced = bool(self._tracing and self._tracing.gathers_spans)
        return self._is_read and (is_traced or bool(self._store and run.trace_id and run.error is None))

    async def of(self, run: Run) -> Traced:
        """Nothing for an application that is not traced, which may have made calls that no span shows."""
        self._waiting.append(run)
        async with self._turn:
            if run.id not in self._loaded:
                runs, self._waiting = self._waiting, []
                records = await asyncio.to_thread(self._traced, runs)
                self._loaded |= {each.id: records.get(each.trace_id or "", Traced()) for each in runs}
        return self._loaded.pop(run.id)

    def _traced(self, runs: list[Run]) -> dict[str, Traced]:
        records = self._load(runs)
        redacted = list(records.values())
        if records and self._store and any(each.kind == "llm" for each in self._evaluators):
            redacted = self._store.workspace.judging.redact(redacted)
        return dict(zip(records, map(Traced, records.values(), redacted), strict=True))

    def _load(self, runs: list[Run]) -> dict[str, Record]:
        import pyarrow as pa

        from spanjudge.scheduler.records import ALL_FIELDS
        from spanjudge.scheduler.targets import records_of_rows

        named = (ALL_FIELDS if each.fields is None else each.fields for each in self._evaluators)
        if not (fields := ALL_FIELDS & frozenset().union(*named) - _OF_THE_RUN):
            return {}
        tables = []
        stored = [run.trace_id for run in runs if not (self._tracing and self._tracing.has_spans(run))]
        if self._tracing and (entries := self._tracing.read(runs)):
            tables.append(self._rows(entries))
        if self._store and stored:
            tables.append(pa.concat_tables(self._store.workspace.queries.sql(_STORED, [stored])))
        return {id: record for rows in tables for id, record in records_of_rows(_as_live(rows), fields).items()}

    @cached_property
    def _policy(self) -> "Policy | None":
        return self._store.workspace.judging.policy() if self._store else None

    def _rows(self, entries: "Sequence[Entry]") -> "pa.Table":
        """As the store would hold them, with the user's own attributes and prices."""
        from spanjudge.collector.rows import log_rows, span_rows
        from spanjudge.storage.in_memory import with_logged_content
        from spanjudge.storage.inbox import Queued

        spans, *events = (Queued(entry, entry.count, 0) for entry in entries)
        rows = span_rows([spans], policy=self._policy)
        return with_logged_content(rows, log_rows(events)) if events else rows


def _as_live(rows: "pa.Table") -> "pa.Table":
    """Less the span that stands for the run, where the application has a root of its own or sent nothing."""
    import pyarrow as pa

    from spanjudge.experiments.tracing import TRACED_KEY

    spans = rows.select(["trace_id", "span_id", "parent_id", "kind"]).to_pylist()
    below = defaultdict(list)
    for span in spans:
        below[span["trace_id"], span["parent_id"]].append(span)
    kept = [True] * len(spans)
    for at in [at for at, span in enumerate(spans) if span["parent_id"] is None]:
        match below[spans[at]["trace_id"], spans[at]["span_id"]]:
            case []:
                kept[at] = TRACED_KEY in str(rows["attributes"][at])
            case [only] if only["kind"] not in ("TOOL", "RETRIEVER"):  # one of those is a step, and not the whole run
                kept[at], only["parent_id"] = False, None
    at = rows.column_names.index("parent_id")
    parents = pa.array([span["parent_id"] for span in spans], rows.field(at).type)
    return rows.set_column(at, rows.field(at), parents).filter(pa.array(kept, pa.bool_()))
