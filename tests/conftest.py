import logging
import os

import pytest
from hypothesis import settings

from tests.judge_server import JudgeServer
from tests.project import Project

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def _no_settings_from_outside(monkeypatch):
    """No test may use the developer's data folder, tokens, bucket or provider."""
    for name in os.environ:
        if name.startswith(("SPANJUDGE_", "AWS_", "OPENAI_", "OTEL_", "GITHUB_BASE_REF", "CI_MERGE_REQUEST_")):
            monkeypatch.delenv(name)


@pytest.fixture(autouse=True)
def _log_as_before(monkeypatch):
    """A command that runs in the test's process sends our log to its own stderr, which must not outlast the test."""
    for name, value in (("handlers", []), ("propagate", True)):
        monkeypatch.setattr(logging.getLogger("spanjudge"), name, value)


@pytest.fixture
def judge():
    with JudgeServer() as server:
        yield server


@pytest.fixture
def project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    project = Project(tmp_path)
    yield project
    project.close()
