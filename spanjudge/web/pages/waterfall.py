"""A trace's spans in the order of their tree, each with its place in the trace's time, and the ways through them."""

from collections import defaultdict
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass

from spanjudge.storage.reader import Row


@dataclass(slots=True)
class Step:
    span: Row
    place: int
    depth: int
    left: float  # percent
    width: float
    parent: "Step | None"
    below: int = 0  # how many spans descend from it; they follow it
    failed_below: int = 0
    is_closed: bool = False

    @property
    def failed(self) -> bool:
        return bool(self.span["status"] == "ERROR")


def waterfall(spans: Sequence[Row]) -> list[Step]:
    """`spans` are in order of start. One whose parent is missing, or that is its own ancestor, is drawn at the top."""
    timed = [span for span in spans if span["duration_ms"] is not None]
    start_ns = min((span["start_ns"] for span in timed), default=0)
    length_ns = max((span["end_ns"] - start_ns for span in timed), default=0) or 1
    ids, children = {span["span_id"] for span in spans}, defaultdict(list)
    for span in spans:
        children[span["parent_id"]].append(span)
    tops = sorted(spans, key=lambda span: (span["parent_id"] is not None, span["parent_id"] in ids))
    steps: dict[int, Step] = {}
    todo: list[tuple[Row, Step | None]] = [(span, None) for span in reversed(tops)]
    while todo:
        span, parent = todo.pop()
        if span["seq"] in steps:
            continue
        left = width = 0.0
        if span["duration_ms"] is not None:
            left = min((span["start_ns"] - start_ns) / length_ns * 100, 99)
            width = max((span["end_ns"] - span["start_ns"]) / length_ns * 100, 1)
        step = steps[span["seq"]] = Step(span, len(steps), parent.depth + 1 if parent else 0, left, width, parent)
        todo += [(child, step) for child in reversed(children.pop(span["span_id"], ()))]
    for step in reversed(steps.values()):
        if step.parent:
            step.parent.below += 1 + step.below
            step.parent.failed_below += step.failed + step.failed_below
    return list(steps.values())


def where_the_matter_is(steps: Sequence[Step], matches: Sequence[Step], with_input: Callable[[], set[int]]) -> Step:
    """Among the matches, if any: the span in which an error began, else the first match, else the conversation."""
    failed = [step for step in matches or steps if step.failed]
    if failed:
        return next((step for step in failed if not step.failed_below), failed[0])
    if 0 < len(matches) < len(steps) or len(steps) == 1:
        return (matches or steps)[0]
    seqs = with_input()
    speaking = [step for step in steps if step.span["seq"] in seqs]
    calls = [step for step in speaking if step.span["kind"] == "LLM"]
    if calls and speaking[0] is not steps[0]:  # the last call was sent all that came before
        return max(calls, key=lambda step: step.span["end_ns"])
    return (speaking or steps)[0]


def neighbour(chosen: Step, among: Sequence[Step], *, forwards: bool) -> Step:
    """The next or the previous of some steps. After the last comes the first."""
    if forwards:
        return next((step for step in among if step.place > chosen.place), among[0] if among else chosen)
    return next((step for step in reversed(among) if step.place < chosen.place), among[-1] if among else chosen)


def visible(steps: Sequence[Step], chosen: Step, *, folded: bool, toggled: Collection[str]) -> list[Step]:
    """Those that no closed step hides. With `folded` all below the top are closed, but for the `toggled` span ids."""
    shown, place = [], 0
    while place < len(steps):
        shown.append(step := steps[place])
        holds_chosen = step.place < chosen.place <= step.place + step.below
        step.is_closed = not holds_chosen and (folded and step.depth > 0) != (step.span["span_id"] in toggled)
        place += 1 + step.below * step.is_closed
    return shown
