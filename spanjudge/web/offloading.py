"""Work that needs spans whole. Where they are large, it is done in a process of its own, to spare the receiving one."""

import copy
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import TypeVar

from spanjudge.server.supervisor import call_in_process
from spanjudge.storage.lookup import members
from spanjudge.storage.parts import PART_BYTES, large_bytes
from spanjudge.storage.reader import Reader, Row
from spanjudge.store import Store
from spanjudge.web.queries import TimedReader
from spanjudge.web.services import Services

T = TypeVar("T")


def with_whole_spans(services: Services, targets: Sequence[Row] | None, work: Callable[[Store], T]) -> T:
    """`work` reads the targets with these ids, or with None any. It and its result must be picklable."""
    reader = services.reader
    if large_bytes(reader, None if targets is None else _spans_of(reader, targets)) > PART_BYTES:
        return call_in_process(partial(_in_folder, work), services.store.folder.path)
    store = copy.copy(services.store)
    store.reader = reader  # the one with a time limit
    return work(store)


def _spans_of(reader: Reader, targets: Sequence[Row]) -> list[int]:
    traces = list({row["trace_id"] for row in targets if row.get("trace_id")})
    sessions = list({row["session_id"] for row in targets if row.get("session_id") and not row.get("trace_id")})
    return (members(reader, "trace", traces) if traces else []) + (
        members(reader, "session", sessions) if sessions else []
    )


def _in_folder(work: Callable[[Store], T], data: Path) -> T:
    store = Store(data)
    store.reader = TimedReader(store.folder)
    return work(store)
