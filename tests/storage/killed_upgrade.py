"""Upgrades each folder that it is given, in processes that it kills at random moments until one gets to the end.

It prints how many were killed. They are forks, so that the imports are paid for once.
"""

import os
import random
import signal
import sys
import threading
from pathlib import Path

import spanjudge.collector.writer  # noqa: F401
from spanjudge import Store
from spanjudge.config import load_config
from spanjudge.experiments.database import open_database

FILE_EVENTS = {"open", "os.rename", "os.remove", "sqlite3.connect"}


def upgrade(folder):
    """What the first commands of the new release do."""
    store = Store(folder)
    store.writer.catch_up()
    load_config(Path("spanjudge.yaml"), folder).all_as_run()
    open_database(store.folder)


def kill_soon(folder, *, after_events, delay_s):
    """Count what Python does to the folder's files. The delay reaches into Delta's commits and SQLite's."""

    def kill():
        os.kill(os.getpid(), signal.SIGKILL)

    def count(event, arguments):
        nonlocal after_events
        if event in FILE_EVENTS and str(folder) in str(arguments[0]) and not (after_events := after_events - 1):
            threading.Timer(delay_s, kill).start() if delay_s else kill()

    sys.addaudithook(count)


def kills_until_upgraded(folder):
    chance, after_events, kills = random.Random(folder.name), 0, 0
    while True:
        after_events += chance.randint(1, 4)
        delay_s = chance.choice([0, chance.uniform(0, 0.005)])
        if not (child := os.fork()):
            kill_soon(folder, after_events=after_events, delay_s=delay_s)
            upgrade(folder)
            os._exit(0)
        code = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        if code == 0:
            return kills
        assert code == -signal.SIGKILL
        kills += 1


if __name__ == "__main__":
    for name in sys.argv[1:]:
        print(kills_until_upgraded(Path(name).resolve()), flush=True)
