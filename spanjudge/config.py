"""Reads the config file. Each package owns the model of its own section; this checks that they fit together."""

from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from pydantic import BaseModel, ConfigDict, PrivateAttr

from spanjudge.collector.privacy.spec import RedactSpec, RetentionSpec
from spanjudge.collector.server_spec import ServerSpec
from spanjudge.errors import UsageError, suggestion
from spanjudge.evaluators.judge.client import Judge
from spanjudge.evaluators.spec import EvaluatorSpec, JudgeSpec
from spanjudge.experiments.suites.spec import SuiteSpec
from spanjudge.scheduler.alerts.spec import AlertSpec
from spanjudge.scheduler.forwarding.spec import ForwardSpec
from spanjudge.scheduler.lanes import Cap, Lane
from spanjudge.scheduler.running.pools import signature
from spanjudge.scheduler.running.recipes import Recipe, Signature
from spanjudge.scheduler.saved import SavedMonitor, read_saved
from spanjudge.scheduler.spec import BudgetSpec, MonitorSpec
from spanjudge.scheduler.spending.budget import caps_for
from spanjudge.storage.filters import parse_filter
from spanjudge.yaml_files import located, read_model

DEFAULT_PATH = Path("spanjudge.yaml")

Monitors = dict[str, list[Lane]]


class Config(BaseModel):
    model_config = ConfigDict(extra="forbid")

    judges: dict[str, JudgeSpec] = {}
    evaluators: dict[str, EvaluatorSpec] = {}
    monitors: dict[str, MonitorSpec] = {}
    budget: BudgetSpec = BudgetSpec()
    alerts: dict[str, AlertSpec] = {}
    forward: ForwardSpec | None = None
    server: ServerSpec = ServerSpec()
    retention: RetentionSpec = RetentionSpec()
    redact: RedactSpec = RedactSpec()
    suites: dict[str, SuiteSpec] = {}

    _path: Path = PrivateAttr(DEFAULT_PATH)
    _signatures: dict[str, Signature] = PrivateAttr(default_factory=dict)
    _saved: dict[str, SavedMonitor] = PrivateAttr(default_factory=dict)
    _unusable: dict[str, str] = PrivateAttr(default_factory=dict)

    @property
    def saved(self) -> dict[str, SavedMonitor]:
        """Which of the monitors were made in the UI."""
        return self._saved

    @property
    def unusable(self) -> dict[str, str]:
        """The monitors made in the UI that do not fit this file, each with the reason. They are left out."""
        return self._unusable

    @property
    def base_dir(self) -> Path:
        """Where users' modules and files are looked for."""
        return self._path.resolve().parent

    def recipe(self, name: str) -> Recipe:
        _require("evaluator", name, self.evaluators)
        spec = self.evaluators[name]
        return Recipe(name, spec, self.judges.get(spec.judge_name or ""), self.base_dir)

    def lanes(self, monitor: str) -> list[Lane]:
        """Build a monitor's evaluators to learn their versions. That imports users' code, in other processes."""
        _require("monitor", monitor, self.monitors)
        return [
            self.lane(monitor, self.monitors[monitor], self.recipe(name)) for name in self.monitors[monitor].evaluators
        ]

    def all_lanes(self) -> Monitors:
        return {monitor: self.lanes(monitor) for monitor in self.monitors}

    def lane(self, monitor: str, spec: MonitorSpec, recipe: Recipe) -> Lane:
        with self._at("evaluators", recipe.name):
            if recipe.name not in self._signatures:
                self._signatures[recipe.name] = signature(recipe)
        return Lane(monitor, spec, recipe, self._signatures[recipe.name], self._caps(monitor, spec, recipe))

    def saved_lane(self, saved: SavedMonitor) -> Lane:
        """The lane of a monitor from the UI, whether or not it has been saved."""
        spec, monitor = saved.evaluator_spec, saved.monitor_spec
        if spec.judge_name:
            _require("judge", spec.judge_name, self.judges)
        recipe = Recipe(saved.name, spec, self.judges.get(spec.judge_name or ""), self.base_dir)
        return Lane(saved.name, monitor, recipe, signature(recipe), self._caps(saved.name, monitor, recipe))

    def require_free(self, name: str) -> None:
        if name not in self._saved and (name in self.monitors or name in self.evaluators):
            raise UsageError(f"the config file has a monitor or an evaluator named {name!r}; choose another name")

    def with_saved(self, monitors: Iterable[SavedMonitor]) -> "Config":
        """A copy that has these monitors from the UI, in place of any that this one has."""
        config = self.model_copy()
        config.evaluators = {name: spec for name, spec in self.evaluators.items() if name not in self._saved}
        config.monitors = {name: spec for name, spec in self.monitors.items() if name not in self._saved}
        config._signatures, config._saved, config._unusable = dict(self._signatures), {}, {}
        for saved in monitors:
            try:
                config.require_free(saved.name)
                lane = config.saved_lane(saved)
            except UsageError as error:
                config._unusable[saved.name] = str(error)
                continue
            config.evaluators[saved.name], config.monitors[saved.name] = lane.recipe.spec, lane.spec
            config._signatures[saved.name], config._saved[saved.name] = lane.signature, saved
        return config

    def _caps(self, monitor: str, spec: MonitorSpec, recipe: Recipe) -> tuple[Cap, ...]:
        if recipe.judge is None or (judge := recipe.spec.judge_name) is None:
            return ()
        own = spec.budget.usd_per_day is not None
        with self._at(*(("monitors", monitor) if own else ()), "budget", "usd_per_day"):
            return caps_for(
                monitor, spec.budget, self.budget, judge=judge, priced=Judge(recipe.judge, name=judge).priced
            )

    def _check(self) -> None:
        for name, evaluator in self.evaluators.items():
            if evaluator.judge_name:
                with self._at("evaluators", name, "judge"):
                    _require("judge", evaluator.judge_name, self.judges)
        for name, monitor in self.monitors.items():
            for index, used in enumerate(monitor.evaluators):
                with self._at("monitors", name, "evaluators", index):
                    recipe = self.recipe(used)
                self._caps(name, monitor, recipe)
            if parse_filter(monitor.where).results:
                with self._at("monitors", name, "where"):
                    raise UsageError(
                        "a live monitor cannot filter on annotations, which may not exist yet when a span arrives; "
                        "give that filter to `spanjudge backfill --where`"
                    )
        for name, alert in self.alerts.items():
            with self._at("alerts", name, "monitor"):
                _require("monitor", alert.monitor, self.monitors)
            if alert.evaluator is not None:
                with self._at("alerts", name, "evaluator"):
                    _require("evaluator", alert.evaluator, self.monitors[alert.monitor].evaluators)

    @contextmanager
    def _at(self, *keys: str | int) -> Iterator[None]:
        try:
            yield
        except UsageError as error:
            raise located(self._path, keys, str(error)) from None


def load_config(path: Path | None, data: Path | None = None) -> Config:
    """The config at `path`, or else ./spanjudge.yaml, or else an empty one; with the monitors saved in `data`."""
    config = Config()
    if path is not None or DEFAULT_PATH.exists():
        config = read_model(path or DEFAULT_PATH, Config)
        config._path = path or DEFAULT_PATH
        config._check()
    return config if data is None else config.with_saved(read_saved(data))


def _require(kind: str, name: str, known: Collection[str]) -> None:
    if name not in known:
        example = ". Add one like judges: {default: {model: gpt-4o-mini}}" if kind == "judge" else ""
        hint = suggestion(name, known) or f": the config has no {kind}s{example}"
        raise UsageError(f"there is no {kind} {name!r}{hint}")
