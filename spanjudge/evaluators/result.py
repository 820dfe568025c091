"""What an evaluator returns, and the three ways in which an attempt can end."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from decimal import Decimal
from enum import Enum
from numbers import Real
from typing import Any, Literal

import msgspec

from spanjudge.errors import SpanjudgeError
from spanjudge.evaluators.values import fields_of


class NotApplicable(SpanjudgeError, ValueError):
    """There is nothing here for this evaluator to judge. Raise it to skip a record, with the reason."""


class MissingInput(NotApplicable):
    """The record has nothing at `place`, where the input `name` is read from."""

    def __init__(self, name: str, place: str) -> None:
        super().__init__(name, place)
        self.name, self.place = name, place

    def __str__(self) -> str:
        return f"missing input {self.name!r}: nothing at {self.place}"


class EvaluationError(SpanjudgeError, ValueError):
    """An evaluation gave no usable result. The arguments are those of `Failed`."""

    def __init__(
        self, error: str, *, retryable: bool = False, waiting: bool = False, metadata: dict[str, Any] | None = None
    ) -> None:
        super().__init__(error)
        self.retryable, self.waiting, self.metadata = retryable or waiting, waiting, metadata or {}


@dataclass(frozen=True, slots=True)
class EvaluationResult:
    """A verdict on one record. A score is always a finite float; a bool also stands in for a missing label."""

    score: float | None = None
    label: str | None = None
    explanation: str | None = None
    metadata: dict[str, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        if self.score is not None and not (type(self.score) is float and math.isfinite(self.score)):
            if self.label is None and isinstance(_from_numpy(self.score), bool):
                object.__setattr__(self, "label", self.score)
            object.__setattr__(self, "score", _score(self.score))
        if self.label is not None and type(self.label) is not str:
            object.__setattr__(self, "label", _label(self.label))
        if self.explanation is not None and not isinstance(self.explanation, str):
            raise EvaluationError(f"an explanation must be text, not {self.explanation!r:.80}")
        if type(self.metadata) is not dict:
            if not isinstance(self.metadata, Mapping | None):
                raise EvaluationError(f"metadata must be a mapping, not {self.metadata!r:.80}")
            object.__setattr__(self, "metadata", dict(self.metadata or {}))

    def __reduce__(self) -> tuple[object, ...]:
        """Workers send back millions, and a dataclass's own way takes several times as long. So too below."""
        return type(self), (self.score, self.label, self.explanation, self.metadata)


class Verdict(msgspec.Struct, frozen=True, gc=False):
    """What a built-in check returns: quick to make, and hashable, so that equal ones can share an outcome."""

    passed: bool
    explanation: str | None = None


@dataclass(frozen=True, slots=True)
class Scored:
    result: EvaluationResult

    def __reduce__(self) -> tuple[object, ...]:
        return Scored, (self.result,)


@dataclass(frozen=True, slots=True)
class Skipped:
    """`missing`: the field or path at which the record had nothing, if that is the reason."""

    reason: str
    # Left out of the repr, of which stored digests are made.
    missing: str | None = field(default=None, compare=False, repr=False)

    def __reduce__(self) -> tuple[object, ...]:
        return Skipped, (self.reason, self.missing)


@dataclass(frozen=True, slots=True)
class Failed:
    """`retryable`: a later attempt may work. `waiting`: the judge or the budget is at fault, so this was no attempt."""

    error: str
    retryable: bool = False
    metadata: dict[str, Any] = field(default_factory=dict)
    waiting: bool = False


Outcome = Scored | Skipped | Failed


@dataclass(slots=True)
class FlatOutcome:
    """An outcome as it is stored and shown. Only `ok` has a score or label; the others' explanation is their reason."""

    status: Literal["ok", "skipped", "error"]
    score: float | None = None
    label: str | None = None
    explanation: str | None = None
    metadata: dict[str, Any] = field(default_factory=dict)


def flatten(outcome: Outcome) -> FlatOutcome:
    if isinstance(outcome, Scored):
        result = outcome.result
        return FlatOutcome("ok", result.score, result.label, result.explanation, result.metadata)
    if isinstance(outcome, Skipped):
        return FlatOutcome("skipped", explanation=outcome.reason)
    return FlatOutcome("error", explanation=outcome.error, metadata=outcome.metadata)


def scored(returned: Any) -> Scored:
    return Scored(to_result(returned))


def to_result(returned: Any) -> EvaluationResult:
    """Read any of the forms that an evaluator's function may return."""
    match returned:
        case EvaluationResult():
            result = returned
        case bool():
            return EvaluationResult(float(returned), "true" if returned else "false")
        case Verdict():
            return EvaluationResult(
                float(returned.passed), "true" if returned.passed else "false", returned.explanation
            )
        case float() | int() | Decimal() | Real():
            return EvaluationResult(_score(returned))
        case str() | Enum():
            return EvaluationResult(label=_label(returned))
        case tuple() if {"score", "label"} & set(getattr(returned, "_fields", ())):
            return to_result(fields_of(returned))
        case tuple() if len(returned) == 3:
            result = EvaluationResult(*returned)
        case tuple() if len(returned) == 2:
            result = EvaluationResult(returned[0], explanation=returned[1])
        case Mapping():
            rest = dict(returned)
            result = EvaluationResult(*(rest.pop(key, None) for key in ("score", "label", "explanation", "metadata")))
            result = EvaluationResult(result.score, result.label, result.explanation, rest | result.metadata)
        case _ if (value := _from_numpy(returned)) is not returned:
            return to_result(value)
        case _:
            raise EvaluationError(
                f"the evaluator returned {returned!r:.80}: return a bool, a number, a label, "
                "(score, label, explanation), a dict of those or an EvaluationResult"
            )
    if result.score is None and result.label is None and result.explanation is None:
        raise EvaluationError(f"the evaluator returned no score, label or explanation: {returned!r:.80}")
    return result


def _from_numpy(value: Any) -> Any:
    return value.item() if getattr(value, "shape", None) == () else value


def _score(value: object) -> float:
    value = _from_numpy(value)
    if not isinstance(value, Real | Decimal) or not math.isfinite(value):
        raise EvaluationError(f"a score must be a finite number, not {value!r:.80}")
    return float(value)


def _label(value: object) -> str:
    value = value.value if isinstance(value, Enum) else _from_numpy(value)
    if isinstance(value, str):
        return str(value)
    if isinstance(value, int):
        return str(value).lower()
    raise EvaluationError(f"a label must be text, not {value!r:.80}")
