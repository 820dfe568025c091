"""Results and labels that were made outside the monitors."""

import json
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Annotated, Any, get_args

from pydantic import AfterValidator, Field

from spanjudge.collector.logged_results import ImportedResult, LoggedResult, consistent, imported_entry
from spanjudge.errors import UsageError
from spanjudge.storage.annotations import Annotation, Annotator, annotation_entry
from spanjudge.storage.reader import Reader, Row
from spanjudge.storage.views import TARGET_KEY
from spanjudge.text import metadata_json, normal_id, well_formed
from spanjudge.workspace.operations import Service, operation
from spanjudge.workspace.queries import StoredRecord

if TYPE_CHECKING:
    from spanjudge.evaluators import Evaluator
    from spanjudge.evaluators.result import Outcome
    from spanjudge.storage.frames.evaluations import Evaluations

ROWS_PER_UPLOAD = 5_000

_KEY = f"to_json([name, scope, {TARGET_KEY}, annotator, identifier])"


def _check_annotator(annotator: str) -> None:
    if annotator not in get_args(Annotator):
        raise UsageError(f"annotator must be one of {', '.join(get_args(Annotator))}, not {annotator!r}")


class AnnotationService(Service):
    @operation("feedback", catch_up=False)
    def add(self, results: Sequence[Annotated[LoggedResult, AfterValidator(consistent)]]) -> list[int]:
        """Store results, and return their ids. Each replaces any with its name, target, annotator and identifier."""
        if not results:
            return []
        last = self.workspace.store.folder.inbox.put([annotation_entry([Annotation(**each) for each in results])])
        self.workspace.catch_up()
        return list(range(last - len(results) + 1, last + 1))

    @operation("feedback", catch_up=False)
    def add_imported(self, results: Sequence[Annotated[ImportedResult, AfterValidator(consistent)]]) -> None:
        """Store results from a file, each once. None replaces a newer one."""
        if any(each.get("version") is not None or each.get("monitor") is not None for each in results):
            raise UsageError("a result with a version or a monitor needs `restore`, and the admin token")
        self._put_imported(results)

    @operation("admin")
    def restore(self, results: Sequence[Annotated[ImportedResult, AfterValidator(consistent)]]) -> None:
        """As `add_imported`, for an export that has the results of monitors."""
        self.workspace.store.folder.require_writable()
        self._put_imported(results, self.workspace.reader)

    def _put_imported(self, results: Sequence[ImportedResult], reader: Reader | None = None) -> None:
        inbox = self.workspace.store.folder.inbox
        if (entry := imported_entry(results, int(inbox.clock() * 1e6), reader)).count:
            inbox.put([entry])

    @operation("annotate")
    def delete(
        self,
        name: str,
        *,
        trace_id: str | None = None,
        span_id: str | None = None,
        position: int | None = None,
        session_id: str | None = None,
        annotator: Annotator | None = None,
        identifier: str | None = None,
    ) -> int:
        """Delete one target's annotations of this name, or only one annotator's, and return how many there were.

        The target is the smallest that the ids name. A monitor's own results stay, since its ledger counts on them.
        """
        if annotator is not None:
            _check_annotator(annotator)
        ids = {"document": position, "span": span_id, "trace": trace_id, "session": session_id}
        scope = next((scope for scope, id in ids.items() if id is not None), None)
        if scope is None or (scope == "document" and span_id is None):
            raise UsageError("give the span_id, the trace_id or the session_id that the annotation is about")
        equal: Row = {"name": name, "scope": scope, "annotator": annotator, "identifier": identifier}
        equal |= {
            "position": position,
            "span_id": span_id and normal_id(span_id),
            "trace_id": trace_id and normal_id(trace_id),
        }
        values = {column: value for column, value in equal.items() if value is not None}
        tests = [f"{column} = ${column}" for column in values]
        if scope == "session" and session_id is not None:
            tests.append("list_contains($sessions, session_id)")
            values["sessions"] = self.workspace.reader.stored_forms(session_id)
        return self._delete(" AND ".join(tests), values)

    @operation("annotate")
    def delete_by_id(self, id: Annotated[int, Field(ge=0, lt=2**63)]) -> int:
        """Delete the annotation that `add` gave this id, and return 1, or 0 if there is none."""
        its_key = f"SELECT {_KEY} FROM placed_annotations WHERE seq = $id"
        return self._delete(f"seq <= $id AND {_KEY} IN ({its_key})", {"id": id})

    def _delete(self, condition: str, values: Row) -> int:
        """The rows that they replaced go too, or those would count again."""
        from spanjudge.privacy.orders import ErasureOrder, erase

        sql = f"SELECT list(seq) AS seqs FROM placed_annotations WHERE monitor IS NULL AND {condition} GROUP BY {_KEY}"
        found = self.workspace.reader.rows(sql, values)
        if seqs := [seq for row in found for seq in row["seqs"]]:
            erase(self.workspace.store.folder, ErasureOrder([], annotations=seqs), self.workspace.catch_up)
        return len(found)

    def log_evaluations(self, evaluations: "Sequence[Evaluations]", annotator: Annotator, identifier: str) -> None:
        from spanjudge.storage.frames.evaluations import Evaluations

        _check_annotator(annotator)
        for each in evaluations:
            if not isinstance(each, Evaluations):
                raise UsageError(f"expected SpanEvaluations or the like, not {type(each).__name__}")
        by = {"annotator": annotator, "identifier": identifier}
        self._add_all([row | by for each in evaluations for row in each.annotation_rows()])

    def log_outcomes(self, evaluator: "Evaluator | str", records: Iterable[Row], outcomes: "Iterable[Outcome]") -> None:
        from spanjudge.evaluators.result import Outcome, flatten

        name = evaluator if isinstance(evaluator, str) else evaluator.name
        records, outcomes = list(records), list(outcomes)
        if not name.strip():
            raise UsageError("the name must not be blank")
        if len(records) != len(outcomes):
            raise UsageError(f"there are {len(records):,} records and {len(outcomes):,} outcomes; give one for each")
        rows, annotator = [], "llm" if getattr(evaluator, "kind", None) == "llm" else "code"
        for record, outcome in zip(records, outcomes, strict=True):
            if not isinstance(record, StoredRecord) or not isinstance(outcome, Outcome):
                raise UsageError("give the records that store.records() returned, then the outcomes of evaluate_many()")
            flat = flatten(outcome)
            rows.append(
                record.target
                | {"name": name, "annotator": annotator, "status": flat.status, "score": flat.score}
                | {"label": flat.label and well_formed(flat.label)}
                | {"explanation": flat.explanation and well_formed(flat.explanation)}
                | {"metadata": json.loads(metadata_json(flat.metadata)) if flat.metadata else None}
            )
        self._add_all(rows)

    def _add_all(self, rows: list[Any]) -> None:
        size = ROWS_PER_UPLOAD if self.workspace.client else len(rows) or 1
        for start in range(0, len(rows), size):
            self.add(rows[start : start + size])
