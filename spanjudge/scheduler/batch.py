"""Units that are evaluated together, with what all their evaluators need of them, made once."""

from collections.abc import Sequence
from functools import cached_property
from itertools import compress
from operator import attrgetter
from typing import Self, cast

import numpy as np
import pyarrow as pa

from spanjudge.evaluators.result import FlatOutcome, Outcome, Skipped, flatten
from spanjudge.execution.assess import Cases
from spanjudge.execution.columns import Assessments
from spanjudge.scheduler.monitor_evaluator import MonitorEvaluator
from spanjudge.scheduler.targets import Target, TargetGroup
from spanjudge.storage.annotations import Annotation, shared_rows
from spanjudge.storage.history import VersionKey
from spanjudge.storage.schema import ANNOTATIONS

_OF_TARGET = {"target_seq": "seq"} | {name: name for name in ("trace_id", "span_id", "position", "session_id")}


class UnitBatch(list[TargetGroup]):
    """Evaluators share it, so it must not be changed. An index is a place in `targets`."""

    @classmethod
    def of(cls, units: Sequence[TargetGroup]) -> Self:
        return units if isinstance(units, cls) else cls(units)

    @cached_property
    def targets(self) -> list[Target]:
        return [target for unit in self for target in unit.targets]

    @cached_property
    def owners(self) -> list[TargetGroup]:
        """The unit of each target."""
        return [unit for unit in self for _ in unit.targets]

    @cached_property
    def sizes(self) -> np.ndarray:
        """How many targets each unit has."""
        return np.array([len(unit.targets) for unit in self], int)

    @cached_property
    def places(self) -> np.ndarray:
        """The place of each target's unit."""
        return np.arange(len(self)).repeat(self.sizes)

    def cases(self, version: VersionKey | None = None) -> Cases:
        """A case for each target, with the digest of its result of this version."""
        if version is None or not any(version in unit.digests for unit in self._one_of_each_load):
            return self._fresh
        cases = (
            target.case(unit, known.get((target.seq, target.position)))
            for unit in self
            for known in [unit.digests.get(version, {})]
            for target in unit.targets
        )
        return Cases(cases, self._fresh.bound)

    def annotations(self, evaluator: MonitorEvaluator, found: Assessments) -> pa.Table:
        """The rows to store. An outcome that many targets have is converted once."""
        found = found[found.indexes.argsort(kind="stable")]
        is_used = np.bincount(found.picks, minlength=len(found.outcomes)) > 0
        outcomes, picks = cast(Sequence[Outcome], found.outcomes), (is_used.cumsum() - 1)[found.picks]
        flats = list(map(as_stored, compress(outcomes, is_used.tolist())))
        for row in np.flatnonzero(self._is_marked[found.indexes]).tolist():
            picks[row], index, outcome = len(flats), found.indexes[row], outcomes[found.picks[row]]
            flats.append(as_stored(outcome, self.targets[index].gap, partial=self.owners[index].partial))
        own = self._columns if len(found) == len(self.targets) else self._columns.take(found.indexes)
        own = own.append_column("digest", pa.array(found.digests))
        return shared_rows(_annotations(evaluator, flats), pa.array(picks.astype(np.int32)), own)

    @cached_property
    def _fresh(self) -> Cases:
        return Cases(map(Target.case, self.targets, self.owners))

    @cached_property
    def _one_of_each_load(self) -> list[TargetGroup]:
        return list({id(unit.digests): unit for unit in self}.values())

    @cached_property
    def _is_marked(self) -> np.ndarray:
        return np.array([unit.partial or target.gap is not None for unit in self for target in unit.targets])

    @cached_property
    def _columns(self) -> pa.Table:
        columns = {name: list(map(attrgetter(field), self.targets)) for name, field in _OF_TARGET.items()}
        columns["as_of"] = list(map(attrgetter("as_of"), self.owners))
        return pa.table(columns, schema=pa.schema(map(ANNOTATIONS.field, columns)))


def as_stored(outcome: Outcome, gap: str | None = None, *, partial: bool = False) -> FlatOutcome:
    """With what the spans can say about it."""
    flat = flatten(outcome)
    if isinstance(outcome, Skipped) and gap:
        flat.explanation = f"{outcome.reason}; {gap}"
    elif isinstance(outcome, Skipped) and outcome.missing == "output":
        flat.explanation = f"{outcome.reason}; the reply was only tool calls, or was not recorded"
    if partial or gap:
        marks = {"partial": partial, "incomplete": gap}
        flat.metadata = flat.metadata | {key: value for key, value in marks.items() if value}
    return flat


def _annotations(evaluator: MonitorEvaluator, flats: Sequence[FlatOutcome]) -> list[Annotation]:
    (name, scope, version), annotator, monitor = evaluator.version_key, evaluator.info.kind, evaluator.monitor
    return [
        Annotation(
            name=name,
            version=version,
            scope=scope,
            annotator=annotator,
            monitor=monitor,
            status=flat.status,
            score=flat.score,
            label=flat.label,
            explanation=flat.explanation,
            metadata=flat.metadata,
        )
        for flat in flats
    ]
