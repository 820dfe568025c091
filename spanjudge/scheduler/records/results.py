"""A record's `annotations`: under each name, the result that counts for the target."""

from collections import defaultdict
from collections.abc import Iterable

from spanjudge.scheduler.records.fields import Record

SpanIds = tuple[str | None, str]  # of its trace, and its own


class Results:
    # Not the version: an edit of another evaluator that changes no verdict changes no input.
    FIELDS = ("score", "label", "explanation", "status", "annotator")

    def __init__(self, rows: Iterable[Record]) -> None:
        """Takes the rows of `span_results`, and those of `document_results`, which have a `position`."""
        self._rows: dict[tuple[SpanIds, int | None], list[Record]] = defaultdict(list)
        for row in rows:
            self._rows[(row["trace_id"], row["span_id"]), row["position"]].append(row)

    def of(self, spans: Iterable[SpanIds], position: int | None, *, without: str | None) -> Record:
        """Where a target's spans differ, the newest of the best rank counts. A document's own comes first."""
        rows = [row for ids in spans for at in {position, None} for row in self._rows.get((ids, at), ())]
        rows.sort(key=lambda row: (row["name"], row["position"] is not None, -row["rank"], row["seq"]))
        return {row["name"]: {field: row[field] for field in self.FIELDS} for row in rows if row["name"] != without}
