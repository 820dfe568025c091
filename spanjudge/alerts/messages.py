"""What an alert says, and its two forms on the wire. No prompt, reply or explanation is in it."""

import html
from dataclasses import dataclass, field
from typing import Literal
from urllib.parse import urlsplit

import msgspec

MAX_VALUE_CHARS = 200


@dataclass
class Example:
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
class Cause:
    """The top finding of `explain`. It has no `where` if that would quote what may be a user's text."""

    summary: str
    where: str | None
    kind: str
    share: float


@dataclass(kw_only=True)
class Message:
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
    examples: list[Example] = field(default_factory=list)
    moved: list[Mover] = field(default_factory=list)
    finding: Cause | None = None


def body(message: Message, url: str, form: str | None) -> bytes:
    if form == "slack" or (form is None and urlsplit(url).hostname == "hooks.slack.com"):
        # Slack reads markup in neither of these, and mentions and links only between angle brackets.
        text = html.escape(described(message), quote=False)
        block = {"type": "section", "text": {"type": "plain_text", "text": text[:3_000], "emoji": False}}
        return msgspec.json.encode({"text": text, "mrkdwn": False, "blocks": [block]})
    return msgspec.json.encode(message)


def headline(message: Message) -> str:
    return f"{message.alert} {message.state.upper()} for {message.monitor}/{message.evaluator}: {message.summary}"


def described(message: Message) -> str:
    lines = [headline(message), *([message.finding.summary] if message.finding else [])]
    for mover in message.moved:
        before = "new" if mover.before is None else f"{mover.before:.3g} before"
        lines.append(f"Moved most by {mover.by}: {mover.value!r}, {mover.mean:.3g} over {mover.n:,} ({before})")
    for example in message.examples:
        lines.append(
            f"Example: trace {example.trace_id}" if example.trace_id else f"Example: session {example.session_id!r}"
        )
    return "\n".join(lines)
