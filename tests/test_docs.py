"""Runs the docs' examples.

A page's Python blocks run in order as one script, in a folder that holds a few stored traces. A block that starts
with a comment naming a file is written to that file instead. Every config must load.
"""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
from typer.main import get_command

from spanjudge.cli.app import app
from spanjudge.config import Config, load_config

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
CAPTURE = ROOT / "tests" / "fixtures" / "captures" / "openinference-langchain-rag" / "traces-1.pb"


def blocks(page):
    return re.findall(r"^```(python|yaml|sql)\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page)], ids=lambda page: page.name)
def test_the_examples_run(page, project, judge):
    project.cli("import", CAPTURE)
    script, configs = [], []
    for language, code in blocks(page):
        if named := re.match(r"# (\S+\.\w+)\n", code):
            Path(named[1]).parent.mkdir(parents=True, exist_ok=True)
            Path(named[1]).write_text(code)
            configs += [code] if named[1] == "spanjudge.yaml" else []
        elif language == "python":
            script.append(code)
        elif language == "sql":
            project.cli("sql", code)
    for config in configs:
        project.configure(config)
        load_config(None).all_monitors()
    if script:
        project.write("page.py", "\n".join(script))
        env = os.environ | {"OPENAI_BASE_URL": judge.url, "OPENAI_API_KEY": "unused"}
        ran = subprocess.run([sys.executable, "page.py"], env=env, capture_output=True, text=True)
        assert ran.returncode == 0, ran.stderr


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    links = re.findall(r"\]\((?!https?://|#)([^)#]+)", page.read_text())

    assert [link for link in links if not (page.parent / link).exists()] == []


def test_the_reference_has_every_command_config_section_and_variable():
    source = "".join(path.read_text() for path in (ROOT / "spanjudge").rglob("*.py"))
    names = {*get_command(app).commands, *Config.model_fields, *re.findall(r"SPANJUDGE_[A-Z_]+", source)}
    listed = re.findall(r"^\| \[?`(\w+)", (ROOT / "docs" / "reference.md").read_text(), re.MULTILINE)

    assert set(listed) == names
