"""Orders to erase traces. Anyone may place one; whoever is or becomes the writer carries it out."""

import logging
import time
import uuid
from collections.abc import Callable, Collection
from pathlib import Path

import msgspec
from filelock import Timeout

from spanjudge.privacy.derived import shrink_databases
from spanjudge.privacy.erasure import erase_rows
from spanjudge.storage import layout
from spanjudge.storage.durable import write_durably
from spanjudge.storage.folder import Folder

RETRY_S = 10

log = logging.getLogger(__name__)


def request_erasure(folder: Folder, trace_ids: Collection[str]) -> None:
    write_durably(folder.path / layout.ERASURES / f"{uuid.uuid4().hex}.json", msgspec.json.encode(list(trace_ids)))


def failure(order: Path) -> str | None:
    """Why the last try at an order failed."""
    try:
        return order.with_suffix(".failed").read_text()
    except FileNotFoundError:
        return None


def is_erasing(folder: Folder) -> bool:
    """Whether the writer has good cause to store nothing. On a large store that can last minutes."""
    return any(failure(order) is None for order in layout.erasure_orders(folder.path))


class Eraser:
    def __init__(self, folder: Folder, erase_requests: Callable[[Folder, Collection[str]], None]) -> None:
        self._folder, self._erase_requests = folder, erase_requests
        self._failed: tuple[list[Path], float] = ([], 0)  # these orders, at this time

    def has_work(self) -> bool:
        orders, (failed, at) = layout.erasure_orders(self._folder.path), self._failed
        return bool(orders) and (orders != failed or time.monotonic() - at > RETRY_S)

    def work(self, drain: Callable[[int], object]) -> None:
        """`drain` writes the inbox up to a `seq`. A failure keeps the orders, and must not keep spans out."""
        orders = layout.erasure_orders(self._folder.path)
        try:
            with self._folder.lock("erasure").acquire(blocking=False):
                self._erase({id for order in orders for id in msgspec.json.decode(order.read_bytes())}, drain)
        except Timeout:  # a backup is being made, which must not get half an erasure
            return
        except Exception as error:
            self._failed = (orders, time.monotonic())
            log.error("an erasure could not be finished, and will be tried again: %s", error)
            for order in orders:
                write_durably(order.with_suffix(".failed"), str(error).encode())
            return
        for order in orders:
            order.with_suffix(".failed").unlink(missing_ok=True)
            order.unlink()

    def _erase(self, trace_ids: set[str], drain: Callable[[int], object]) -> None:
        inbox = self._folder.inbox
        drain(inbox.progress().last_seq)
        erase_rows(self._folder, trace_ids)
        # This clears out what was resent meanwhile, and tells a session's later results from its earlier ones.
        drain(inbox.mark())
        self._erase_requests(self._folder, trace_ids)
        shrink_databases(self._folder)
