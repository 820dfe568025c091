"""The weight of each result in a folder, from its monitors' samples and the cascades between them."""

from collections.abc import Collection, Iterable, Sequence
from contextlib import closing
from functools import cached_property
from pathlib import Path

from spanjudge.storage import layout
from spanjudge.storage.annotations import Scope
from spanjudge.storage.cascades import SESSION_CHANCE, Cascade, Chances
from spanjudge.storage.filters import Filter, parse_filter
from spanjudge.storage.filters.filter import alias
from spanjudge.storage.history import Adoption, VersionKey, merged, read_history
from spanjudge.storage.sampling import (
    has_raised,
    per_target,
    rate_in_force,
    read_coverage,
    weight,
    with_raised,
)
from spanjudge.storage.sqlite import Database
from spanjudge.storage.views import TARGET_KEY, literal
from spanjudge.storage.views.imported import HAS_RATE, RATE


def weights(folders: Sequence[Path]) -> str:
    """SQL with the `weight` of each `target` that is in the sample of an evaluator's current version.

    Samples nest, so a target that several monitors of one evaluator could take has the highest of their rates.
    That includes the monitors whose results were imported.
    """
    current = {each.key for each in merged(map(read_history, folders)).current()}
    samples = [_imported_samples(current)]
    for number, folder in enumerate(folders):
        samples += _samples(Samples(folder, number, own_spans(number, len(folders))), current)
    return f"""SELECT name, scope, target, arg_max(monitor, (rate, monitor)) AS sampled_by,
                      max(version) AS version, max(rate) AS rate, {weight("max(rate)")} AS weight
               FROM ({" UNION ALL ".join(samples)}) GROUP BY name, scope, target"""


def _imported_samples(current: set[VersionKey]) -> str:
    """Of a name that no monitor has run here, the version that was made last stands for the current one."""
    versions = " ".join(
        f"WHEN name = {literal(name)} THEN scope = '{scope}' AND version = {literal(version)}"
        for name, scope, version in sorted(current)
    )
    newest = "(scope, version) = arg_max((scope, version), as_of) OVER (PARTITION BY name)"
    return f"""SELECT name, scope, version, {TARGET_KEY} AS target, monitor, {RATE} AS rate FROM annotation_rows
               WHERE {HAS_RATE} QUALIFY {f"CASE {versions} ELSE {newest} END" if versions else newest}"""


def own_spans(folder: int, folders: int) -> str:
    """A join that keeps the spans of one of the folders, since a range of `seq` speaks only of those."""
    own = f" SEMI JOIN (FROM span_folders WHERE folder = {folder}) USING (trace_id, span_id, seq)"
    return own if folders > 1 else ""


def _samples(samples: "Samples", current: set[VersionKey]) -> list[str]:
    return [
        f"""SELECT {literal(each.name)}, scope, {literal(each.version)}, {TARGET_KEY}, {literal(each.monitor)}, rate0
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

    def targets(self, alike: Sequence[Adoption], cascade: Cascade | None = None) -> str:
        """`per_target` with the probability `rateN` under each of these, which have one scope and filter."""
        scope, where = alike[0].scope, parse_filter(alike[0].where).without_own_projects()
        ids = {f"rate{n}": each.coverage_id for n, each in enumerate(alike)}
        with self._scheduler() as scheduler:
            rates = {rate: rate_in_force(read_coverage(scheduler, id), where.results) for rate, id in ids.items()}
            raised = {rate: id for rate, id in ids.items() if has_raised(scheduler, id)}
        cascade = cascade or self._before(alike[0], ())
        source = where.beside(cascade.filter).source + self._join
        targets = per_target(scope, source, rates | cascade.values, matching=where.sql)
        return cascade.capped(with_raised(targets, scope, raised, folder=self._number), rates, with_factor=True)

    def cascade(self, scope: Scope, filters: Sequence[Filter], later: Collection[str] = ()) -> Cascade:
        """Through the sampled evaluators whose results these filters read. Those in `later` are further down."""
        sampled = {}
        for name in dict.fromkeys(name for each in filters for name in each.results if name not in later):
            # Results of older versions count until they are replaced. A session's chance by way of its traces'
            # results is not known, so the config refuses such a monitor.
            own = {
                each.coverage_id: each
                for each in self.history.adoptions
                if each.name == name and (each.scope == "session" or scope != "session")
            }
            if self.exist and any(map(self._leaves_out, own.values())):
                sampled[name] = self._chances(own.values(), scope, later)
        return Cascade(filters, sampled)

    def _before(self, adoption: Adoption, later: Collection[str]) -> Cascade:
        where = parse_filter(adoption.where).without_own_projects()
        return self.cascade(adoption.scope, [where], {*later, adoption.name})

    def _leaves_out(self, adoption: Adoption) -> bool:
        with self._scheduler() as scheduler:
            is_sampled = any(0 < part.rate < 1 for part in read_coverage(scheduler, adoption.coverage_id))
        return is_sampled or bool(parse_filter(adoption.where).results)

    def _chances(self, adoptions: Iterable[Adoption], scope: Scope, later: Collection[str]) -> Chances:
        """Of the result that these give, for a later monitor of this scope."""
        groups: dict[object, list[Adoption]] = {}
        for each in adoptions:
            groups.setdefault((each.scope, each.where), []).append(each)
        joins, own, of_session = [], [], []
        for alike in groups.values():
            first, rate = alike[0], f"greatest({', '.join(f'rate{n}' for n in range(len(alike)))})"
            earlier = self._before(first, later)
            rows = f"(FROM ({self.targets(alike, earlier)}) WHERE sample_hash < {rate})"
            factor = SESSION_CHANCE if earlier.reads_sessions else "1"
            if first.scope == "session":
                rows = f"(SELECT * EXCLUDE (trace_id) FROM {rows}) JOIN session_of_trace USING (session_id)"
                factor = "1" if scope == "session" else rate
            key = "trace_id" if first.scope in ("trace", "session") else "trace_id, span_id"
            column = alias("chance", first.coverage_id)
            chances = f"""SELECT {key}, max({rate} / {factor}) AS {column}, max({factor}) AS {column}_of_session
                          FROM {rows} GROUP BY ALL"""
            joins.append(f" LEFT JOIN ({chances}) USING ({key})")
            own.append(column)
            of_session += [] if factor == "1" else [f"{column}_of_session"]

        def highest(columns: list[str]) -> str:
            return f"coalesce(greatest({', '.join(columns)}), 1)"  # 1 for a result that no sample brought

        return Chances(joins, highest(own), highest(of_session) if of_session else None)

    def _scheduler(self) -> closing[Database]:
        return closing(Database(self._folder / layout.SCHEDULER, ""))
