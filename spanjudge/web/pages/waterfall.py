"""A trace's spans in the order of their tree, each with its place in the trace's time."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from spanjudge.storage.reader import Row


@dataclass(frozen=True, slots=True)
class Step:
    span: Row
    depth: int
    left: float  # percent
    width: float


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
    todo = [(span, 0) for span in reversed(tops)]
    while todo:
        span, depth = todo.pop()
        if span["seq"] in steps:
            continue
        left = width = 0.0
        if span["duration_ms"] is not None:
            left = min((span["start_ns"] - start_ns) / length_ns * 100, 99)
            width = max((span["end_ns"] - span["start_ns"]) / length_ns * 100, 1)
        steps[span["seq"]] = Step(span, depth, left, width)
        todo += [(child, depth + 1) for child in reversed(children.pop(span["span_id"], ()))]
    return list(steps.values())
