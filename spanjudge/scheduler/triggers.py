"""Checks that no evaluator's results can set that evaluator off again."""

from collections.abc import Iterable
from graphlib import CycleError, TopologicalSorter

from spanjudge.errors import UsageError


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
