"""What each alert remembers across restarts, and how others see it."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import msgspec

from spanjudge.alerts.messages import AlertMessage
from spanjudge.alerts.rules import AlertState
from spanjudge.alerts.spec import AlertSpec
from spanjudge.analysis.outside import stand_in
from spanjudge.scheduler.monitor_evaluator import MonitorEvaluator
from spanjudge.scheduler.state import State
from spanjudge.scheduler.state.values import StoredValue


class Memory(msgspec.Struct):
    """One value, so that a change of state and its message are stored together or not at all."""

    watching: str = ""  # the rule that `state` is about
    state: AlertState = msgspec.field(default_factory=AlertState)
    last: AlertMessage | None = None
    unsent: list[AlertMessage] = []
    failures: int = 0  # to deliver the first of `unsent`
    problem: str | None = None

    @property
    def messages(self) -> list[AlertMessage]:
        return [*filter(None, [self.last]), *self.unsent]


@dataclass(frozen=True)
class AlertStatus:
    alert: str
    monitor: str
    evaluator: str
    rule: str
    limit: float
    firing: bool
    last: AlertMessage | None  # its latest firing or clearing, with the time and a summary
    unsent: int
    problem: str | None  # why it cannot be checked or delivered


def with_stand_ins(alerts: Mapping[str, AlertSpec], evaluators: Sequence[MonitorEvaluator]) -> list[MonitorEvaluator]:
    """Takes every monitor's evaluators, and adds one for each other annotation that an alert watches."""
    known = {name for evaluator in evaluators for name in (evaluator.monitor, evaluator.name)}
    return [*evaluators, *map(stand_in, sorted({spec.monitor for spec in alerts.values()} - known))]


def watched(
    alerts: Mapping[str, AlertSpec], evaluators: Sequence[MonitorEvaluator]
) -> Iterator[tuple[str, AlertSpec, MonitorEvaluator]]:
    """An alert that names no monitor watches the evaluator of that name, in each monitor that runs it."""
    for name, spec in alerts.items():
        own = [evaluator for evaluator in evaluators if evaluator.monitor == spec.monitor]
        for evaluator in own or (evaluator for evaluator in evaluators if evaluator.name == spec.monitor):
            if spec.evaluator in (None, evaluator.name):
                yield name, spec, evaluator


def alert_states(
    state: State, alerts: Mapping[str, AlertSpec], evaluators: Sequence[MonitorEvaluator]
) -> list[AlertStatus]:
    """Every alert on these evaluators, once for each evaluator that it watches, as the server last found it."""
    states = []
    for name, spec, evaluator in watched(alerts, evaluators):
        memory = recall(state, name, evaluator)
        states.append(
            AlertStatus(
                alert=name,
                monitor=evaluator.monitor,
                evaluator=evaluator.name,
                rule=spec.rule,
                limit=spec.limit,
                firing=memory.state.firing,
                last=memory.last,
                unsent=len(memory.unsent),
                problem=memory.problem,
            )
        )
    return states


def recall(state: State, alert: str, evaluator: MonitorEvaluator) -> Memory:
    return memories(state).get(_subject(alert, evaluator)) or Memory()


def remember(state: State, alert: str, evaluator: MonitorEvaluator, memory: Memory) -> None:
    """An erasure edits the stored messages, so `memory` first takes over what is left of those that it has too."""
    with state.database.transaction():
        stored = {message.id: message for message in recall(state, alert, evaluator).messages}
        for message in memory.messages:
            if kept := stored.get(message.id):
                message.examples, message.moved, message.finding = kept.examples, kept.moved, kept.finding
        memories(state).set(memory, _subject(alert, evaluator))


def forget_others(state: State, alerts: Mapping[str, AlertSpec], evaluators: Sequence[MonitorEvaluator]) -> None:
    """So that an alert that is taken out of the config, and put back a month later, starts afresh."""
    memories(state).keep_only(_subject(name, evaluator) for name, _, evaluator in watched(alerts, evaluators))


def memories(state: State) -> StoredValue[Memory]:
    return StoredValue(state.database, "alert", Memory)


def _subject(alert: str, evaluator: MonitorEvaluator) -> str:
    return repr((alert, evaluator.monitor, evaluator.name))
