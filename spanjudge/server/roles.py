"""What each process that the supervisor starts does. Each imports only what it needs."""

import gc
import logging
import os
import signal
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import Connection
from pathlib import Path
from typing import TYPE_CHECKING

from spanjudge.errors import SpanjudgeError
from spanjudge.processes import log_to_stderr, run_lean

if TYPE_CHECKING:
    from spanjudge.server.evaluation import Plan
    from spanjudge.workspace.backfills import BackfillRequest

BEAT_EVERY_S = 2

_telling = threading.Lock()


def write(line: Connection, data: Path) -> None:
    from spanjudge.collector.decode_pool import cores
    from spanjudge.collector.writer import Writer
    from spanjudge.storage.folder import Folder

    stop = threading.Event()
    writer = Writer(Folder(data))
    signal.signal(signal.SIGTERM, lambda *_: stop.set())
    _beat(line)
    cores()  # its import would otherwise fall in the first burst
    gc.freeze()
    writer.run(stop)
    with suppress(SpanjudgeError, OSError):  # what is not written, or not in time, stays safe in the inbox
        writer.catch_up()


def evaluate(line: Connection, data: Path, plan: "Plan") -> None:
    os.nice(5)  # in a burst, spans go first: a sender drops what it cannot send, and results only come later
    import asyncio

    import uvloop

    from spanjudge.server.evaluation import run_plan
    from spanjudge.store import Store

    async def main() -> None:
        store, stop = Store(data), asyncio.Event()
        asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, stop.set)
        await run_plan(store, plan, stop, ready=lambda: _beat(line))

    uvloop.run(main())


def backfill(line: Connection, data: Path, request: "BackfillRequest") -> None:
    from spanjudge.server.backfills import carry_out

    os.nice(5)
    _beat(line)
    carry_out(data, request, tell=lambda news: _tell(line, news))


def back_up(line: Connection, data: Path, url: str) -> None:
    from spanjudge.store import Store

    os.nice(10)
    _beat(line)
    try:
        sent = Store(data).workspace.lifecycle.back_up_to_bucket(url)
    except (SpanjudgeError, OSError) as error:
        _tell(line, str(error))
    else:
        logging.getLogger("spanjudge").info("backed up to %s: %s", url, sent)
        _tell(line, "")


def worker(line: Connection, data: Path, scratch: str, timeout_s: float) -> None:
    from spanjudge.server.worker import work

    work(line, data, scratch, timeout_s)


def _tell(line: Connection, news: object = None) -> None:
    with _telling:  # a beat must not land inside a long message
        line.send(news)


def _beat(line: Connection) -> None:
    """Tell the server that this process is ready and, from then on, that it still runs. Exit if the server dies."""

    def beat() -> None:
        with suppress(OSError):
            _tell(line)
            while not line.poll(BEAT_EVERY_S):  # the server says no more, so this can only be its end
                _tell(line)
        os._exit(1)

    threading.Thread(target=beat, name="beat", daemon=True).start()


def _main(role: str, descriptor: str) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is for the server, which stops its processes in order
    run_lean()
    line = Connection(int(descriptor))
    os.set_inheritable(line.fileno(), False)
    roles: dict[str, Callable[..., None]] = {
        "writer": write,
        "evaluation": evaluate,
        "backfill": backfill,
        "backup": back_up,
        "worker": worker,
    }
    data, *arguments = line.recv()
    log_to_stderr(data)
    roles[role](line, data, *arguments)


if __name__ == "__main__":
    _main(*sys.argv[1:])
