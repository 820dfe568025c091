"""Shortens a conversation or a trajectory that a judge found too long.

It keeps the task, the ending and the errors, and then as many of the latest steps as fit. What is left out is marked.
"""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from spanjudge.evaluators.judge.prompts import sendable
from spanjudge.text import as_text

FAILED = "FAILED"  # begins a trajectory's step that went wrong

ENDING_STEPS = 4
MIN_CHARS = 1_000  # with less there is nothing to judge
_STEPS_IN_ROOM = 8  # no step may take more than this part of the room

_STEP = re.compile(r"^(?=\d+\. )", re.MULTILINE)
_FAILED_STEP = re.compile(rf"\d+\. {FAILED} ")


def ever_shorter(inputs: Mapping[str, Any]) -> Iterator[tuple[dict[str, Any], str]]:
    """The inputs with their conversations and trajectories in half the room each time, and a note of what is kept."""
    cuts = {name: cut for name, value in inputs.items() if (cut := _cutter(value))}
    sizes = {name: _size(inputs[name]) for name in cuts}
    room = max(sizes.values(), default=0)
    while (room := room // 2) >= MIN_CHARS:
        shorter = {name: cut(inputs[name], room) for name, cut in cuts.items() if sizes[name] > room}
        kept = (f"{_size(value):,} of {sizes[name]:,} characters of {name}" for name, value in shorter.items())
        yield {**inputs, **shorter}, f"too long for the judge, which saw {' and '.join(kept)}"


def _cutter(value: Any) -> Callable[[Any, int], Any] | None:
    if isinstance(value, str):
        return _cut_trajectory if _STEP.match(value) and _is_trajectory(value) else None
    is_chat = isinstance(value, list) and value and all(isinstance(each, Mapping) and "role" in each for each in value)
    return _cut_conversation if is_chat else None


def _is_trajectory(text: str) -> bool:
    """As opposed to an answer that happens to be a numbered list."""
    return re.search(r"^\d+\. (user: |answer: |(\[.*\] )?call \S+\()", text, re.MULTILINE) is not None


def _cut_trajectory(text: str, room: int) -> str:
    steps = [_clipped(step.rstrip("\n"), room) for step in _STEP.split(text) if step]
    errors = [at for at, step in enumerate(steps) if _FAILED_STEP.match(step)]
    return "\n".join(_fitted(steps, [0], errors, room, lambda count: f"[{count} steps are left out here]"))


def _cut_conversation(messages: Sequence[Mapping[str, Any]], room: int) -> list[Mapping[str, Any]]:
    clipped = [
        {**message, "content": _clipped(said, room)} if isinstance(said := message.get("content"), str) else message
        for message in messages
    ]
    roles = [message["role"] for message in messages]
    task = [roles.index(role) for role in ("user", "system") if role in roles]
    errors = [at for at in range(len(messages)) if _went_wrong(messages[at], roles[at + 1 : at + 2])]
    return _fitted(
        clipped, task, errors, room, lambda count: {"role": "note", "content": f"{count} messages are left out here"}
    )


def _went_wrong(message: Mapping[str, Any], next_role: list[str]) -> bool:
    """A failed tool, an empty reply, or a user who got no reply."""
    match message["role"]:
        case "tool":
            return bool(message.get("error")) or as_text(message.get("content"))[:5].lower() == "error"
        case "assistant":
            return not (message.get("content") or message.get("tool_calls"))
        case role:
            return bool(role == "user" and next_role == ["user"])


def _fitted(steps: list[Any], task: list[int], errors: list[int], room: int, gap: Callable[[int], Any]) -> list[Any]:
    """The steps that fit, in their order, with a `gap` for each run of others. The task and the last step always do."""
    latest = range(len(steps) - 1, -1, -1)
    kept = {*task, *latest[:1]}
    room -= sum(_size(steps[at]) for at in kept)
    for wanted in (latest[:ENDING_STEPS], errors[::-1], latest):
        for at in wanted:
            if at not in kept:
                if (size := _size(steps[at])) > room:
                    break
                kept.add(at)
                room -= size
    fitted, previous = [], -1
    for at in sorted(kept):
        fitted += [gap(at - previous - 1), steps[at]] if at > previous + 1 else [steps[at]]
        previous = at
    return fitted


def _size(value: Any) -> int:
    return len(sendable(as_text(value)))


def _clipped(text: str, room: int) -> str:
    text, half = sendable(text), room // _STEPS_IN_ROOM // 2
    if len(text) <= 2 * half:
        return text
    return f"{text[:half]} [{len(text) - 2 * half:,} characters are left out here] {text[-half:]}"
