"""Turns the values that traces have into conditions: each common value, thresholds on numbers, and presence."""

import math
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy import sparse

from spanjudge.storage.filters import quoted

MIN_TRACES = 5
MAX_VALUES = 300  # of one trait, the commonest
MAX_SHOWN_CHARS = 80
# The shares of traces that lie beyond each threshold. Close enough that one of them is near any true threshold.
TAILS = np.append(np.geomspace(0.5, 0.04, 18), [0.03, 0.02, 0.012, 0.006])

_ID = re.compile(r"(?i:(^|[\W_])(id|uuid|key|index|number))\W*$|[a-z]Id\W*$")
_PLAIN_NAME = re.compile(r"[\w./:+-]{1,64}")

Rows = NDArray[np.intp]


@dataclass(frozen=True)
class Trait:
    """Something of which a trace has values, such as an attribute."""

    subject: str  # its name in a sentence
    sql: str  # in a filter: an expression, or a test with `{}` in place of the value
    verb: str = ""  # for such a test: "the tool 'search' is called"
    of_trace: bool = False  # else `sql` is about a span, and any span of the trace may meet it
    well_known: bool = True  # as against one of any number of attributes
    is_result: bool = False  # an annotation, which traces may have been given for only a part of the time
    is_symptom: bool = False  # feedback follows a failure, so it is tried only on what nothing else explains
    is_effect: bool = False  # of the answer, such as its length, which a bad release changes along with its score
    is_personal: bool = False  # its values stay out of alerts


@dataclass(frozen=True)
class Condition:
    """Something that is true or false of a trace."""

    trait: Trait
    test: str  # an operator, or "" for the trait's own test
    value: Any = None
    holds: bool = True

    def negated(self) -> "Condition":
        return replace(self, holds=not self.holds)

    @property
    def shape(self) -> "Condition":
        """The same for every threshold on one side of one number."""
        return replace(self, value=None) if self.test in (">=", "<") else self

    @property
    def where(self) -> str:
        trait = self.trait
        if self.test == "IS NOT NULL":
            test = f"{trait.sql} {self.test}"
        else:
            value = _literal(self.value)
            test = f"{trait.sql} {self.test} {value}" if self.test else value.join(trait.sql.split("{}"))
        if trait.of_trace:
            return test if self.holds else f"NOT coalesce({test}, false)"
        return f"{'' if self.holds else 'NOT '}any_span({test})"

    @property
    def may_be_users_text(self) -> bool:
        return isinstance(self.value, str) and (self.trait.is_personal or not _PLAIN_NAME.fullmatch(self.value))

    def words(self, *, discreet: bool = False) -> str:
        subject, verb = self.trait.subject, "is" if self.holds else "is not"
        value = _literal(self.value)
        if discreet and self.may_be_users_text:
            value = "(withheld)"
        elif len(value) > MAX_SHOWN_CHARS:
            value = f"{value[:MAX_SHOWN_CHARS]}…'"
        if not self.test:
            return f"{subject} {value} {verb} {self.trait.verb}"
        said = {"=": value, ">=": f"{value} or more", "<": f"under {value}", "IS NOT NULL": "set"}[self.test]
        return f"{subject} {verb} {said}"


@dataclass
class TraitValues:
    """A trait's values, each beside the row of a trace that has it."""

    rows: list[int] = field(default_factory=list)
    values: list[Any] = field(default_factory=list)

    def add(self, row: int, value: object) -> None:
        if value is not None:
            self.rows.append(row)
            self.values.append(value)


def conditions_of(traits: Mapping[Trait, TraitValues], time: NDArray[Any]) -> tuple[list[Condition], sparse.csr_array]:
    """The conditions that split these traces, and a matrix with a row for each trace that says which hold."""
    found = [
        (condition, rows)
        for trait in sorted(traits, key=lambda trait: trait.sql)
        for condition, rows in _of_trait(trait, traits[trait], time)
        if MIN_TRACES <= len(rows) < len(time)
    ]
    rows = np.concatenate([np.empty(0, np.intp), *(own for _, own in found)])
    ends = np.cumsum([0, *(len(own) for _, own in found)])
    holds = sparse.csc_array((np.ones(len(rows), bool), rows, ends), shape=(len(time), len(found)))
    return [condition for condition, _ in found], holds.tocsr()


def _of_trait(trait: Trait, found: TraitValues, time: NDArray[Any]) -> Iterator[tuple[Condition, Rows]]:
    rows, kinds = np.array(found.rows, np.intp), set(map(type, found.values))
    if not trait.verb:
        yield Condition(trait, "IS NOT NULL"), np.unique(rows)
    if kinds and kinds <= {int, float} and not trait.verb and not _ID.search(trait.subject):
        numbers = np.array(found.values, float)
        yield from _thresholds(trait, rows, numbers, time)
        if float in kinds and len(np.unique(numbers)) > len(TAILS):
            return
    by_value: dict[Any, set[int]] = defaultdict(set)
    for row, value in zip(found.rows, found.values, strict=True):
        by_value[value].add(row)
    for value in sorted(by_value, key=lambda value: -len(by_value[value]))[:MAX_VALUES]:
        if len(by_value[value]) >= MIN_TRACES:
            yield Condition(trait, "" if trait.verb else "=", value), np.array(sorted(by_value[value]), np.intp)


def _thresholds(
    trait: Trait, rows: Rows, numbers: NDArray[Any], time: NDArray[Any]
) -> Iterator[tuple[Condition, Rows]]:
    if len(distinct := np.unique(numbers)) < 3:
        return
    if len(distinct) > len(TAILS) and np.ptp(time[rows]) and abs(np.corrcoef(numbers, time[rows])[0, 1]) > 0.95:
        return  # a clock or a counter only says when
    for test, sign in ((">=", 1), ("<", -1)):
        extreme = np.full(len(time), -math.inf)  # among a trace's spans
        np.maximum.at(extreme, rows, sign * numbers)
        known = extreme[extreme > -math.inf]
        cuts = {_rounded(sign * cut, np.std(known)) for cut in np.quantile(known, 1 - TAILS, method="nearest")}
        sizes = {0, len(known)}
        for cut in sorted(cuts):
            beyond = np.flatnonzero(extreme >= cut if sign > 0 else extreme > -cut)
            if len(beyond) not in sizes:
                sizes.add(len(beyond))
                yield Condition(trait, test, cut), beyond


def _rounded(number: float, spread: float) -> float:
    """As a person would write it, without moving it past many traces."""
    scale = min(abs(number), spread) or 1.0
    rounded = round(float(number), 1 - math.floor(math.log10(scale)))
    return int(rounded) if rounded.is_integer() else rounded


def _literal(value: object) -> str:
    return quoted(value) if isinstance(value, str) else str(value).lower()
