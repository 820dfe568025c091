"""The weight of each result in a folder, from its monitors' samples and the cascades between them."""

import math
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from functools import cached_property

import pyarrow as pa

from spanjudge.errors import UsageError
from spanjudge.storage import layout
from spanjudge.storage.annotations import IDS, Scope
from spanjudge.storage.cascades import Cascade, Part, chances_of
from spanjudge.storage.filters import Filter, parse_filter
from spanjudge.storage.folder import Folder
from spanjudge.storage.history import Adoption, VersionKey, merged, read_history
from spanjudge.storage.imported_samples import imported_parts, imported_scopes
from spanjudge.storage.lags import HOUR_SEQ, has_rules, paces, read_rules
from spanjudge.storage.sampling import (
    ALL_TIME,
    Covered,
    has_raised,
    per_target,
    rate_in_force,
    read_coverage,
    sample_hash,
    target_column,
    weight,
    with_raised,
)
from spanjudge.storage.sqlite import Database
from spanjudge.storage.views import TARGET_KEY, literal
from spanjudge.storage.views.imported import HAS_RATE, RATE
from spanjudge.storage.within import Between

Ask = Callable[..., pa.Table]  # `Reader.table`

_NO_LAGS = pa.schema({"target": pa.string(), "sure": pa.float64(), "pace": pa.float64()}).empty_table()
_STANDING_IN_SEQ = 24 * HOUR_SEQ  # how long before a target that waits those arrived which may stand for it


def weights(folders: Sequence[Folder]) -> str:
    """SQL with the `weight` of each `target` that is in the sample of an evaluator's current version.

    Samples nest, so a target that several monitors of one evaluator could take has the highest of their rates.
    That includes the monitors whose results were imported. While a rule's targets wait, `chance` is below `rate`.
    """
    current = {each.key for each in merged(read_history(folder.path) for folder in folders).current()}
    samples = [_imported_samples(current)]
    for number in range(len(folders)):
        samples += _samples(Samples(folders, number), current)
    return f"""SELECT name, scope, target, arg_max(monitor, (rate, monitor)) AS sampled_by, max(version) AS version,
                      max(rate) AS rate, max(rate * pace) AS chance, {weight("max(rate * pace)")} AS weight
               FROM ({" UNION ALL ".join(samples)}) GROUP BY name, scope, target"""


def _imported_samples(current: set[VersionKey]) -> str:
    """Of a name that no monitor has run here, the version that was made last stands for the current one."""
    versions = " ".join(
        f"WHEN name = {literal(name)} THEN scope = '{scope}' AND version = {literal(version)}"
        for name, scope, version in sorted(current)
    )
    newest = "(scope, version) = arg_max((scope, version), as_of) OVER (PARTITION BY name)"
    return f"""SELECT name, scope, version, {TARGET_KEY} AS target, monitor, {RATE} AS rate, 1 AS pace
               FROM annotation_rows WHERE {HAS_RATE}
               QUALIFY {f"CASE {versions} ELSE {newest} END" if versions else newest}"""


def own_spans(folder: int, folders: int) -> str:
    """A join that keeps the spans of one of the folders, since a range of `seq` speaks only of those."""
    own = f" SEMI JOIN (FROM span_folders WHERE folder = {folder}) USING (trace_id, span_id, seq)"
    return own if folders > 1 else ""


def _samples(samples: "Samples", current: set[VersionKey]) -> list[str]:
    return [
        f"""SELECT {literal(each.name)}, scope, {literal(each.version)}, {TARGET_KEY}, {literal(each.monitor)},
                   rate0, pace0
            FROM (SELECT *, '{each.scope}' AS scope FROM ({samples.with_paces(samples.targets([each]), [each])}))
            WHERE sample_hash < rate0"""
        for each in samples.history.current()
        if each.key in current and samples.exist
    ]


def lagging(ask: Ask, folders: Sequence[Folder], number: int, coverage_id: str) -> pa.Table:
    """The `pace` and `sure` of each of an evaluator's targets that lags. It reads few spans unless one waits."""
    samples = Samples(folders, number, with_lags=False)
    own = next((each for each in reversed(samples.history.adoptions) if each.coverage_id == coverage_id), None)
    if own is None or not samples.has_rules(own):
        return _NO_LAGS
    given = {"rules": read_rules(samples.scheduler, coverage_id)}
    scope, key = own.scope, target_column(own.scope)
    # What an older version left undone went to its successor.
    of_version = f"AND version = {literal(own.version)}" * (samples.history.newest()[own.name].key == own.key)
    done = f"""FROM annotation_rows
               WHERE name = {literal(own.name)} AND scope = '{scope}' AND annotator <> 'human' {of_version}"""
    if key == "target_seq":
        unit, ids = "trace_id", "trace_id, span_id"
        ruled = "rules JOIN (SELECT seq AS target, trace_id, span_id FROM span_rows) USING (target)"
    else:
        unit, ids, ruled = key, key, f"(SELECT *, target AS {key} FROM rules)"
    first = (
        f"SELECT min(first_seq) FROM {ruled} ANTI JOIN ({done}) USING ({ids}) WHERE {sample_hash(unit)} < probability"
    )
    if (first_seq := ask(first, given=given)[0][0].as_py()) is None:
        return _NO_LAGS
    ids = ", ".join(IDS[scope])
    targets = f"""SELECT {key} AS target, NULL::TEXT AS "group", target_seq // {HOUR_SEQ} AS hour, rate0 AS rate,
                         sample_hash, is_there IS NULL AS waits
                  FROM ({samples.targets([own])})
                  LEFT JOIN (SELECT DISTINCT {ids}, true AS is_there {done}) USING ({ids}) WHERE sample_hash < rate0"""
    is_whole = scope == "session" or len(folders) > 1  # a session may have begun at any time
    within = {} if is_whole else {"spans": Between(max(first_seq - _STANDING_IN_SEQ, 0))}
    return ask(f"SELECT target, sure, pace FROM ({paces(targets)})", within=within, given=given)


class Samples:
    """The samples of the monitors of one of the folders."""

    def __init__(
        self, folders: Sequence[Folder], number: int = 0, *, with_lags: bool = True, before: float = math.inf
    ) -> None:
        """Without `with_lags`, they are as if no target waited. Only backfills `before` that `seq` count."""
        self._folders, self._number, self._with_lags, self._before_seq = folders, number, with_lags, before
        self._folder = folders[number].path
        self.history = read_history(self._folder)
        self._covered: dict[str, list[Covered]] = {}

    @cached_property
    def exist(self) -> bool:
        """The file may be being made just now."""
        return (self._folder / layout.SCHEDULER).exists() and self.scheduler.has_table("coverage")

    @cached_property
    def scheduler(self) -> Database:
        """Opened once, since that copies the whole file of a folder that is only read."""
        return Database(self._folder / layout.SCHEDULER, "")

    def has_rules(self, adoption: Adoption) -> bool:
        return has_rules(self.scheduler, adoption.coverage_id)

    def is_uneven(self, name: str) -> bool:
        """Whether targets of the same time may have had different chances of this result."""
        own = self._adoptions(name)
        if any(has_raised(self.scheduler, each.coverage_id) or parse_filter(each.where).results for each in own):
            return True
        return bool(imported_scopes(self._folders, name))

    def backfills(self) -> list[int]:
        """The `seq` at which each began, of any evaluator."""
        sql = "SELECT DISTINCT high FROM coverage WHERE NOT live"
        return [high for (high,) in self.scheduler.rows(sql)] if self.exist else []

    def parts(self, name: str) -> list[Part]:
        """Every sample that gives this result."""
        return [*self._parts(self._adoptions(name), ()), *imported_parts(name, imported_scopes(self._folders, name))]

    def targets(self, alike: Sequence[Adoption]) -> str:
        """`per_target` with the probability `rateN` under each of these, which have one scope and filter."""
        cascade = self._before(alike[0], ())
        return cascade.capped(self._own_rates(alike, cascade), [f"rate{n}" for n in range(len(alike))])

    def with_paces(self, targets: str, alike: Sequence[Adoption]) -> str:
        """The rows of `targets`, with the `paceN` and `sureN` of `lags.paces` under each of these, or else 1."""
        key, columns, joins = target_column(alike[0].scope), [], []
        for n, each in enumerate(alike):
            if self._with_lags and self.has_rules(each):
                columns += [f"coalesce(of{n}.{name}, 1) AS {name}{n}" for name in ("pace", "sure")]
                own = f"target::{'BIGINT' if key == 'target_seq' else 'TEXT'} AS {key}, pace, sure"
                joins.append(
                    f"LEFT JOIN (SELECT {own} FROM lags_{self._number}_{each.coverage_id}) of{n} USING ({key})"
                )
            else:
                columns += [f"1 AS pace{n}", f"1 AS sure{n}"]
        return f"SELECT own.*, {', '.join(columns)} FROM ({targets}) own {' '.join(joins)}"

    def cascade(self, scope: Scope, filters: Sequence[Filter], later: Collection[str] = ()) -> Cascade:
        """Through the sampled evaluators whose results these filters read. Those in `later` are further down."""
        sampled = {}
        for name in dict.fromkeys(name for each in filters for name in each.results if name not in later):
            # A session's chance by way of its traces' results is not known: see `require_known_chances`.
            own = [each for each in self._adoptions(name) if each.scope == "session" or scope != "session"]
            imported = [
                each for each in imported_scopes(self._folders, name) if each == "session" or scope != "session"
            ]
            if imported or any(True for each in own for _ in self._leaving_out(each, later)):
                sampled[name] = chances_of([*self._parts(own, later), *imported_parts(name, imported)], scope)
        return Cascade(filters, sampled)

    def require_known_chances(self, scope: Scope, selection: Filter, later: Collection[str]) -> None:
        """Refuses a choice of targets that cannot be weighted, as the config does for a monitor's filter."""
        found = {name: set(self._sampled_scopes(name, later)) for name in selection.results}
        if not (name := next((name for name, own in found.items() if own - {"session"}), None)):
            return
        cause = f"only a sample of the traces has a result of {name!r}"
        if scope == "session":
            raise UsageError(
                f"{cause}, so long sessions would be picked more often than short ones, which would skew the mean. "
                "Use a result of sessions, or give its monitor a sample of 1 and backfill it"
            )
        if any("session" in own for own in found.values()) and sum(map(bool, found.values())) > 1:
            raise UsageError(
                f"{cause}, and the filter also depends on a sample of sessions, so the chance of a match is not known. "
                "Read only one of these results"
            )

    def _adoptions(self, name: str) -> list[Adoption]:
        """Results of older versions count until they are replaced."""
        own = {each.coverage_id: each for each in self.history.adoptions if each.name == name}
        return list(own.values()) if own and self.exist else []

    def _sampled_scopes(self, name: str, later: Collection[str]) -> Iterator[Scope]:
        """Those of the samples that may have left a target without this result."""
        if name not in later:
            own = self._adoptions(name)
            yield from (each for each in imported_scopes(self._folders, name) if not self._judged_through(own, each))
            for each in own:
                yield from self._leaving_out(each, later)

    def _leaving_out(self, adoption: Adoption, later: Collection[str]) -> Iterator[Scope]:
        alike = [each for each in self._adoptions(adoption.name) if each.where == adoption.where]
        through = self._judged_through(alike, adoption.scope)
        if any(0 < part.rate < 1 and part.high > through for part in self._coverage(adoption)):
            yield adoption.scope
        for name in parse_filter(adoption.where).results:
            yield from self._sampled_scopes(name, {*later, adoption.name})

    def _judged_through(self, adoptions: Iterable[Adoption], scope: Scope) -> int:
        """The last `seq` that a backfill of all targets has covered, or 0."""
        parts = (part for each in adoptions if each.scope == scope for part in self._coverage(each))
        return max(
            (part.high for part in parts if (part.rate, part.live, part.window) == (1, False, ALL_TIME)), default=0
        )

    def _coverage(self, adoption: Adoption) -> list[Covered]:
        if (id := adoption.coverage_id) not in self._covered:
            covered = read_coverage(self.scheduler, id)
            self._covered[id] = [part for part in covered if part.live or part.high < self._before_seq]
        return self._covered[id]

    def _own_rates(self, alike: Sequence[Adoption], cascade: Cascade) -> str:
        scope, where = alike[0].scope, parse_filter(alike[0].where).without_own_projects()
        ids = {f"rate{n}": each.coverage_id for n, each in enumerate(alike)}
        rates = {f"rate{n}": rate_in_force(self._coverage(each), where.results) for n, each in enumerate(alike)}
        raised = {rate: id for rate, id in ids.items() if has_raised(self.scheduler, id)}
        source = where.beside(cascade.filter).source + own_spans(self._number, len(self._folders))
        targets = per_target(scope, source, rates | cascade.values, matching=where.sql)
        return with_raised(targets, scope, raised, folder=self._number)

    def _before(self, adoption: Adoption, later: Collection[str]) -> Cascade:
        where = parse_filter(adoption.where).without_own_projects()
        return self.cascade(adoption.scope, [where], {*later, adoption.name})

    def _parts(self, adoptions: Iterable[Adoption], later: Collection[str]) -> Iterator[Part]:
        groups: dict[object, list[Adoption]] = {}
        for each in adoptions:
            groups.setdefault((each.scope, each.where), []).append(each)
        for alike in groups.values():
            earlier, numbers = self._before(alike[0], later), range(len(alike))
            own = earlier.lowest("own", f"greatest({', '.join(f'rate{n}' for n in numbers)})")
            now = (f"{earlier.done_under(earlier.lowest('own', f'rate{n}'))} * pace{n}" for n in numbers)
            sure = earlier.lowest("sure", f"greatest({', '.join(f'least(rate{n}, sure{n})' for n in numbers)})")
            rows = f"""SELECT trace_id, span_id, session_id, {own} AS own, greatest({", ".join(now)}) AS now,
                              {sure} AS sure, {earlier.factor} AS factor
                       FROM ({self.with_paces(self._own_rates(alike, earlier), alike)})
                       WHERE sample_hash < {own} AND greatest({", ".join(f"rate{n}" for n in numbers)}) > 0"""
            may_lag = earlier.may_lag or (self._with_lags and any(map(self.has_rules, alike)))
            yield Part(alike[0].coverage_id, alike[0].scope, rows, earlier.reads_sessions, may_lag)
