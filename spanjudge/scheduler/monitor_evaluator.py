"""One evaluator of one monitor. Each has its own cursor, queue and sample rate, so none holds up another."""

import hashlib
from collections.abc import Collection
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Literal

from spanjudge.execution.definition import EvaluatorDefinition, EvaluatorInfo
from spanjudge.scheduler.records import ALL_FIELDS
from spanjudge.scheduler.spec import MonitorSpec
from spanjudge.storage.annotations import Scope
from spanjudge.storage.filters import Filter, parse_filter
from spanjudge.storage.history import VersionKey
from spanjudge.storage.sampling import target_column

Unit = Literal["span", "trace", "session"]
Key = int | str  # a unit: a span's `seq`, a trace id or a session id


@dataclass(frozen=True)
class Cap:
    """A daily limit on the judge calls of one monitor, of one judge, or of all."""

    unit: Literal["usd", "calls"]
    limit: float
    monitor: str | None = None
    judge: str | None = None

    def __str__(self) -> str:
        owner = f"monitor {self.monitor}" if self.monitor else f"judge {self.judge}" if self.judge else "all monitors"
        return f"{self.limit:,g} {'USD' if self.unit == 'usd' else 'calls'} a day for {owner}"


@dataclass(frozen=True)
class MonitorEvaluator:
    monitor: str
    spec: MonitorSpec
    definition: EvaluatorDefinition
    info: EvaluatorInfo
    caps: tuple[Cap, ...] = ()
    stored_version: str | None = None  # these two: as the data folder knows them, set by `adoption.identified`
    stored_coverage_id: str | None = None
    narrowed_from: "MonitorEvaluator | None" = None
    is_outside: bool = False  # a stand-in for reading annotations that no monitor makes, such as feedback

    def __getstate__(self) -> dict[str, object]:
        """The parsed filter goes along to other processes, which then need not load the parser."""
        return {**vars(self), "filter": self.filter}

    @property
    def name(self) -> str:
        return self.definition.name

    @property
    def version(self) -> str:
        """The version that its results have."""
        return self.stored_version or self.info.version

    @property
    def version_key(self) -> VersionKey:
        return self.name, self.spec.scope, self.version

    @property
    def judge(self) -> str | None:
        return self.definition.spec.judge_name

    @property
    def calls_a_model(self) -> bool:
        """Through a judge of the config, or one that the user's own code builds."""
        return self.judge is not None or self.info.kind == "llm"

    def narrowed(self, where: str | None) -> "MonitorEvaluator":
        """For a one-off run on all that match. That is no fair sample, so the monitor's figures leave it out."""
        if not where:
            return self
        parse_filter(where)  # on its own, so that its brackets must balance
        both = f"({self.spec.where}\n) AND ({where}\n)" if self.spec.where else where
        spec = self.spec.model_copy(update={"where": both, "sample": 1})
        return replace(self, spec=spec, stored_coverage_id=None, narrowed_from=self.narrowed_from or self)

    @cached_property
    def fields(self) -> frozenset[str]:
        """The fields of a record that the evaluator may read.

        `annotations` has to be asked for, or each new result would change the inputs of one that takes all fields.
        """
        fields = ALL_FIELDS if self.info.fields is None else self.info.fields & ALL_FIELDS
        return fields if self.info.annotations is None else fields | {"annotations"}

    @cached_property
    def triggers(self) -> frozenset[str]:
        """The annotations whose arrival brings a new look at their target."""
        return self.spec.triggers | (self.info.annotations or frozenset())

    @cached_property
    def unit(self) -> Unit:
        return unit_for(self.spec.scope, self.filter, self.fields)

    @property
    def key_column(self) -> str:
        """Where a row of `per_target` has the key of its unit."""
        return target_column(self.unit)

    @cached_property
    def queue_id(self) -> str:
        """Names the cursor and the jobs, which outlive an edit of the monitor or the evaluator."""
        return _short_hash(self.monitor, self.name)

    @cached_property
    def coverage_id(self) -> str:
        """Key of the `coverage` table. What was sampled holds only for this filter and version."""
        return self.stored_coverage_id or _short_hash(
            self.monitor, self.spec.scope, self.spec.where, self.name, self.version
        )

    @cached_property
    def filter(self) -> Filter:
        return parse_filter(self.spec.where).without_own_projects()


def unit_for(scope: Scope, where: Filter, fields: Collection[str]) -> Unit:
    """What is queued and loaded as a whole. A span's `reference`, or its filter, may need the rest of its trace."""
    if scope == "trace" or scope == "session":
        return scope
    reads_results = bool(where.results) or "annotations" in fields  # a trace's and a session's apply to its spans
    return "trace" if where.reads_trace or reads_results or (scope == "span" and "reference" in fields) else "span"


def _short_hash(*parts: str | None) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:16]
