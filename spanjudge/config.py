"""Reads the config file. Each package owns the model of its own section; this checks that they fit together."""

from collections.abc import Collection, Iterable, Iterator
from contextlib import closing, contextmanager
from dataclasses import replace
from difflib import get_close_matches
from pathlib import Path

from pydantic import BaseModel, ConfigDict, PrivateAttr

from spanjudge.alerts.forwarding.spec import ForwardSpec
from spanjudge.alerts.spec import AlertSpec, SavedAlert, WebhookSpec
from spanjudge.collector.server_spec import ServerSpec
from spanjudge.collector.spec import AttributesSpec, PricesSpec
from spanjudge.errors import UsageError, suggestion
from spanjudge.evaluators.judge.client import Judge
from spanjudge.evaluators.judge.settings import JudgeSpec
from spanjudge.evaluators.spec import EvaluatorSpec
from spanjudge.execution.definition import EvaluatorDefinition, EvaluatorInfo
from spanjudge.execution.pools import inspect_evaluator, inspect_evaluators
from spanjudge.experiments.suites.spec import SuiteSpec
from spanjudge.privacy.spec import BackupSpec, RedactSpec, RetentionSpec
from spanjudge.scheduler.adoption import as_adopted, code_was_edited, identified
from spanjudge.scheduler.monitor_evaluator import Cap, MonitorEvaluator
from spanjudge.scheduler.recovery import recover, without_importing
from spanjudge.scheduler.saved import SavedMonitor, read_saved
from spanjudge.scheduler.spec import BudgetSpec, MonitorSpec
from spanjudge.scheduler.spending.budget import caps_for
from spanjudge.scheduler.triggers import require_known_chances, require_no_cycle
from spanjudge.storage.filters import parse_filter
from spanjudge.storage.history import Adoption, History, merged, read_history
from spanjudge.storage.paths import local_path
from spanjudge.yaml_files import located, read_model, validated

DEFAULT_PATH = Path("spanjudge.yaml")

Monitors = dict[str, list[MonitorEvaluator]]


class Config(BaseModel):
    model_config = ConfigDict(extra="forbid")

    judges: dict[str, JudgeSpec] = {}
    evaluators: dict[str, EvaluatorSpec] = {}
    monitors: dict[str, MonitorSpec] = {}
    budget: BudgetSpec = BudgetSpec()
    alerts: dict[str, AlertSpec] = {}
    webhooks: dict[str, WebhookSpec] = {}
    forward: ForwardSpec | None = None
    server: ServerSpec = ServerSpec()
    attributes: AttributesSpec = None
    prices: PricesSpec = None
    retention: RetentionSpec = RetentionSpec()
    redact: RedactSpec = RedactSpec()
    backup: BackupSpec | None = None
    suites: dict[str, SuiteSpec] = {}

    _path: Path = PrivateAttr(DEFAULT_PATH)
    _data: Path | None = PrivateAttr(None)  # the folder whose history gives the evaluators their ids
    _others: tuple[Path, ...] = PrivateAttr(())  # folders that are read as one with it
    _infos: dict[str, EvaluatorInfo] = PrivateAttr(default_factory=dict)
    _saved: dict[str, SavedMonitor] = PrivateAttr(default_factory=dict)
    _unusable: dict[str, str] = PrivateAttr(default_factory=dict)
    _all_saved: dict[str, SavedMonitor] = PrivateAttr(default_factory=dict)

    @property
    def saved(self) -> dict[str, SavedMonitor]:
        """Which of the monitors were made in the UI."""
        return self._saved

    @property
    def unusable(self) -> dict[str, str]:
        """The monitors made in the UI that do not fit this file, each with the reason. They are left out."""
        return self._unusable

    @property
    def all_saved(self) -> dict[str, SavedMonitor]:
        """Those that are unusable too."""
        return self._all_saved

    @property
    def base_dir(self) -> Path:
        """Where users' modules and files are looked for."""
        return self._path.resolve().parent

    @property
    def files(self) -> set[Path]:
        """The modules and metric files of the evaluators that have been built."""
        return {self.base_dir / file for info in list(self._infos.values()) for file in info.sources.files}

    def definition(self, name: str) -> EvaluatorDefinition:
        _require("evaluator", name, self.evaluators)
        spec = self.evaluators[name]
        return EvaluatorDefinition(name, spec, self.judges.get(spec.judge_name or ""), self.base_dir, data=self._data)

    def evaluators_of(self, monitor: str) -> list[MonitorEvaluator]:
        """Build a monitor's evaluators to learn their versions. That imports users' code, in other processes."""
        _require("monitor", monitor, self.monitors)
        spec = self.monitors[monitor]
        definitions = list(map(self.definition, spec.evaluators))
        self._inspect(definitions)
        return [self.monitor_evaluator(monitor, spec, definition) for definition in definitions]

    def all_monitors(self) -> Monitors:
        monitors = {monitor: self.evaluators_of(monitor) for monitor in self.monitors}
        with self._at("monitors"):  # only now is it known which results the evaluators read
            require_no_cycle((each.name, each.triggers) for own in monitors.values() for each in own)
        return monitors

    def monitor_evaluator(self, monitor: str, spec: MonitorSpec, definition: EvaluatorDefinition) -> MonitorEvaluator:
        self._inspect([definition])
        info = self._infos[definition.name]
        definition = replace(definition, sources=info.sources)
        return self._identified(monitor, spec, definition, info)

    def _inspect(self, definitions: list[EvaluatorDefinition]) -> None:
        new = [definition for definition in definitions if definition.name not in self._infos]
        with closing(inspect_evaluators(new)) as infos:
            for definition in new:
                with self._at("evaluators", definition.name):
                    self._infos[definition.name] = next(infos)

    def as_run(self, monitor: str) -> list[MonitorEvaluator]:
        """For reading: the monitor as it was last run, or else as written here. This runs no user's code."""
        _require("monitor", monitor, {*self.monitors, *(each.monitor for each in self._history.adoptions)})
        names = self.monitors[monitor].evaluators if monitor in self.monitors else []
        for name in names:
            if name not in {each.name for each in self._history.of(monitor)}:
                self._unimported(monitor, name)  # which recovers what 0.1.0 ran
        found = [self._as_adopted(each) for each in self._history.of(monitor)]
        spec = found[0].spec if found else None
        new = [name for name in names if name not in {evaluator.name for evaluator in found}]
        return found + [self._unimported(monitor, name, spec) for name in new]

    def all_as_run(self) -> Monitors:
        """The monitors of this config or, if there is no file, those that are in use in the folder."""
        in_use = () if self._path.exists() else self._history.monitors
        return {monitor: self.as_run(monitor) for monitor in dict.fromkeys([*self.monitors, *in_use])}

    def was_edited(self, monitor: str) -> bool:
        """Whether it may sample or judge otherwise than it last did."""

        def essentials(evaluator: MonitorEvaluator) -> object:
            judges_by = evaluator.definition.spec if evaluator.definition.spec.python else evaluator.version
            return evaluator.name, evaluator.spec.scope, evaluator.filter.meaning, judges_by

        if monitor not in self.monitors or not (adopted := self._history.of(monitor)):
            return False
        if any(code_was_edited(each, self.base_dir) for each in adopted):
            return True
        written = [self._unimported(monitor, name) for name in self.monitors[monitor].evaluators]
        return [*map(essentials, written)] != [essentials(self._as_adopted(each)) for each in adopted]

    def saved_evaluator(self, saved: SavedMonitor) -> MonitorEvaluator:
        """The evaluator of a monitor from the UI, whether or not it has been saved."""
        spec, monitor = saved.evaluator_spec, saved.monitor_spec
        if spec.judge_name:
            _require("judge", spec.judge_name, self.judges)
        definition = EvaluatorDefinition(
            saved.name, spec, self.judges.get(spec.judge_name or ""), self.base_dir, data=self._data
        )
        return self._identified(saved.name, monitor, definition, inspect_evaluator(definition))

    def alerts_of(self, saved: SavedMonitor) -> dict[str, AlertSpec]:
        """Each is named for the monitor and its rule."""
        alerts: dict[str, AlertSpec] = {}
        for number, given in enumerate(saved.alerts, 1):
            alert = validated(SavedAlert, given, prefix=f"alert {number}: ")
            if alert.webhook is not None:
                _require("webhook", alert.webhook, self.webhooks)
            name = f"{saved.name}/{alert.rule}"
            to = None if alert.webhook is None else self.webhooks[alert.webhook]
            alerts[f"{name}/{number}" if name in alerts else name] = alert.spec(saved.name, to)
        return alerts

    def require_free(self, name: str) -> None:
        if name not in self._saved and (name in self.monitors or name in self.evaluators):
            raise UsageError(f"the config file has a monitor or an evaluator named {name!r}; choose another name")

    def for_folder(self, data: Path, *others: Path) -> "Config":
        """A copy that has the folder's saved monitors, and knows its evaluators by the ids that they have there."""
        config = self.model_copy()
        config._data, config._others = local_path(data), others
        return config.with_saved(read_saved(data))

    def with_saved(self, monitors: Iterable[SavedMonitor]) -> "Config":
        """A copy that has these monitors from the UI, in place of any that this one has."""
        config = self.model_copy()
        config.evaluators = {name: spec for name, spec in self.evaluators.items() if name not in self._saved}
        config.monitors = {name: spec for name, spec in self.monitors.items() if name not in self._saved}
        own_alerts = {name for saved in self._saved.values() if saved.live for name in self.alerts_of(saved)}
        config.alerts = {name: spec for name, spec in self.alerts.items() if name not in own_alerts}
        config._infos, config._saved, config._unusable = dict(self._infos), {}, {}
        config._all_saved = {saved.name: saved for saved in monitors}
        for saved in config._all_saved.values():
            try:
                config._add(saved)
            except UsageError as error:
                config._unusable[saved.name] = str(error)
        config._check_alerts()
        return config

    def _add(self, saved: SavedMonitor) -> None:
        """Or raise, and change nothing."""
        self.require_free(saved.name)
        evaluator, alerts = self.saved_evaluator(saved), self.alerts_of(saved)
        require_no_cycle([*self._triggers(self.monitors), (saved.name, evaluator.triggers)])
        for name in alerts.keys() & self.alerts.keys():
            raise UsageError(f"the config file has an alert named {name!r}")
        evaluators = self.evaluators | {saved.name: evaluator.definition.spec}
        monitors = self.monitors | {saved.name: evaluator.spec}
        with_it = self.model_copy(update={"evaluators": evaluators, "monitors": monitors})
        for rule in (rule for monitor in monitors.values() for rule in monitor.oversample):
            with_it._require_unsampled(parse_filter(rule.where).results)
        for monitor in monitors.values():
            require_known_chances(monitor, with_it._samplers)
        self.evaluators, self.monitors, self.alerts = evaluators, monitors, self.alerts | (alerts if saved.live else {})
        self._infos[saved.name], self._saved[saved.name] = evaluator.info, saved

    @property
    def _history(self) -> History:
        return History() if self._data is None else merged(map(read_history, (self._data, *self._others)))

    def _identified(
        self, monitor: str, spec: MonitorSpec, definition: EvaluatorDefinition, info: EvaluatorInfo
    ) -> MonitorEvaluator:
        evaluator = MonitorEvaluator(monitor, spec, definition, info, self._caps(monitor, spec, definition))
        if self._data is None:
            return evaluator
        recover(self._data, evaluator)
        return identified(self._data, evaluator)

    def _unimported(self, monitor: str, name: str, spec: MonitorSpec | None = None) -> MonitorEvaluator:
        spec, definition = spec or self.monitors[monitor], self.definition(name)
        if definition.spec.python:
            return self._identified(monitor, spec, definition, without_importing(definition))
        return self.monitor_evaluator(monitor, spec, definition)

    def _as_adopted(self, adoption: Adoption) -> MonitorEvaluator:
        """With today's judge and caps, which the history does not keep."""
        if adoption.name not in self.evaluators:
            unknown = EvaluatorSpec(python="unknown:unknown")
            return as_adopted(adoption, EvaluatorDefinition(adoption.name, unknown, None, self.base_dir))
        definition = self.definition(adoption.name)
        evaluator = as_adopted(adoption, definition)
        spec = self.monitors.get(adoption.monitor, evaluator.spec)
        return replace(evaluator, caps=self._caps(adoption.monitor, spec, definition))

    def _caps(self, monitor: str, spec: MonitorSpec, definition: EvaluatorDefinition) -> tuple[Cap, ...]:
        if (judge := definition.account) is None:
            return ()
        priced = Judge(definition.judge, name=judge).priced if definition.judge else None
        own = spec.budget.usd_per_day is not None
        with self._at(*(("monitors", monitor) if own else ()), "budget", "usd_per_day"):
            return caps_for(monitor, spec.budget, self.budget, judge=judge, priced=priced)

    def _triggers(self, monitors: Iterable[str]) -> Iterator[tuple[str, Iterable[str]]]:
        """What sets off their evaluators, as far as is known without building any."""
        for spec in map(self.monitors.__getitem__, monitors):
            for name in spec.evaluators:
                read = self._infos[name].annotations if name in self._infos else None
                yield name, [*spec.triggers, *(read or ())]

    def _check(self) -> None:
        for name, evaluator in self.evaluators.items():
            if evaluator.judge_name:
                with self._at("evaluators", name, "judge"):
                    _require("judge", evaluator.judge_name, self.judges)
        for number, (name, monitor) in enumerate(self.monitors.items()):
            for index, used in enumerate(monitor.evaluators):
                with self._at("monitors", name, "evaluators", index):
                    definition = self.definition(used)
                self._caps(name, monitor, definition)
            with self._at("monitors", name, "where"):
                require_no_cycle(self._triggers(list(self.monitors)[: number + 1]))
        for name, monitor in self.monitors.items():
            with self._at("monitors", name, "where"):
                require_known_chances(monitor, self._samplers)
            for index, rule in enumerate(monitor.oversample):
                with self._at("monitors", name, "oversample", index, "where"):
                    self._require_unsampled(parse_filter(rule.where).results)

    def _check_alerts(self) -> None:
        """Only once the saved monitors are known, since an alert may watch one."""
        for name, alert in self.alerts.items():
            if alert.monitor in self._unusable and alert.monitor not in self.monitors:
                continue
            with self._at("alerts", name, "monitor"):
                # Any other name is an annotation's, unless it looks like a slip or only a monitor will do.
                is_evaluator = any(alert.monitor in monitor.evaluators for monitor in self.monitors.values())
                is_slip = get_close_matches(alert.monitor, self.monitors.keys() - self._saved, cutoff=0.85)
                if alert.evaluator is not None or (not is_evaluator and (is_slip or alert.lag)):
                    _require("monitor", alert.monitor, self.monitors)
            if alert.evaluator is not None:
                with self._at("alerts", name, "evaluator"):
                    _require("evaluator", alert.evaluator, self.monitors[alert.monitor].evaluators)

    def _require_unsampled(self, names: Iterable[str]) -> None:
        """Samples nest, so a rule on sampled results would raise only targets with low hashes, and skew the mean."""
        for name in names:
            for monitor, _ in self._samplers(name):
                raise UsageError(
                    f"a rule cannot read {name!r}: monitor {monitor!r} samples it, or a budget may, so only some "
                    "targets could match, which would skew the mean. Put the filter in a second monitor's `where`"
                )

    def _samplers(self, name: str) -> Iterator[tuple[str, MonitorSpec]]:
        """The monitors whose samples or budgets may leave a target without this result."""
        for monitor, spec in self.monitors.items():
            if name in spec.evaluators:
                definition = self.definition(name)
                if spec.sample < 1 or (definition.judge and self._caps(monitor, spec, definition)):
                    yield monitor, spec
                for earlier in parse_filter(spec.where).results:
                    yield from self._samplers(earlier)

    @contextmanager
    def _at(self, *keys: str | int) -> Iterator[None]:
        try:
            yield
        except UsageError as error:
            raise located(self._path, keys, str(error)) from None


def load_config(path: Path | None, data: Path | None = None, *others: Path) -> Config:
    """The config at `path`, or else ./spanjudge.yaml, or else an empty one; with the monitors saved in `data`."""
    config = Config()
    if path is not None or DEFAULT_PATH.exists():
        config = read_model(path or DEFAULT_PATH, Config)
        config._path = path or DEFAULT_PATH
        config._check()
    return config if data is None else config.for_folder(data, *others)


def _require(kind: str, name: str, known: Collection[str]) -> None:
    if name not in known:
        example = ". Add one like judges: {default: {model: gpt-4o-mini}}" if kind == "judge" else ""
        hint = suggestion(name, known) or f": the config has no {kind}s{example}"
        raise UsageError(f"there is no {kind} {name!r}{hint}")
