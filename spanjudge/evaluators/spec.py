"""The `evaluators:` section of the config, and the making of evaluators from it."""

import importlib
import sys
import traceback
from collections.abc import Mapping
from functools import reduce
from importlib.machinery import PathFinder
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import (
    AfterValidator,
    BaseModel,
    ConfigDict,
    Field,
    ValidationError,
    field_validator,
    model_validator,
)
from pydantic_core import InitErrorDetails

from spanjudge.durations import Seconds
from spanjudge.errors import UsageError, suggestion
from spanjudge.evaluators.binding import compile_source
from spanjudge.evaluators.catalogue import built_in, built_in_names
from spanjudge.evaluators.classification import MetricEvaluator
from spanjudge.evaluators.evaluator import Evaluator, create_evaluator
from spanjudge.evaluators.judge.client import Judge
from spanjudge.evaluators.learning.learned import Learned
from spanjudge.evaluators.libraries import library_of
from spanjudge.evaluators.metric import AnyCaseDirection, Metric
from spanjudge.evaluators.similarity import SemanticSimilarity
from spanjudge.evaluators.topics import Topic, TopicSource
from spanjudge.yaml_files import Keys, Model, Section, explain

DEFAULT_JUDGE = "default"
DEFAULT_CODE_TIMEOUT_S = 30.0

_EMBEDDING = (SemanticSimilarity.NAME, Topic.NAME)  # these take a judge only if one is named
_INLINE_DEFAULTS = {"name": "inline", "description": "", "optimization_direction": "maximize"}


def _valid_path(path: str) -> str:
    compile_source(path)
    return path


class EvaluatorSpec(BaseModel):
    """An entry under `evaluators:`. Other keys are the built-in's options, or those of a metric written in place."""

    model_config = ConfigDict(extra="allow", frozen=True, defer_build=True)

    use: str | None = None
    python: str | None = None
    metric: str | dict[str, Any] | None = None
    judge: str | None = None
    input_mapping: dict[str, Annotated[str, AfterValidator(_valid_path)]] = {}
    direction: AnyCaseDirection | None = None
    timeout: Annotated[Seconds, Field(gt=0)] | None = None
    workers: int = Field(default=1, ge=1, le=256)

    @field_validator("use")
    @classmethod
    def _known(cls, use: str | None) -> str | None:
        if use is not None and use not in built_in_names():
            is_file = use.endswith((".yaml", ".yml"))
            hint = f"; for a file write `metric: {use}`" if is_file else suggestion(use, built_in_names())
            raise ValueError(f"there is no built-in evaluator {use!r}{hint}")
        return use

    @field_validator("python")
    @classmethod
    def _module_and_name(cls, python: str | None) -> str | None:
        if python is not None:
            module, _, name = python.partition(":")
            if module.endswith(".py") or not all(module.split(".")) or not name.replace(".", "_").isidentifier():
                raise ValueError(f"should be 'module:name', such as 'checks:cites_a_source', not {python!r}")
        return python

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        ways = [key for key in ("use", "python", "metric") if getattr(self, key) is not None]
        ways += ["messages"] if "messages" in self._extra else []
        if not ways:
            for key in self._extra.keys() - Metric.model_fields.keys():
                if "did you mean" in (hint := suggestion(key, [*EvaluatorSpec.model_fields, "messages"])):
                    raise _mistake([key], f"unknown key{hint}")
            raise ValueError("say what to run: `use` (a built-in), `python`, `metric` (a file) or `messages`")
        if len(ways) > 1:
            raise _mistake([ways[1]], f"cannot be used with `{ways[0]}`")
        self.options()
        if self.judge is not None and self.judge_name is None:
            raise _mistake(["judge"], "this evaluator calls no judge of the config")
        if self.use == SemanticSimilarity.NAME and self.judge is not None and "model" in self._extra:
            raise _mistake(["model"], "names a local model, so it cannot be used with `judge`")
        inline = self.inline_metric()
        inputs = built_in(self.use).inputs if self.use else inline.template.variables if inline else None
        for name in () if self.use == Learned.NAME else self.input_mapping:  # its inputs are in its file
            if inputs is not None and name not in inputs:
                raise _mistake(["input_mapping", name], f"the evaluator has no such input{suggestion(name, inputs)}")
        return self

    @property
    def judge_name(self) -> str | None:
        """The judge that it needs, if any."""
        if self.use in _EMBEDDING:
            return self.judge  # The default judge is a chat model, which serves no embeddings.
        if self.python or (self.use and built_in(self.use).kind == "code"):
            return None
        return self.judge or DEFAULT_JUDGE

    @property
    def isolated(self) -> bool:
        """Whether it must run in a process that can be killed."""
        if self.use in _EMBEDDING:
            return self.judge is None
        return bool(self.python) or self.can_hang

    @property
    def can_hang(self) -> bool:
        """Whether it is a built-in check that some text can keep busy for too long."""
        return bool(self.use and self.use not in _EMBEDDING and built_in(self.use).can_hang)

    @property
    def timeout_s(self) -> float | None:
        """For `attempt`. None leaves a judge its own deadline."""
        return self.timeout or (None if self.judge_name else DEFAULT_CODE_TIMEOUT_S)

    def options(self) -> dict[str, Any]:
        """The built-in's options, validated."""
        if "messages" in self._extra:
            return {}
        options = _validated(built_in(self.use).options if self.use else Section, self._extra)
        return {field.alias or name: getattr(options, name) for name, field in type(options).model_fields.items()}

    def inline_metric(self) -> Metric | None:
        """The metric that is written in the config, if one is."""
        if isinstance(self.metric, dict):
            return _validated(Metric, _INLINE_DEFAULTS | self.metric, under=["metric"])
        return _validated(Metric, _INLINE_DEFAULTS | self._extra) if "messages" in self._extra else None

    @property
    def _extra(self) -> dict[str, Any]:
        return self.model_extra or {}


def _validated(model: type[Model], values: Mapping[str, Any], *, under: Keys = ()) -> Model:
    """Validate the keys that EvaluatorSpec does not know itself, and report a mistake at its own key."""
    try:
        return model.model_validate(values)
    except ValidationError as invalid:
        error = min(invalid.errors(), key=lambda error: error["type"] != "extra_forbidden")
        message = explain(error, model)
        if error["type"] == "extra_forbidden" and len(error["loc"]) == 1 and not under:
            known = [*EvaluatorSpec.model_fields, *(field.alias or name for name, field in model.model_fields.items())]
            message = f"unknown key{suggestion(str(error['loc'][0]), known)}"
        raise _mistake([*under, *error["loc"]], message) from None


def _mistake(keys: Keys, message: str) -> ValidationError:
    error = InitErrorDetails(type="value_error", loc=tuple(keys), input=None, ctx={"error": ValueError(message)})
    return ValidationError.from_exception_data(EvaluatorSpec.__name__, [error])


def build_evaluator(
    name: str, spec: EvaluatorSpec, judges: Mapping[str, Judge], base_dir: Path, topics: TopicSource | None = None
) -> Evaluator:
    """Make the evaluator of a config entry. `base_dir` is the config's folder. For `python:` this runs users' code."""
    try:
        evaluator = _unbound(spec, judges, base_dir, topics)
        for key in () if evaluator.takes_any_input else spec.input_mapping.keys() - evaluator.inputs.keys():
            raise UsageError(f"input_mapping: it has no input {key!r}{suggestion(key, evaluator.inputs)}")
        evaluator = evaluator.replace(name=name, direction=spec.direction, input_mapping=spec.input_mapping)
    except UsageError as error:
        raise UsageError(f"evaluator {name!r}: {error}") from None
    _ = evaluator.version  # Read the source now, while it is still the code that was imported.
    return evaluator


def _unbound(spec: EvaluatorSpec, judges: Mapping[str, Judge], base_dir: Path, topics: TopicSource | None) -> Evaluator:
    if spec.python:
        found = import_beside(spec.python, base_dir)
        if (isinstance(found, type) or not callable(found)) and not library_of(found):
            raise UsageError(f"{spec.python} should be a function or an evaluator, not {found!r:.80}")
        return found if isinstance(found, Evaluator) else create_evaluator(found)
    if spec.use == Learned.NAME:
        model = (spec.model_extra or {})["model"]  # its content, once it is pinned
        return Learned(base_dir / model if isinstance(model, str) else model)
    options = spec.options()
    if spec.use == Topic.NAME:
        options["source"] = topics
    if judge_name := spec.judge_name:
        if judge_name not in judges:
            hint = suggestion(judge_name, judges) or f"; add `judges: {{{judge_name}: {{model: gpt-4o-mini}}}}`"
            raise UsageError(f"there is no judge {judge_name!r}{hint}")
        options["model"] = judges[judge_name]
    if spec.use:
        return built_in(spec.use).make(**options)
    return MetricEvaluator(metric=spec.inline_metric() or base_dir / str(spec.metric), **options)


def import_beside(reference: str, base_dir: Path) -> Any:
    module_name, _, name = reference.partition(":")
    folder, top = str(base_dir.resolve()), module_name.partition(".")[0]
    if folder not in sys.path:
        sys.path.insert(0, folder)
    importlib.invalidate_caches()
    beside, loaded = PathFinder.find_spec(top, [folder]), sys.modules.get(top)
    if beside and beside.origin and loaded and getattr(loaded, "__file__", None) != beside.origin:
        raise UsageError(f"another module named {top!r} is loaded already: rename {beside.origin}")
    try:
        module = importlib.import_module(module_name)
    except (Exception, SystemExit) as error:
        if isinstance(error, ModuleNotFoundError) and error.name in (module_name, top):
            raise UsageError(f"there is no module {module_name!r} in {folder}, and none is installed") from None
        frames = [frame for frame in traceback.extract_tb(error.__traceback__) if frame.filename.startswith(folder)]
        place = f" at {frames[-1].filename}:{frames[-1].lineno}" if frames else ""
        raise UsageError(f"importing {module_name!r} failed{place}: {type(error).__name__}: {error}") from None
    try:
        return reduce(getattr, name.split("."), module)
    except AttributeError:
        known = [key for key, value in vars(module).items() if callable(value) and not key.startswith("_")]
        raise UsageError(f"{module_name!r} has no {name!r}{suggestion(name, known)}") from None
