import sys

import pytest

from spanjudge.evaluators.spec import EvaluatorSpec, build_evaluator
from tests.judge_server import JudgeServer


@pytest.fixture
def server():
    with JudgeServer() as server:
        yield server


@pytest.fixture
def build(tmp_path):
    """Build a `python:` entry from some modules, as a fresh process would."""
    folders = []

    def build(python, **modules):
        folders.append(folder := tmp_path / str(len(folders)))
        folder.mkdir()
        for name, source in modules.items():
            (folder / f"{name}.py").write_text(source)
        try:
            return build_evaluator("mine", EvaluatorSpec(python=python), {}, folder)
        finally:
            sys.path.remove(str(folder))
            for name in modules.keys() - sys.stdlib_module_names:
                sys.modules.pop(name, None)

    return build
