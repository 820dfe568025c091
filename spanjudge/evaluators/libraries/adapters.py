"""How each library's metrics are called. Their inputs get the names of a record's fields.

A record that lacks one is skipped, since the library may score the gap.
"""

import copy
import inspect
import re
import sys
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from importlib import import_module
from typing import Any

from spanjudge.errors import UsageError
from spanjudge.evaluators.binding import Need
from spanjudge.evaluators.libraries import library_of
from spanjudge.evaluators.result import EvaluationError, EvaluationResult, NotApplicable, to_result
from spanjudge.evaluators.tool_calls import read_calls
from spanjudge.evaluators.values import answer_in, items
from spanjudge.text import as_text

# The field behind each of a library's parameters, where their names differ.
_FIELDS = {
    "user_input": "input",
    **dict.fromkeys(("response", "actual_output"), "output"),
    **dict.fromkeys(("reference", "expected_output", "expected_tools"), "expected"),
    **dict.fromkeys(("context", "retrieval_context", "retrieved_contexts"), "reference"),
    "tools_called": "tool_calls",
}
_LISTS = ("context", "retrieval_context", "retrieved_contexts", "reference_contexts")
_WITHOUT_GROUND_TRUTH = {"ValidJSON", "Moderation", "Faithfulness", "AnswerRelevancy", "ContextRelevancy"}
_PLACEHOLDER = re.compile(r"\{\{\{?\s*([a-z]\w*)")


@dataclass
class LibraryMetric:
    """`parameters` has the library's own names, each with whether it is required, and `score` takes those."""

    name: str
    parameters: Mapping[str, bool]
    score: Callable[[dict[str, Any]], Any]
    settings: object
    lower_is_better: bool = False

    @property
    def inputs(self) -> dict[str, Need]:
        # Required ones come last, and so win where two parameters read one field.
        ordered = sorted(self.parameters, key=self.parameters.__getitem__)
        return {_FIELDS.get(name, name): _need(name, self.parameters[name]) for name in ordered}

    @property
    def function(self) -> Callable[..., Any]:
        def call(**inputs: Any) -> Any:
            fields = ((name, _FIELDS.get(name, name)) for name in self.parameters)
            return self.score({name: _value(name, inputs[field]) for name, field in fields if field in inputs})

        async def async_call(**inputs: Any) -> Any:
            return await call(**inputs)

        return async_call if inspect.iscoroutinefunction(self.score) else call


def adapted(metric: Any) -> LibraryMetric:
    """A class stands for its object with the default settings."""
    adapt = {"autoevals": _autoevals, "ragas": _ragas, "deepeval": _deepeval}[str(library_of(metric))]
    try:
        metric = metric() if isinstance(metric, type) else metric
    except TypeError as error:
        raise UsageError(f"give an object of {metric.__name__}, and not the class: {error}") from None
    return adapt(metric)


def _autoevals(scorer: Any) -> LibraryMetric:
    fixed: dict[str, Any] = getattr(scorer, "_partial_args", dict)()
    if messages := getattr(scorer, "messages", None):
        fixed |= getattr(scorer, "render_args", {})
        parameters = dict.fromkeys(_PLACEHOLDER.findall(" ".join(each["content"] for each in messages)), True)
    else:
        run = getattr(scorer, "_run_eval_sync", scorer.eval)
        parameters = _parameters(run)
        if run.__module__.startswith("autoevals."):  # Its signatures give a default to what they cannot do without.
            parameters |= dict.fromkeys(parameters.keys() & {"input", "context"}, True)
            parameters["expected"] = run.__qualname__.partition(".")[0] not in _WITHOUT_GROUND_TRUTH

    def result(score: Any) -> EvaluationResult:
        if getattr(score, "error", None):
            raise EvaluationError(str(score.error))
        if score.score is None:
            raise NotApplicable("the scorer gave no score")
        details = dict(score.metadata or {})
        reason = details.pop("rationale", None)
        return EvaluationResult(score.score, None, reason and as_text(reason), details)

    async def awaited(given: dict[str, Any]) -> EvaluationResult:
        return result(await scorer.eval_async(**given))

    return LibraryMetric(
        _name(getattr(scorer, "name", None), scorer),
        {name: needed for name, needed in parameters.items() if name not in fixed} | {"output": True},
        awaited if _has_async_client(scorer) else lambda given: result(scorer.eval(**given)),
        [type(scorer).__name__, scorer, fixed],
    )


def _has_async_client(scorer: Any) -> bool:
    """Its own, or the one given to `autoevals.init`. Each kind of client works with only one of the two methods."""
    default = getattr(sys.modules.get("autoevals.oai"), "_client_var", None)
    client = getattr(scorer, "client", None) or (default and default.get(None))
    return "Async" in type(getattr(client, "openai", client)).__name__


def _ragas(metric: Any) -> LibraryMetric:
    name, takes_sample = _name(getattr(metric, "name", None), metric), hasattr(metric, "single_turn_ascore")
    if takes_sample:
        parameters = dict.fromkeys(
            sorted(metric.get_required_columns(with_optional=True).get("SINGLE_TURN", ())), False
        )
        parameters |= dict.fromkeys(sorted(metric.required_columns.get("SINGLE_TURN", ())), True)
    elif not hasattr(metric, "ascore") or "Message" in str(inspect.signature(metric.ascore)):
        raise _unsupported(name, "it takes Ragas's own messages")
    else:
        parameters = _parameters(getattr(metric, "_func", None) or metric.ascore)  # `_func` is a decorated function
    if not parameters:
        raise _unsupported(name, "it does not name its inputs")
    parameters |= dict.fromkeys(parameters.keys() & {"response"}, True)

    async def score(given: dict[str, Any]) -> EvaluationResult:
        if takes_sample:
            return to_result(await metric.single_turn_ascore(import_module("ragas").SingleTurnSample(**_texts(given))))
        scored = await metric.ascore(**_texts(given))
        if scored.value is None:
            raise EvaluationError(scored.reason or "the metric gave no value")
        kind = "label" if isinstance(scored.value, str) else "score"
        return to_result({kind: scored.value, "explanation": scored.reason})

    # A prompt is changed on the finished metric, so it is none of the constructor's settings.
    prompts = {key: getattr(each, "instruction", None) for key, each in vars(metric).items() if "prompt" in key}
    return LibraryMetric(
        name, parameters, score, [metric, prompts], lower_is_better=name.startswith("noise_sensitivity")
    )


def _deepeval(metric: Any) -> LibraryMetric:
    name = _name(getattr(metric, "name", None), metric)
    bases = " ".join(kind.__name__ for kind in type(metric).__mro__)
    if re.search("Conversational|Arena", bases) or getattr(metric, "requires_trace", False):
        raise _unsupported(name, "it takes DeepEval's own conversations or traces")
    listed = getattr(metric, "evaluation_params", None) or getattr(metric, "_required_params", None)
    parameters = dict.fromkeys(("input", "actual_output"), True)
    if isinstance(listed, list):
        parameters |= {each.value: True for each in listed}
    else:
        parameters |= dict.fromkeys(("expected_output", "context", "retrieval_context"), False)

    def blocking(given: dict[str, Any]) -> EvaluationResult:
        own = copy.copy(metric)  # It keeps its result on itself, where concurrent calls would mix theirs up.
        own.measure(_test_case(given), **_quietly(own.measure))
        return _measured(own)

    async def awaited(given: dict[str, Any]) -> EvaluationResult:
        own = copy.copy(metric)
        await own.a_measure(_test_case(given), **_quietly(own.a_measure))
        return _measured(own)

    is_async = getattr(metric, "async_mode", True) and inspect.iscoroutinefunction(getattr(metric, "a_measure", None))
    lower_is_better = bool(_succeeds_with(metric, 0) and not _succeeds_with(metric, 1))
    return LibraryMetric(name, parameters, awaited if is_async else blocking, metric, lower_is_better)


def _test_case(given: dict[str, Any]) -> Any:
    module = import_module("deepeval.test_case")
    for name in given.keys() & {"tools_called", "expected_tools"}:
        given[name] = [
            module.ToolCall(name=call.name, input_parameters=call.arguments or None, output=call.result)
            for call in read_calls(given[name])
        ]
    return module.LLMTestCase(**_texts(given))


def _quietly(method: Callable[..., Any]) -> dict[str, bool]:
    return {"_show_indicator": False} if "_show_indicator" in _parameters(method) else {}


def _measured(metric: Any) -> EvaluationResult:
    if error := getattr(metric, "error", None):
        raise EvaluationError(str(error))
    if metric.score is None:
        raise EvaluationError("the metric gave no score")
    label = None if (succeeded := metric.is_successful()) is None else "passed" if succeeded else "failed"
    return EvaluationResult(metric.score, label, getattr(metric, "reason", None))


def _succeeds_with(metric: Any, score: float) -> bool | None:
    """Which way a metric points differs between DeepEval's releases, so it is asked."""
    probe = copy.copy(metric)
    probe.score, probe.error = score, None
    with suppress(AttributeError, TypeError):  # It goes by something that only a measurement sets.
        return bool(probe.is_successful())
    return None


def _parameters(function: Callable[..., Any]) -> dict[str, bool]:
    parameters = inspect.signature(function).parameters.values()
    named = (each for each in parameters if each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD))
    return {each.name: each.default is each.empty for each in named}


def _need(parameter: str, is_required: bool) -> Need:
    return Need.OPTIONAL if not is_required else Need.CONTENT if parameter in _LISTS else Need.VALUE


def _value(parameter: str, value: Any) -> Any:
    if parameter in _LISTS:
        return [as_text(each) for each in ([value] if isinstance(value, str | Mapping) else items(value) or [])]
    return answer_in(value) if _FIELDS.get(parameter, parameter) == "output" else value


def _texts(given: dict[str, Any]) -> dict[str, Any]:
    names = ("input", "user_input", "response", "actual_output", "reference", "expected_output")
    return {name: as_text(value) if name in names else value for name, value in given.items()}


def _name(given: object, metric: object) -> str:
    name = given if given and isinstance(given, str) else type(metric).__name__.removesuffix("Metric") or "metric"
    return re.sub(r"(?<=[a-z])(?=[A-Z])|\W+", "_", name).lower()


def _unsupported(name: str, reason: str) -> UsageError:
    return UsageError(f"{name} cannot run on a record, since {reason}: call it from a function of your own")
