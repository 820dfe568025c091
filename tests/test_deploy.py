"""Runs the commands of the deployment files, on loopback. No container or service is started."""

import json
import re
import shlex
import subprocess
import sys
from pathlib import Path

from ruamel.yaml import YAML

ROOT = Path(__file__).parents[1]


def test_the_image_and_the_unit_start_a_server_that_the_health_check_follows(project):
    probe, command = map(json.loads, re.findall(r"CMD (\[.*])", (ROOT / "Dockerfile").read_text()))
    unit = re.search(r"^ExecStart=(.*)", (ROOT / "deploy" / "spanjudge.service").read_text(), re.MULTILINE)[1]
    assert shlex.split(unit)[1:] == command[1:]

    arguments = [re.sub(r"0\.0\.0\.0:\d+", "127.0.0.1:0", word) for word in command[2:]]
    server = project.serve(*arguments, env={"SPANJUDGE_TOKEN": "t" * 32, "SPANJUDGE_DATA": "volume"})
    probe = [sys.executable, *(word.replace(":4318", f":{server.http_port}") for word in probe[1:])]

    assert subprocess.run(probe).returncode == 0
    assert (project.path / "volume" / "format").exists()
    server.kill()
    assert subprocess.run(probe, capture_output=True).returncode == 1


def test_the_workflow_runs_the_suites(project):
    workflow = YAML(typ="safe").load(ROOT / "deploy" / "github-actions.yaml")
    project.write("deployed_bot.py", "def answer(input): return 'in 30 days'")
    project.configure("""
        evaluators: {days: {use: contains_keyword, keyword: days}}
        suites:
          days: {target: "deployed_bot:answer", cases: [{input: When?}], evaluators: [days], gates: {min_pass_rate: 1}}
    """)

    project.cli(*shlex.split(workflow["jobs"]["evals"]["steps"][-1]["run"])[1:])

    assert "<testcase" in Path("evals.xml").read_text()
