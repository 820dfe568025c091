"""Who is blamed when a worker dies."""

import pytest

from tests.otlp import span
from tests.scheduler.configs import configure

KILLED_TWICE = """
    import os, signal
    from pathlib import Path

    def check(output):
        if len(kills := list(Path().glob("kill-*"))) < 2:
            Path(f"kill-{len(kills)}").touch()
            os.kill(os.getpid(), signal.SIGKILL)
        return 1
"""


@pytest.mark.parametrize("records", [1, 3])
def test_a_kill_in_a_batch_and_another_in_the_search_cost_no_record(project, records):
    project.write("checks.py", KILLED_TWICE)
    configure(project, {"python": "checks:check"})
    project.send(*(span(output="a") for _ in range(records)))

    project.cli("backfill", "m")

    assert len(list(project.path.glob("kill-*"))) == 2
    assert project.sql("SELECT status FROM annotation_rows") == [("ok",)] * records
