"""Runs the docs' examples, in a folder that holds a few stored traces.

A block that names a file, in a first comment or as its title, is written to that file. A page's other Python blocks run
in order as one script, and every config must load. A guide's shell commands run too, against the test's own server.
"""

import os
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from typer.main import get_command

from spanjudge.cli.app import app
from spanjudge.config import Config, load_config
from tests.server import eventually

ROOT = Path(__file__).parents[1]
GUIDES = sorted((ROOT / "docs" / "guides").glob("*.md"))
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
EVERY_PAGE = [*sorted(ROOT.glob("C*.md")), *PAGES, *GUIDES]
CAPTURE = ROOT / "tests" / "fixtures" / "captures" / "openinference-langchain-rag" / "traces-1.pb"
DEFAULT_URL = "http://127.0.0.1:4318"


def blocks(page, languages="python|yaml|sql"):
    """Each block's language, its file if it names one, and its text."""
    pattern = rf'^```({languages})(?: title="(\S+)")?\n((?:# (\S+\.\w+)\n)?.*?)^```'
    found = re.findall(pattern, page.read_text(), re.DOTALL | re.MULTILINE)
    return [(language, title or commented, code) for language, title, code, commented in found]


def prose(page):
    return re.sub(r"^```.*?^```", "", page.read_text(), flags=re.DOTALL | re.MULTILINE)


class Terminal:
    """Runs a guide's commands. Those of spanjudge run in this process, as that is quicker."""

    def __init__(self, project, monkeypatch):
        self.project, self.monkeypatch, self.server = project, monkeypatch, None

    def run(self, command):
        if DEFAULT_URL in command:
            command = command.replace(DEFAULT_URL, self.server.url)
        words = shlex.split(os.path.expandvars(command), comments=True)
        if words[:2] == ["spanjudge", "serve"]:
            assert words[2:] == [], "the test chooses where the server listens"
            self.server = self.project.serve()
        elif words[0] == "spanjudge":
            exits = re.search(r"# exits (\d)", command)
            self.project.cli(*words[1:], code=int(exits[1]) if exits else 0)
        elif words[0] == "export":
            for name in re.findall(r" ([A-Z_]+)=", command):
                self.monkeypatch.setenv(name, self.bash(f"{command}\nprintf %s ${name}"))
        else:
            self.bash(command)
            eventually(self.has_caught_up)

    def bash(self, command):
        ran = subprocess.run(["bash", "-ec", command], capture_output=True, text=True)
        assert ran.returncode == 0, (command, ran.stderr)
        return ran.stdout

    def has_caught_up(self):
        return not any(ledger["waiting"] for ledger in self.project.cli("status", "--json").json)


@pytest.mark.parametrize("guide", GUIDES, ids=lambda guide: guide.name)
@pytest.mark.slow
def test_a_guide_can_be_followed(guide, project, judge, monkeypatch):
    project.cli("import", CAPTURE)
    monkeypatch.setenv("TRACE_ID", project.sql("SELECT trace_id FROM spans WHERE kind = 'RETRIEVER'")[0][0])
    monkeypatch.setenv("OPENAI_BASE_URL", judge.url)
    monkeypatch.setenv("OPENAI_API_KEY", "unused")
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=os.pathsep)
    terminal = Terminal(project, monkeypatch)

    for language, file, code in blocks(guide, r"\w+"):
        if file:
            project.write(file, code)
            continue
        assert language == "sh", "a guide's blocks are files or commands"
        for command in re.split(r"\n(?=\S)", code.strip()):
            terminal.run(command)

    assert bool(judge.calls) == ("judges:" in guide.read_text())
    if terminal.server or "spanjudge backfill" in guide.read_text():
        assert all(ledger["scored"] and not ledger["failed"] for ledger in project.cli("status", "--json").json)


@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page)], ids=lambda page: page.name)
def test_the_examples_run(page, project, judge):
    project.cli("import", CAPTURE)
    script, configs = [], []
    for language, file, code in blocks(page):
        if file:
            Path(file).parent.mkdir(parents=True, exist_ok=True)
            Path(file).write_text(code)
            configs += [code] if file == "spanjudge.yaml" else []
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


def test_history_can_be_moved(project, monkeypatch):
    exports = ROOT / "tests" / "fixtures" / "exports" / "phoenix"
    shutil.copy(exports / "frame.parquet", "spans.parquet")
    shutil.copy(exports / "annotations.parquet", "annotations.parquet")
    project.configure("{evaluators: {e: {use: contains_keyword, keyword: a}}, monitors: {answers: {evaluators: [e]}}}")
    project.cli("import", CAPTURE, "--data", "old")
    project.cli("backfill", "answers", "--data", "old")

    for _, _, code in blocks(ROOT / "docs" / "moving.md", "sh"):
        for command in code.splitlines():
            Terminal(project, monkeypatch).run(command)

    assert {("correct",), ("e",)} <= set(project.sql("SELECT name FROM results"))
    old, new = (project.cli("report", "answers", "--data", folder).out for folder in ("old", "new"))
    assert old == new


def anchors(page):
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def test_links_lead_to_a_file_and_a_heading():
    broken = []
    for page in EVERY_PAGE:
        for path, anchor in re.findall(r"\]\((?!https?://)([^)#]*)#?([^)]*)\)", prose(page)):
            target = page.parent / path if path else page
            if not target.exists() or (anchor and anchor not in anchors(target)):
                broken.append(f"{page.name}: {path}#{anchor}")

    assert broken == []


def test_the_reference_has_every_command_config_section_and_variable():
    source = "".join(path.read_text() for path in (ROOT / "spanjudge").rglob("*.py"))
    names = {*get_command(app).commands, *Config.model_fields, *re.findall(r"SPANJUDGE_[A-Z_]+", source)}
    listed = re.findall(r"^\| \[?`(\w+)", (ROOT / "docs" / "reference.md").read_text(), re.MULTILINE)

    assert set(listed) == names
