"""The samples of a folder's monitors as SQL, with the cascades between them."""

import math
from collections.abc import Collection, Iterable, Iterator, Sequence
from functools import cached_property

from spanjudge.errors import UsageError
from spanjudge.storage import layout
from spanjudge.storage.annotations import Scope
from spanjudge.storage.cascades import Cascade, Part, chances_of
from spanjudge.storage.filters import Filter, parse_filter
from spanjudge.storage.folder import Folder
from spanjudge.storage.history import Adoption, read_history
from spanjudge.storage.imported_samples import imported_parts, imported_scopes
from spanjudge.storage.lags import has_rules
from spanjudge.storage.sampling import (
    ALL_TIME,
    Covered,
    has_raised,
    per_target,
    rate_in_force,
    read_coverage,
    target_column,
    with_raised,
)
from spanjudge.storage.sqlite import Database


def own_spans(folder: int, folders: int) -> str:
    """A join that keeps the spans of one of the folders, since a range of `seq` speaks only of those."""
    own = f" SEMI JOIN (FROM span_folders WHERE folder = {folder}) USING (trace_id, span_id, seq)"
    return own if folders > 1 else ""


class Samples:
    """The samples of the monitors of one of the folders."""

    def __init__(
        self, folders: Sequence[Folder], number: int = 0, *, with_lags: bool = True, before: float = math.inf
    ) -> None:
        """Without `with_lags`, they are as if no target waited. Only backfills `before` that `seq` count."""
        self._folders, self.number, self._with_lags, self._before_seq = folders, number, with_lags, before
        self.own_spans = own_spans(number, len(folders))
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

    def adoption(self, coverage_id: str) -> Adoption | None:
        return next((each for each in reversed(self.history.adoptions) if each.coverage_id == coverage_id), None)

    def may_lag(self, adoption: Adoption) -> bool:
        """Whether some of its targets may have been added to the sample after others like them were done."""
        return has_rules(self.scheduler, adoption.coverage_id) or bool(self.raised_before(adoption))

    def raised_before(self, adoption: Adoption, later: Collection[str] = ()) -> list[Adoption]:
        """The earlier steps of its cascade in which a rule or a backfill has raised chances."""
        later, found = {*later, adoption.name}, []
        for name in parse_filter(adoption.where).results:
            for each in () if name in later else self._adoptions(name):
                is_raised = has_rules(self.scheduler, each.coverage_id) or self.raised_through(each)
                found += [each] * bool(is_raised) + self.raised_before(each, later)
        return found

    def raised_through(self, adoption: Adoption) -> int:
        """The last `seq` that a backfill has covered at more than this evaluator's lowest rate, or 0."""
        covered = [part for each in self._adoptions(adoption.name) for part in self._coverage(each) if part.rate]
        lowest = min((part.rate for part in covered), default=1)
        return max((part.high for part in covered if not part.live and part.rate > lowest), default=0)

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
            if self._with_lags and self.may_lag(each):
                columns += [f"coalesce(of{n}.{name}, 1) AS {name}{n}" for name in ("pace", "sure")]
                own = f"target::{'BIGINT' if key == 'target_seq' else 'TEXT'} AS {key}, pace, sure"
                joins.append(f"LEFT JOIN (SELECT {own} FROM lags_{self.number}_{each.coverage_id}) of{n} USING ({key})")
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
            may_lag = self._with_lags and any(self.raised_before(each, later) for each in own)
            if imported or may_lag or any(True for each in own for _ in self._leaving_out(each, later)):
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
        source = where.beside(cascade.filter).hashed_source + self.own_spans
        targets = per_target(scope, source, rates | cascade.values, matching=where.sql, hashed=True)
        return with_raised(targets, scope, raised, folder=self.number)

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
            levels = {"own": own, "now": f"greatest({', '.join(now)})", "sure": sure}
            counts = f"sample_hash < {own} AND greatest({', '.join(f'pace{n}' for n in numbers)}) > 0"
            chances = ", ".join(f"if({counts}, {sql}, 0) AS {level}" for level, sql in levels.items())
            rows = f"""SELECT trace_id, span_id, session_id, {chances}, {earlier.factor} AS factor
                       FROM ({self.with_paces(self._own_rates(alike, earlier), alike)})
                       WHERE matches AND greatest({", ".join(f"rate{n}" for n in numbers)}) > 0"""
            may_lag = earlier.may_lag or (self._with_lags and any(map(self.may_lag, alike)))
            yield Part(alike[0].coverage_id, alike[0].scope, rows, earlier.reads_sessions, may_lag)
