"""The weight of each result in a folder, from its monitors' samples and the cascades between them."""

from collections.abc import Collection, Iterable, Sequence
from contextlib import closing
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

from spanjudge.storage import layout
from spanjudge.storage.annotations import Scope
from spanjudge.storage.filters import Filter, parse_filter
from spanjudge.storage.history import Adoption, VersionKey, merged, read_history
from spanjudge.storage.sampling import (
    has_raised,
    per_target,
    rate_in_force,
    read_coverage,
    target_column,
    weight,
    with_raised,
)
from spanjudge.storage.sqlite import Database
from spanjudge.storage.views import TARGET_KEY, literal


def weights(folders: Sequence[Path]) -> str:
    """SQL with the `weight` of each `target` that is in the sample of an evaluator's current version.

    Samples nest, so a target that several monitors of one evaluator could take has the highest of their rates.
    """
    current = {each.key for each in merged(map(read_history, folders)).current()}
    samples = ["SELECT '' AS name, '' AS scope, '' AS target, '' AS monitor, 1::DOUBLE AS rate WHERE false"]
    for number, folder in enumerate(folders):
        samples += _samples(Samples(folder, number, own_spans(number, len(folders))), current)
    return f"""SELECT name, scope, target, arg_max(monitor, (rate, monitor)) AS sampled_by,
                      {weight("max(rate)")} AS weight
               FROM ({" UNION ALL ".join(samples)}) GROUP BY name, scope, target"""


def own_spans(folder: int, folders: int) -> str:
    """A join that keeps the spans of one of the folders, since a range of `seq` speaks only of those."""
    own = f" SEMI JOIN (FROM span_folders WHERE folder = {folder}) USING (trace_id, span_id, seq)"
    return own if folders > 1 else ""


def _samples(samples: "Samples", current: set[VersionKey]) -> list[str]:
    return [
        f"""SELECT {literal(each.name)}, scope, {TARGET_KEY}, {literal(each.monitor)}, rate0
            FROM (SELECT *, '{each.scope}' AS scope FROM ({samples.targets([each])})) WHERE sample_hash < rate0"""
        for each in samples.history.current()
        if each.key in current and samples.exist
    ]


class Samples:
    """The samples of one folder's monitors. `join` keeps its spans apart from those of other folders."""

    def __init__(self, folder: Path, number: int = 0, join: str = "") -> None:
        self._folder, self._number, self._join = folder, number, join
        self.history = read_history(folder)

    @cached_property
    def exist(self) -> bool:
        if not (self._folder / layout.SCHEDULER).exists():
            return False
        with self._scheduler() as scheduler:  # it may be being made just now
            return scheduler.has_table("coverage")

    def targets(self, alike: Sequence[Adoption], later: Collection[str] = ()) -> str:
        """`per_target` with the probability `rateN` under each of these, which have one scope and filter."""
        scope, where = alike[0].scope, parse_filter(alike[0].where).without_own_projects()
        ids = {f"rate{n}": each.coverage_id for n, each in enumerate(alike)}
        with self._scheduler() as scheduler:
            rates = {rate: rate_in_force(read_coverage(scheduler, id), where.results) for rate, id in ids.items()}
            raised = {rate: id for rate, id in ids.items() if has_raised(scheduler, id)}
        cascade = self.cascade(scope, [where], {*later, alike[0].name})
        targets = per_target(scope, where.source + self._join, rates | cascade.values, matching=where.sql)
        return cascade.capped(with_raised(targets, scope, raised, folder=self._number), rates)

    def cascade(self, scope: Scope, filters: Iterable[Filter], later: Collection[str] = ()) -> "Cascade":
        """The sampled evaluators whose results these filters read. Those in `later` are further down the cascade."""
        steps = []
        for where, name in ((each, name) for each in filters for name in each.results):
            # Results of older versions count until they are replaced. Sessions draw other hashes than traces.
            own = {
                each.coverage_id: each
                for each in self.history.adoptions
                if each.name == name and (each.scope == "session") == (scope == "session")
            }
            if name not in later and self.exist and any(map(self._leaves_out, own.values())):
                key = target_column(scope)
                if any(target_column(each.scope) != key for each in own.values()):
                    key = "trace_id"
                steps.append(_Step(where, name, key, self._chances(own.values(), key, later)))
        return Cascade(steps)

    def _leaves_out(self, adoption: Adoption) -> bool:
        with self._scheduler() as scheduler:
            is_sampled = any(0 < part.rate < 1 for part in read_coverage(scheduler, adoption.coverage_id))
        return is_sampled or bool(parse_filter(adoption.where).results)

    def _chances(self, adoptions: Iterable[Adoption], key: str, later: Collection[str]) -> str:
        groups: dict[object, list[Adoption]] = {}
        for each in adoptions:
            groups.setdefault((each.scope, each.where), []).append(each)
        parts = (
            f"""SELECT {key}, greatest({", ".join(f"rate{n}" for n in range(len(alike)))}) AS rate
                FROM ({self.targets(alike, later)}) WHERE matches"""
            for alike in groups.values()
        )
        return f"SELECT {key}, max(rate) FROM ({' UNION ALL '.join(parts)}) GROUP BY 1"

    def _scheduler(self) -> closing[Database]:
        return closing(Database(self._folder / layout.SCHEDULER, ""))


class _Step(NamedTuple):
    where: Filter  # the later one
    name: str  # of the result that it reads
    key: str
    chances: str  # SQL with each `key` and its probability of being sampled in this step


@dataclass(frozen=True)
class Cascade:
    """A target that matches only by a sampled evaluator's result has no more chance than that evaluator gave it.

    Without this, what an earlier step oversampled would pass for a fair sample of all that it would have flagged.
    """

    steps: Sequence[_Step]

    @property
    def values(self) -> dict[str, str]:
        """What `capped` needs of `per_target`: whether a target matches, given each result and without it."""
        return {
            f"{kind}{n}": f"coalesce({condition}, false)"
            for n, step in enumerate(self.steps)
            for kind, condition in (("given", step.where.sql), ("without", step.where.without_result(step.name)))
        }

    def capped(self, targets: str, rates: Iterable[str]) -> str:
        """The rows of `targets` with these rate columns lowered. No target leaves the sample by that."""
        if not self.steps:
            return targets
        numbers = range(len(self.steps))
        caps = ", ".join(
            f"CASE WHEN given{n} AND NOT without{n} AND sample_hash < chance{n} THEN chance{n} END" for n in numbers
        )
        lowered = ", ".join(f"if({rate} > 0, least({rate}, {caps}), {rate}) AS {rate}" for rate in rates)
        joins = " ".join(
            f"LEFT JOIN ({step.chances}) AS step{n}({step.key}, chance{n}) USING ({step.key})"
            for n, step in enumerate(self.steps)
        )
        used = ", ".join([*self.values, *(f"chance{n}" for n in numbers)])
        return f"SELECT * EXCLUDE ({used}) REPLACE ({lowered}) FROM ({targets}) {joins}"
