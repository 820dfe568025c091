"""Making suite metrics. Each is an `Evaluator`, so it also runs in monitors; and any evaluator is a metric."""

import inspect
import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from decimal import Decimal
from functools import partial, wraps
from numbers import Real
from typing import Any, Literal, TypeAlias

from spanjudge.errors import UsageError
from spanjudge.evaluators.binding import Need
from spanjudge.evaluators.evaluator import Direction, Evaluator, create_evaluator
from spanjudge.evaluators.libraries import library_of
from spanjudge.evaluators.result import EvaluationResult, NotApplicable
from spanjudge.evaluators.values import answer_in
from spanjudge.experiments.arguments import Arguments, GuardedArguments

Status = Literal["passed", "failed", "invalid"]
Evaluators: TypeAlias = Iterable[Any] | Mapping[str, Any] | Evaluator | Callable[..., Any] | None

# A lone parameter with such a name takes all the arguments. Any other name is an input that a case may lack.
_SURELY_EVERYTHING = re.compile(r"_?(args|kwargs|ctx|params|record)")
_EVERYTHING = re.compile(rf"{_SURELY_EVERYTHING.pattern}|_?(arg|context|data|item|payload|result|row|sample|\w)")


class _StatusMember:
    """On the class, makes an outcome with this status. On an outcome, tells whether it has it."""

    def __set_name__(self, owner: type, name: str) -> None:
        self._status = name

    def __get__(self, outcome: "EvalOutcome | None", owner: type) -> Any:
        if outcome is not None:
            return outcome.status == self._status
        return self._invalid if self._status == "invalid" else self.judged

    def judged(self, score: Any = None, comment: str | None = None, metadata: Any = None) -> "EvalOutcome":
        if not isinstance(score, Real | Decimal):
            metadata = metadata if score is None else {"value": score, **(metadata or {})}
            score = self._status == "passed"
        return EvalOutcome(score, self._status, comment, metadata)

    def _invalid(self, reason: str = "", comment: str | None = None, metadata: Any = None) -> "EvalOutcome":
        return EvalOutcome(None, "invalid", ": ".join(filter(None, [reason, comment])) or "no reason given", metadata)


@dataclass(frozen=True, slots=True)
class EvalOutcome(EvaluationResult):
    """A metric's verdict on a case: `EvalOutcome.passed(score, comment=)`, `.failed(...)` or `.invalid(reason)`."""

    passed = _StatusMember()
    failed = _StatusMember()
    invalid = _StatusMember()
    pass_ = staticmethod(passed.judged)
    fail = staticmethod(failed.judged)

    @property
    def status(self) -> Status:
        return self.label  # type: ignore[return-value]

    @property
    def comment(self) -> str | None:
        return self.explanation

    @property
    def reason(self) -> str | None:
        """Why the case could not be judged, if it could not."""
        return self.explanation if self.invalid else None


def define_metric(
    metric: Any = None,
    evaluate: Callable[..., Any] | None = None,
    *,
    name: str | None = None,
    kind: str = "code",
    direction: Direction | None = None,
) -> Any:
    """Make an evaluator of a function, or of an object or dict that has `name` and `evaluate`. Also a decorator.

    The function may return an `EvalOutcome`. It takes its inputs by name, or all of them as one parameter `args`.
    """
    if isinstance(metric, str):
        metric, name = None, metric
    if metric is None and evaluate is None:
        return partial(define_metric, name=name, kind=kind, direction=direction)
    metric = evaluate or metric
    if library_of(metric):
        metric = create_evaluator(metric)
    if isinstance(metric, Evaluator):
        return metric.replace(name=name, direction=direction)
    members = Arguments(metric) if isinstance(metric, Mapping) else metric
    function = getattr(members, "evaluate", metric)
    if isinstance(metric, type) or not callable(function):
        raise UsageError(f"a metric is an evaluator, a function, or an object with `evaluate`, not {metric!r:.80}")
    if getattr(function, "__annotations__", {}).get("return") is Evaluator:  # such as `contains` itself
        raise UsageError(f"call it to make the metric: {function.__name__}()")
    named = create_evaluator(function)
    evaluator = create_evaluator(
        _skipping_invalid(function, is_async=named.is_async),
        name=name or getattr(members, "name", None) or (named.name if function is metric else type(metric).__name__),
        kind=kind,
        direction=direction or getattr(members, "direction", None) or "maximize",
    )
    required = [key for key, need in evaluator.inputs.items() if need is not Need.OPTIONAL]
    if len(required) == 1 and _EVERYTHING.fullmatch(required[0]):
        return evaluator.replace(input_mapping={required[0]: partial(_field_or_everything, required[0])})
    return evaluator


as_experiment_evaluator = define_metric


def named_evaluators(given: Evaluators) -> list[Evaluator]:
    """Evaluators with distinct names. A mapping's keys name them; in a list, a second `contains` is `contains_2`."""
    if isinstance(given, Mapping) and not (callable(given.get("evaluate")) and isinstance(given.get("name"), str)):
        return [define_metric(each, name=str(name)) for name, each in given.items()]
    is_one = given is not None and (isinstance(given, Mapping | str) or not isinstance(given, Iterable))
    evaluators: dict[str, Evaluator] = {}
    for each in [given] if is_one else given or ():  # type: ignore[union-attr]
        if each is None or isinstance(each, str):
            raise UsageError(f"{each!r:.80} is not an evaluator or a function")
        evaluator = define_metric(each)
        name, number = evaluator.name, 1
        while name in evaluators:
            number += 1
            name = f"{evaluator.name}_{number}"
        evaluators[name] = evaluator.replace(name=name)
    return list(evaluators.values())


def comparing(evaluator: Evaluator, actual: Any, expected: Any) -> Evaluator:
    """Bind an evaluator's `output` and `expected` to values or selectors, where those are given."""
    if isinstance(expected, Mapping) and callable(expected.get("actual")):
        raise UsageError(f"give the options as keywords, as in {evaluator.name}(actual=...), not as one dict")
    mapping = {"output": _answer if actual is None else _source(actual)}
    return evaluator.replace(input_mapping=mapping if expected is None else mapping | {"expected": _source(expected)})


def _skipping_invalid(function: Callable[..., Any], *, is_async: bool) -> Callable[..., Any]:
    def checked(returned: Any) -> Any:
        if isinstance(returned, EvalOutcome) and returned.invalid:
            raise NotApplicable(returned.reason)
        return returned

    async def awaited(returned: Any) -> Any:
        return checked(await returned)

    def call(*args: Any, **inputs: Any) -> Any:
        returned = function(*args, **inputs)
        return awaited(returned) if inspect.iscoroutine(returned) else checked(returned)

    async def async_call(*args: Any, **inputs: Any) -> Any:
        return checked(await function(*args, **inputs))

    return wraps(function, updated=())(async_call if is_async else call)


# Sources are partials and not closures, because an evaluator's version covers a partial's arguments.
def _source(given: Any) -> Callable[[Any], Any]:
    if not callable(given):
        return partial(_constant, given)
    selector = define_metric(given)
    if selector.is_async:
        raise UsageError("a selector cannot be async; write the metric with define_metric")
    return partial(_selected, selector)


def _constant(value: Any, record: Any) -> Any:
    return value


def _selected(selector: Evaluator, record: Any) -> Any:
    return selector.function(**selector.bind(record))


def _answer(record: Mapping[str, Any]) -> Any:
    if (output := record.get("output")) is None:
        raise NotApplicable("there is no output")
    return answer_in(output)


def _field_or_everything(name: str, record: Mapping[str, Any]) -> Any:
    if name in record:
        return record[name]
    return Arguments(record) if _SURELY_EVERYTHING.fullmatch(name) else GuardedArguments(record)
