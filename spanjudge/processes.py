"""How our processes set themselves up."""

import gc
import itertools
import logging
import multiprocessing
import os
import signal
import sys
import threading
import time
from collections.abc import Callable
from importlib.abc import MetaPathFinder

SPAWN = multiprocessing.get_context("spawn")  # a fork would copy the locks of gRPC's and DuckDB's threads


def follow_parent(check: Callable[[], None] | None = None) -> None:
    """Exit when the parent dies, and leave Ctrl-C to it. `check` is called a few times a second meanwhile."""
    parent = multiprocessing.parent_process()
    assert parent is not None

    def watch() -> None:
        while parent.is_alive():
            parent.join(0.25 if check else None)
            if check:
                check()
        os._exit(1)

    signal.signal(signal.SIGINT, signal.SIG_IGN)
    threading.Thread(target=watch, name="follow-parent", daemon=True).start()


class _NoPandas(MetaPathFinder):
    """pyarrow imports pandas on first use if it can, which costs half a second and 60 MB."""

    def find_spec(self, name: str, *_: object, **__: object) -> None:
        if name == "pandas":
            raise ModuleNotFoundError("this process runs without pandas", name=name)


def run_lean() -> None:
    """For a process that moves many rows, and runs none of a user's own code."""
    sys.meta_path.insert(0, _NoPandas())
    # Arrow's own allocator keeps 50 to 150 MB more in each process, and is no faster here.
    os.environ.setdefault("ARROW_DEFAULT_MEMORY_POOL", "system")
    # A thread that calls Arrow or DuckDB waits this long for its turn after every call, while another decodes.
    sys.setswitchinterval(0.001)
    # Rows make containers by the million and no cycles. At the default threshold, a third of the time goes to looking.
    gc.set_threshold(200_000, 10, 10)
    threading.Thread(target=_collect_by_the_clock, name="collect", daemon=True).start()


def _collect_by_the_clock() -> None:
    """A few small cycles can hold much of Arrow's memory, and under a trickle the threshold is hours away."""
    for turn in itertools.count(1):
        time.sleep(5)
        gc.collect(1 if turn % 60 else 2)


def log_to_stderr() -> None:
    """Only our own log: libraries' debug lines may hold prompts and keys."""
    handler = logging.StreamHandler()
    handler.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(message)s", "%Y-%m-%d %H:%M:%S"))
    ours = logging.getLogger("spanjudge")
    ours.handlers, ours.propagate = [handler], False
    ours.setLevel(logging.INFO)
