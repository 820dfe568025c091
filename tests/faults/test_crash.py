import pytest

from benchmarks import crash

pytestmark = pytest.mark.slow


def test_random_kills_lose_nothing_and_double_nothing():
    counts = crash.run(rounds=4, seed=3)

    assert all(counts[what] for what in ("spans kept", "spans erased", "spans expired", "annotations")), counts
