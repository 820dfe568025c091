"""Filters that would cost without bound, or fail in some other way than with a message."""

import pytest

from spanjudge.storage.filters import FilterError, parse_filter
from tests.otlp import span


@pytest.mark.parametrize(
    "level",
    [
        "date(#)",
        "array[#]",
        "nullif(#, 'a')",
        "split_part(#, 'a', 1)",
        "(# IN ('a', 'b'))::TEXT",
        "(# BETWEEN 'a' AND 'b')::TEXT",
        "CASE # WHEN 'a' THEN 'b' WHEN 'c' THEN 'd' END",
        "[#]::TEXT",
        "#::INT[2]",
    ],
)
def test_nesting_that_multiplies_the_work_is_refused(level):
    before, after = level.split("#")
    with pytest.raises(FilterError, match=r"too involved|list within a list|fixed size"):
        parse_filter(f"{before * 17}name{after * 17} IS NULL")


@pytest.mark.parametrize("call", ["date()", "time()", "datetime(name)", "parameterized_agg(name, 'a', 1)"])
def test_a_call_with_the_wrong_arguments_is_refused(call):
    with pytest.raises(FilterError):
        parse_filter(f"{call} IS NULL")


def test_long_lists_and_a_few_levels_are_taken(project):
    project.send(span("a-b", attributes={"k": 4_999}), span("c", attributes={"k": "no number"}))
    listed = f"attributes['k'] IN ({', '.join(map(str, range(5_000)))})"
    nested = "nullif(split_part(split_part(name, '-', 2), '.', 1), '') IN ('b', 'd') AND date(end_time) IS NOT NULL"

    assert [len(project.store.traces(where)) for where in (listed, nested)] == [1, 1]
    assert len(project.store.traces("(INTERVAL (attributes['k']) DAY) IS NOT NULL")) == 1
    assert len(project.store.traces("(INTERVAL attributes['k']) > INTERVAL 1 YEAR")) == 0
