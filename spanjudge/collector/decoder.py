"""A process of the decode pool. It starts under a backlog, so it loads as little as it can."""

import gc
import os
import signal
import sys
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from multiprocessing.connection import Connection
from pathlib import Path

from spanjudge.processes import run_lean


def _main(data: str, descriptor: str) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is for the writer
    run_lean(without=("pandas", "numpy"))
    from spanjudge.collector.decoding import Staged, stage
    from spanjudge.storage.folder import Folder

    gc.freeze()
    line, folder, worker = Connection(int(descriptor)), Folder(Path(data)), ThreadPoolExecutor(1)

    def reply(done: Future[Staged]) -> None:
        with suppress(OSError):
            line.send(None if done.exception() else done.result())

    with suppress(OSError, EOFError):
        line.send(True)
        while True:  # it listens while it works, so that it writes nothing once the writer has died
            worker.submit(stage, folder, line.recv()).add_done_callback(reply)
    os._exit(0)


if __name__ == "__main__":
    _main(*sys.argv[1:])
