"""Whether an agent made the tool calls that were expected of it.

The calls that fit an expected one are kept as the bits of an integer, so that a thousand are compared at once.
"""

from collections.abc import Hashable, Iterator, Sequence
from functools import reduce
from operator import and_
from typing import Any, Literal, get_args

from spanjudge.errors import UsageError
from spanjudge.evaluators.checks import Check, comparable_json
from spanjudge.evaluators.result import EvaluationError, NotApplicable, Verdict
from spanjudge.evaluators.tool_calls import ToolCall, read_calls
from spanjudge.evaluators.values import MISSING, opened

Order = Literal["in_order", "any"]
Extra = Literal["allow", "forbid"]
Arguments = Literal["exact", "subset", "ignore"]

Matching = dict[int, int]  # for each call that was matched, by position, the position of its expected call


class TrajectoryMatch(Check):
    """Whether the tool calls that worked include the expected ones."""

    NAME = "trajectory"
    MAY_BE_NONE = ("tool_calls",)

    def __init__(
        self,
        name: str | None = None,
        *,
        order: Order = "in_order",
        extra: Extra = "allow",
        only: Sequence[str] = (),
        arguments: Arguments = "exact",
    ) -> None:
        for option, value, kind in (
            ("order", order, Order),
            ("extra", extra, Extra),
            ("arguments", arguments, Arguments),
        ):
            if value not in get_args(kind):
                raise UsageError(f"{option} must be one of {', '.join(get_args(kind))}, not {value!r}")
        self.order, self.extra, self.arguments = order, extra, arguments
        self.only = frozenset([only] if isinstance(only, str) else only or ())
        super().__init__(name, order=order, extra=extra, only=self.only, arguments=arguments)

    def check(self, tool_calls: Any, expected: Any) -> Verdict:
        made, wanted = self._counted(read_calls(tool_calls)), self._counted(_expected_calls(expected))
        calls = [call for call in made if not call.failed]
        fitting = self._fitting(wanted, calls)
        matching, unmet = _match_in_order(fitting) if self.order == "in_order" else _match_in_any_order(fitting)
        if unmet is not None:
            return Verdict(False, _why_unmet(wanted[unmet], fitting[unmet], made, calls, matching))
        if self.extra == "forbid" and len(calls) > len(wanted):
            first = next(call for position, call in enumerate(calls) if position not in matching)
            return Verdict(False, f"step {first.step}, {first}, was not expected")
        return Verdict(True)

    def _counted(self, calls: list[ToolCall]) -> list[ToolCall]:
        return [call for call in calls if call.name in self.only] if self.only else calls

    def _fitting(self, wanted: list[ToolCall], calls: list[ToolCall]) -> list[int]:
        """For each expected call, the calls that have all its features."""
        needs = [self._features(each) if each.given not in (MISSING, None) else [each.name] for each in wanted]
        having = {feature: 0 for features in needs for feature in features}
        for position, call in enumerate(calls):
            for feature in self._features(call) if call.name in having else ():
                if feature in having:
                    having[feature] |= 1 << position
        return [reduce(and_, map(having.__getitem__, features)) for features in needs]

    def _features(self, call: ToolCall) -> list[Hashable]:
        if self.arguments == "ignore":
            return [call.name]
        return [
            call.name,
            *(_parts(call.arguments) if self.arguments == "subset" else [(comparable_json(call.arguments),)]),
        ]


def _expected_calls(expected: Any) -> list[ToolCall]:
    if isinstance(expected, str) and expected.lstrip()[:1] not in ("[", "{"):  # as a spreadsheet's cell lists names
        expected = [name for name in expected.split(",") if name.strip()]
    calls = read_calls(expected)
    if not all(isinstance(call.name, str) for call in calls):
        raise EvaluationError(f"expected should list tool names, or objects with a name, not {opened(expected)!r:.80}")
    return calls


def _parts(value: Any, path: tuple[Hashable, ...] = ()) -> Iterator[Hashable]:
    """Each value inside, with its place. An object at any depth may have more keys, and a list may not be longer."""
    if isinstance(value, dict):
        yield path, dict
        for key, each in value.items():
            yield from _parts(each, (*path, key))
    elif isinstance(value, list | tuple):
        yield path, list, len(value)
        for index, each in enumerate(value):
            yield from _parts(each, (*path, index))
    else:
        yield path, comparable_json(value)


def _lowest(bits: int) -> int:
    return (bits & -bits).bit_length() - 1


def _positions(bits: int) -> Iterator[int]:
    while bits:
        yield _lowest(bits)
        bits &= bits - 1


def _match_in_order(fitting: list[int]) -> tuple[Matching, int | None]:
    """The matching, and the first expected call that has none. Taking the earliest call that fits loses nothing."""
    matching: Matching = {}
    start = 0
    for wanted, bits in enumerate(fitting):
        if not bits >> start:
            return matching, wanted
        position = start + _lowest(bits >> start)
        matching[position], start = wanted, position + 1
    return matching, None


def _match_in_any_order(fitting: list[int]) -> tuple[Matching, int | None]:
    """A bipartite matching by augmenting paths, and an expected call that no matching can serve as well."""
    matching: Matching = {}
    held: dict[int, int] = {}  # the inverse
    taken = 0
    for wanted in sorted(range(len(fitting)), key=lambda each: fitting[each].bit_count()):
        queue, seen, asked_by = [wanted], 0, dict[int, int]()
        for last in queue:
            if free := fitting[last] & ~taken:
                break
            for position in _positions(fitting[last] & ~seen):
                asked_by[matching[position]] = last
                queue.append(matching[position])
            seen |= fitting[last]
        else:
            return matching, wanted
        position = _lowest(free)
        taken |= 1 << position
        while last != wanted:  # Each on the path moves on, and leaves its call to the one that asked for it.
            matching[position] = last
            held[last], position, last = position, held[last], asked_by[last]
        matching[position], held[wanted] = wanted, position
    return matching, None


def _why_unmet(wanted: ToolCall, fitting: int, made: list[ToolCall], calls: list[ToolCall], matching: Matching) -> str:
    expected = f"expected call {wanted.step}, {wanted},"
    if early := [calls[position] for position in _positions(fitting) if position not in matching]:
        return f"{expected} came at step {early[-1].step}, and not after step {calls[max(matching)].step}"
    if fitting:
        return f"{expected} is missing: step {calls[fitting.bit_length() - 1].step} counts for another expected call"
    used = {calls[position].step for position in matching}
    alike = [call for call in made if call.name == wanted.name and call.step not in used]
    if not alike:
        return f"{expected} is missing"
    worked = [call for call in alike if not call.failed]
    if not worked:
        return f"{expected} is missing: step {alike[-1].step} failed"
    if all(call.lacks_content for call in made):
        raise NotApplicable(f"the arguments of {wanted.name} are not recorded")
    features = set(_parts(wanted.arguments))
    nearest = max(worked, key=lambda call: len(features.intersection(_parts(call.arguments))))
    return f"{expected} is missing: step {nearest.step} differs in {_differing(wanted.arguments, nearest.arguments)}"


def _differing(wanted: Any, got: Any) -> str:
    if not (isinstance(wanted, dict) and isinstance(got, dict)):
        return "its arguments"
    keys = [key for key in wanted if key not in got or comparable_json(wanted[key]) != comparable_json(got[key])]
    return ", ".join(map(str, keys or [key for key in got if key not in wanted]))
