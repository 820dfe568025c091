"""Checks on the monitors that other evaluators' results set off."""

from collections.abc import Callable, Iterable
from graphlib import CycleError, TopologicalSorter

from spanjudge.errors import UsageError
from spanjudge.scheduler.spec import MonitorSpec
from spanjudge.storage.filters import parse_filter


def require_no_cycle(triggers: Iterable[tuple[str, Iterable[str]]]) -> None:
    """Takes each evaluator's name with the annotations that set it off, once for each monitor that runs it."""
    graph: TopologicalSorter[str] = TopologicalSorter()
    for name, own in triggers:
        graph.add(name, *sorted(own))
    try:
        graph.prepare()
    except CycleError as error:
        raise UsageError(
            f"these evaluators would trigger each other in a cycle: {' -> '.join(error.args[1])}. "
            "No monitor's filter or evaluator's input may depend on that evaluator's own results"
        ) from None


def require_known_chances(spec: MonitorSpec, samplers: Callable[[str], Iterable[tuple[str, MonitorSpec]]]) -> None:
    """Refuses a filter whose matches cannot be weighted. `samplers` gives the monitors that may thin out a result."""
    found = {name: list(samplers(name)) for name in parse_filter(spec.where).results}
    of_traces = [(name, monitor) for name, own in found.items() for monitor, each in own if each.scope != "session"]
    has_sessions = any(each.scope == "session" for own in found.values() for _, each in own)
    if not of_traces:
        return
    name, monitor = of_traces[0]
    cause = f"monitor {monitor!r} samples the traces that get {name!r}, or a budget may"
    if spec.scope == "session":
        raise UsageError(
            f"{cause}, so long sessions would match more often than short ones, which would skew the mean. "
            "Give both monitors session scope, or neither"
        )
    if has_sessions and sum(map(bool, found.values())) > 1:
        raise UsageError(
            f"{cause}, and the filter also depends on a sample of sessions, so the chance of a match is not known. "
            "Read only one of these results"
        )
