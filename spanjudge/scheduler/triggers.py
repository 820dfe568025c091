"""Results as triggers: which spans new results are about, and that no evaluator sets itself off."""

from collections.abc import Collection, Iterable
from graphlib import CycleError, TopologicalSorter

from spanjudge.errors import UsageError
from spanjudge.storage import lookup
from spanjudge.storage.reader import Between, Reader
from spanjudge.storage.views.results import is_named

_SPAN = lookup.Key("spans", "span_id")


def annotated_spans(reader: Reader, rows: Between, names: Collection[str]) -> list[int]:
    """The `seq` of every span in the traces that the annotations among these rows, with these names, are about."""
    if not names or not any(map(rows.touches, reader.folder.tables["annotations"].files())):
        return []
    (ids,) = reader.rows(
        f"""SELECT list(DISTINCT trace_id) FILTER (trace_id IS NOT NULL) AS traces,
                   list(DISTINCT span_id) FILTER (trace_id IS NULL AND span_id IS NOT NULL) AS spans,
                   list(DISTINCT session_id) FILTER (scope = 'session') AS sessions
            FROM annotation_rows WHERE {is_named(names)}""",
        within={"annotations": rows},
    )
    traces = set(ids["traces"] or ())
    for key, own in ((_SPAN, ids["spans"]), (lookup.SESSION, ids["sessions"])):
        traces.update(lookup.find(reader, key, own)["trace_id"].to_pylist() if own else ())
    return lookup.members(reader, "trace", traces) if traces else []


def require_no_cycle(triggers: Iterable[tuple[str, Iterable[str]]]) -> None:
    """Takes each evaluator's name with the annotations that set it off, once for each monitor that runs it."""
    graph: TopologicalSorter[str] = TopologicalSorter()
    for name, own in triggers:
        graph.add(name, *sorted(own))
    try:
        graph.prepare()
    except CycleError as error:
        raise UsageError(
            f"these evaluators would set each other off in a cycle: {' -> '.join(error.args[1])}. "
            "No monitor's filter or evaluator's input may depend on that evaluator's own results"
        ) from None
