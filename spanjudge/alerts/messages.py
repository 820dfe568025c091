"""What an alert says. No prompt, reply or explanation is in it."""

from dataclasses import dataclass, field
from typing import Literal

MAX_VALUE_CHARS = 200


@dataclass
class ExampleTarget:
    trace_id: str | None
    span_id: str | None
    session_id: str | None
    score: float | None


@dataclass
class Mover:
    """The model or release that accounts for most of an incident."""

    by: str
    value: str
    n: int
    mean: float
    before: float | None  # its own mean before the incident, if it had scores then


@dataclass
class TopFinding:
    """The top finding of `explain`. It has no `where` if that would quote what may be a user's text."""

    summary: str
    where: str | None
    kind: str
    share: float


@dataclass(kw_only=True)
class AlertMessage:
    id: str  # the same each time that it is sent again
    alert: str
    state: Literal["firing", "cleared"]
    rule: str
    monitor: str
    evaluator: str
    version: str
    time: str
    summary: str
    value: float | None
    expected: float | None
    n: int | None = None
    examples: list[ExampleTarget] = field(default_factory=list)
    moved: list[Mover] = field(default_factory=list)
    finding: TopFinding | None = None


def headline(message: AlertMessage) -> str:
    return f"{message.alert} {message.state.upper()} for {message.monitor}/{message.evaluator}: {message.summary}"


def described(message: AlertMessage) -> str:
    lines = [headline(message), *([message.finding.summary] if message.finding else [])]
    for mover in message.moved:
        before = "new" if mover.before is None else f"{mover.before:.3g} before"
        lines.append(f"Moved most by {mover.by}: {mover.value!r}, {mover.mean:.3g} over {mover.n:,} ({before})")
    for example in message.examples:
        lines.append(
            f"Example: trace {example.trace_id}" if example.trace_id else f"Example: session {example.session_id!r}"
        )
    return "\n".join(lines)
