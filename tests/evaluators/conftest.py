import pytest

from tests.judge_server import JudgeServer


@pytest.fixture
def server():
    with JudgeServer() as server:
        yield server
