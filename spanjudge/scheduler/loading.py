"""Loads a unit once for all the evaluators that want it. Each goes at its own pace, so none holds up another."""

import asyncio
import math
from collections import defaultdict
from collections.abc import AsyncIterator, Collection, Hashable, Sequence
from dataclasses import dataclass, field

import pyarrow as pa

from spanjudge.scheduler.batch import UnitBatch
from spanjudge.scheduler.monitor_evaluator import Key, MonitorEvaluator
from spanjudge.scheduler.read_ahead import Part, ReadAhead, whole
from spanjudge.scheduler.records.former import CHANGED
from spanjudge.scheduler.redaction import redact_for_judge
from spanjudge.scheduler.targets import SPANS_AT_ONCE, Digests, Shape, StoredUnits, TargetGroup, TooManySpans
from spanjudge.storage.views import of_versions
from spanjudge.storage.within import Among
from spanjudge.store import Store

LOADS_KEPT = 4  # for the slower evaluators; one that falls further behind reads the units again


def source_of(evaluator: MonitorEvaluator) -> Hashable:
    """The same for evaluators that can share a loader."""
    return evaluator.unit, evaluator.filter.source


@dataclass
class _Load:
    takers: int  # that have yet to come for it
    lock: asyncio.Lock = field(default_factory=asyncio.Lock)
    stored: list[Part] = field(default_factory=list)
    is_too_large: bool = False
    digests: Digests = field(default_factory=dict)
    groups: dict[Shape, dict[Key, TargetGroup]] = field(default_factory=lambda: defaultdict(dict))
    made: dict[Shape, set[Key]] = field(default_factory=lambda: defaultdict(set))  # matching or not
    batches: dict[tuple[Shape, tuple[Key, ...]], UnitBatch] = field(default_factory=dict)


class Loader:
    """For evaluators of one `source_of`. Those that ask for the same keys share a load, and must not change it."""

    def __init__(
        self, store: Store, evaluators: Sequence[MonitorEvaluator], scattered: pa.ChunkedArray | None = None
    ) -> None:
        """`scattered` has all the keys that will be asked for, in order, if that is not the order of arrival."""
        self._store, self._evaluators = store, evaluators
        takes_results = any("annotations" in each.fields for each in evaluators)  # which change all the time
        self._ahead = ReadAhead(store.reader, scattered) if scattered and not takes_results else None
        self._loads: dict[tuple[Key, ...], _Load] = {}
        self._common_fields: dict[Hashable, frozenset[str]] = defaultdict(frozenset)
        for each in filter(_ignores_other_fields, evaluators):
            self._common_fields[each.spec.scope, each.filter] |= each.fields

    async def parts(
        self, evaluator: MonitorEvaluator, keys: Sequence[Key], own: Collection[Key] | None = None
    ) -> AsyncIterator[tuple[Sequence[Key], UnitBatch]]:
        """The keys with their units: all together, unless they hold too many spans for that.

        With `own`, the evaluator gets only those of the keys, and the rest are loaded for the others.
        """
        left = [tuple(keys)]
        while left:
            some = left.pop()
            wanted = some if own is None else tuple(filter(own.__contains__, some))
            if not wanted:
                continue
            try:
                groups = await self._groups(evaluator, some, wanted)
            except TooManySpans:
                left += [some[len(some) // 2 :], some[: len(some) // 2]]
            else:
                yield wanted, groups

    async def _groups(self, evaluator: MonitorEvaluator, keys: tuple[Key, ...], wanted: tuple[Key, ...]) -> UnitBatch:
        load = self._loads.setdefault(keys, _Load(len(self._evaluators)))
        load.takers -= 1
        if not load.takers:
            del self._loads[keys]
        elif len(self._loads) > LOADS_KEPT:
            del self._loads[next(iter(self._loads))]
        shape = self._shape(evaluator)
        async with load.lock:
            if load.is_too_large:
                raise TooManySpans
            if (batch := load.batches.get((shape, wanted))) is None:
                if missing := set(wanted) - load.made[shape]:
                    await asyncio.to_thread(self._make, load, keys, evaluator, missing)
                batch = load.batches[shape, wanted] = UnitBatch(filter(None, map(load.groups[shape].get, wanted)))
        return batch

    def _shape(self, evaluator: MonitorEvaluator) -> Shape:
        own_name = evaluator.name if "annotations" in evaluator.fields else None
        scope, where = alike = evaluator.spec.scope, evaluator.filter
        fields = self._common_fields[alike] if _ignores_other_fields(evaluator) else evaluator.fields
        return Shape(scope, where, fields, evaluator.calls_a_model, own_name)

    def _make(self, load: _Load, keys: Sequence[Key], evaluator: MonitorEvaluator, missing: set[Key]) -> None:
        if not load.stored:
            try:
                stored = self._ahead.parts(evaluator, keys, self._read) if self._ahead else [whole(keys, self._read)]
            except TooManySpans:
                load.is_too_large = True
                raise
            load.digests, load.stored = self._digests([seq for part in stored for seq in part.seqs]), stored
        shape, groups = self._shape(evaluator), dict[Key, TargetGroup]()
        for part in load.stored:
            groups |= part.stored.groups(shape, missing.intersection(part.keys))
        for group in groups.values():
            group.digests = load.digests
        targets = (target for group in groups.values() for target in group.targets)
        records = (each for target in targets for each in (target.record, target.former) if each)
        redact_for_judge(self._store.folder, evaluator, records)
        load.groups[shape] |= groups
        load.made[shape] |= missing

    def _read(self, keys: Sequence[Key]) -> StoredUnits:
        shapes, most_spans = set(map(self._shape, self._evaluators)), SPANS_AT_ONCE if len(keys) > 1 else math.inf
        return StoredUnits(self._store.reader, self._evaluators[0].unit, keys, shapes, most_spans=most_spans)

    def _digests(self, seqs: Sequence[int]) -> Digests:
        targets = Among(seqs, "target_seq")
        if not self._store.reader.may_have("annotations", targets):
            return {}
        current = of_versions(
            {each.version_key for each in self._evaluators}, key="target_seq, position, name, scope, version"
        )
        found = self._store.reader.rows(
            f"""SELECT name, scope, version, list(target_seq) AS seqs, list(position) AS positions,
                       list(digest) AS digests
                FROM ({current}) WHERE status <> 'error' GROUP BY name, scope, version""",
            within={"annotations": targets},
        )
        return {
            (row["name"], row["scope"], row["version"]): dict(
                zip(zip(row["seqs"], row["positions"], strict=True), row["digests"], strict=True)
            )
            for row in found
        }


def _ignores_other_fields(evaluator: MonitorEvaluator) -> bool:
    """Whether a record with more fields gives it the same digest, and costs no more to send or redact."""
    is_own_check = not (evaluator.calls_a_model or evaluator.definition.spec.python)
    return is_own_check and evaluator.info.fields is not None and evaluator.fields.isdisjoint({*CHANGED, "annotations"})
