"""The upgrade from format 1 may be killed at any moment."""

import os
import shutil
import sqlite3
import subprocess
import sys
from contextlib import closing
from pathlib import Path

from spanjudge import Store
from spanjudge.storage.history import read_history
from tests.storage import killed_upgrade
from tests.storage.test_folder import without_target

FIXTURE = Path(__file__).parents[1] / "fixtures" / "format-1-upgrade"
FOLDERS = int(os.environ.get("UPGRADE_RUNS", "2"))


def contents(folder):
    """Read without any of our code that could finish the upgrade, apart from the tables."""

    def rows(file, query):
        with closing(sqlite3.connect(folder / file)) as database:
            return database.execute(query).fetchall()

    found = {
        "marks": [(folder / "format").read_text(), (folder / "reread").exists()],
        "labels that other engines find": without_target(folder),
        "baselines": rows("experiments.db", "SELECT is_baseline FROM experiments ORDER BY seq"),
        "jobs": rows("scheduler.db", "SELECT key, status, reason FROM jobs"),
        "scheduler": [rows("scheduler.db", f"SELECT * FROM {table}") for table in ("jobs", "cursors", "coverage")],
        "history": read_history(folder),
    }
    return found | {view: Store(folder).rows(f"FROM {view} ORDER BY ALL") for view in ("spans", "results")}


def test_an_upgrade_that_is_killed_again_and_again_ends_as_one_that_never_was(project):
    shutil.copy(FIXTURE / "spanjudge.yaml", ".")
    whole, *killed = (project.path / name for name in (".spanjudge", *map(str, range(FOLDERS))))
    for folder in (whole, *killed):
        shutil.copytree(FIXTURE / "data", folder)

    killed_upgrade.upgrade(whole)
    kills = subprocess.run([sys.executable, killed_upgrade.__file__, *killed], stdout=subprocess.PIPE, check=True)

    assert min(map(int, kills.stdout.split())) >= 3
    expected = contents(whole)
    assert [contents(folder) for folder in killed] == [expected] * FOLDERS
    assert expected["marks"] == ["2\n", False]
    assert expected["labels that other engines find"] == 1
    assert expected["baselines"] == [(0,), (1,)]
    assert expected["jobs"] == [(f"{5:032x}", "queued", "quiet")]
    assert len({each.version for each in expected["history"].adoptions}) == 2
    assert [span["output"] for span in expected["spans"]] == ["A refund.", "", "A refund.", "", "No refund.", ""]
