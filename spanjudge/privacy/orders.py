"""Orders to erase traces. Anyone may place one; whoever is or becomes the writer carries it out."""

import logging
import time
import uuid
from collections.abc import Callable
from pathlib import Path

import msgspec
from filelock import Timeout

from spanjudge.errors import SpanjudgeError
from spanjudge.privacy.erasure import erase_rows
from spanjudge.privacy.stores import shrink_databases
from spanjudge.privacy.tables import remove_annotations
from spanjudge.storage import layout
from spanjudge.storage.durable import write_durably
from spanjudge.storage.folder import Folder

RETRY_S = 10
POLL_S = 0.05

log = logging.getLogger(__name__)


class ErasureOrder(msgspec.Struct, frozen=True):
    traces: list[str]
    spans: list[str] = []  # with results that name no trace
    sessions: list[str] = []  # whose results may quote the traces
    annotations: list[int] = []  # by `seq`; an order that has these has nothing else


def request_erasure(folder: Folder, order: ErasureOrder) -> None:
    if folder.read_only:
        raise SpanjudgeError(f"{folder.path} is read-only, so nothing was erased; make it writable, and try again")
    write_durably(folder.path / layout.ERASURES / f"{uuid.uuid4().hex}.json", msgspec.json.encode(order))


def erase(folder: Folder, order: ErasureOrder, catch_up: Callable[[], None]) -> None:
    """Return once this order and all earlier ones are carried out. `catch_up` is the writer's.

    An empty order still wipes free pages and replaced files, where the last of an expired trace may lie.
    """
    request_erasure(folder, order)
    while True:
        catch_up()
        if not (orders := layout.erasure_orders(folder.path)):
            return
        if all(reasons := [failure(each) for each in orders]):
            raise SpanjudgeError(f"the erasure is not finished, and the writer will try it again: {reasons[0]}")
        time.sleep(POLL_S)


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
    def __init__(self, folder: Folder) -> None:
        self._folder = folder
        self._failed: tuple[list[Path], float] = ([], 0)  # these orders, at this time

    def has_work(self) -> bool:
        orders, (failed, at) = layout.erasure_orders(self._folder.path), self._failed
        return bool(orders) and (orders != failed or time.monotonic() - at > RETRY_S)

    def work(self, drain: Callable[[int], object]) -> None:
        """`drain` writes the inbox up to a `seq`. A failure keeps the orders, and must not keep spans out."""
        orders = layout.erasure_orders(self._folder.path)
        try:
            with self._folder.lock("erasure").acquire(blocking=False):
                self._erase([_read(order) for order in orders], drain)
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

    def _erase(self, orders: list[ErasureOrder], drain: Callable[[int], object]) -> None:
        inbox = self._folder.inbox
        drain(inbox.progress().last_seq)
        remove_annotations(self._folder, [seq for order in orders for seq in order.annotations])
        if all(order.annotations for order in orders):
            return
        erase_rows(
            self._folder,
            {id for order in orders for id in order.traces},
            {id for order in orders for id in order.spans},
            {id for order in orders for id in order.sessions},
        )
        # This clears out what was resent meanwhile, and tells a session's later results from its earlier ones.
        drain(inbox.mark())
        shrink_databases(self._folder)


def _read(path: Path) -> ErasureOrder:
    order: ErasureOrder | list[str] = msgspec.json.decode(path.read_bytes(), type=ErasureOrder | list[str])
    return order if isinstance(order, ErasureOrder) else ErasureOrder(order)  # format 1 lists only traces
