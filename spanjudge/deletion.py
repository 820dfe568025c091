"""Erases the traces that match a filter from all of a data folder."""

import time
from collections.abc import Collection
from dataclasses import dataclass

from spanjudge.collector.writer import POLL_S
from spanjudge.errors import SpanjudgeError, UsageError
from spanjudge.experiments.datasets.from_traces import erase_traces
from spanjudge.privacy.orders import failure, request_erasure
from spanjudge.storage.filters import parse_filter
from spanjudge.storage.layout import erasure_orders
from spanjudge.store import Store


@dataclass(frozen=True)
class Matching:
    trace_ids: list[str]
    spans: int  # in those traces, whether they match or not


def matching_traces(store: Store, where: str) -> Matching:
    if not where.strip():
        raise UsageError("the filter is empty; to erase every trace, write --where true")
    spans = parse_filter(where)
    store.writer.catch_up()
    found = store.reader.table(
        f"""SELECT trace_id, count(*) AS spans FROM span_rows
            WHERE trace_id IN (SELECT trace_id FROM {spans.source} WHERE {spans.sql}) GROUP BY trace_id"""
    )
    return Matching(found["trace_id"].to_pylist(), sum(found["spans"].to_pylist()))


def erase(store: Store, trace_ids: Collection[str]) -> None:
    """Return once the traces are gone, with the examples, runs and task traces that were made from them.

    Cut short, this has either left the traces in the tables, where the filter finds them again, or placed an order that
    the next writer finishes. That is why datasets come first: a writer knows nothing of them.
    """
    left = {*trace_ids, *erase_traces(store, trace_ids)}
    erased: set[str] = set()
    while left:
        request_erasure(store.folder, left)
        _wait_for_orders(store)
        erased |= left
        left = erase_traces(store, erased)  # what was added to a dataset meanwhile
    _wait_for_orders(store)  # of an earlier run, whose traces the filter may no longer find


def _wait_for_orders(store: Store) -> None:
    while orders := erasure_orders(store.folder.path):
        if all(reasons := [failure(order) for order in orders]):
            raise SpanjudgeError(f"the erasure is not finished, and the writer will try it again: {reasons[0]}")
        store.writer.catch_up()
        time.sleep(POLL_S)
