"""Cases on their way to other machines. They are compared as text, since 1 == 1.0 == True and NaN != NaN."""

import math
import pickle

import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

from spanjudge.execution.assess import Case
from spanjudge.execution.batches import pack, unpack

VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(), inner, max_size=3),
    max_leaves=5,
)
RECORDS = st.builds(lambda text, value: {"output": text, "attributes": value}, st.none() | st.text(), VALUES)
CASES = st.builds(Case, RECORDS, st.booleans(), st.none() | st.integers(-(2**63), 2**63 - 1), st.none() | st.text())


def sent(cases):
    return unpack(pickle.loads(pickle.dumps(pack(cases))))


@given(st.lists(CASES, max_size=4))
def test_cases_arrive_as_they_left(cases):
    assert repr(sent(cases)) == repr(cases)


@pytest.mark.parametrize(
    "records",
    [
        [{"v": value} for value in (10**30, 2**53 + 1, 1, 1.0, True, "1", -0.0, math.nan, [math.inf], None, "null")],
        [{"v": "text"}, {"v": None}, {}],
        [{"v": {"a": 1, "b": None}}, {"v": {"b": "x", "a": []}}, {"v": {}}],
        [{}, {}],
    ],
    ids=["mixed types", "absent or null", "objects", "no fields"],
)
def test_no_value_takes_after_its_neighbours(records):
    assert repr([case.record for case in sent([Case(record, False, None) for record in records])]) == repr(records)


def test_text_is_a_plain_arrow_column():
    batch = pack([Case({"output": 'a "b"'}, False, None), Case({"output": None}, False, None)])

    assert batch["record"].field("output") == pa.array(['a "b"', None], pa.large_string())
