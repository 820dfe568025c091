"""Takes erased traces out of the messages that alerts remember."""

from collections.abc import Iterator
from contextlib import closing

import pyarrow as pa

from spanjudge.alerts.states import memories
from spanjudge.privacy.stores import DataStore, Named
from spanjudge.privacy.tombstones import Erased
from spanjudge.scheduler.state import State
from spanjudge.storage import layout
from spanjudge.storage.folder import Folder

_IDS = pa.schema([("trace_id", pa.string()), ("session_id", pa.string())])


def _forget(folder: Folder, erased: Erased) -> None:
    state = State(folder)
    with closing(state.database), state.database.transaction():
        for key, memory in memories(state).items():
            for message in memory.messages:
                message.moved, message.finding = [], None  # their values come from spans, and do not say which
                message.examples = [
                    example
                    for example in message.examples
                    if example.trace_id not in erased.traces and example.session_id not in erased.sessions
                ]
            memories(state).set(memory, key)


def _ids(folder: Folder, named: Named) -> Iterator[pa.Table]:
    state = State(folder)
    with closing(state.database):
        kept = [message for _, memory in memories(state).items() for message in memory.messages]
    examples = [example for message in kept for example in message.examples]
    yield pa.table([[each.trace_id for each in examples], [each.session_id for each in examples]], schema=_IDS)


# Alerts keep their state among the scheduler's stored values, so the scheduler's backup has it.
STORES = [DataStore(files=(layout.SCHEDULER,), forget=_forget, expire=None, ids=_ids, back_up=lambda *_: None)]
