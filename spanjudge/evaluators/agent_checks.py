"""Keyless checks of how an agent went about its work: loops, failed tools, and limits."""

import math
from collections import defaultdict
from collections.abc import Hashable
from typing import Annotated, Any

from pydantic import Field

from spanjudge.durations import Seconds, seconds
from spanjudge.errors import UsageError
from spanjudge.evaluators.checks import Check, comparable_json
from spanjudge.evaluators.result import NotApplicable, Verdict
from spanjudge.evaluators.tool_calls import ToolCall, quoted, read_calls
from spanjudge.text import plural

LONGEST_CYCLE = 10  # calls
MAX_STEPS_SHOWN = 5


class NoLoops(Check):
    """Whether the agent avoids repeating a call, or a short cycle of calls, that gets it nothing new."""

    NAME = "no_loops"
    MAY_BE_NONE = ("tool_calls",)

    def __init__(self, name: str | None = None, *, max_repeats: Annotated[int, Field(ge=1)] = 2) -> None:
        self.max_repeats = int(_at_least(1, max_repeats, "max_repeats"))
        super().__init__(name, max_repeats=self.max_repeats)

    def check(self, tool_calls: Any) -> Verdict:
        calls = read_calls(tool_calls)
        if len(calls) <= self.max_repeats:
            return Verdict(True)
        numbers: dict[Hashable, int] = {}
        kinds = [numbers.setdefault(_outcome(call), len(numbers)) for call in calls]
        loop = self._cycle(calls, kinds) or self._retries(calls, kinds)
        if loop and all(call.lacks_content for call in calls):
            raise NotApplicable("the calls' arguments and results are not recorded, so repeats cannot be told")
        return Verdict(not loop, loop)

    def _cycle(self, calls: list[ToolCall], kinds: list[int]) -> str | None:
        for length in range(1, min(LONGEST_CYCLE, len(calls) // (self.max_repeats + 1)) + 1):
            start = 0  # of the stretch in which each call equals the one `length` before it
            for end in range(length, len(calls) + 1):
                if end < len(calls) and kinds[end] == kinds[end - length]:
                    continue
                if (times := (end - start) // length) > self.max_repeats:
                    cycle = str(calls[start]) if length == 1 else ", ".join(str(c.name) for c in calls[start:][:length])
                    return f"steps {start + 1} to {start + times * length} make no progress: {cycle}, {times} times"
                start = end - length + 1
        return None

    def _retries(self, calls: list[ToolCall], kinds: list[int]) -> str | None:
        """The same failing call, whatever came between."""
        failures: defaultdict[int, list[ToolCall]] = defaultdict(list)
        for call, kind in zip(calls, kinds, strict=True):
            if call.failed:
                failures[kind].append(call)
        same = max(failures.values(), key=len, default=[])
        if len(same) <= self.max_repeats:
            return None
        steps = ", ".join(str(call.step) for call in same[:MAX_STEPS_SHOWN]) + _more(same)
        return f"steps {steps} make no progress: {same[0]} failed {len(same)} times"


def _outcome(call: ToolCall) -> Hashable:
    """A new result is progress, as in polling. Another wording of an error is not."""
    return (
        call.name,
        comparable_json(call.arguments),
        call.failed,
        None if call.failed else comparable_json(call.result),
    )


class NoToolErrors(Check):
    """Whether no tool call failed."""

    NAME = "no_tool_errors"
    MAY_BE_NONE = ("tool_calls",)

    def __init__(self, name: str | None = None) -> None:
        super().__init__(name)

    def check(self, tool_calls: Any) -> Verdict:
        failed = [call for call in read_calls(tool_calls) if call.failed]
        shown = (
            f"step {call.step}, {call.name}, failed" + (f": {quoted(call.result)}" if call.result else "")
            for call in failed[:MAX_STEPS_SHOWN]
        )
        return Verdict(not failed, "; ".join(shown) + _more(failed) or None)


class MaxSteps(Check):
    """Whether the agent made at most so many tool calls."""

    NAME = "max_steps"
    MAY_BE_NONE = ("tool_calls",)

    def __init__(self, limit: Annotated[int, Field(ge=0)], name: str | None = None) -> None:
        self.limit = int(_at_least(0, limit, "limit"))
        super().__init__(name, limit=self.limit)

    def check(self, tool_calls: Any) -> Verdict:
        calls = read_calls(tool_calls)
        if len(calls) <= self.limit:
            return Verdict(True, plural(len(calls), "step"))
        over = calls[self.limit]
        return Verdict(False, f"{plural(len(calls), 'step')}; step {over.step}, {over.name}, is past the limit")


class MaxCost(Check):
    """Whether the model calls cost at most so many US dollars."""

    NAME = "max_cost"

    def __init__(self, limit_usd: Annotated[float, Field(ge=0)], name: str | None = None) -> None:
        self.limit_usd = _at_least(0, limit_usd, "limit_usd")
        super().__init__(name, limit_usd=self.limit_usd)

    def check(self, cost_usd: Any, costliest_step: Any = None) -> Verdict:
        cost = float(cost_usd)
        is_within = cost <= self.limit_usd or math.isclose(cost, self.limit_usd)  # it is a sum of floats
        said = f"cost ${cost:.4g}; the limit is ${self.limit_usd:g}"
        if costliest_step and not is_within:
            said += f"; the costliest step, {costliest_step['name']}, cost ${costliest_step['cost_usd']:.4g}"
        return Verdict(is_within, said)


class MaxLatency(Check):
    """Whether it took at most so many seconds."""

    NAME = "max_latency"

    def __init__(self, limit: Seconds, name: str | None = None) -> None:
        self.limit_s = _at_least(0, seconds(limit), "limit")
        super().__init__(name, limit_s=self.limit_s)

    def check(self, duration_ms: Any, slowest_step: Any = None) -> Verdict:
        duration_s = float(duration_ms) / 1_000
        said = f"took {duration_s:.4g} s; the limit is {self.limit_s:g} s"
        if slowest_step and duration_s > self.limit_s:
            said += f"; the slowest step, {slowest_step['name']}, took {slowest_step['duration_ms'] / 1_000:.4g} s"
        return Verdict(duration_s <= self.limit_s, said)


def _at_least(least: int, value: object, option: str) -> float:
    if not isinstance(value, int | float) or not least <= value < math.inf:
        raise UsageError(f"{option} must be a number from {least} up, not {value!r:.60}")
    return float(value)


def _more(calls: list[ToolCall]) -> str:
    return f" and {len(calls) - MAX_STEPS_SHOWN:,} more" if len(calls) > MAX_STEPS_SHOWN else ""
