"""The workspace: the parts that operations share, and its services. Each loads on first use."""

from collections.abc import Callable, Hashable
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, TypeVar

from spanjudge.errors import UnknownName, UsageError, suggestion
from spanjudge.storage.browse.annotations import stored_names
from spanjudge.storage.reader import Reader
from spanjudge.store import Store

if TYPE_CHECKING:
    from spanjudge.config import Config, Monitors
    from spanjudge.scheduler.monitor_evaluator import MonitorEvaluator
    from spanjudge.scheduler.state import State
    from spanjudge.workspace.agreement import AgreementService
    from spanjudge.workspace.annotations import AnnotationService
    from spanjudge.workspace.backfills import BackfillService, BackgroundBackfills
    from spanjudge.workspace.browse import BrowseService
    from spanjudge.workspace.causes import CauseService
    from spanjudge.workspace.client import Client
    from spanjudge.workspace.datasets import DatasetService
    from spanjudge.workspace.experiments import ExperimentService
    from spanjudge.workspace.judging import JudgingService
    from spanjudge.workspace.lifecycle import LifecycleService
    from spanjudge.workspace.monitors import MonitorService
    from spanjudge.workspace.queries import QueryService
    from spanjudge.workspace.topics import TopicService
    from spanjudge.workspace.training import TrainingService
    from spanjudge.workspace.trends import TrendService
    from spanjudge.workspace.trials import TrialService

T = TypeVar("T")


class Workspace:
    """A data folder with its config, or else a server, which has its own config."""

    is_served = False  # its callers are a server's clients, who are not trusted with the server's disk

    def __init__(self, store: Store, config_path: Path | None = None) -> None:
        self.store, self.config_path = store, config_path

    @property
    def queries(self) -> "QueryService":
        from spanjudge.workspace.queries import QueryService

        return QueryService(self)

    @property
    def browse(self) -> "BrowseService":
        from spanjudge.workspace.browse import BrowseService

        return BrowseService(self)

    @property
    def annotations(self) -> "AnnotationService":
        from spanjudge.workspace.annotations import AnnotationService

        return AnnotationService(self)

    @property
    def monitors(self) -> "MonitorService":
        from spanjudge.workspace.monitors import MonitorService

        return MonitorService(self)

    @property
    def training(self) -> "TrainingService":
        from spanjudge.workspace.training import TrainingService

        return TrainingService(self)

    @property
    def backfills(self) -> "BackfillService":
        from spanjudge.workspace.backfills import BackfillService

        return BackfillService(self)

    @property
    def trials(self) -> "TrialService":
        from spanjudge.workspace.trials import TrialService

        return TrialService(self)

    @property
    def lifecycle(self) -> "LifecycleService":
        from spanjudge.workspace.lifecycle import LifecycleService

        return LifecycleService(self)

    @property
    def causes(self) -> "CauseService":
        from spanjudge.workspace.causes import CauseService

        return CauseService(self)

    @property
    def trends(self) -> "TrendService":
        from spanjudge.workspace.trends import TrendService

        return TrendService(self)

    @property
    def topics(self) -> "TopicService":
        from spanjudge.workspace.topics import TopicService

        return TopicService(self)

    @property
    def agreement(self) -> "AgreementService":
        from spanjudge.workspace.agreement import AgreementService

        return AgreementService(self)

    @property
    def datasets(self) -> "DatasetService":
        from spanjudge.workspace.datasets import DatasetService

        return DatasetService(self)

    @property
    def experiments(self) -> "ExperimentService":
        from spanjudge.workspace.experiments import ExperimentService

        return ExperimentService(self)

    @property
    def judging(self) -> "JudgingService":
        from spanjudge.workspace.judging import JudgingService

        return JudgingService(self)

    # What follows is for the services.

    @property
    def place(self) -> str:
        """For messages. A client has no use for the path of the server's folder."""
        return "the server's data" if self.is_served else self.store.location

    @cached_property
    def client(self) -> "Client | None":
        if self.store.url is None:
            return None
        from spanjudge.workspace.client import Client

        return Client(self.store.url, self.store.token)

    @property
    def reader(self) -> Reader:
        return self.store.reader

    @cached_property
    def state(self) -> "State":
        from spanjudge.scheduler.state import State

        return State(*self.reader.folders)

    @property
    def config(self) -> "Config":
        return self._config

    @property
    def background_backfills(self) -> "BackgroundBackfills":
        raise UsageError("only a server runs backfills in the background")

    def apply_policy(self) -> None:
        """Before spans are stored or shown to a judge. The config's redaction and retention hold from here."""
        from spanjudge.collector.spec import offer_reading
        from spanjudge.privacy.spec import offer_policy

        if not self.is_served:
            offer_policy(self.store.folder, self.config.retention, self.config.redact)
            offer_reading(self.store.folder, self.config.attributes, self.config.prices)

    def catch_up(self) -> None:
        """Return once all that has been acknowledged can be queried."""
        if all(folder.is_settled() for folder in self.reader.folders):  # which spares the import of the writer
            return
        for writer in self.store.writers:
            writer.catch_up()

    def total(self, key: Hashable, work_out: Callable[[], T]) -> T:
        """A figure that takes a pass over the store. A server's pages keep it for a moment, under this key."""
        return work_out()

    def all_as_run(self) -> "Monitors":
        """Every monitor as it was last run, for reading its results. This runs no user's code."""
        return self.config.all_as_run()

    def as_run(self, monitor: str) -> "list[MonitorEvaluator]":
        return self.config.as_run(monitor)

    def results_of(self, name: str) -> "list[MonitorEvaluator]":
        """What to report on: the monitor of this name, else the evaluator, else the annotations from outside."""
        from spanjudge.analysis.outside import stand_ins
        from spanjudge.storage.history import read_history

        if name in self.config.monitors or any(read_history(each.path).of(name) for each in self.reader.folders):
            return self.as_run(name)
        monitors = self.all_as_run()
        makers = [evaluator for own in monitors.values() for evaluator in own if evaluator.name == name]
        if found := makers or stand_ins(self.reader, name):
            return found
        hint = suggestion(name[:80], {*monitors, *stored_names(self.reader)[:100]})
        raise UnknownName(f"there is no monitor {name!r:.80}, and no annotation of that name{hint}")

    def to_run(self, monitor: str, where: str | None = None) -> "list[MonitorEvaluator]":
        """A monitor as the config has it now, for evaluating all its targets or those that match a filter."""
        self.store.folder.require_local()
        self.apply_policy()
        return [evaluator.narrowed(where and where.strip()) for evaluator in self._built(monitor)]

    def _built(self, monitor: str) -> "list[MonitorEvaluator]":
        return self.config.evaluators_of(monitor)

    @cached_property
    def _config(self) -> "Config":
        from spanjudge.config import load_config

        return load_config(self.config_path, *(folder.path for folder in self.reader.folders))
