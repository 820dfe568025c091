"""The one evaluator type: a function, the inputs that it needs, and where in a record they are."""

import asyncio
import copy
import inspect
from collections.abc import Callable, Iterable, Mapping
from functools import cached_property
from types import CoroutineType
from typing import TYPE_CHECKING, Any, Literal, Self, TypeVar, cast, get_args, overload

from spanjudge.errors import UsageError
from spanjudge.evaluators.binding import Binding, InputMapping, Need, compile_source
from spanjudge.evaluators.judge.hooks import call_deadline
from spanjudge.evaluators.libraries import library_of
from spanjudge.evaluators.result import EvaluationResult, Failed, Outcome, Scored, scored, to_result
from spanjudge.evaluators.runner import failure, is_async, is_being_cancelled, run_each, run_sync, timed_out
from spanjudge.evaluators.versions import former_version_of, version_of

if TYPE_CHECKING:
    from spanjudge.evaluators.judge.client import Judge

Kind = Literal["code", "llm"]
Direction = Literal["maximize", "minimize", "neutral"]
Messages = list[dict[str, str]]
OnOutcome = Callable[[int, Outcome], object]

# A judge's limiter decides how many of these are really sent at once.
DEFAULT_CONCURRENCY = {"code": 16, "llm": 512}


class Evaluator:
    """Turns a record into an `EvaluationResult`. Most are made by `create_evaluator` or are built in.

    The function's parameters are the inputs, unless `inputs` names them. `identity` is the plain data that its
    version stands for, if not the function's code.
    """

    def __init__(
        self,
        function: Callable[..., Any],
        *,
        name: str,
        kind: Kind = "code",
        direction: Direction = "maximize",
        description: str = "",
        inputs: Mapping[str, Need] | None = None,
        identity: object = None,
        judge: "Judge | None" = None,
    ) -> None:
        for option, value, allowed in (("kind", kind, get_args(Kind)), ("direction", direction, get_args(Direction))):
            if value not in allowed:
                raise UsageError(f"{option} must be one of {', '.join(allowed)}, not {value!r}")
        self.name, self.kind, self.direction, self.description = name, kind, direction, description
        self.function, self.judge = function, judge
        self.is_async = is_async(function)
        self.inputs, self.takes_any_input = _parameters(function) if inputs is None else (dict(inputs), False)
        self.input_mapping: InputMapping = {}
        self._identity = function if identity is None else identity
        self._binding = Binding(self.inputs, {}, takes_any=self.takes_any_input)

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.name!r}>"

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        """Call the function itself, so that decorating it takes nothing away. A built-in has none, and evaluates."""
        if isinstance(getattr(self.function, "__self__", None), Evaluator):
            return self.evaluate(*args, **kwargs)
        return self.function(*args, **kwargs)

    @cached_property
    def version(self) -> str:
        """A short hash of all that decides a result: code or prompt, options, model settings and mapping."""
        return version_of(self._identity, *self._version_parts())

    @cached_property
    def former_versions(self) -> tuple[str, ...]:
        """The hashes that this same evaluator may have in a data folder of format 1, the likeliest first."""
        return tuple(former_version_of(identity, *self._version_parts()) for identity in self._former_identities())

    def _former_identities(self) -> Iterable[object]:
        return [self._identity]

    def _version_parts(self) -> tuple[object, object]:
        mapped = {name: source for name, source in self._binding.sources.items() if source != name}
        return mapped, self.judge and self.judge.spec.model_settings

    @property
    def fields(self) -> frozenset[str] | None:
        """The top-level fields of a record that `bind` may read, or None if that cannot be told."""
        return self._binding.fields

    @property
    def annotations(self) -> frozenset[str] | None:
        """The names that its paths pick from a record's `annotations`, or None if no input asks for that field."""
        return self._binding.annotations

    @property
    def binding(self) -> Binding:
        return self._binding

    def bind(self, record: Any) -> dict[str, Any]:
        """Read the inputs from a record. Raises NotApplicable if a required one is missing or None."""
        return self._binding(record)

    def prompt(self, inputs: Mapping[str, Any]) -> Messages | None:
        """The exact messages that the judge would get for these bound inputs, if this evaluator sends any."""
        return None

    @property
    def reply_schema(self) -> Mapping[str, Any] | None:
        """The JSON Schema that goes to the judge with `prompt`."""
        return None

    def replace(
        self, *, name: str | None = None, direction: Direction | None = None, input_mapping: InputMapping | None = None
    ) -> Self:
        """A copy with another name or direction, or with more inputs mapped."""
        other = copy.copy(self)
        other.name, other.direction = name or self.name, direction or self.direction
        if input_mapping:
            other.input_mapping = {**self.input_mapping, **input_mapping}
            other._binding = Binding(self.inputs, other.input_mapping, takes_any=self.takes_any_input)
            vars(other).pop("version", None)
            vars(other).pop("former_versions", None)
        return other

    def evaluate(self, record: Any = None, /, **fields: Any) -> EvaluationResult:
        """Evaluate one record, given whole or as keywords. Raises what the function raises, and NotApplicable."""
        returned = self.function(**self._binding(_record(record, fields)))
        return to_result(run_sync(returned) if inspect.iscoroutine(returned) else returned)

    async def async_evaluate(self, record: Any = None, /, **fields: Any) -> EvaluationResult:
        """`evaluate`, in the running loop."""
        return await self.run(self._binding(_record(record, fields)))

    async def run(self, inputs: Mapping[str, Any]) -> EvaluationResult:
        """Evaluate inputs that are bound already."""
        returned = self.function(**inputs)
        return to_result(await returned if inspect.iscoroutine(returned) else returned)

    async def attempt(self, inputs: Mapping[str, Any], *, timeout_s: float | None = None) -> Outcome:
        """Evaluate bound inputs. Only cancellation escapes.

        The timeout stops coroutines; blocking code needs a process that can be killed. For a judge it replaces the
        judge's own deadline, so time in the judge's queue does not count.
        """
        timeout = None
        try:
            if timeout_s is None:
                return Scored(await self.run(inputs))
            if self.judge:
                with call_deadline(timeout_s):
                    return Scored(await self.run(inputs))
            async with asyncio.timeout(timeout_s) as timeout:
                return Scored(await self.run(inputs))
        except Exception as error:
            if timeout_s is not None and timeout and timeout.expired():
                return timed_out(timeout_s, was_blocking=False)
            return failure(error)
        except asyncio.CancelledError:
            if is_being_cancelled():
                raise
            return Failed("the evaluator awaited something that was cancelled")

    def attempt_now(self, inputs: Mapping[str, Any], read: Callable[[Any], Scored] = scored) -> Outcome:
        """`attempt` for a sync evaluator, with no event loop. `read` takes what the function returns."""
        try:
            returned = self.function(**inputs)
            # A plain wrapper around an async function looks sync until it is called.
            return read(run_sync(returned) if type(returned) is CoroutineType else returned)
        except Exception as error:
            return failure(error)

    def evaluate_many(
        self, records: Iterable[Any], *, concurrency: int | None = None, on_outcome: OnOutcome | None = None
    ) -> list[Outcome]:
        """One outcome per record or DataFrame row, in order. One that fails or is skipped stops no other.

        `on_outcome` gets each record's position and outcome as soon as it is there, so that Ctrl-C loses none.
        """
        return run_sync(self.async_evaluate_many(records, concurrency=concurrency, on_outcome=on_outcome))

    async def async_evaluate_many(
        self, records: Iterable[Any], *, concurrency: int | None = None, on_outcome: OnOutcome | None = None
    ) -> list[Outcome]:
        """`evaluate_many`, in the running loop."""

        async def finish(numbered: tuple[int, Any]) -> Outcome:
            position, record = numbered
            outcome: Outcome
            try:
                inputs = self._binding(record)
            except Exception as error:
                outcome = failure(error)
            else:
                outcome = await self.attempt(inputs)
            if on_outcome and inspect.isawaitable(returned := on_outcome(position, outcome)):
                await returned
            return outcome

        if on_outcome is not None and not callable(on_outcome):
            raise UsageError(f"on_outcome must be a function of a position and an outcome, not {on_outcome!r:.60}")
        if concurrency is None:
            concurrency = DEFAULT_CONCURRENCY["llm" if self.judge else "code"]
        return await run_each(enumerate(_records(records)), finish, concurrency=concurrency)


def _is_frame(value: Any) -> bool:
    return hasattr(type(value), "iterrows")


def _records(records: Any) -> Iterable[Any]:
    if isinstance(records, Mapping | str):
        raise UsageError("evaluate_many takes a list of records or a DataFrame; for one record, use evaluate")
    rows: Iterable[Any] = records.to_dict("records") if _is_frame(records) else records
    return rows


def _record(record: Any, fields: dict[str, Any]) -> Any:
    if record is None:
        return fields
    if type(record) is not dict and _is_frame(record):
        raise UsageError("evaluate takes one record; for a DataFrame, use evaluate_many")
    if isinstance(record, str) or (fields and not isinstance(record, Mapping)):
        raise UsageError("give the record as one mapping or as keywords, such as evaluate(output=...)")
    return {**record, **fields} if fields else record


def _parameters(function: Callable[..., Any]) -> tuple[dict[str, Need], bool]:
    """A function's inputs, and whether it takes any others through `**kwargs`."""
    parameters = inspect.signature(function).parameters.values()
    if positional := [each.name for each in parameters if each.kind is each.POSITIONAL_ONLY]:
        raise UsageError(f"inputs are passed by name, so {positional[0]!r} cannot be positional-only")
    named = [each for each in parameters if each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD)]
    inputs = {each.name: Need.VALUE if each.default is each.empty else Need.OPTIONAL for each in named}
    return inputs, any(each.kind is each.VAR_KEYWORD for each in parameters)


@overload
def create_evaluator(
    function: Callable[..., Any],
    /,
    *,
    name: str | None = None,
    kind: str = "code",
    direction: Direction = "maximize",
    version: str | None = None,
) -> Evaluator: ...
@overload
def create_evaluator(
    name: str | None = None, *, kind: str = "code", direction: Direction = "maximize", version: str | None = None
) -> Callable[[Callable[..., Any]], Evaluator]: ...
def create_evaluator(
    function: Any = None,
    /,
    *,
    name: str | None = None,
    kind: Any = "code",
    direction: Direction = "maximize",
    version: str | None = None,
) -> Any:
    """Make an evaluator of a sync or async function, whose parameters are its inputs. A decorator, bare or not.

    It also takes a metric of autoevals, Ragas or DeepEval. `version` stands in for the function's code in the
    evaluator's version.
    """
    if isinstance(function, str):
        function, name = None, function

    def decorate(function: Callable[..., Any]) -> Evaluator:
        if isinstance(function, Evaluator):
            raise UsageError(f"{function!r} is an evaluator already; its replace(name=...) gives it another name")
        if library_of(function):
            return _of_library(function, name, direction, version)
        if not callable(function):
            raise UsageError(f"an evaluator is made of a function, not of {function!r:.80}")
        return Evaluator(
            function,
            name=name or str(getattr(getattr(function, "func", function), "__name__", type(function).__name__)),
            kind=kind.lower(),
            direction=direction,
            description=inspect.cleandoc(function.__doc__ or ""),
            identity=version,
        )

    return decorate if function is None else decorate(function)


def _of_library(metric: Any, name: str | None, direction: Direction, version: str | None) -> Evaluator:
    from spanjudge.evaluators.libraries.adapters import adapted  # it builds on modules that build on this one

    found = adapted(metric)
    return Evaluator(
        found.function,
        name=name or found.name,
        kind="llm",  # Any may call a model, so its cost is unknown and its inputs are redacted.
        direction="minimize" if found.lower_is_better else direction,
        inputs=found.inputs,
        identity=version or found.settings,
    )


AnyEvaluator = TypeVar("AnyEvaluator", bound=Evaluator)


def bind_evaluator(evaluator: AnyEvaluator, input_mapping: InputMapping) -> AnyEvaluator:
    """A new evaluator that reads each input from a field, a dotted path, a JSONPath or a function of the record."""
    if library_of(evaluator):
        evaluator = cast(AnyEvaluator, create_evaluator(evaluator))
    if not isinstance(evaluator, Evaluator):
        raise UsageError(f"{evaluator!r:.80} is not an evaluator: wrap a function with create_evaluator")
    if not isinstance(input_mapping, Mapping):
        raise UsageError(f"input_mapping maps input names to paths or functions, and is not {input_mapping!r:.80}")
    for source in input_mapping.values():
        compile_source(source)
    return evaluator.replace(input_mapping=input_mapping)
