import subprocess
import sys

import pytest

from tests.otlp import span

UNUSED = {"pandas.core", "scipy", "aiohttp", "pyarrow.compute", "google.protobuf", "spanjudge.privacy.rules"}


@pytest.mark.slow
@pytest.mark.parametrize("command", [["status"], ["report", "m", "--since", "7d", "--by", "day"]])
def test_a_reading_command_loads_no_large_module_that_it_does_not_use(project, command):
    project.configure("""
        evaluators: {e: {use: contains_keyword, keyword: the}}
        monitors: {m: {evaluators: [e], where: "kind = 'LLM'"}}
    """)
    project.send(span(output="the answer"))
    project.cli("backfill", "m")
    program = [sys.executable, "-X", "importtime", "-c", "from spanjudge.cli.app import main; main()"]
    ran = subprocess.run([*program, *command], cwd=project.path, capture_output=True, text=True, check=True)
    loaded = {line.rpartition("|")[2].strip() for line in ran.stderr.splitlines()}
    assert "duckdb" in loaded
    assert not loaded & UNUSED
