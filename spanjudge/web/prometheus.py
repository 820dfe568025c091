"""`/metrics`: the ledgers and the ingest counts, for Prometheus."""

import threading
import time
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from fastapi import APIRouter, Response
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from spanjudge.alerts.states import alert_states, with_stand_ins
from spanjudge.analysis.ledger import Ledger, lag_s, ledger
from spanjudge.analysis.target_status import STAGES
from spanjudge.config import Monitors
from spanjudge.storage.backup_log import outcome_of
from spanjudge.storage.layout import dead_letters
from spanjudge.web.workspace import FrontWorkspace

# Ledgers are worked out from all stored spans, so each is kept for this many times as long as it took.
KEEP_FACTOR = 20
ALWAYS_COUNTED = ("spans_received", "spans_rejected", "logs_received", "logs_rejected")

_OF_EVALUATOR = ("monitor", "evaluator")


def metrics_routes(workspace: FrontWorkspace) -> APIRouter:
    router, figures = APIRouter(), _Figures(workspace)

    @router.get("/metrics", include_in_schema=False)
    def metrics() -> Response:  # not async, so it runs in a thread
        return Response(generate_latest(figures), media_type=CONTENT_TYPE_PLAIN_0_0_4)

    return router


class _Figures(Collector):
    def __init__(self, workspace: FrontWorkspace) -> None:
        self._workspace = workspace
        self._counting = threading.Lock()
        self._counted: tuple[Monitors, list[Ledger]] = ({}, [])
        self._counted_s = self._stale_s = 0.0

    def collect(self) -> Iterator[Metric]:
        yield from self._ingest()
        yield from self._ledgers()
        yield from self._health()

    def _ingest(self) -> Iterator[Metric]:
        folder = self._workspace.store.folder
        for name, count in sorted((dict.fromkeys(ALWAYS_COUNTED, 0) | folder.inbox.counters()).items()):
            yield CounterMetricFamily(f"spanjudge_{name}", f"{name.replace('_', ' ').capitalize()}.", count)
        stored = sum(file.rows for file in folder.tables["spans"].files())
        yield _gauge("spans_stored", "Spans in the table.", stored)
        yield _gauge("inbox_bytes", "Acknowledged, and not yet in the tables.", folder.inbox.progress().waiting_bytes)
        for name in ("dead_letters", "requests_set_aside"):  # users' alert rules may have either
            yield _gauge(name, "Requests that the writer could not read.", len(dead_letters(folder.path)))

    def _ledgers(self) -> Iterator[Metric]:
        ledgers = self._recent_ledgers()
        evaluators = [((each.monitor, evaluator.name), evaluator) for each in ledgers for evaluator in each.evaluators]
        yield _gauges(
            "monitor_targets",
            "A monitor's targets by stage. The stages add up to those seen.",
            ("monitor", "stage"),
            {(each.monitor, stage): getattr(each, stage) for each in ledgers for stage in STAGES},
        )
        yield _gauges(
            "evaluator_targets",
            "The same for the current version of each evaluator.",
            (*_OF_EVALUATOR, "stage"),
            {(*key, stage): getattr(evaluator, stage) for key, evaluator in evaluators for stage in STAGES},
        )
        rates = {key: evaluator.sample for key, evaluator in evaluators}
        yield _gauges("sample_rate", "The rate in force, which pacing may have lowered.", _OF_EVALUATOR, rates)
        for name, field, text in (
            ("monitor_seen", "seen", "Targets that the monitor has seen."),
            ("spend_today_usd", "usd_today", "Spent on judges since midnight UTC."),
            ("judge_calls_today", "calls_today", "Judge calls since midnight UTC."),
            ("spend_all_time_usd", "usd_total", "Spent on judges in all."),
        ):
            yield _gauges(name, text, ("monitor",), {(each.monitor,): getattr(each, field) for each in ledgers})
        yield _gauge("ledger_age_seconds", "Since these were worked out.", time.monotonic() - self._counted_s)

    def _health(self) -> Iterator[Metric]:
        state, monitoring = self._workspace.state, self._workspace.monitoring
        evaluators = {
            (evaluator.monitor, evaluator.name): evaluator for own in monitoring.monitors.values() for evaluator in own
        }
        lags = {key: lag_s(self._workspace.store.reader, state, evaluator) for key, evaluator in evaluators.items()}
        yield _gauges("lag_seconds", "How long the oldest work that could be done has waited.", _OF_EVALUATOR, lags)
        held = {key: bool(state.held.get(evaluator.queue_id)) for key, evaluator in evaluators.items()}
        yield _gauges("held", "1 while a spent budget or a failing judge holds the work up.", _OF_EVALUATOR, held)
        specs = monitoring.config.alerts
        alerts = alert_states(state, specs, with_stand_ins(specs, list(evaluators.values())))
        firing = {(each.alert, each.monitor, each.evaluator): each.firing for each in alerts}
        yield _gauges("alert_firing", "1 while the alert is firing.", ("alert", *_OF_EVALUATOR), firing)
        yield _gauge("config_error", "1 while the config on disk is bad.", bool(state.config_error.get()))
        yield _gauge("forward_error", "1 while results cannot be forwarded.", bool(state.forward_error.get()))
        if backup := monitoring.config.backup:
            last = outcome_of(state.folder.path, backup.to)
            yield _gauge("backup_error", "1 while the last scheduled backup has failed.", bool(last.error))
            yield _gauge("backup_timestamp_seconds", "When the last good backup began, or 0.", last.succeeded_s or 0)

    def _recent_ledgers(self) -> list[Ledger]:
        workspace = self._workspace
        with self._counting:
            monitors, started_s = workspace.all_as_run(), time.monotonic()
            if monitors is not self._counted[0] or started_s >= self._stale_s:
                ledgers = [
                    ledger(workspace.store.reader, workspace.state, evaluators) for evaluators in monitors.values()
                ]
                self._counted, self._counted_s = (monitors, ledgers), started_s
                self._stale_s = started_s + (time.monotonic() - started_s) * KEEP_FACTOR
            return self._counted[1]


def _gauge(name: str, text: str, value: float) -> Metric:
    return GaugeMetricFamily(f"spanjudge_{name}", text, value)


def _gauges(name: str, text: str, labels: Sequence[str], values: Mapping[Any, float]) -> Metric:
    family = GaugeMetricFamily(f"spanjudge_{name}", text, labels=labels)
    for key, value in values.items():
        family.add_metric(key, value)
    return family
