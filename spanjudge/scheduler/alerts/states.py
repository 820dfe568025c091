"""What each alert remembers across restarts, and how others see it."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import msgspec

from spanjudge.scheduler.alerts.messages import Message
from spanjudge.scheduler.alerts.rules import AlertState
from spanjudge.scheduler.alerts.spec import AlertSpec
from spanjudge.scheduler.lanes import Lane
from spanjudge.scheduler.state import State


class Memory(msgspec.Struct):
    """One note, so that a change of state and its message are stored together or not at all."""

    watching: str = ""  # the rule that `state` is about
    state: AlertState = msgspec.field(default_factory=AlertState)
    last: Message | None = None
    unsent: list[Message] = []
    failures: int = 0  # to deliver the first of `unsent`
    problem: str | None = None


@dataclass(frozen=True)
class AlertStatus:
    alert: str
    monitor: str
    evaluator: str
    rule: str
    limit: float
    firing: bool
    last: Message | None  # its latest firing or clearing, with the time and a summary
    unsent: int
    problem: str | None  # why it cannot be checked or delivered


def watched(alerts: Mapping[str, AlertSpec], lanes: Sequence[Lane]) -> Iterator[tuple[str, AlertSpec, Lane]]:
    for name, spec in alerts.items():
        for lane in lanes:
            if lane.monitor == spec.monitor and spec.evaluator in (None, lane.name):
                yield name, spec, lane


def alert_states(state: State, alerts: Mapping[str, AlertSpec], lanes: Sequence[Lane]) -> list[AlertStatus]:
    """Every alert on these lanes, once for each evaluator that it watches, as the server last found it."""
    states = []
    for name, spec, lane in watched(alerts, lanes):
        memory = recall(state, name, lane)
        states.append(
            AlertStatus(
                alert=name,
                monitor=lane.monitor,
                evaluator=lane.name,
                rule=spec.rule,
                limit=spec.limit,
                firing=memory.state.firing,
                last=memory.last,
                unsent=len(memory.unsent),
                problem=memory.problem,
            )
        )
    return states


def recall(state: State, alert: str, lane: Lane) -> Memory:
    return msgspec.convert(state.note("alert", _subject(alert, lane)) or {}, Memory)


def remember(state: State, alert: str, lane: Lane, memory: Memory) -> None:
    state.set_note("alert", _subject(alert, lane), memory)


def forget_others(state: State, alerts: Mapping[str, AlertSpec], lanes: Sequence[Lane]) -> None:
    """So that an alert that is taken out of the config, and put back a month later, starts afresh."""
    kept = msgspec.json.encode([_subject(name, lane) for name, _, lane in watched(alerts, lanes)]).decode()
    sql = "DELETE FROM notes WHERE topic = 'alert' AND subject NOT IN (SELECT value FROM json_each(?))"
    state.database.rows(sql, (kept,))


def _subject(alert: str, lane: Lane) -> str:
    return repr((alert, lane.monitor, lane.name))
